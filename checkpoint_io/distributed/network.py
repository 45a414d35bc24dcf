"""The one set of connections that carries all control messages among some ranks: checks, saves, loads and mirrors.

A rank is connected only to its neighbours in a binomial tree: two on average, and at most log2(size). Each kind of
traffic has a channel of its own, and counts its rounds. A round that fails leaves the connections as they are.
"""

import atexit
import pickle
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from booster.checkpoint_io.distributed.tree import children_of, neighbours_of, parent_of

T = TypeVar("T")

_KEPT_NOTICES = 4096


class Round(NamedTuple):
    channel: str
    number: int


class Notice(NamedTuple):
    """News about a round for all ranks. It reaches them whatever their main threads are doing."""

    round: Round
    kind: str


class _Everyone(NamedTuple):
    """A pickled value that all ranks get."""

    payload: bytes


class Transport(Protocol):
    def open(self, peers: list[int], deliver: Callable[[int, bytes | None], None]) -> None: ...

    def send(self, peer: int, message: bytes) -> threading.Event: ...

    def close(self) -> None: ...


class Listener(Protocol):
    def on_notice(self, notice: Notice, content: Any) -> None:
        """Called on a thread of the network, so it must not wait."""


class RoundFailed(RuntimeError):
    """The round cannot be finished on this rank."""


class PeerGone(RoundFailed):
    pass


class TimedOut(RoundFailed):
    pass


class Stopped(RoundFailed):
    """A notice has ended the round."""


