"""One rank's part of a plan: the files that it writes, and what it sends to those of others."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.core.geometry import Box, Shape
from booster.checkpoint_io.formats.filenames import piece_key
from booster.checkpoint_io.planning.global_plan import GlobalPlan, SetPlan, group_members, nbytes
from booster.checkpoint_io.storage.direct_io import ALIGNMENT

T = TypeVar("T")

PieceKey = tuple[int, str, Box]
"""A piece's set, name and box."""
FileKey = tuple[int, int]
"""A file's set, and its place among that set's files."""


class FileEntry(NamedTuple):
    """One tensor of a safetensors file: `box` of the tensor `name`, from byte `start` of the file's data."""

    key: str
    name: str
    dtype: str
    shape: Shape
    box: Box
    start: int
    sources: tuple[tuple[int, Box], ...]
    """The ranks that supply it, each with its piece."""

    @property
    def nbytes(self) -> int:
        return self.box.numel * DTYPES[self.dtype].itemsize


@dataclass(eq=False)
class FilePlan:
    """A file, or a stripe of one. The entries of a stripe count from its start, and may reach beyond its ends."""

    set_index: int
    number: int
    owner: int
    entries: list[FileEntry]
    size: int
    """Bytes of tensor data."""
    frozen: bool
    first_turn: int
    chunk_bytes: int = CHUNK_BYTES
    origin: int = 0
    """Where a stripe starts in its file's data."""
    _derived: dict[object, Any] = field(default_factory=dict)

    def derive(self, function: "Callable[[FilePlan], T]") -> T:
        """Call a function of this plan, and cache the result for later saves that reuse the plan."""
        if function not in self._derived:
            self._derived[function] = function(self)
        result: T = self._derived[function]
        return result

    @property
    def key(self) -> FileKey:
        return self.set_index, self.number

    @property
    def chunks(self) -> int:
        return -(-self.size // self.chunk_bytes)

    def length_of(self, chunk: int) -> int:
        return min(self.chunk_bytes, self.size - chunk * self.chunk_bytes)

    def supplied_by(self, rank: int) -> list[PieceKey]:
        return [
            (self.set_index, each.name, box) for each in self.entries for source, box in each.sources if source == rank
        ]


@dataclass(eq=False)
class RankPlan:
    rank: int
    files_to_write: list[FilePlan]
    files_to_send: list[FilePlan]
    """The files of other ranks, reduced to what this rank must send."""

    @cached_property
    def needed(self) -> dict[PieceKey, int]:
        """The pieces that this rank supplies, each with where it starts in the data of its file."""
        return {
            (file.set_index, entry.name, box): entry.start + box.span(entry.box)[0] * DTYPES[entry.dtype].itemsize
            for file in (*self.files_to_write, *self.files_to_send)
            for entry in file.entries
            for source, box in entry.sources
            if source == self.rank
        }


def make_rank_plan(plan: GlobalPlan, rank: int) -> RankPlan:
    builder, rank_plan = _EntryBuilder(plan, rank), RankPlan(rank, [], [])
    exchanged = (file for each in plan.sets for file in each.files if file.owner == rank)
    turn = sum(-(-file.size // plan.chunk_bytes) for file in exchanged if file.first_turn is not None)
    for set_index, each in enumerate(plan.sets):
        members = group_members(each)
        for number, (owner, group, size, frozen, first_turn) in enumerate(each.files):
            if owner != rank and first_turn is None:
                continue
            entries = (
                builder.wholes(each, members[group], owner) if each.whole else builder.pieces(each, members[group])
            )
            own_turn = turn if first_turn is None else first_turn
            file = FilePlan(set_index, number, owner, entries, size, frozen, own_turn, plan.chunk_bytes)
            if first_turn is None:
                turn += file.chunks
            if owner == rank or entries:
                (rank_plan.files_to_write if owner == rank else rank_plan.files_to_send).append(file)
    return rank_plan


class _EntryBuilder:
    def __init__(self, plan: GlobalPlan, rank: int) -> None:
        self._tilings, self._rank = plan.tilings, rank
        self._box = cache(lambda tiling, number: plan.tilings[tiling].box(number))
        self._holders = cache(lambda tiling, number: frozenset(plan.tilings[tiling].holders[:, number].tolist()))
        self._in_row = cache(lambda tiling, row: np.flatnonzero(plan.tilings[tiling].holders[row] == rank).tolist())
        self._row_of = cache(lambda tiling, owner: plan.tilings[tiling].row_of(owner))
        self._gathered = cache(self._find_sources)

    def _find_sources(self, tiling: int) -> tuple[tuple[int, Box], ...]:
        ranks = self._tilings[tiling].sources(self._rank).tolist()
        return tuple((rank, self._box(tiling, number)) for number, rank in enumerate(ranks))

    def wholes(self, plan: SetPlan, numbers: list[int], owner: int) -> list[FileEntry]:
        entries, start = [], 0
        for number in numbers:
            name, dtype, shape, _, tiling = tensor = plan.tensors[number]
            row = self._row_of(tiling, owner)  # Owners are balanced, so the replicas that they are part of are too.
            if owner == self._rank:
                sources = self._gathered(tiling)
            else:
                lacking = (each for each in self._in_row(tiling, row) if owner not in self._holders(tiling, each))
                sources = tuple((self._rank, self._box(tiling, each)) for each in lacking)
            if sources:
                entries.append(
                    FileEntry(name, name, dtype, shape, Box.whole(shape), start, sources if all(shape) else ())
                )
            start += nbytes(tensor)
        return entries

    def pieces(self, plan: SetPlan, numbers: list[int]) -> list[FileEntry]:
        """Pieces of whole pages come first. Each then starts on a page, and can be read into place by direct I/O."""
        own = [
            (plan.tensors[number], self._box(plan.tensors[number].tiling, each))
            for number in numbers
            for each in self._in_row(plan.tensors[number].tiling, plan.choices[number])
        ]
        own.sort(key=lambda pair: pair[1].numel * DTYPES[pair[0].dtype].itemsize % ALIGNMENT != 0)
        entries, start = [], 0
        for (name, dtype, shape, _, _), box in own:
            sources = ((self._rank, box),) if all(shape) else ()
            entries.append(FileEntry(piece_key(name, shape, box), name, dtype, shape, box, start, sources))
            start += entries[-1].nbytes
        return entries
