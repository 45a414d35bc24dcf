"""The networks of the job that this process is in: one for all ranks, and one for each smaller group that needs it."""

from typing import NamedTuple

import torch.distributed as dist
from xxhash import xxh3_64_hexdigest

from booster.checkpoint_io.core.torch_internals import default_store
from booster.checkpoint_io.distributed.link import Links
from booster.checkpoint_io.distributed.network import Network
from booster.checkpoint_io.distributed.rendezvous import Rendezvous

Ranks = tuple[int, ...] | None
"""Some of the job's ranks, or None for all."""


class Absent(RuntimeError):
    def __init__(self, ranks: list[int]) -> None:
        super().__init__(f"the ranks {ranks} did not come")
        self.ranks = ranks


def ranks_of(process_group: dist.ProcessGroup | None) -> Ranks:
    if process_group is None:
        return None
    if not isinstance(process_group, dist.ProcessGroup):
        raise ValueError(
            f"process_group must be a ProcessGroup that this rank belongs to, not {process_group!r:.80}. Ranks outside "
            "the group make no checkpoint calls."
        )
    ranks = tuple(dist.get_process_group_ranks(process_group))
    return None if ranks == tuple(range(dist.get_world_size())) else ranks


def current_job() -> dist.Store | None:
    """The store of the job that this process is in, or None if it has no other ranks."""
    return default_store() if dist.is_initialized() and dist.get_world_size() > 1 else None


def rank_and_size(ranks: Ranks) -> tuple[int, int]:
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return (rank, size) if ranks is None else (ranks.index(rank), len(ranks))


class Joined(NamedTuple):
    network: Network
    store: dist.Store
    """For these ranks alone, and free of the keys of earlier attempts."""
    address: str | None


class Membership:
    """This rank's place among some of a job's ranks. It outlives `destroy_process_group`, as a background save may."""

    def __init__(self, job: dist.Store, ranks: Ranks) -> None:
        self.job = job
        self._rank, self._size = rank_and_size(ranks)
        store = dist.PrefixStore(f"booster/network-{xxh3_64_hexdigest(repr(ranks).encode())}", job)
        self._rendezvous = Rendezvous(store, self._rank, self._size)
        self._joined: Joined | None = None

    def join(self, timeout: float) -> Joined:
        """The first call waits for the other ranks, and raises `Absent` if some do not come. Later ones are free."""
        if self._joined is None:
            if (absent := self._rendezvous.wait(timeout)) is not None:
                raise Absent(absent)
            store, address = self._rendezvous.store, self._rendezvous.address
            links = Links(dist.PrefixStore("tree", store), self._rank, self._size, address)
            self._joined = Joined(Network(self._rank, self._size, links), store, address)
            links.wait_until_connected()
        return self._joined


_memberships: dict[Ranks, Membership] = {}


def membership(ranks: Ranks = None) -> Membership | None:
    """None if there are no other ranks. It sends nothing."""
    job = current_job()
    for outdated in [key for key, each in _memberships.items() if each.job is not job]:
        del _memberships[outdated]
    if job is None or (ranks is not None and len(ranks) == 1):
        return None
    if ranks is not None and len(ranks) == dist.get_world_size() and ranks == tuple(range(len(ranks))):
        ranks = None
    if ranks not in _memberships:
        _memberships[ranks] = Membership(job, ranks)
    return _memberships[ranks]
