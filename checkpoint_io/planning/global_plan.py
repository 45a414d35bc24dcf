"""Who writes what: a pure function from the pieces that ranks hold to files with one writer each.

The plan lists tensors and tilings, not single pieces. `rank_plan` derives one rank's files from it.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.formats.checksummed_json import loadable, parse_shape
from booster.checkpoint_io.formats.tiled_index import MAX_SPLIT_DIMENSIONS, parse_tiling
from booster.checkpoint_io.planning.tilings import Integers, LocalPlan, PlannedTensor, Tiling, Tilings

MIN_FROZEN_BYTES = 64 << 10
"""Frozen tensors get files of their own only if they add up to this much."""


class PlanRequest(NamedTuple):
    """One set of tensors to store."""

    local_plans: Sequence[LocalPlan]
    """One for each rank."""
    whole: bool
    """Assemble each tensor in one file, instead of leaving pieces with the ranks that hold them."""
    shard_bytes: int | None
    """The size at which a rank starts another file, or None for a single file from the coordinator."""


class FileSpec(NamedTuple):
    owner: int
    group: int
    size: int
    """Bytes of tensor data."""
    frozen: bool = False
    first_turn: int | None = None
    """If other ranks send to it: how many chunks the owner writes before it. Messages are ordered by turn."""


class SetPlan(NamedTuple):
    whole: bool
    tensors: list[PlannedTensor]
    choices: list[int]
    """For each tensor: if it is stored whole, its owner; else the row of its tiling's holders that writes it."""
    groups: list[int]
    """Each tensor's file group. A file has one group's tensors, or its owner's pieces of them."""
    files: list[FileSpec]
    """In the order in which the file names number them."""


class GlobalPlan(NamedTuple):
    tilings: list[Tiling]
    sets: list[SetPlan]
    chunk_bytes: int = CHUNK_BYTES


class PlannedFile(NamedTuple):
    key: tuple[int, int]
    spec: FileSpec
    tensors: list[tuple[PlannedTensor, int]]
    """If other ranks send to it: its tensors, each with its start in the file's data."""


def nbytes(tensor: PlannedTensor) -> int:
    return prod(tensor.shape) * DTYPES[tensor.dtype].itemsize


def group_members(plan: SetPlan) -> dict[int, list[int]]:
    """The numbers of each group's tensors. safetensors allows no padding, so only this order keeps all aligned."""
    members: dict[int, list[int]] = defaultdict(list)
    for number in sorted(range(len(plan.tensors)), key=lambda n: -DTYPES[plan.tensors[n].dtype].itemsize):
        members[plan.groups[number]].append(number)
    return members


def planned_files(plan: GlobalPlan) -> Iterator[PlannedFile]:
    for set_index, each in enumerate(plan.sets):
        members = group_members(each) if each.whole else {}
        for number, spec in enumerate(each.files):
            tensors = [] if spec.first_turn is None else [each.tensors[member] for member in members[spec.group]]
            starts = accumulate(map(nbytes, tensors), initial=0)
            yield PlannedFile((set_index, number), spec, list(zip(tensors, starts, strict=False)))


def make_global_plan(
    requests: Sequence[PlanRequest], world_size: int, *, one_replica: bool = False, chunk_bytes: int = CHUNK_BYTES
) -> GlobalPlan:
    """Give every box one writer, balancing bytes over ranks and over all requests.

    With `one_replica`, each box comes from the lowest rank that holds it.
    """
    tilings, sets = Tilings(), []
    for request in requests:
        tensors, whole = tilings.collect(request.local_plans), request.whole or request.shard_bytes is None
        for tensor in {tensor.tiling: tensor for tensor in tensors}.values():
            _check_loadable(tensor, tilings.all[tensor.tiling], whole)
        if request.shard_bytes is None or sum(nbytes(t) for t in tensors if t.frozen) < MIN_FROZEN_BYTES:
            tensors = [tensor._replace(frozen=False) if tensor.frozen else tensor for tensor in tensors]
        sets.append(SetPlan(whole, tensors, [0] * len(tensors), [0] * len(tensors), []))
    if one_replica:
        tilings.all = [tiling._replace(holders=tiling.holders[:1]) for tiling in tilings.all]
    planner = _Planner(tilings.all, world_size)
    planner.choose(sets, [request.shard_bytes is None for request in requests])
    for each, request in zip(sets, requests, strict=True):
        if each.whole:
            planner.group_whole_tensors(each, request.shard_bytes, chunk_bytes)
        elif request.shard_bytes is not None:
            planner.group_pieces(each, request.shard_bytes)
    return GlobalPlan(tilings.all, sets, chunk_bytes)


