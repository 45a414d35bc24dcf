"""Building the index of a sharded tensor set from its plan and its written files."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from booster.checkpoint_io.core.geometry import Shape
from booster.checkpoint_io.formats.checksummed_json import dump_document
from booster.checkpoint_io.formats.filenames import piece_key
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.planning.global_plan import SetPlan
from booster.checkpoint_io.planning.tilings import Tiling
from booster.checkpoint_io.version import TILED_FORMAT

MAX_LISTED_PIECES = 20_000
"""An index with more pieces than this describes them by their tilings, instead of listing each."""


def build_index(
    kind: str, content: dict[str, Any], plan: SetPlan, tilings: Sequence[Tiling], files: Sequence[tuple[str, FileInfo]]
) -> bytes:
    """`files` has the name and checksum of each of the plan's files, in order."""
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
    listed: dict[str, dict[str, Any]] = {name: info._asdict() for name, info in files}
    body: dict[str, Any] = {"kind": kind, "files": listed, "tensors": tensors, "content": content}
    if tiled:
        for (group, rank), name in names.items():
            listed[name] |= {"group": group, "writer": rank}
        cut = [{"shape": shape, "pieces": boxes(tiling)} for tiling, shape in shapes]
        body |= {"format": TILED_FORMAT, "tilings": cut, "writers": list(rows)}
    metadata = {"total_size": sum(file.size for file in plan.files)}
    return dump_document(body, beside={"metadata": metadata, "weight_map": weight_map})
