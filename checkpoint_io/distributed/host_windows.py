"""Passing chunks between the ranks of one host through shared memory. Only two short messages cross a socket.

Each rank has a nameless file in memory, which its neighbours open through /proc. It takes no room in /dev/shm, and goes
away with the processes, however they end.
"""

import mmap
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import torch

from booster.checkpoint_io.core.buffers import Buffer
from booster.checkpoint_io.distributed.communicator import Communicator

# These tags are above those of the writer's chunks and of `PeerReads`.
_READY_TAG, _DONE_TAG, _EXCHANGE_TAG = 1 << 30, 3 << 29, (1 << 31) - 4
_FAILED = -1


class Window(NamedTuple):
    position: int
    buffer: Buffer


class HostWindows:
    """One save's or load's windows. The memory is freed when the last rank drops its object."""

    def __init__(self, comm: Communicator, peers: Iterable[int], count: int, size: int) -> None:
        """`peers` are linked ranks, each of which makes this call too. This rank gets `count` windows of `size`."""
        self._comm, self._free = comm, [number * size for number in reversed(range(count))]
        self._memory: dict[int, Buffer] = {}
        neighbours = sorted(rank for rank in peers if rank != comm.rank and comm.is_on_this_host(rank))
        with ExitStack() as cleanup:
            address = self._create(count * size, cleanup) if neighbours else []
            for rank in neighbours:
                self._map(rank, self.exchange(rank, address))
            is_able = len(self._memory) == len(neighbours) + 1
            self.peers = {rank for rank in neighbours if self.exchange(rank, [is_able])[0] and is_able}
            """The ranks that can be given windows. A sandbox may keep some, or all, out of each other's memory."""

    def _create(self, size: int, cleanup: ExitStack) -> list[int]:
        """Returns what a neighbour needs to open the memory, or nothing if there is none."""
        with suppress(OSError, AttributeError):
            token = secrets.randbits(63)
            descriptor = os.memfd_create(f"booster-{token}")
            cleanup.callback(os.close, descriptor)
            os.ftruncate(descriptor, size)
            self._memory[self._comm.rank] = Buffer.over(mmap.mmap(descriptor, size))
            return [os.getpid(), descriptor, token]
        return []

    def _map(self, rank: int, address: list[int]) -> None:
        if not address:
            return
        pid, descriptor, token = address
        path = f"/proc/{pid}/fd/{descriptor}"
        with suppress(OSError):
            # In another namespace, the number may be that of an unrelated process.
            if os.readlink(path).startswith(f"/memfd:booster-{token} "):
                with open(path, "r+b", buffering=0) as file:
                    self._memory[rank] = Buffer.over(mmap.mmap(file.fileno(), 0))

    def exchange(self, rank: int, numbers: list[int]) -> list[int]:
        """Swap lists with a linked rank. To several, it cannot deadlock if each rank goes in ascending order."""
        count = int(self._comm.swap(_numbers([len(numbers)]), _numbers([0]), rank, _EXCHANGE_TAG))
        theirs = self._comm.swap(_numbers([0, *numbers]), _numbers([0] * (count + 1)), rank, _EXCHANGE_TAG)
        return theirs.tolist()[1:]  # The first element is there so that no message is empty.

    @contextmanager
    def window(self) -> Iterator[Window]:
        """One of this rank's windows, to fill and then `lend`."""
        position = self._free.pop()
        try:
            yield Window(position, self._memory[self._comm.rank].from_offset(position))
        finally:
            self._free.append(position)

    def lend(self, window: Window | None, ranks: Iterable[int], tag: int) -> None:
        """Let these ranks `borrow` a window, and wait until they are done. None says that it could not be filled."""
        ranks = list(ranks)
        for rank in ranks:
            self._comm.send(_numbers([_FAILED if window is None else window.position]), rank, _READY_TAG + tag)
        for rank in ranks:
            self._comm.receive(_numbers([0]), rank, _DONE_TAG + tag)

    @contextmanager
    def borrow(self, rank: int, tag: int) -> Iterator[Buffer | None]:
        """The window that a rank lends under this tag. None if that rank has failed, and will report why."""
        position = _numbers([0])
        self._comm.receive(position, rank, _READY_TAG + tag)
        try:
            yield None if int(position) == _FAILED else self._memory[rank].from_offset(int(position))
        finally:
            self._comm.send(position, rank, _DONE_TAG + tag)


def _numbers(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")