def leave_in_pieces(plan: GlobalPlan, world_size: int) -> GlobalPlan:
    """A plan in which nothing is sent. Each rank writes the pieces that it would supply under the given plan."""
    planner, sets = _Planner(plan.tilings, world_size), []
    row_of = cache(lambda tiling, owner: plan.tilings[tiling].row_of(owner))
    for each in plan.sets:
        if each.whole:
            rows = [row_of(tensor.tiling, owner) for tensor, owner in zip(each.tensors, each.choices, strict=True)]
            each = SetPlan(False, each.tensors, rows, [0] * len(rows), [])
            planner.group_pieces(each, sys.maxsize)
        sets.append(each)
    return GlobalPlan(plan.tilings, sets)


def _check_loadable(tensor: PlannedTensor, tiling: Tiling, whole: bool) -> None:
    with loadable(f"'{tensor.name}'"):
        parse_shape(list(tensor.shape))
        if not whole and len(tensor.shape) > MAX_SPLIT_DIMENSIONS:
            parse_tiling(tensor.name, list(tensor.shape), *tiling.corners.tolist())


def _scattered(ranks: Integers) -> Integers:
    """The first, the middle one, those at the quarters, and so on. Owners in this order are spread over the hosts."""
    return ranks[sorted(range(len(ranks)), key=lambda position: f"{position:032b}"[::-1])]


