"""Passing chunks between the ranks of one host through shared memory.

Each rank has a nameless file in memory and an inbox, which its neighbours open through /proc. The file takes no room in
/dev/shm, and goes away with the processes, however they end.
"""

import mmap
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import torch

from booster.checkpoint_io.core.buffers import Buffer
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.inbox import Inbox
from booster.checkpoint_io.storage import posix

_HANDSHAKE_TAG = (1 << 31) - 4
_NOTICE_TAG, _FAILED = 0, -1


class Address(NamedTuple):
    """Where a rank's neighbours find its memory and its inbox. It is all zeros if the rank has none."""

    pid: int = 0
    memory: int = 0
    inbox: int = 0
    token: int = 0


class Window(NamedTuple):
    position: int
    buffer: Buffer


class HostWindows(ExitStack):
    """One save's or load's windows. Ranks `open` each other's addresses, and `start` with those that all could."""

    def __init__(self, comm: Communicator, count: int, size: int) -> None:
        """This rank gets `count` windows of `size` bytes. They take memory only once they are used."""
        super().__init__()
        self._comm, self._free = comm, [number * size for number in reversed(range(count))]
        self._files: dict[int, int] = {}
        self._memory: dict[int, Buffer] = {}
        self.callback(self._memory.clear)
        self.address = Address()
        self.peers: set[int] = set()
        """The ranks that can be given windows. A sandbox may keep some, or all, out of each other's memory."""
        with suppress(OSError, AttributeError):
            token = secrets.randbits(63)
            memory = self._keep(comm.rank, os.memfd_create(f"booster-{token}"))
            os.truncate(memory, count * size)
            self._memory[comm.rank] = Buffer.over(mmap.mmap(memory, 0))
            self._inbox = Inbox(comm.rank)
            self.callback(self._inbox.close)
            self.address = Address(os.getpid(), memory, self._inbox.descriptor, token)

    def _keep(self, rank: int, descriptor: int) -> int:
        self.callback(os.close, descriptor)
        self._files[rank] = descriptor
        return descriptor

    def open(self, neighbours: Mapping[int, Address]) -> bool:
        """Returns whether this rank could open all of them."""
        return bool(self.address.pid) and all(self._open(rank, address) for rank, address in neighbours.items())

    def _open(self, rank: int, address: Address) -> bool:
        folder = f"/proc/{address.pid}/fd"
        with suppress(OSError):
            # In another namespace, the number may be that of an unrelated process.
            if os.readlink(f"{folder}/{address.memory}").startswith(f"/memfd:booster-{address.token} "):
                memory = self._keep(rank, os.open(f"{folder}/{address.memory}", os.O_RDWR))
                self._memory[rank] = Buffer.over(mmap.mmap(memory, 0))
                self._inbox.add(rank, f"{folder}/{address.inbox}")
                return True
        return False

    def start(self, peers: Iterable[int]) -> None:
        self.peers = set(peers)
        if self.peers:
            self._inbox.start()

    def start_over_links(self, linked_ranks: Iterable[int]) -> None:
        """`open` and `start` with those of the ranks that are on this host. Each of them makes this call too."""

        def swap(rank: int, *numbers: int) -> list[int]:
            own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            return self._comm.swap(own, torch.empty_like(own), rank, _HANDSHAKE_TAG).tolist()

        neighbours = sorted(filter(self._comm.is_on_this_host, linked_ranks))  # In this order, it cannot deadlock.
        is_able = self.open({rank: Address(*swap(rank, *self.address)) for rank in neighbours})
        self.start([rank for rank in neighbours if swap(rank, is_able)[0] and is_able])

    def leave(self) -> None:
        """For an interrupt: make every wait for this rank, or by it, fail at once."""
        if self.peers:
            self._inbox.leave()
        self._comm.disconnect()

    def _receive(self, rank: int, tag: int) -> int:
        with self._comm.network_errors():
            return self._inbox.receive(rank, tag, self._comm.timeout)

    def all_gather(self, data: bytes) -> dict[int, bytes]:
        """Each rank's bytes, which lie behind its windows. An agreement must come between two calls.

        Those of a rank that has no memory left for them are empty.
        """
        own, length = self._comm.rank, 0
        with suppress(OSError):
            posix.write_all(self._files[own], memoryview(data), self._memory[own].size)
            length = len(data)
        for rank in self.peers:
            self._inbox.send(rank, _NOTICE_TAG, length)
        lengths = {rank: self._receive(rank, _NOTICE_TAG) for rank in self.peers} | {own: length}
        return {rank: os.pread(self._files[rank], lengths[rank], self._memory[rank].size) for rank in sorted(lengths)}

    @contextmanager
    def window(self) -> Iterator[Window]:
        """One of this rank's windows, to fill and then `lend`."""
        position = self._free.pop()
        try:
            yield Window(position, self._memory[self._comm.rank].from_offset(position))
        finally:
            self._free.append(position)

    def lend(self, window: Window | None, ranks: list[int], number: int) -> None:
        """Let these ranks `borrow` a window, and wait until they are done. None says that it could not be filled."""
        for rank in ranks:
            self._inbox.send(rank, _ready_tag(number), _FAILED if window is None else window.position)
        for rank in ranks:
            self._receive(rank, _done_tag(number))

    @contextmanager
    def borrow(self, rank: int, number: int) -> Iterator[Buffer | None]:
        """The window that a rank lends under this number. None if that rank has failed, and will report why."""
        position = self._receive(rank, _ready_tag(number))
        try:
            yield None if position == _FAILED else self._memory[rank].from_offset(position)
        finally:
            self._inbox.send(rank, _done_tag(number), 0)


def _ready_tag(number: int) -> int:
    return 2 * number + 1


def _done_tag(number: int) -> int:
    return 2 * number + 2
