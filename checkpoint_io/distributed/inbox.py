"""Short messages between the ranks of one host, over pipes. They need no connection, and a sender never waits."""

import os
import select
import struct
import threading
import weakref
from contextlib import suppress

_MESSAGE = struct.Struct("qqq")
"""A sender, a tag and a number. A pipe keeps so short a write in one piece."""
_LEFT = -1
"""The tag with which a rank says that it has stopped listening."""


class Inbox:
    """Its methods raise RuntimeError if the other rank has died, has left, or is silent for too long."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.descriptor, own_end = os.pipe()
        self._pipes = {rank: own_end}
        self._close_pipes = weakref.finalize(self, _close_all, self.descriptor, self._pipes)
        self._close_pipes.atexit = False  # A background save may still be using them then.
        self._mail: dict[tuple[int, int], int] = {}
        self._gone: set[int] = set()
        self._arrival = threading.Condition()
        self._listener = threading.Thread(target=self._listen, name="booster-inbox", daemon=True)

    def add(self, rank: int, pipe: str) -> None:
        """Open another rank's inbox, before `start`."""
        self._pipes[rank] = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)

    def start(self) -> None:
        self._listener.start()

    def _listen(self) -> None:
        poll, ranks = select.poll(), {pipe: rank for rank, pipe in self._pipes.items()}
        poll.register(self.descriptor, select.POLLIN)
        for pipe in ranks:
            poll.register(pipe, 0)  # This reports only that its reader is gone.
        while self._rank not in self._gone:
            ready = [descriptor for descriptor, _ in poll.poll()]
            with self._arrival:
                if self.descriptor in ready:  # A rank's last messages come before the news of its end.
                    self._sort(os.read(self.descriptor, 1024 * _MESSAGE.size))
                else:
                    for pipe in ready:
                        poll.unregister(pipe)
                        self._gone.add(ranks[pipe])
                self._arrival.notify_all()

    def _sort(self, messages: bytes) -> None:
        for sender, tag, number in _MESSAGE.iter_unpack(messages):
            if tag == _LEFT:
                self._gone.add(sender)
            else:
                self._mail[sender, tag] = number

    def send(self, rank: int, tag: int, number: int) -> None:
        """If the rank is gone, the next `receive` from it says so."""
        with suppress(BrokenPipeError):
            os.write(self._pipes[rank], _MESSAGE.pack(self._rank, tag, number))

    def receive(self, rank: int, tag: int, timeout: float) -> int:
        with self._arrival:
            self._arrival.wait_for(lambda: (rank, tag) in self._mail or {rank, self._rank} & self._gone, timeout)
            if (rank, tag) in self._mail:
                return self._mail.pop((rank, tag))
        self.leave()
        raise RuntimeError(f"rank {rank}, on this host, does not answer")

    def leave(self) -> None:
        """Make every wait for this rank, or by it, fail at once."""
        for rank in self._pipes:
            with suppress(OSError):
                self.send(rank, _LEFT, 0)

    def close(self) -> None:
        """If this is interrupted after its first line, the listener still ends, and collection closes the pipes."""
        os.write(self._pipes[self._rank], _MESSAGE.pack(self._rank, _LEFT, 0))
        self.leave()
        if self._listener.is_alive():
            self._listener.join()
        self._close_pipes()


def _close_all(own: int, pipes: dict[int, int]) -> None:
    for descriptor in (own, *pipes.values()):
        os.close(descriptor)
