"""Connections for tensors' bytes, between those ranks that exchange some in a save or a load."""

import os
import resource
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from xxhash import xxh3_64_intdigest

from booster.checkpoint_io.distributed.gloo import close_gloo, lazy_gloo
from booster.checkpoint_io.storage import posix

_GREETING_TAG = (1 << 31) - 1
"""Higher than any tag that the writer gives its chunks."""


class Transfers:
    """Two ranks connect when they first need each other. Dropping the object closes its sockets.

    Its methods raise RuntimeError if a peer dies or times out, and it is then of no further use.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, address: str | None, timeout: float) -> None:
        """It publishes this rank's address at once. A background save that waited for one would block the store."""
        self._backend, self._rank = lazy_gloo(store, rank, size, address, timeout), rank
        self._linked: set[int] = set()
        self.neighbours: set[int] = set()
        """The linked ranks that are on this host."""

    def link(self, peer: int, timeout: float) -> None:
        """Connect to a rank, which must make the same call for this one."""
        if peer not in self._linked:
            _allow_sockets(len(self._linked) + 1)
            host = torch.tensor([xxh3_64_intdigest(os.fsencode(posix.host_id())) >> 1], device="cpu")
            self.swap(host, theirs := torch.empty_like(host), peer, _GREETING_TAG, timeout)
            self._linked.add(peer)
            if theirs.equal(host):
                self.neighbours.add(peer)

    def swap(self, own: torch.Tensor, theirs: torch.Tensor, rank: int, tag: int, timeout: float) -> None:
        steps = [(self.send, own), (self.receive, theirs)]
        for transfer, data in steps if rank > self._rank else reversed(steps):
            transfer(data, rank, tag, timeout)

    def send(self, data: torch.Tensor, rank: int, tag: int, timeout: float) -> None:
        self._backend.send([data], rank, tag).wait(timedelta(seconds=timeout))

    def receive(self, data: torch.Tensor, rank: int, tag: int, timeout: float) -> None:
        self._backend.recv([data], rank, tag).wait(timedelta(seconds=timeout))

    def close(self) -> None:
        """Make this rank's waits fail, and its peers' waits for it. A thread that waits keeps the object alive."""
        close_gloo(self._backend, self._linked)

    def receive_any(self, data: torch.Tensor, tag: int) -> None:
        """Receive from whichever rank sends first, however long that takes. All ranks must be linked."""
        self._backend.recv_anysource([data], tag).wait(timedelta(days=30))


def _allow_sockets(count: int) -> None:
    """The writer of a file hears from every rank that has a part of it. The usual soft limit is 1,024 descriptors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * count + 768
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
            )