class Network:
    def __init__(self, rank: int, size: int, transport: Transport) -> None:
        self.rank, self.size, self._transport = rank, size, transport
        self._parent, self._children = parent_of(rank), children_of(rank, size)
        self._neighbours = neighbours_of(rank, size)
        self.changed = threading.Condition()
        """It guards the state below, and wakes the threads that wait for a message."""
        self._mail: dict[tuple[Round, int], deque[bytes]] = {}
        self._notices: OrderedDict[Notice, Any] = OrderedDict()
        self._gone: set[int] = set()
        self.listeners: weakref.WeakValueDictionary[str, Listener] = weakref.WeakValueDictionary()
        """By channel."""
        _OPEN.add(self)
        weakref.finalize(self, transport.close).atexit = False
        transport.open(self._neighbours, partial(_deliver_if_alive, weakref.ref(self)))

    def reduce(self, round: Round, value: T, combine: Callable[[T, T], T], timeout: float, stop: Sequence[str]) -> T:
        """Combine the values of this rank's subtree in the order of the ranks, and pass that up. Rank 0 gets all.

        It fails if a neighbour's message takes over `timeout` seconds, or at a notice of one of the kinds in `stop`.
        """
        for child in self._children:
            value = combine(value, self._receive(round, child, timeout, stop))
        if self._parent is not None:
            self._send(round, {self._parent: pickle.dumps(value)}, timeout)
        return value

    def broadcast(self, round: Round, value: T, timeout: float, stop: Sequence[str]) -> T:
        """Rank 0's value."""
        return self.scatter(round, [value], timeout, stop)

    def scatter(self, round: Round, values: Sequence[T], timeout: float, stop: Sequence[str]) -> T:
        """This rank's element of rank 0's values. An object that several ranks get is sent once to each branch."""
        children = self._children[::-1]  # The largest subtree has the longest way.
        received = values if self._parent is None else self._receive(round, self._parent, timeout, stop)
        if self._parent is None and all(each is values[0] for each in values):
            received = _Everyone(pickle.dumps(values[0]))
        if isinstance(received, _Everyone):  # It is passed on before it is parsed, which takes long for a plan.
            self._send(round, dict.fromkeys(children, pickle.dumps(received)), timeout)
            return values[0] if self._parent is None else cast(T, pickle.loads(received.payload))
        distances = [child - self.rank for child in children]
        self._send(round, {self.rank + each: pickle.dumps(received[each : 2 * each]) for each in distances}, timeout)
        return cast(T, received[0])

    def announce(self, notice: Notice, content: Any = None) -> None:
        """Tell all ranks, this one too. However many announce the same, it crosses a connection twice at most."""
        self._spread(notice, content, source=self.rank)

    def announce_to_others(self, notice: Notice) -> None:
        """It takes no lock, so a signal handler may call it."""
        for peer in self._neighbours:
            self._transport.send(peer, pickle.dumps(("notice", notice, None)))

    def tell_neighbours(self, notice: Notice, content: Any) -> None:
        """Only their listeners hear of it, and they do not pass it on."""
        for peer in self._neighbours:
            self._transport.send(peer, pickle.dumps(("neighbour", notice, content)))

    def has_heard(self, notice: Notice) -> bool:
        return notice in self._notices

    def content_of(self, notice: Notice) -> Any:
        return self._notices.get(notice)

    def discard_before(self, round: Round) -> None:
        """Drop the messages that failed rounds of the channel have left."""
        with self.changed:
            for key in [key for key in self._mail if key[0].channel == round.channel and key[0] < round]:
                del self._mail[key]

    def _send(self, round: Round, payloads: dict[int, bytes], timeout: float) -> None:
        """It waits until the messages have left, since the process may exit next."""
        pending = {peer: self._transport.send(peer, pickle.dumps(("mail", round, x))) for peer, x in payloads.items()}
        for peer, sent in pending.items():
            if not sent.wait(min(timeout, threading.TIMEOUT_MAX)):
                raise TimedOut(f"rank {peer} took no message for {timeout:g} s")

    def _receive(self, round: Round, peer: int, timeout: float, stop: Sequence[str]) -> Any:
        deadline, key = time.monotonic() + timeout, (round, peer)
        with self.changed:
            while key not in self._mail:
                if any(Notice(round, kind) in self._notices for kind in stop):
                    raise Stopped("a rank has given up")
                if peer in self._gone:
                    raise PeerGone(f"rank {peer} has exited")
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimedOut(f"rank {peer} sent nothing for {timeout:g} s")
                self.changed.wait(min(left, threading.TIMEOUT_MAX))
            payload = self._mail[key].popleft()
            if not self._mail[key]:
                del self._mail[key]
        return pickle.loads(payload)

    def _deliver(self, peer: int, message: bytes | None) -> None:
        if message is None:
            with self.changed:
                self._gone.add(peer)
                self.changed.notify_all()
            return
        kind, subject, content = pickle.loads(message)
        if kind == "notice":
            self._spread(subject, content, source=peer)
        elif kind == "neighbour":
            self._tell_listener(subject, content)
        else:
            with self.changed:
                self._mail.setdefault((subject, peer), deque()).append(content)
                self.changed.notify_all()

    def _spread(self, notice: Notice, content: Any, source: int) -> None:
        with self.changed:
            if notice in self._notices:
                return
            self._notices[notice] = content
            if len(self._notices) > _KEPT_NOTICES:
                self._notices.popitem(last=False)
            for peer in self._neighbours:
                if peer != source:
                    self._transport.send(peer, pickle.dumps(("notice", notice, content)))
            self._tell_listener(notice, content)
            self.changed.notify_all()

    def _tell_listener(self, notice: Notice, content: Any) -> None:
        if (listener := self.listeners.get(notice.round.channel)) is not None:
            listener.on_notice(notice, content)


def _deliver_if_alive(network: weakref.ref[Network], peer: int, message: bytes | None) -> None:
    """The transport's threads must not keep the network alive."""
    if (alive := network()) is not None:
        alive._deliver(peer, message)


_OPEN: weakref.WeakSet[Network] = weakref.WeakSet()


@atexit.register  # This module is imported before those whose exit handlers still save, so it runs after them.
def _close_all() -> None:
    for network in list(_OPEN):
        network._transport.close()
