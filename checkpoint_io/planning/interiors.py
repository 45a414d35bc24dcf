"""The parts of a file that a rank can write by itself: the whole blocks within its large, contiguous pieces.

A block has one checksum and suits direct I/O. The edges, which share blocks with other pieces, go to the file's owner.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from booster.checkpoint_io.core.geometry import Box, ChunkSlice
from booster.checkpoint_io.planning.fragments import Fragment, fragments_of
from booster.checkpoint_io.planning.rank_plan import FilePlan

MIN_PIECE_BYTES = 1 << 20
"""Smaller pieces are sent, since disks take many small writes slowly."""

Range = tuple[int, int]
"""The start and the end of some bytes within a chunk."""


class Division(NamedTuple):
    edges: dict[int, dict[int, list[Fragment]]]
    """What the owner assembles, by chunk and then by the rank that supplies it."""
    interiors: dict[int, list[Fragment]]
    """What the other writers write, by chunk."""


def _is_large(fragment: Fragment) -> bool:
    return fragment.flat and fragment.piece[2].numel * fragment.dtype.itemsize >= MIN_PIECE_BYTES


def possible_writers(plan: FilePlan) -> set[int]:
    """The ranks that would otherwise send large pieces to the file's owner."""
    supplies = (supply for sources in fragments_of(plan).values() for supply in sources.items())
    return {rank for rank, fragments in supplies if rank != plan.owner and any(map(_is_large, fragments))}


def divide(plan: FilePlan, writers: Collection[int], block: int) -> Division:
    """Each fragment is divided by itself, so a writer that knows only its own gets the same parts as the owner."""
    division = Division(defaultdict(dict), defaultdict(list))
    for number, sources in fragments_of(plan).items():
        for rank, fragments in sources.items():
            if rank not in writers:
                division.edges[number][rank] = fragments
                continue
            for fragment in fragments:
                edges, interior = _cut(fragment, block)
                if edges:
                    division.edges[number].setdefault(rank, []).extend(edges)
                if interior is not None:
                    division.interiors[number].append(interior)
    return Division(dict(division.edges), dict(division.interiors))


def _cut(fragment: Fragment, block: int) -> tuple[list[Fragment], Fragment | None]:
    start, stop = range_of(fragment)
    first, last = -(-start // block) * block, stop // block * block
    if not _is_large(fragment) or first >= last:
        return [fragment], None
    edges = [_narrow(fragment, *each) for each in ((start, first), (last, stop)) if each[0] < each[1]]
    return edges, _narrow(fragment, first, last)


def _narrow(fragment: Fragment, start: int, stop: int) -> Fragment:
    position, _, part = fragment.chunk_slice
    itemsize = fragment.dtype.itemsize
    box = Box((part.offset[0] + (start - position) // itemsize,), ((stop - start) // itemsize,))
    return fragment._replace(chunk_slice=ChunkSlice(start, box, box))


def range_of(fragment: Fragment) -> Range:
    """Where a flat fragment lies in its chunk."""
    position, _, part = fragment.chunk_slice
    return position, position + part.numel * fragment.dtype.itemsize


def ranges_between(interiors: list[Fragment], length: int) -> list[Range]:
    """What is left for the owner of a chunk of this length."""
    bounds = [0, *(bound for each in sorted(map(range_of, interiors)) for bound in each), length]
    return [(start, stop) for start, stop in zip(bounds[::2], bounds[1::2], strict=True) if start < stop]
