"""Finding out how the ranks' unboosted objects relate: as replicas, as stages of a pipeline, or in conflict.

Replicas cost one agreement, in which a rank sends two hashes for each object. Otherwise there is a second, in which
one rank of each stage lists its names.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from booster.checkpoint_io.core.sampling import sample_digests
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.layouts.ownership import Inventory, Ownership
from booster.checkpoint_io.save.plan_exchange import digest


class _Listing(NamedTuple):
    names: list[str]
    samples: dict[str, bytes]
    trained: bool
    buffers: dict[str, bytes]


class _Summary(NamedTuple):
    hashes: dict[str, tuple[bytes, bytes]]
    """For each object's label, a hash of its names and one of its sampled values."""


def survey(
    comm: Communicator, inventories: Mapping[str, Inventory], *, compare_values: bool, tolerant: bool
) -> dict[str, Ownership]:
    """All ranks call it, with their objects by label. It raises if saving one replica of a parameter would lose others.

    With `tolerant`, that only warns as long as all ranks have the same names.
    """
    listings = {label: _list(inventory, compare_values) for label, inventory in inventories.items()}
    hashes = {
        label: (digest((sorted(each.names), sorted(each.samples))), digest(sorted(each.samples.items())))
        for label, each in listings.items()
    }
    summaries = comm.gather_alike(_Summary(hashes))
    wanted = comm.scatter(_choose_senders(summaries) if comm.is_coordinator else ())
    holders: dict[str, dict[str, int]] = {}
    conflicts: set[str] = set()
    if wanted is not None:
        by_rank = comm.gather(
            {
                label: _with_buffers(listings[label], inventories[label].buffers if compare_values else {})
                for label in wanted
            }
        )
        for label in listings if comm.is_coordinator else ():
            sent = {rank: own[label] for rank, own in enumerate(by_rank) if label in own}
            is_staged = len({frozenset(each.names) for each in sent.values()}) > 1
            if not _check_values(label, sent, tolerant and not is_staged, is_staged):
                conflicts.add(label)
            if is_staged:
                _warn_of_shared_buffers(label, sent)
                holders[label] = {name: rank for rank in reversed(sent) for name in sent[rank].names}
        holders, conflicts = comm.broadcast((holders, conflicts))
    return {
        label: Ownership(
            comm.rank, holders.get(label, {}), frozenset(holders.get(label, {}).keys() - each.names), label in conflicts
        )
        for label, each in listings.items()
    }


def _list(inventory: Inventory, compare_values: bool) -> _Listing:
    compared = inventory.unproven if compare_values else {}
    samples = dict(zip(compared, sample_digests(list(compared.values()), 0), strict=True))
    return _Listing(inventory.names, samples, inventory.trained, {})


def _with_buffers(listing: _Listing, buffers: Mapping[str, torch.Tensor]) -> _Listing:
    return listing._replace(buffers=dict(zip(buffers, sample_digests(list(buffers.values()), 0), strict=True)))


def _warn_of_shared_buffers(label: str, sent: Mapping[int, _Listing]) -> None:
    first: dict[str, int] = {}
    for rank, listing in sent.items():
        for name, sample in listing.buffers.items():
            if sent[first.setdefault(name, rank)].buffers[name] != sample:
                warnings.warn(
                    f"In {label}, ranks {first[name]} and {rank} each have their own buffer '{name}', and only the "
                    "first is saved. Give each stage's a name of its own.",
                    stacklevel=1,
                )
                return


def _choose_senders(summaries: Sequence[_Summary]) -> Sequence[list[str] | None]:
    """For each rank, the objects that it is to list. None for all ranks if every object is the same everywhere."""
    for rank, summary in enumerate(summaries):
        if unshared := summary.hashes.keys() ^ summaries[0].hashes.keys():
            raise CheckpointError(
                f"Ranks 0 and {rank} disagree about {min(unshared)}. Pass the same arguments on every rank."
            )
    wanted: list[list[str]] = [[] for _ in summaries]
    for label in summaries[0].hashes:
        variants: dict[bytes, dict[bytes, int]] = {}
        for rank, summary in enumerate(summaries):
            names, values = summary.hashes[label]
            variants.setdefault(names, {}).setdefault(values, rank)
        # Two ranks whose values differ are enough to name a parameter.
        senders = [rank for ranks in variants.values() for rank in list(ranks.values())[:2]]
        for rank in senders if len(senders) > 1 else ():
            wanted[rank].append(label)
    return wanted if any(wanted) else [None] * len(summaries)


def _check_values(label: str, sent: Mapping[int, _Listing], tolerant: bool, is_staged: bool) -> bool:
    """Returns whether all agree."""
    first: dict[str, int] = {}
    for rank, listing in sent.items():
        for name, sample in listing.samples.items():
            if sent[first.setdefault(name, rank)].samples[name] == sample:
                continue
            problem = f"In {label}, '{name}' has other values on rank {rank} than on rank {first[name]}"
            fix = (
                "If the ranks hold different layers or slices, give each layer its name in the whole model, and make "
                "slices DTensors. If they should be replicas or tied, keep them equal. To keep each rank's own "
                "for the same world size, wrap it in booster.PerRank."
            )
            if is_staged or (listing.trained and not tolerant):
                raise CheckpointError(f"{problem}, so one of them would be lost. {fix}")
            warnings.warn(f"{problem}, and only those of rank {first[name]} are saved. {fix}", stacklevel=1)
            return False
    return True
