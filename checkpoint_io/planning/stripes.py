"""Dividing files of whole weights into stripes, so that several ranks can write each.

A stripe is a range of a file's data that one rank assembles, hashes and writes. A large, contiguous piece is written by
the rank that holds it, so that only its edges travel. The rest goes to the ranks that have the least to write.

Every rank derives the same stripes from the global plan, so no list of them is sent.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.planning.global_plan import GlobalPlan, PlannedFile, nbytes, planned_files
from booster.checkpoint_io.planning.rank_plan import FileKey
from booster.checkpoint_io.planning.tilings import Integers

MIN_STRIPE_BYTES = 1 << 20
"""Disks take many small writes slowly."""

_FREE = -1


class Grid(NamedTuple):
    """Where a file's data may be cut: after `head` bytes, and then after each `unit`."""

    head: int
    unit: int


class Stripes(NamedTuple):
    """A file's stripes. The first is its head, which may be empty, and which the owner writes with the header."""

    bounds: Integers
    """Where each starts in the file's data, and then where the last ends."""
    writers: Integers


class _Units:
    """The units of one file after its head, each with its writer."""

    def __init__(self, file: PlannedFile, grid: Grid) -> None:
        self.owner, self.unit = file.spec.owner, grid.unit
        self.cuts = np.append(np.arange(grid.head, file.spec.size, grid.unit), file.spec.size)
        self.writers = np.full(len(self.cuts) - 1, _FREE)

    def nbytes(self, first: int, stop: int) -> int:
        return int(self.cuts[stop] - self.cuts[first])

    def free_runs(self) -> Iterator[tuple[int, int]]:
        edges = np.flatnonzero(np.diff(self.writers == _FREE, prepend=False, append=False)).tolist()
        return zip(edges[::2], edges[1::2], strict=True)

    def give(self, first: int, stop: int, rank: int, room: Integers) -> int:
        """Give a rank as much of a run of units as it has room for. Returns the first unit that is left."""
        end = min(stop, first + max(1, round(max(room[rank], MIN_STRIPE_BYTES) / self.unit)))
        if self.nbytes(end, stop) < MIN_STRIPE_BYTES:
            end = stop
        self.writers[first:end] = rank
        room[rank] -= self.nbytes(first, end)
        return end

    def stripes(self) -> Stripes:
        firsts = np.flatnonzero(np.diff(self.writers, prepend=_FREE))
        bounds = np.concatenate([[0], self.cuts[firsts], self.cuts[-1:]])
        return Stripes(bounds, np.concatenate([[self.owner], self.writers[firsts]]))


def divide_files(
    plan: GlobalPlan, grids: Mapping[FileKey, Grid], places: Sequence[int], skipped: Collection[FileKey] = ()
) -> dict[FileKey, Stripes]:
    """Divide the files that have a grid. Only ranks with the same place as a file's owner may write into it.

    The `skipped` files are not written in this save, and so count towards no rank's load.
    """
    place_of, loads = np.array(places), np.zeros(len(places), np.int64)
    divided: dict[FileKey, _Units] = {}
    for file in planned_files(plan):
        if file.key in grids:
            divided[file.key] = units = _Units(file, grids[file.key])
            _give_to_holders(plan, file, units, place_of)
            given = units.writers != _FREE
            np.add.at(loads, units.writers[given], np.diff(units.cuts)[given])
            loads[units.owner] += units.cuts[0]
        elif file.key not in skipped:
            loads[file.spec.owner] += file.spec.size
    by_place: dict[int, list[_Units]] = defaultdict(list)
    for units in divided.values():
        by_place[places[units.owner]].append(units)
    for place, files in by_place.items():
        _give_to_least_busy(files, np.flatnonzero(place_of == place), loads)
    return {key: units.stripes() for key, units in divided.items()}


def _give_to_holders(plan: GlobalPlan, file: PlannedFile, units: _Units, place_of: Integers) -> None:
    """A unit whose middle lies in a large, contiguous piece goes to that piece's rank, if that may write."""
    middles, smallest = (units.cuts[:-1] + units.cuts[1:]) // 2, max(MIN_STRIPE_BYTES, units.unit // 2)
    for tensor, start in file.tensors:
        if nbytes(tensor) < smallest:
            continue
        tiling, itemsize = plan.tilings[tensor.tiling], DTYPES[tensor.dtype].itemsize
        (lows, highs), sources = start + tiling.spans(tensor.shape) * itemsize, tiling.sources(units.owner)
        sizes = tiling.elements() * itemsize
        chosen = np.flatnonzero((highs - lows == sizes) & (sizes >= smallest))
        chosen = chosen[place_of[sources[chosen]] == place_of[units.owner]]
        firsts, stops = np.searchsorted(middles, [lows[chosen], highs[chosen]]).tolist()
        for first, stop, rank in zip(firsts, stops, sources[chosen].tolist(), strict=True):
            units.writers[first:stop] = rank
    for first, stop in units.free_runs():
        if first > 0 and units.nbytes(first, stop) < MIN_STRIPE_BYTES:
            units.writers[first:stop] = units.writers[first - 1]


def _give_to_least_busy(files: list[_Units], ranks: Integers, loads: Integers) -> None:
    """Share out the free units among these ranks, up to an even load. Owners keep what they have room for."""
    runs = [(units, first, stop) for units in files for first, stop in units.free_runs()]
    free_bytes = sum(units.nbytes(first, stop) for units, first, stop in runs)
    # This is the load that the ranks below it reach if they share the free bytes.
    level = ((np.cumsum(np.sort(loads[ranks])) + free_bytes) // np.arange(1, len(ranks) + 1)).min()
    room = level - loads
    left = [
        (units, units.give(first, stop, units.owner, room) if room[units.owner] > 0 else first, stop)
        for units, first, stop in runs
    ]
    roomiest = [(-room[rank], rank) for rank in ranks.tolist()]
    heapq.heapify(roomiest)
    for units, first, stop in left:
        while first < stop:
            rank = roomiest[0][1]
            first = units.give(first, stop, rank, room)
            heapq.heapreplace(roomiest, (-room[rank], rank))
