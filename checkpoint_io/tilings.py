"""What ranks hold, in a form that does not grow with tensors times ranks.

A model's tensors are cut in only a few ways. So a rank lists each of its cuts once, ranks with the same names share one
outline, and tensors that are cut alike share one tiling.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from booster.checkpoint_io.errors import CheckpointError, name_ranks
from booster.checkpoint_io.geometry import Box, Shape, covers_exactly

Integers = NDArray[np.int64]


class Offer(NamedTuple):
    """A piece without its memory. `dtype` is the type to store it as."""

    name: str
    dtype: str
    shape: Shape
    box: Box
    still: bool = False
    """It is expected to be the same at the next save, and so goes into a file with others that are."""


Outline = tuple[tuple[str, str, Shape, bool, int], ...]
"""Each tensor's name, type, shape, whether it is still, and the number of its cut."""


class Holding(NamedTuple):
    outline: Outline
    cuts: tuple[tuple[Box, ...], ...]


def summarise(offers: Iterable[tuple[str, str, Shape, Box, bool]]) -> Holding:
    boxes: dict[tuple[str, str, Shape, bool], list[Box]] = defaultdict(list)
    for name, dtype, shape, box, still in offers:
        boxes[name, dtype, shape, still].append(box)
    cuts: dict[tuple[Shape, tuple[Box, ...]], int] = {}
    outline = tuple((*tensor, cuts.setdefault((tensor[2], tuple(own)), len(cuts))) for tensor, own in boxes.items())
    return Holding(outline, tuple(own for _, own in cuts))


class Tiling(NamedTuple):
    """Boxes that cover a tensor exactly, and the ranks that hold them."""

    corners: Integers
    """[box, offset or shape, dimension]"""
    holders: Integers
    """[replica, box]. A box with fewer holders than another repeats them."""

    def box(self, number: int) -> Box:
        return Box(*map(tuple, self.corners[number].tolist()))

    def elements(self) -> Integers:
        return np.asarray(self.corners[:, 1].prod(axis=1), np.int64)


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    still: bool
    tiling: int


class Tilings:
    """The distinct ones of a save."""

    def __init__(self) -> None:
        self.all: list[Tiling] = []
        self._numbers: dict[tuple[Shape, bytes, bytes], int] = {}

    def collect(self, holdings: Sequence[Holding]) -> list[Tensor]:
        """The tensors of one set, from each rank's holding. It is fast if equal outlines are one object."""
        alike: dict[int, list[int]] = defaultdict(list)
        for rank, holding in enumerate(holdings):
            alike[id(holding.outline)].append(rank)
        found: dict[str, tuple[str, Shape, bool, list[tuple[int, int]]]] = {}
        for key, ranks in alike.items():
            for name, dtype, shape, still, cut in holdings[ranks[0]].outline:
                first = found.get(name) or found.setdefault(name, (dtype, shape, still, []))
                if first[:2] != (dtype, shape):
                    raise CheckpointError(
                        f"Ranks disagree about '{name}': it is {first[0]} {list(first[1])} on rank "
                        f"{alike[first[3][0][0]][0]} and {dtype} {list(shape)} on rank {ranks[0]}. Every rank must "
                        "pass the same object."
                    )
                first[3].append((key, cut))
        numbers: dict[tuple[tuple[int, int], ...], int] = {}
        tensors = []
        for name, (dtype, shape, still, cuts) in found.items():
            if (signature := tuple(cuts)) not in numbers:
                held = [(rank, box) for key, cut in cuts for rank in alike[key] for box in holdings[rank].cuts[cut]]
                numbers[signature] = self._add(name, shape, held)
            tensors.append(Tensor(name, dtype, shape, still, numbers[signature]))
        return tensors

    def _add(self, name: str, shape: Shape, held: list[tuple[int, Box]]) -> int:
        holders: dict[Box, list[int]] = defaultdict(list)
        for rank, box in sorted(held):
            holders[box].append(rank)
        everyone = sorted({rank for rank, _ in held})
        if not covers_exactly(shape, tuple(holders)):
            raise CheckpointError(
                f"The pieces of '{name}' on {name_ranks(everyone)} overlap or leave gaps in its shape {list(shape)}, "
                "so nothing was saved. The plugin's layout is wrong."
            )
        holders = {box: ranks for box, ranks in holders.items() if box.numel} or {Box.whole(shape): everyone}
        rows = range(max(map(len, holders.values())))
        tiling = Tiling(
            np.array(list(holders), np.int64).reshape(len(holders), 2, len(shape)),
            np.array([[ranks[row % len(ranks)] for ranks in holders.values()] for row in rows], np.int64),
        )
        number = self._numbers.setdefault((shape, tiling.corners.tobytes(), tiling.holders.tobytes()), len(self.all))
        self.all += [tiling] * (number == len(self.all))
        return number
