"""The index of a sharded tensor set: a Hugging Face index, with Booster's own description beside it."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.core.geometry import Box, Shape
from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.formats.checksummed_json import parse_count, parse_member, parsing
from booster.checkpoint_io.formats.stored import StoredPiece, StoredTensor, StoredTensorSet, TensorReader
from booster.checkpoint_io.formats.tiled_index import Tables, parse_tiling
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location


class FileInfo(NamedTuple):
    """A written file. For safetensors, the checksum is that of the header, which holds the checksums of the data."""

    size: int
    checksum: str

    @classmethod
    def parse(cls, fields: Any) -> "FileInfo":
        return cls(parse_count(fields["size"]), str(fields["checksum"]))


def check_size(path: Location, info: FileInfo | None) -> None:
    compare_size(path, fs.file_size(path), info)


def compare_size(path: Location, size: int, info: FileInfo | None) -> None:
    if info is not None and size != info.size:
        state = "truncated" if size < info.size else "overlong"
        raise damaged(path, f"it is {state}: {size} bytes, where {info.size} were written")


def listed_files(document: dict[str, Any], path: Location) -> dict[str, Location]:
    """The files of an index, Booster's or another library's."""
    with parsing(path):
        names = [*document["weight_map"].values(), *document.get("booster", {}).get("files", ())]
        return {name: parse_member(path.parent, name) for name in dict.fromkeys(names)}


def parse_index(
    document: dict[str, Any],
    body: dict[str, Any],
    path: Location,
    open_file: Callable[[Location, FileInfo], TensorReader],
) -> StoredTensorSet:
    """Describe the tensors of one of Booster's indexes, without opening any of its files."""
    with parsing(path):
        infos = {name: FileInfo.parse(fields) for name, fields in body["files"].items()}
        readers = {name: open_file(parse_member(path.parent, name), info) for name, info in infos.items()}
        weight_map = document["weight_map"]
        tensors: dict[str, StoredTensor] = {}
        tables = Tables(body, readers)
        tilings: dict[str, tuple[Shape, tuple[Box, ...]]] = {}  # A model repeats a few of them many times.
        for name, fields in body["tensors"].items():
            if "tiling" in fields:
                tensors[name] = tables.tensor(name, fields)
                continue
            listed = fields.get("pieces") or {name: None}
            tiling = (fields["shape"], *listed.values())
            text = repr(tiling)
            shape, boxes = tilings.get(text) or tilings.setdefault(text, parse_tiling(name, *tiling))
            pieces = [StoredPiece(box, readers[weight_map[key]], key) for key, box in zip(listed, boxes, strict=True)]
            tensors[name] = StoredTensor(DTYPES[fields["dtype"]], shape, pieces)
        # Loads allocate what the index describes, so it may not describe more than the files can hold.
        described = sum(prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors.values())
        if described > sum(info.size for info in infos.values()):
            raise ValueError("it lists more tensor data than its files hold")
        kind, content = str(body["kind"]), dict(body["content"])
        return StoredTensorSet(path, document["booster_checksum"], tensors, kind, content, list(readers.values()))
