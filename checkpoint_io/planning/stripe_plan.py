"""One rank's part in writing files that are divided into stripes.

Each stripe gets a `FilePlan` of its own, whose owner is the stripe's writer. So the exchange of pieces treats stripes
and whole files alike.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.core.geometry import Box
from booster.checkpoint_io.planning.global_plan import GlobalPlan, PlannedFile, nbytes, planned_files
from booster.checkpoint_io.planning.rank_plan import FileEntry, FileKey, FilePlan, RankPlan
from booster.checkpoint_io.planning.stripes import Stripes

_FIRST, _WRAPPED, _LAST = range(3)
"""A writer goes from its own files through those of the higher ranks, wraps around, and ends with its local files."""


class StripePlan(NamedTuple):
    bodies: RankPlan
    """The files that are not divided, and all stripes but the heads."""
    heads: RankPlan
    """These are written afterwards, when the checksums for the headers are known."""


def make_stripe_plan(
    plan: GlobalPlan, rank_plan: RankPlan, divided: Mapping[FileKey, Stripes], skipped: Collection[FileKey] = ()
) -> StripePlan:
    rank, builder = rank_plan.rank, _StripeBuilder(plan, rank_plan.rank)
    known = {file.key: file for file in (*rank_plan.files_to_write, *rank_plan.files_to_send)}
    bodies, heads, visits = _Turns(rank, plan.chunk_bytes), _Turns(rank, plan.chunk_bytes), []
    for file in planned_files(plan):
        if file.key in divided:
            parts, (bounds, writers) = builder.parts(file, divided[file.key]), divided[file.key]
            for number, (writer, size) in enumerate(zip(writers.tolist(), np.diff(bounds).tolist(), strict=True)):
                if number == 0:
                    heads.add(writer, size, parts.get(number))
                else:
                    order = (_WRAPPED if file.spec.owner < writer else _FIRST, file.spec.owner)
                    visits.append((order, writer, size, parts.get(number)))
        elif file.key not in skipped:
            order = (_LAST if file.spec.first_turn is None else _FIRST, 0)
            visits.append((order, file.spec.owner, file.spec.size, known.get(file.key)))
    # Each writer starts at its own files, as some file systems let only one at a time into a file. Files to which
    # nobody sends go last, and keep the disk busy while others finish.
    for _, writer, size, part in sorted(visits, key=lambda visit: visit[0]):
        bodies.add(writer, size, part)
    return StripePlan(bodies.rank_plan, heads.rank_plan)


class _Turns:
    """Numbers each writer's chunks in the order in which it writes them, and keeps the parts that concern one rank."""

    def __init__(self, rank: int, chunk_bytes: int) -> None:
        self.rank_plan, self._chunk_bytes = RankPlan(rank, [], []), chunk_bytes
        self._next: Counter[int] = Counter()

    def add(self, writer: int, size: int, part: FilePlan | None) -> None:
        if part is not None:
            is_own = writer == self.rank_plan.rank
            files = self.rank_plan.files_to_write if is_own else self.rank_plan.files_to_send
            files.append(replace(part, first_turn=self._next[writer]))
        self._next[writer] += -(-size // self._chunk_bytes)


class _StripeBuilder:
    def __init__(self, plan: GlobalPlan, rank: int) -> None:
        self._rank, self._chunk_bytes = rank, plan.chunk_bytes
        self._box = cache(lambda tiling, number: plan.tilings[tiling].box(number))
        self._spans = cache(lambda tiling, shape: plan.tilings[tiling].spans(shape))
        self._sources = cache(lambda tiling, owner: plan.tilings[tiling].sources(owner))

    def parts(self, file: PlannedFile, stripes: Stripes) -> dict[int, FilePlan]:
        """The stripes that this rank writes or has pieces of, by their numbers."""
        is_own = stripes.writers == self._rank
        own: list[int] = np.flatnonzero(is_own).tolist()
        entries: dict[int, list[FileEntry]] = defaultdict(list, {number: [] for number in own})
        own_before = np.concatenate([[0], np.cumsum(is_own)])
        for tensor, start in file.tensors:
            if not nbytes(tensor):
                continue
            name, dtype, shape, _, tiling = tensor
            lows, highs = start + self._spans(tiling, shape) * DTYPES[dtype].itemsize
            firsts, stops = np.searchsorted(stripes.bounds, lows, "right") - 1, np.searchsorted(stripes.bounds, highs)
            sources = self._sources(tiling, file.spec.owner)
            supplies: dict[int, list[tuple[int, Box]]] = defaultdict(list)
            for piece in np.flatnonzero((sources == self._rank) | (own_before[stops] > own_before[firsts])).tolist():
                for number in range(firsts[piece], stops[piece]):
                    if is_own[number] or sources[piece] == self._rank:
                        supplies[number].append((int(sources[piece]), self._box(tiling, piece)))
            for number, pieces in supplies.items():
                position = start - int(stripes.bounds[number])
                entries[number].append(FileEntry(name, name, dtype, shape, Box.whole(shape), position, tuple(pieces)))
        return {number: self._part(file, stripes, number, each) for number, each in entries.items()}

    def _part(self, file: PlannedFile, stripes: Stripes, number: int, entries: list[FileEntry]) -> FilePlan:
        start, stop = stripes.bounds[number : number + 2].tolist()
        writer = int(stripes.writers[number])
        return FilePlan(*file.key, writer, entries, stop - start, file.spec.frozen, 0, self._chunk_bytes, start)
