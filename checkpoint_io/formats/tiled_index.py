"""Reading a tiled index, which describes each way of sharding once instead of listing every piece of every tensor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.core.geometry import Box, Shape, covers_exactly
from booster.checkpoint_io.formats.checksummed_json import parse_count, parse_shape
from booster.checkpoint_io.formats.filenames import piece_key
from booster.checkpoint_io.formats.stored import StoredPiece, StoredTensor, TensorReader

MAX_SPLIT_DIMENSIONS = 6
"""Checking coverage takes time exponential in the number of dimensions along which one piece is cut."""


def parse_tiling(name: str, sizes: object, *pieces: Any) -> tuple[Shape, tuple[Box, ...]]:
    """A piece is [offset, shape], or None for the whole tensor."""
    shape = parse_shape(sizes)
    boxes = tuple(Box.whole(shape) if piece is None else Box(*map(parse_shape, piece)) for piece in pieces)
    if any(sum(map(int.__ne__, box.shape, shape)) > MAX_SPLIT_DIMENSIONS for box in boxes):
        raise ValueError(f"a piece of '{name}' is cut along over {MAX_SPLIT_DIMENSIONS} dimensions")
    if not covers_exactly(shape, boxes):
        raise ValueError(f"the pieces of '{name}' overlap or leave gaps")
    return shape, boxes


class _Tiling:
    def __init__(self, number: int, fields: Any) -> None:
        self.shape, self.boxes = parse_tiling(f"tiling {number}", fields["shape"], *fields["pieces"])
        self._corners = np.array(self.boxes, np.int64).reshape(len(self.boxes), 2, len(self.shape))
        self.overlapping = cache(self._find)

    def _find(self, box: Box) -> list[int]:
        low, sizes = self._corners[:, 0], self._corners[:, 1]
        meets = np.maximum(low, box.offset) < np.minimum(low + sizes, np.add(box.offset, box.shape))
        return np.flatnonzero(meets.all(axis=1)).tolist()


@dataclass
class TiledPieces:
    name: str
    tiling: _Tiling
    readers: list[TensorReader]

    def piece(self, number: int) -> StoredPiece:
        box = self.tiling.boxes[number]
        return StoredPiece(box, self.readers[number], piece_key(self.name, self.tiling.shape, box))

    def __iter__(self) -> Iterator[StoredPiece]:
        return map(self.piece, range(len(self.readers)))


class TiledTensor(StoredTensor):
    pieces: TiledPieces

    def overlapping(self, box: Box) -> list[StoredPiece]:
        return list(map(self.pieces.piece, self.pieces.tiling.overlapping(box)))


class Tables:
    """An index's tilings and lists of writers. Each is checked once, however many tensors refer to it."""

    def __init__(self, body: dict[str, Any], readers: Mapping[str, TensorReader]) -> None:
        files = {(each.get("group"), each.get("writer")): readers[name] for name, each in body["files"].items()}
        self._tiling = cache(lambda number: _Tiling(number, body["tilings"][number]))
        self._readers = cache(lambda number, group: [files[group, writer] for writer in body["writers"][number]])

    def tensor(self, name: str, fields: Any) -> TiledTensor:
        tiling, writers, group = (parse_count(fields[key]) for key in ("tiling", "writers", "group"))
        pieces = TiledPieces(name, self._tiling(tiling), self._readers(writers, group))
        if len(pieces.readers) != len(pieces.tiling.boxes):
            raise ValueError(f"'{name}' has not one writer for each piece")
        return TiledTensor(DTYPES[fields["dtype"]], pieces.tiling.shape, pieces)