class _Planner:
    def __init__(self, tilings: list[Tiling], world_size: int) -> None:
        self._tilings, self._size = tilings, world_size
        self._elements = [tiling.elements() for tiling in tilings]
        self._turns = [0] * world_size
        self._ranks = cache(lambda number: _scattered(np.unique(tilings[number].holders)))
        self._holds_all = cache(lambda number, rank: bool((tilings[number].holders == rank).any(axis=0).all()))
        self._written = cache(self._count_written)

    def _count_written(self, number: int, row: int) -> tuple[Integers, Integers]:
        """The ranks in a row of a tiling's holders, and how many elements each has there."""
        ranks, places = np.unique(self._tilings[number].holders[row], return_inverse=True)
        elements = np.zeros(len(ranks), np.int64)
        np.add.at(elements, places, self._elements[number])
        return ranks, elements

    def _add(self, loads: Integers, tensor: PlannedTensor, row: int, times: int = 1) -> None:
        ranks, elements = self._written(tensor.tiling, row)
        loads[ranks] += elements * (DTYPES[tensor.dtype].itemsize * times)

    def choose(self, sets: list[SetPlan], single: list[bool]) -> None:
        """Choose each tensor's writers. Tensors that leave no choice are counted first, and the rest fill the gaps."""
        loads, free = np.zeros(self._size, np.int64), []
        fixed: dict[tuple[int, str], list[PlannedTensor]] = defaultdict(list)
        for each, is_single in zip(sets, single, strict=True):
            frozen = []
            for number, tensor in enumerate(each.tensors):
                if is_single:
                    loads[0] += nbytes(tensor)
                elif tensor.frozen:
                    frozen.append((each, number))
                elif len(self._ranks(tensor.tiling) if each.whole else self._tilings[tensor.tiling].holders) > 1:
                    free.append((each, number))
                else:
                    each.choices[number] = int(self._ranks(tensor.tiling)[0]) if each.whole else 0
                    fixed[tensor.tiling, tensor.dtype].append(tensor)
            # Frozen tensors are balanced among themselves, so that their files do not depend on what else is saved.
            loads += self._spread(frozen, np.zeros_like(loads))
        for tensors in fixed.values():
            self._add(loads, tensors[0], 0, len(tensors))
        self._spread(free, loads)

    def _spread(self, items: list[tuple[SetPlan, int]], loads: Integers) -> Integers:
        def bytes_per_writer(item: tuple[SetPlan, int]) -> int:
            tensor = item[0].tensors[item[1]]
            return nbytes(tensor) // (1 if item[0].whole else len(self._elements[tensor.tiling]))

        for each, number in sorted(items, key=bytes_per_writer, reverse=True):
            tensor = each.tensors[number]
            if each.whole:
                ranks = self._ranks(tensor.tiling)
                # For a sharded tensor, nearly equal loads count as equal, so that its owner comes in scattered order.
                step = 1 if len(self._elements[tensor.tiling]) == 1 else max(1, nbytes(tensor) // 8)
                each.choices[number] = owner = int(ranks[((loads[ranks] - loads[ranks].min()) // step).argmin()])
                loads[owner] += nbytes(tensor)
            else:
                sizes = self._elements[tensor.tiling] * DTYPES[tensor.dtype].itemsize
                after = loads[self._tilings[tensor.tiling].holders] + sizes
                each.choices[number] = row = int(after.max(axis=1).argmin())
                self._add(loads, tensor, row)
        return loads

    def group_whole_tensors(self, plan: SetPlan, limit: int | None, chunk_bytes: int) -> None:
        """Group each owner's tensors into files within the size limit. A larger tensor has a file to itself."""
        owned: dict[tuple[int, bool], list[int]] = defaultdict(list, {(0, False): []} if limit is None else {})
        for number, (tensor, owner) in enumerate(zip(plan.tensors, plan.choices, strict=True)):
            owned[owner, tensor.frozen].append(number)
        for (owner, frozen), numbers in sorted(owned.items()):
            groups, sizes = [list[int]()], [0]
            for number in numbers:
                if limit is not None and groups[-1] and sizes[-1] + nbytes(plan.tensors[number]) > limit:
                    groups, sizes = [*groups, []], [*sizes, 0]
                groups[-1].append(number)
                sizes[-1] += nbytes(plan.tensors[number])
            for group, size in zip(groups, sizes, strict=True):
                for number in group:
                    plan.groups[number] = len(plan.files)
                turn = None
                # Exchanged files go first: their senders are waiting, and local files keep the disk busy afterwards.
                if not all(self._holds_all(plan.tensors[number].tiling, owner) for number in group):
                    turn, self._turns[owner] = self._turns[owner], self._turns[owner] + -(-size // chunk_bytes)
                plan.files.append(FileSpec(owner, len(plan.files), size, frozen, turn))

    def group_pieces(self, plan: SetPlan, limit: int) -> None:
        """Group pieces into files. All ranks start a new file at the same tensor, which keeps the index small."""
        for frozen in (False, True):
            if numbers := [number for number, tensor in enumerate(plan.tensors) if tensor.frozen == frozen]:
                self._group_pieces(plan, numbers, limit, frozen)
        plan.files.sort()

    def _group_pieces(self, plan: SetPlan, numbers: list[int], limit: int, frozen: bool) -> None:
        filled, used = np.zeros(self._size, np.int64), np.zeros(self._size, bool)
        group = plan.files[-1].group + 1 if plan.files else 0

        def close() -> None:
            ranks = np.flatnonzero(used).tolist()
            plan.files.extend(FileSpec(rank, group, int(filled[rank]), frozen) for rank in ranks)
            filled[:], used[:] = 0, False

        kinds = Counter((plan.tensors[n].tiling, plan.tensors[n].dtype, plan.choices[n]) for n in numbers)
        for (tiling, dtype, row), times in kinds.items():
            ranks, elements = self._written(tiling, row)
            filled[ranks] += elements * (DTYPES[dtype].itemsize * times)
            used[ranks] = True
        if filled.max() <= limit:
            for number in numbers:
                plan.groups[number] = group
        else:
            filled[:], used[:] = 0, False
            for number in numbers:
                ranks, elements = self._written(plan.tensors[number].tiling, plan.choices[number])
                more = elements * DTYPES[plan.tensors[number].dtype].itemsize
                if (used[ranks] & (filled[ranks] + more > limit)).any():
                    close()
                    group += 1
                filled[ranks] += more
                used[ranks], plan.groups[number] = True, group
        close()
