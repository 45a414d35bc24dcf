"""Local plans: which pieces each rank holds, in a form that does not grow with tensors times ranks.

A model's tensors are sharded in only a few ways. So a rank lists each distinct set of boxes once, ranks with the same
tensors share one list of specs, and tensors that are sharded alike share one tiling.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from booster.checkpoint_io.core.geometry import Box, Shape, covers_exactly
from booster.checkpoint_io.errors import CheckpointError, name_ranks

Integers = NDArray[np.int64]


class WriteItem(NamedTuple):
    """A piece without its memory. `dtype` is the type to store it as."""

    name: str
    dtype: str
    shape: Shape
    box: Box
    frozen: bool = False
    """It is expected to be unchanged at the next save. Such tensors get files of their own, which can be reused."""


TensorSpecs = tuple[tuple[str, str, Shape, bool, int], ...]
"""Each tensor's name, type, shape, whether it is frozen, and its index in `box_sets`."""


class LocalPlan(NamedTuple):
    specs: TensorSpecs
    box_sets: tuple[tuple[Box, ...], ...]


def make_local_plan(items: Iterable[WriteItem]) -> LocalPlan:
    boxes: dict[tuple[str, str, Shape, bool], list[Box]] = defaultdict(list)
    for name, dtype, shape, box, frozen in items:
        boxes[name, dtype, shape, frozen].append(box)
    box_sets: dict[tuple[Shape, tuple[Box, ...]], int] = {}
    specs = tuple(
        (*tensor, box_sets.setdefault((tensor[2], tuple(own)), len(box_sets))) for tensor, own in boxes.items()
    )
    return LocalPlan(specs, tuple(own for _, own in box_sets))


class Tiling(NamedTuple):
    """Boxes that cover a tensor exactly, and the ranks that hold them."""

    corners: Integers
    """The boxes, indexed by box, then 0 for its offset or 1 for its shape, then dimension."""
    holders: Integers
    """The ranks, indexed by replica and then box. A box with fewer replicas than another repeats its ranks."""

    def box(self, number: int) -> Box:
        return Box(*map(tuple, self.corners[number].tolist()))

    def row_of(self, rank: int) -> int:
        """The first replica of which this rank holds a part."""
        return int((self.holders == rank).any(axis=1).argmax())

    def sources(self, owner: int) -> Integers:
        """Which rank supplies each box of a tensor that is stored whole: its owner, or a rank of the same replica."""
        return np.where((self.holders == owner).any(axis=0), owner, self.holders[self.row_of(owner)])

    def spans(self, shape: Shape) -> Integers:
        """`Box.span` of all boxes in a tensor of this shape: a row of the starts, and a row of the ends."""
        strides = np.array([prod(shape[dim + 1 :]) for dim in range(len(shape))], np.int64)
        offsets, sizes = self.corners[:, 0], self.corners[:, 1]
        return np.stack([offsets @ strides, (offsets + sizes - 1) @ strides + 1])

    def elements(self) -> Integers:
        return np.asarray(self.corners[:, 1].prod(axis=1), np.int64)


class PlannedTensor(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    frozen: bool
    tiling: int


class Tilings:
    """The distinct tilings of one save."""

    def __init__(self) -> None:
        self.all: list[Tiling] = []
        self._numbers: dict[tuple[Shape, bytes, bytes], int] = {}

    def collect(self, local_plans: Sequence[LocalPlan]) -> list[PlannedTensor]:
        """Combine all ranks' local plans for one tensor set. It is fast if equal specs are the same object."""
        alike: dict[int, list[int]] = defaultdict(list)
        for rank, local_plan in enumerate(local_plans):
            alike[id(local_plan.specs)].append(rank)
        found: dict[str, tuple[str, Shape, bool, list[tuple[int, int]]]] = {}
        for key, ranks in alike.items():
            for name, dtype, shape, frozen, box_set in local_plans[ranks[0]].specs:
                first = found.get(name) or found.setdefault(name, (dtype, shape, frozen, []))
                if first[:2] != (dtype, shape):
                    raise CheckpointError(
                        f"Ranks disagree about '{name}': it is {first[0]} {list(first[1])} on rank "
                        f"{alike[first[3][0][0]][0]} and {dtype} {list(shape)} on rank {ranks[0]}. Every rank must "
                        "pass the same object."
                    )
                first[3].append((key, box_set))
        numbers: dict[tuple[tuple[int, int], ...], int] = {}
        tensors = []
        for name, (dtype, shape, frozen, box_sets) in found.items():
            if (signature := tuple(box_sets)) not in numbers:
                held = [
                    (rank, box)
                    for key, box_set in box_sets
                    for rank in alike[key]
                    for box in local_plans[rank].box_sets[box_set]
                ]
                numbers[signature] = self._add(name, shape, held)
            tensors.append(PlannedTensor(name, dtype, shape, frozen, numbers[signature]))
        return tensors

    def _add(self, name: str, shape: Shape, held: list[tuple[int, Box]]) -> int:
        holders: dict[Box, list[int]] = defaultdict(list)
        for rank, box in sorted(held):
            holders[box].append(rank)
        everyone = sorted({rank for rank, _ in held})
        if not covers_exactly(shape, tuple(holders)):
            raise CheckpointError(
                f"The pieces of '{name}' on {name_ranks(everyone)} overlap or leave gaps in its shape {list(shape)}, "
                "so nothing was saved. Every rank that holds a part must take part in the save. If all do, the "
                "plugin's layout is wrong."
            )
        holders = {box: ranks for box, ranks in holders.items() if box.numel} or {Box.whole(shape): everyone}
        rows = range(max(map(len, holders.values())))
        tiling = Tiling(
            np.array(list(holders), np.int64).reshape(len(holders), 2, len(shape)),
            np.array([[ranks[row % len(ranks)] for ranks in holders.values()] for row in rows], np.int64),
        )
        number = self._numbers.setdefault((shape, tiling.corners.tobytes(), tiling.holders.tobytes()), len(self.all))
        if number == len(self.all):
            self.all.append(tiling)
        return number
