"""The index of a sharded tensor set: a Hugging Face index, with Booster's own description beside it."""

from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

from booster.checkpoint_io.documents import parse_count, parse_member, parsing, seal
from booster.checkpoint_io.dtypes import DTYPES
from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.geometry import Box, Shape
from booster.checkpoint_io.plan import SetPlan
from booster.checkpoint_io.shares import piece_key
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.stored import Source, Stored, StoredPiece, StoredTensor
from booster.checkpoint_io.tiled import Tables, parse_tiling
from booster.checkpoint_io.tilings import Tiling
from booster.checkpoint_io.version import TILED_FORMAT

MAX_LISTED_PIECES = 20_000
"""An index with more refers to tilings instead."""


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


def build_index(
    kind: str, content: dict[str, Any], plan: SetPlan, tilings: Sequence[Tiling], files: Sequence[tuple[str, Receipt]]
) -> bytes:
    """`files` are the names and receipts of the plan's."""
    names = {(file.group, file.owner): name for file, (name, _) in zip(plan.files, files, strict=True)}
    counts = [1 if plan.whole else len(tilings[tensor.tiling].corners) for tensor in plan.tensors]
    tiled = sum(count for count in counts if count > 1) > MAX_LISTED_PIECES
    weight_map: dict[str, str] = {}
    tensors: dict[str, dict[str, Any]] = {}
    shapes: dict[tuple[int, Shape], int] = {}
    rows: dict[tuple[int, ...], int] = {}
    boxes = cache(lambda tiling: [tilings[tiling].box(number) for number in range(len(tilings[tiling].corners))])
    writers = cache(lambda tiling, row: tuple(tilings[tiling].holders[row].tolist()))
    row_number = cache(lambda tiling, row: rows.setdefault(writers(tiling, row), len(rows)))
    for (name, dtype, shape, _, tiling), choice, group, count in zip(
        plan.tensors, plan.choices, plan.groups, counts, strict=True
    ):
        tensors[name] = {"dtype": dtype, "shape": shape}
        if count == 1:
            weight_map[name] = names[group, choice if plan.whole else writers(tiling, choice)[0]]
        elif tiled:
            number = shapes.setdefault((tiling, shape), len(shapes))
            tensors[name] = {"dtype": dtype, "tiling": number, "writers": row_number(tiling, choice), "group": group}
        else:
            tensors[name]["pieces"] = pieces = {piece_key(name, shape, box): box for box in boxes(tiling)}
            weight_map.update(zip(pieces, (names[group, rank] for rank in writers(tiling, choice)), strict=True))
    listed: dict[str, dict[str, Any]] = {name: receipt._asdict() for name, receipt in files}
    body: dict[str, Any] = {"kind": kind, "files": listed, "tensors": tensors, "content": content}
    if tiled:
        for (group, rank), name in names.items():
            listed[name] |= {"group": group, "writer": rank}
        cut = [{"shape": shape, "pieces": boxes(tiling)} for tiling, shape in shapes]
        body |= {"format": TILED_FORMAT, "tilings": cut, "writers": list(rows)}
    metadata = {"total_size": sum(file.size for file in plan.files)}
    return seal(body, beside={"metadata": metadata, "weight_map": weight_map})


def listed_files(document: dict[str, Any], path: Location) -> dict[str, Location]:
    """The files of an index, Booster's or another library's."""
    with parsing(path):
        names = [*document["weight_map"].values(), *document.get("booster", {}).get("files", ())]
        return {name: parse_member(path.parent, name) for name in dict.fromkeys(names)}


def parse_index(
    document: dict[str, Any], body: dict[str, Any], path: Location, open_file: Callable[[Location, Receipt], Source]
) -> Stored:
    """Describe the tensors of one of Booster's indexes, without opening any of its files."""
    with parsing(path):
        receipts = {name: Receipt.parse(fields) for name, fields in body["files"].items()}
        sources = {name: open_file(parse_member(path.parent, name), receipt) for name, receipt in receipts.items()}
        weight_map = document["weight_map"]
        tensors: dict[str, StoredTensor] = {}
        tables = Tables(body, sources)
        tilings: dict[str, tuple[Shape, tuple[Box, ...]]] = {}  # a model repeats a few of them many times
        for name, fields in body["tensors"].items():
            if "tiling" in fields:
                tensors[name] = tables.tensor(name, fields)
                continue
            listed = fields.get("pieces") or {name: None}
            tiling = (fields["shape"], *listed.values())
            text = repr(tiling)
            shape, boxes = tilings.get(text) or tilings.setdefault(text, parse_tiling(name, *tiling))
            pieces = [StoredPiece(box, sources[weight_map[key]], key) for key, box in zip(listed, boxes, strict=True)]
            tensors[name] = StoredTensor(DTYPES[fields["dtype"]], shape, pieces)
        # Loads allocate what the index describes, so it may not describe more than the files can hold.
        described = sum(prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors.values())
        if described > sum(receipt.size for receipt in receipts.values()):
            raise ValueError("it lists more tensor data than its files hold")
        kind, content = str(body["kind"]), dict(body["content"])
        return Stored(path, document["booster_checksum"], tensors, kind, content, list(sources.values()))
