"""The ranks' agreement on a save's plan. A repeated save needs one round trip, and sends no list of tensors."""

import secrets
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_digest

from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.topology import PathIdentity, StorageTopology, guess_topology
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import Content
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.global_plan import GlobalPlan, PlanRequest, make_global_plan
from booster.checkpoint_io.planning.rank_plan import PieceKey, RankPlan, make_rank_plan
from booster.checkpoint_io.planning.tilings import LocalPlan
from booster.checkpoint_io.save.drift import ReplicaSamples, Summary, find_drift
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.storage.remote import Location, relative
from booster.checkpoint_io.storage.tuning import window_bytes

_CACHED_PLANS = 4
"""A script may save a model, an optimizer and a whole run in turn."""


@dataclass
class CachedPlan:
    id: str
    global_plan: GlobalPlan
    rank_plan: RankPlan
    sends_content: list[bool]
    """For each set, whether the coordinator needed this rank's content last time, and so probably will again."""


PlanCache = dict[object, CachedPlan]
"""The most recently used plans of one rank, keyed by all that they depend on."""


class SavePlan(NamedTuple):
    global_plan: GlobalPlan
    rank_plan: RankPlan
    contents: list[Content]
    """On the coordinator, each set's content, merged from all ranks."""
    topology: StorageTopology
    """A guess from the paths, for `confirm_topology`."""

    @property
    def has_frozen_files(self) -> bool:
        return any(file.frozen for each in self.global_plan.sets for file in each.files)


class PlanProbe(NamedTuple):
    """What each rank sends first."""

    entries: list[str]
    replica_hashes: dict[str, str]
    folder: PathIdentity
    cached_plan_id: str | None
    content_keys: list[bytes]
    contents: list[Content | None]
    replicas: Summary


def exchange_plan(
    comm: Communicator, request: SaveRequest, pieces: Mapping[PieceKey, Piece], cache: PlanCache
) -> SavePlan:
    """A cached plan serves again if names, shapes, types and placements are unchanged on all ranks."""
    local_plans = [each.local_plan() for each in request.sets]
    forms = [(each.whole, each.target.shard_bytes) for each in request.sets]
    key = (comm.rank, comm.size, window_bytes(), *local_plans, *forms)
    cached = cache.pop(key, None)
    sends_content = cached.sends_content if cached else [comm.is_coordinator] * len(request.sets)
    samples = ReplicaSamples(request, pieces if comm.size > 1 else {})
    probes = comm.gather_alike(
        PlanProbe(
            [relative(each.target.entry, request.root or each.target.folder) for each in request.sets],
            request.replica_hashes,
            PathIdentity.of(_place(request), comm.rank),
            cached.id if cached else None,
            [digest(each.merger.dedup_key(each.content)) for each in request.sets],
            _own_contents(request, sends_content),
            samples.summary(),
        )
    )
    merge, replies = _ContentMerge(request, probes), []
    if comm.is_coordinator:
        cache_hit = compare_probes(probes)
        topologies = guess_topology([probe.folder for probe in probes])
        needs = merge.add([probe.contents for probe in probes])
        drift = find_drift([probe.replicas for probe in probes])
        replies = [(cache_hit, drift, topology, need) for topology, need in zip(topologies, needs, strict=True)]
    cache_hit, drift, topology, (complete, sends_content) = comm.scatter(replies)
    while not complete:
        contents = comm.gather(_own_contents(request, sends_content))
        complete, sends_content = comm.scatter(merge.add(contents) if comm.is_coordinator else ())
    if drift is not None:
        samples.warn(comm, drift)
        global_plan = _make_new_plan(comm, request, local_plans, one_replica=True)[1]
        return SavePlan(global_plan, make_rank_plan(global_plan, comm.rank), merge.merged, topology)
    if cached is None or not cache_hit:
        plan_id, global_plan = _make_new_plan(comm, request, local_plans)
        cached = CachedPlan(plan_id, global_plan, make_rank_plan(global_plan, comm.rank), sends_content)
    cached.sends_content, cache[key] = sends_content, cached
    if len(cache) > _CACHED_PLANS:
        del cache[next(iter(cache))]
    return SavePlan(cached.global_plan, cached.rank_plan, merge.merged, topology)


