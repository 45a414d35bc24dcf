"""The index of a sharded tensor set: a Hugging Face index, with Booster's own description beside it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from booster.checkpoint_io.documents import parse_count, parse_member, parse_shape, parsing, seal
from booster.checkpoint_io.dtypes import DTYPES
from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.geometry import Box, Shape, covers_exactly
from booster.checkpoint_io.plan import FilePlan
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.stored import Source, Stored, StoredPiece, StoredTensor

MAX_SPLIT_DIMENSIONS = 6
"""Checking coverage takes time exponential in the number of dimensions along which one piece is cut."""


class Receipt(NamedTuple):
    """A file that is on the disk. The checksum of a safetensors file is its header's, which holds those of the data."""

    size: int
    checksum: str

    @classmethod
    def parse(cls, fields: Any) -> "Receipt":
        return cls(parse_count(fields["size"]), str(fields["checksum"]))


def check_size(path: Location, receipt: Receipt | None) -> None:
    compare_size(path, access.file_size(path), receipt)


def compare_size(path: Location, size: int, receipt: Receipt | None) -> None:
    if receipt is not None and size != receipt.size:
        state = "truncated" if size < receipt.size else "overlong"
        raise damaged(path, f"it is {state}: {size} bytes, where {receipt.size} were written")


def build_index(kind: str, content: dict[str, Any], files: Sequence[tuple[str, FilePlan, Receipt]]) -> bytes:
    weight_map: dict[str, str] = {}
    tensors: dict[str, dict[str, Any]] = {}
    for name, plan, _ in files:
        for entry in plan.entries:
            weight_map[entry.key] = name
            tensor = tensors.setdefault(entry.name, {"dtype": entry.dtype, "shape": entry.shape})
            if entry.key != entry.name:
                tensor.setdefault("pieces", {})[entry.key] = entry.box
    body = {
        "kind": kind,
        "files": {name: receipt._asdict() for name, _, receipt in files},
        "tensors": tensors,
        "content": content,
    }
    metadata = {"total_size": sum(plan.size for _, plan, _ in files)}
    return seal(body, beside={"metadata": metadata, "weight_map": weight_map})


def listed_files(document: dict[str, Any], path: Location) -> dict[str, Location]:
    """The files of an index, Booster's or another library's."""
    with parsing(path):
        return {name: parse_member(path.parent, name) for name in dict.fromkeys(document["weight_map"].values())}


def parse_index(
    document: dict[str, Any], body: dict[str, Any], path: Location, open_file: Callable[[Location, Receipt], Source]
) -> Stored:
    """Describe the tensors of one of Booster's indexes, without opening any of its files."""
    with parsing(path):
        receipts = {name: Receipt.parse(fields) for name, fields in body["files"].items()}
        sources = {name: open_file(parse_member(path.parent, name), receipt) for name, receipt in receipts.items()}
        weight_map = document["weight_map"]
        tensors = {}
        tilings: dict[str, tuple[Shape, tuple[Box, ...]]] = {}  # a model repeats a few of them many times
        for name, fields in body["tensors"].items():
            listed = fields.get("pieces") or {name: None}
            tiling = (fields["shape"], *listed.values())
            text = repr(tiling)
            shape, boxes = tilings.get(text) or tilings.setdefault(text, _parse_tiling(name, *tiling))
            pieces = [StoredPiece(box, sources[weight_map[key]], key) for key, box in zip(listed, boxes, strict=True)]
            tensors[name] = StoredTensor(DTYPES[fields["dtype"]], shape, pieces)
        # Loads allocate what the index describes, so it may not describe more than the files can hold.
        described = sum(prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors.values())
        if described > sum(receipt.size for receipt in receipts.values()):
            raise ValueError("it lists more tensor data than its files hold")
        kind, content = str(body["kind"]), dict(body["content"])
        return Stored(path, document["booster_checksum"], tensors, kind, content, list(sources.values()))


def _parse_tiling(name: str, sizes: object, *pieces: Any) -> tuple[Shape, tuple[Box, ...]]:
    shape = parse_shape(sizes)
    boxes = tuple(Box.whole(shape) if piece is None else Box(*map(parse_shape, piece)) for piece in pieces)
    if any(sum(map(int.__ne__, box.shape, shape)) > MAX_SPLIT_DIMENSIONS for box in boxes):
        raise ValueError(f"a piece of '{name}' is cut along over {MAX_SPLIT_DIMENSIONS} dimensions")
    if not covers_exactly(shape, boxes):
        raise ValueError(f"the pieces of '{name}' overlap or leave gaps")
    return shape, boxes
