"""SIMULATED: the real `Network` of thousands of ranks in one process, with every message built, counted and parsed.

The ranks take turns, each with a clock of its own. It runs while the rank computes, and a message arrives after the
latency and its time on the sender's link.
"""

import operator
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from booster.checkpoint_io.distributed.network import Network, Round

LATENCY_SECONDS = 100e-6
BYTES_PER_SECOND = 10e9 / 8

_SENT = threading.Event()
_SENT.set()


class _Port:
    """One rank's transport."""

    def __init__(self, job: "SimulatedJob", rank: int) -> None:
        self._job, self._rank = job, rank
        self.clock = self.link_free_at = self.turn_began = 0.0
        self.hops = 0

    def open(self, peers: list[int], deliver: Callable[[int, bytes | None], None]) -> None:
        self.peers, self.deliver = peers, deliver

    def send(self, peer: int, message: bytes) -> threading.Event:
        job, now = self._job, self.clock + time.process_time() - self.turn_began
        self.link_free_at = max(self.link_free_at, now) + len(message) / BYTES_PER_SECOND
        target = job.ports[peer]
        target.clock = max(target.clock, self.link_free_at + LATENCY_SECONDS)
        target.hops = max(target.hops, self.hops + 1)
        job.messages += 1
        job.coordinator_bytes += len(message) * (0 in (self._rank, peer))
        target.deliver(self._rank, message)
        return _SENT

    def close(self) -> None:
        pass


class SimulatedJob:
    def __init__(self, size: int) -> None:
        self.ports = [_Port(self, rank) for rank in range(size)]
        self._networks = [Network(rank, size, port) for rank, port in enumerate(self.ports)]
        self.messages = self.coordinator_bytes = 0

    def _turn(self, rank: int, method: Callable[..., Any], *args: Any) -> Any:
        return self._compute(rank, method, self._networks[rank], Round("simulated", 1), *args, 0, ())

    def _compute(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        port = self.ports[rank]
        port.turn_began = time.process_time()
        result = function(*args)
        port.clock += time.process_time() - port.turn_began
        return result

    def agree(
        self,
        message_of: Callable[[int], object],
        replies: Sequence[object] | Callable[[list[Any]], Sequence[object]],
        on_reply: Callable[[Any], object] = lambda reply: None,
    ) -> list[Any]:
        """One agreement, as `CheckpointGroup` makes it. Returns what the coordinator has gathered.

        `replies` may be a function of that. The time of all three functions counts.
        """
        messages = [self._compute(rank, message_of, rank) for rank in range(len(self.ports))]
        for rank in reversed(range(len(self.ports))):  # Children have higher ranks than their parent.
            gathered = self._turn(rank, Network.reduce, [messages.pop()], operator.add)
        if callable(replies):
            replies = self._compute(0, replies, gathered)
        for rank in range(len(self.ports)):
            self._compute(rank, on_reply, self._turn(rank, Network.scatter, replies if rank == 0 else ()))
        return gathered

    def totals(self) -> dict[str, float]:
        """Hops and seconds are those of the longest chain of messages."""
        return {
            "messages": self.messages,
            "bytes": self.coordinator_bytes,
            "hops": max(port.hops for port in self.ports),
            "seconds": max(port.clock for port in self.ports),
            "connections": max(len(port.peers) for port in self.ports),
        }
