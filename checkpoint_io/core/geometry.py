"""Boxes of tensors: pure functions on which all sharding and resharding rests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular region of a tensor, in the tensor's coordinates."""

    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        return cls((0,) * len(shape), shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def intersect(self, other: Box) -> Box | None:
        """The elements in both boxes, or None if there are none."""
        if self == other:
            return self if all(self.shape) else None
        offset, shape = [], []
        for a, m, b, n in zip(*self, *other, strict=True):
            low, high = max(a, b), min(a + m, b + n)
            if low >= high:
                return None
            offset.append(low)
            shape.append(high - low)
        return Box(tuple(offset), tuple(shape))

    def slices(self, outer: Box) -> tuple[slice, ...]:
        """The index that selects this box from a tensor that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(*self, outer.offset, strict=True))

    def span(self, outer: Box) -> tuple[int, int]:
        """The shortest range of `outer`'s row-major elements that contains this (non-empty) box."""
        if self == outer:
            return 0, self.numel
        first = last = 0
        for a, m, b, n in zip(*self, *outer, strict=True):
            first = first * n + a - b
            last = last * n + a - b + m - 1
        return first, last + 1


def range_boxes(outer: Box, start: int, stop: int) -> list[Box]:
    """Row-major elements `start` to `stop` of a box, as at most 2n-1 contiguous boxes, in order."""
    if start >= stop:
        return []
    if stop - start == outer.numel:
        return [outer]
    if len(outer.shape) == 1:
        return [Box((outer.offset[0] + start,), (stop - start,))]
    origin, row = outer.offset[0], Box(outer.offset[1:], outer.shape[1:])
    size = row.numel

    def within_row(index: int, low: int, high: int) -> list[Box]:
        return [Box((origin + index, *box.offset), (1, *box.shape)) for box in range_boxes(row, low, high)]

    first, last = -(-start // size), stop // size  # These rows lie fully within the range.
    if first > last:
        return within_row(last, start % size, stop % size)
    head = within_row(first - 1, start % size, size) if start % size else []
    body = [Box((origin + first, *row.offset), (last - first, *row.shape))] if first < last else []
    return head + body + within_row(last, 0, stop % size)


@lru_cache(maxsize=1024)
def chunk_box(shape: Shape, dims: tuple[int | None, ...], counts: Shape, indices: Shape) -> Box:
    """What is left of a tensor after taking, along each of `dims` in turn, one part of `torch.chunk`."""
    offset, sizes = [0] * len(shape), list(shape)
    for dim, count, index in zip(dims, counts, indices, strict=True):
        if dim is not None:
            chunk = -(-sizes[dim] // count)
            start = min(chunk * index, sizes[dim])
            offset[dim] += start
            sizes[dim] = min(chunk, sizes[dim] - start)
    return Box(tuple(offset), tuple(sizes))


class Cut(NamedTuple):
    """Chunk a dimension into `blocks`, chunk each of those into `parts`, and keep one `part` of each."""

    dim: int
    blocks: int
    parts: int
    part: int


@lru_cache(maxsize=1024)
def strided_boxes(shape: Shape, cuts: tuple[Cut, ...]) -> tuple[Shape, list[tuple[Box, Box]]]:
    """The shape that the cuts leave of a tensor, and the boxes in it: where each lay in the tensor, and lies now."""
    kept = [[range(size)] for size in shape]
    for dim, blocks, parts, part in cuts:
        kept[dim] = [run for block in range(blocks) for run in _chunk(_chunk(kept[dim], blocks, block), parts, part)]
    placed = [zip(runs, accumulate(map(len, runs), initial=0), strict=False) for runs in kept]
    boxes = []
    for corner in product(*placed):
        size = tuple(len(run) for run, _ in corner)
        boxes.append((Box(tuple(run.start for run, _ in corner), size), Box(tuple(at for _, at in corner), size)))
    return tuple(sum(map(len, runs)) for runs in kept), boxes


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """One part of `torch.chunk` of the indices in these runs."""
    size, chunk = -(-sum(map(len, runs)) // count), []
    start, stop = size * index, size * (index + 1)
    for run in runs:
        chunk.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return list(filter(None, chunk))


@lru_cache(maxsize=64)  # A model repeats a few shapes many times.
def covers_exactly(shape: Shape, boxes: tuple[Box, ...]) -> bool:
    """Whether the boxes hold each element of the tensor once, and nothing outside it.

    By inclusion-exclusion, a box is a signed sum over its corners. In an exact tiling, all but the origin cancel. This
    takes linear time in the number of boxes, where comparing them in pairs would take quadratic time.
    """
    corners: Counter[Shape] = Counter()
    for box in boxes:
        if len(box.offset) != len(shape) or len(box.shape) != len(shape):
            return False
        if any(a < 0 or n < 0 or a + n > size for a, n, size in zip(*box, shape, strict=True)):
            return False
        if box.numel:
            edges = [
                ((a, 1),) if a + n == size else ((a, 1), (a + n, -1)) for a, n, size in zip(*box, shape, strict=True)
            ]
            for corner in product(*edges):
                corners[tuple(at for at, _ in corner)] += prod(sign for _, sign in corner)
    left = {corner: count for corner, count in corners.items() if count}
    return left == ({(0,) * len(shape): 1} if prod(shape) else {})


class ChunkSlice(NamedTuple):
    """The elements `part` of a contiguous `slab` that lies at byte `position` of a chunk."""

    position: int
    slab: Box
    part: Box


def chunk_slices(
    start: int, itemsize: int, stored: Box, wanted: Box, chunk: int, size: int | None = None
) -> Iterator[tuple[int, ChunkSlice]]:
    """Where `wanted` lies in a byte stream that is divided into chunks, as (chunk number, slice) pairs.

    The stream holds `stored`, row-major, from byte `start`. Both `start` and `chunk` are multiples of `itemsize`.
    With a `size`, only the stream's bytes from 0 to there count, and `start` may be negative.
    """
    overlap = wanted.intersect(stored)
    if overlap is None:
        return
    first, stop = overlap.span(stored)
    if size is not None:
        first, stop = max(first, -start // itemsize), min(stop, (size - start) // itemsize)
    while first < stop:
        number, position = divmod(start + first * itemsize, chunk)
        end = min(stop, first + (chunk - position) // itemsize)
        for slab in range_boxes(stored, first, end):
            part = slab.intersect(overlap)
            if part is not None:
                yield number, ChunkSlice(position, slab, part)
            position += slab.numel * itemsize
        first = end
