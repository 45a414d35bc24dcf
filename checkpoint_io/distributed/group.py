"""A process's connection to the other ranks, for checkpoint traffic alone."""

import pickle
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from xxhash import xxh3_64_hexdigest

from booster.checkpoint_io.core.torch_internals import default_store
from booster.checkpoint_io.distributed.barrier import StoreBarrier

_OBJECT_TAG = (1 << 31) - 1
"""Higher than any tag that the writer gives its chunks."""

Ranks = tuple[int, ...] | None
"""Some of the job's ranks, or None for all."""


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


class GlooGroup:
    """A gloo group that training never uses. It carries one operation at a time.

    It is not registered with torch.distributed, so it can be replaced after a failure, and a background save outlives
    `destroy_process_group`. Its methods raise RuntimeError if a peer dies or times out.
    """

    def __init__(self, name: str, ranks: Ranks = None) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if ranks is not None:
            self.rank, self.size = ranks.index(self.rank), len(ranks)
            name += f"/{xxh3_64_hexdigest(repr(ranks).encode())}"
        self._job = _current_job()
        self._barrier: StoreBarrier | None = None
        if self._job is not None and self.size > 1:
            self._barrier = StoreBarrier(dist.PrefixStore(f"booster/{name}", self._job), self.rank, self.size)
        self._backend: Any = None

    @property
    def is_outdated(self) -> bool:
        """Whether the process has joined or left a job since this group was made."""
        return self._job is not _current_job()

    @property
    def is_connected(self) -> bool:
        return self.size == 1 or self._backend is not None

    def connect(self, call: str, timeout: float) -> None:
        """Wait until all ranks make the same `call`, and form the group again if any has lost its connection."""
        if self._barrier is not None:
            store = self._barrier.wait(call, timeout, connected=self.is_connected)
            if store is not None:
                self._backend = dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=timeout))

    def disconnect(self) -> None:
        """Close the sockets, so that ranks that are waiting for this one fail at once."""
        self._backend = None

    def _connected_backend(self) -> Any:
        if (backend := self._backend) is None:
            raise RuntimeError("the connection was closed")
        return backend

    def send(self, data: torch.Tensor, rank: int, tag: int, timeout: float) -> None:
        self._connected_backend().send([data], rank, tag).wait(timedelta(seconds=timeout))

    def receive(self, data: torch.Tensor, rank: int, tag: int, timeout: float) -> None:
        self._connected_backend().recv([data], rank, tag).wait(timedelta(seconds=timeout))

    def receive_any(self, data: torch.Tensor, tag: int) -> None:
        """Receive from whichever rank sends first, however long that takes."""
        self._connected_backend().recv_anysource([data], tag).wait(timedelta(days=30))

    def all_reduce_max(self, values: list[int], timeout: float) -> list[int]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp(dist.ReduceOp.MAX), timedelta(seconds=timeout)
        self._connected_backend().allreduce([tensor], options).wait()
        return tensor.tolist()

    def gather(self, value: object, timeout: float) -> list[Any]:
        """Send a value up a binomial tree. Rank 0 gets every rank's, in order, after log2(size) hops."""
        values = [value]
        for distance in self._child_distances():
            values += self._receive_object(self.rank + distance, timeout)
        if self.rank != 0:
            self._send_object(values, self._parent, timeout)
        return values

    def scatter(self, values: Sequence[object], timeout: float) -> Any:
        """Send rank 0's values down the tree. An object that several ranks get is sent once to each branch."""
        if self.rank != 0:
            values = self._receive_object(self._parent, timeout)
        for distance in reversed(self._child_distances()):
            self._send_object(values[distance : 2 * distance], self.rank + distance, timeout)
        return values[0]

    @property
    def _parent(self) -> int:
        return self.rank & (self.rank - 1)

    def _child_distances(self) -> list[int]:
        subtree = self.rank & -self.rank or self.size
        return [1 << level for level in range((subtree - 1).bit_length()) if self.rank + (1 << level) < self.size]

    def _send_object(self, value: object, rank: int, timeout: float) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        self.send(torch.tensor([len(data)], device="cpu"), rank, _OBJECT_TAG, timeout)
        self.send(data, rank, _OBJECT_TAG, timeout)

    def _receive_object(self, rank: int, timeout: float) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.receive(length, rank, _OBJECT_TAG, timeout)
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self.receive(data, rank, _OBJECT_TAG, timeout)
        return pickle.loads(data.numpy().data)


def _current_job() -> dist.Store | None:
    """The store of the job that this process is in, or None if it has no other ranks."""
    return default_store() if dist.is_initialized() and dist.get_world_size() > 1 else None