def _place(request: SaveRequest) -> Location:
    """A save to memory alone does not touch the disk, which all ranks would otherwise look at in every step."""
    if request.managed is None:
        return request.base
    return request.managed.directory.root if request.to_disk else Path("/")


def compare_probes(probes: list[PlanProbe]) -> bool:
    """Check that all ranks save the same. Returns whether they all have the same cached plan."""
    first = probes[0]
    for rank, other in enumerate(probes):
        if other.entries != first.entries:
            entry = min({*other.entries} ^ {*first.entries} or first.entries)
            raise CheckpointError(
                f"Ranks 0 and {rank} disagree about saving {entry}. Pass the same arguments on every rank."
            )
    for name, expected in first.replica_hashes.items():
        if any(other.replica_hashes.get(name) != expected for other in probes):
            warnings.warn(
                f"{name} differs between ranks, and only that of rank 0 is saved. Wrap it in booster.PerRank to keep "
                "each rank's.",
                stacklevel=1,
            )
    return first.cached_plan_id is not None and all(other.cached_plan_id == first.cached_plan_id for other in probes)


def digest(value: object) -> bytes:
    return xxh3_128_digest(repr(value).encode(errors="backslashreplace"))


def _lowest_ranks(keys_by_rank: list[list[bytes]]) -> list[list[int]]:
    """For each rank and set, the lowest rank that has the same key for that set."""
    seen: dict[tuple[int, bytes], int] = {}
    return [[seen.setdefault(key, rank) for key in enumerate(keys)] for rank, keys in enumerate(keys_by_rank)]


def _own_contents(request: SaveRequest, wanted: list[bool]) -> list[Content | None]:
    return [each.content if is_wanted else None for each, is_wanted in zip(request.sets, wanted, strict=True)]


class _ContentMerge:
    """On the coordinator, merges each set's content from as few ranks as possible."""

    def __init__(self, request: SaveRequest, probes: list[PlanProbe]) -> None:
        self._mergers = [each.merger for each in request.sets]
        self._lowest = _lowest_ranks([probe.content_keys for probe in probes])
        self.merged: list[Content] = []

    def add(self, by_rank: list[list[Content | None]]) -> list[tuple[bool, list[bool]]]:
        """Returns for each rank whether the merge is complete, and for which sets it needs that rank's content."""
        self.merged, senders = [], []
        for number, merger in enumerate(self._mergers):
            ranks = {lowest[number] for lowest in self._lowest}
            merged = self._merge(by_rank, number, ranks)
            if merged is not None and merger.needs_all_ranks(merged):
                ranks = set(range(len(by_rank)))
                merged = self._merge(by_rank, number, ranks)
            senders.append(ranks)
            if merged is not None:
                self.merged.append(merged)
        complete = len(self.merged) == len(self._mergers)
        return [(complete, [rank in ranks for ranks in senders]) for rank in range(len(by_rank))]

    def _merge(self, by_rank: list[list[Content | None]], number: int, ranks: set[int]) -> Content | None:
        """None if one of the ranks has not sent its content."""
        contents = [content for rank in sorted(ranks) if (content := by_rank[rank][number]) is not None]
        return self._mergers[number].merge(contents) if len(contents) == len(ranks) else None


def _make_new_plan(
    comm: Communicator, request: SaveRequest, local_plans: list[LocalPlan], *, one_replica: bool = False
) -> tuple[str, GlobalPlan]:
    """Most ranks hold the same tensors, so only the lowest with each list of specs sends it."""
    lowest = _lowest_ranks(comm.gather([digest(plan.specs) for plan in local_plans]))
    senders = comm.scatter(lowest)
    by_rank = comm.gather(
        [
            plan if sender == comm.rank else plan._replace(specs=())
            for plan, sender in zip(local_plans, senders, strict=True)
        ]
    )
    if not comm.is_coordinator:
        return comm.scatter(())
    requests = [
        PlanRequest(
            [
                own[number]._replace(specs=by_rank[lowest[rank][number]][number].specs)
                for rank, own in enumerate(by_rank)
            ],
            each.whole,
            each.target.shard_bytes,
        )
        for number, each in enumerate(request.sets)
    ]
    plan = make_global_plan(requests, comm.size, one_replica=one_replica, chunk_bytes=window_bytes())
    return comm.broadcast((secrets.token_hex(8), plan))
