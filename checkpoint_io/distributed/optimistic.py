"""All-reduces that cost nothing when they turn out as usual.

All ranks make the same calls in the same order, and know the usual outcome of each. A rank whose own value fits that
outcome goes on without sending or waiting. Any other rank announces that it needs the answer, and waits:

- Ranks that have not reached the call yet take part in it when they do. If all do, it is an ordinary all-reduce.
- If a rank has gone on already, its network thread says so. The waiting ranks then know that they were overtaken.

So a rank that is about to part ways stops before its next collective, and no timeout has to find that out.
"""

import zlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from booster.checkpoint_io.distributed.network import Network, Notice, PeerGone, Round, Stopped

T = TypeVar("T")

_ASKED, _OVERTAKEN, _ABORTED, _PROGRESS, _PARTED = "asked", "overtaken", "aborted", "progress", "parted"
_KEPT_CALLS = 1 << 15


class Overtaken(RuntimeError):
    """Another rank has gone on with the usual outcome. One that has exited counts as having done so."""

    def __init__(self, *, by_exit: bool) -> None:
        super().__init__("another rank has exited" if by_exit else "another rank has gone on")
        self.by_exit = by_exit


class RanksParted(RuntimeError):
    """The ranks have made different calls, or have acted on different outcomes."""


class _Call(NamedTuple):
    topic: str
    checksum: int
    """Of the topics of all calls up to this one."""
    is_skipped: bool


class OptimisticChannel:
    def __init__(self, network: Network, name: str, on_parting: Callable[[str], object] = lambda message: None) -> None:
        """`on_parting` is called on any thread, once the ranks have parted for good, and must not wait."""
        self._network, self._name, self._on_parting = network, name, on_parting
        self._calls: deque[_Call] = deque([_Call("", 0, False)], _KEPT_CALLS)
        self._count = self._reported = 0
        self._reports_ahead: dict[int, _Call] = {}
        """What neighbours have reported of calls that this rank has not reached yet."""
        self.overtakings = 0
        """How often this rank has heard that some rank was overtaken."""
        self._parting = Notice(Round(name, 0), _PARTED)
        self.parting: str | None = network.content_of(self._parting)
        """Why the ranks cannot go on together, once that is so."""
        network.listeners[name] = self

    def all_reduce(
        self, topic: str, value: T, combine: Callable[[T, T], T], timeout: float, *, is_usual: bool = False
    ) -> T | None:
        """The ranks' values, combined. `topic` says what this rank is doing, in words that follow "is at".

        With `is_usual`, it returns None if the usual outcome stands. Without, it raises `Overtaken` then.
        """
        network = self._network
        with network.changed:
            self.raise_if_parted()
            round = Round(self._name, self._count + 1)
            skips = is_usual and not network.has_heard(Notice(round, _ASKED))
            self._record(topic, is_skipped=skips)
            self.raise_if_parted()
        if skips:
            return None
        try:
            return self._exchange(round, topic, value, combine, timeout)
        except Overtaken:
            if is_usual:
                return None
            raise
        except RanksParted:
            raise
        except BaseException:
            network.announce(Notice(round, _ABORTED))
            raise

    def _record(self, topic: str, *, is_skipped: bool) -> None:
        self._calls.append(_Call(topic, zlib.crc32(topic.encode(), self._calls[-1].checksum), is_skipped))
        self._count += 1
        if (theirs := self._reports_ahead.pop(self._count, None)) is not None:
            self._compare(self._calls[-1], theirs)

    def _compare(self, own: _Call, theirs: _Call) -> None:
        if own.checksum != theirs.checksum:
            self.part(_different_calls(own.topic, theirs.topic))

    def _exchange(self, round: Round, topic: str, value: T, combine: Callable[[T, T], T], timeout: float) -> T:
        def merge(first: tuple[set[str], T], second: tuple[set[str], T]) -> tuple[set[str], T]:
            topics = first[0] | second[0]
            return topics, combine(first[1], second[1]) if len(topics) == 1 else first[1]

        network, stop, overtaken = self._network, (_OVERTAKEN, _ABORTED), Notice(round, _OVERTAKEN)
        network.discard_before(round)
        network.announce(Notice(round, _ASKED))
        try:
            merged = network.reduce(round, ({topic}, value), merge, timeout, stop)
            topics, result = network.broadcast(round, merged, timeout, stop)
        except (Stopped, PeerGone) as error:
            self.raise_if_parted()
            if isinstance(error, PeerGone):  # It may have gone on to the end of the script.
                network.announce(overtaken, None)
            if not network.has_heard(overtaken):
                raise
            if (theirs := network.content_of(overtaken)) not in (None, topic):
                raise self.part(_different_calls(topic, theirs)) from None
            raise Overtaken(by_exit=theirs is None) from None
        if len(topics) > 1:
            raise self.part(_different_calls(*sorted(topics)[:2]))
        return result

    def ask_early(self) -> None:
        """Say that this rank will not skip its next call, so that fewer go on without it. Safe in a signal handler."""
        self._network.announce_to_others(Notice(Round(self._name, self._count + 1), _ASKED))

    def part(self, message: str) -> RanksParted:
        """Make this and all later calls fail, on all ranks. Returns the error to raise."""
        self._network.announce(self._parting, message)
        return RanksParted(self.parting or message)

    def raise_if_parted(self) -> None:
        if self.parting is not None:
            raise RanksParted(self.parting) from None

    def lag(self) -> tuple[int, str] | None:
        """If a neighbour is known to be ahead: the number of this rank's calls, and the topic of one that it lacks."""
        with self._network.changed:
            return next(((self._count, call.topic) for call in self._reports_ahead.values()), None)

    def report_progress(self) -> None:
        """Let the neighbours compare their calls with this rank's. Skipped calls may differ without anyone asking."""
        with self._network.changed:
            if self._reported != self._count:
                self._reported = self._count
                self._network.tell_neighbours(Notice(Round(self._name, self._count), _PROGRESS), self._calls[-1])

    def on_notice(self, notice: Notice, content: Any) -> None:
        with self._network.changed:
            behind = self._count - notice.round.number
            own = self._calls[-1 - behind] if 0 <= behind < len(self._calls) else None
            if notice.kind == _ASKED and own is not None and own.is_skipped:
                self._network.announce(Notice(notice.round, _OVERTAKEN), own.topic)
            elif notice.kind == _OVERTAKEN:
                self.overtakings += 1
            elif notice.kind == _PROGRESS and own is not None:
                self._compare(own, content)
            elif notice.kind == _PROGRESS and behind < 0:
                self._reports_ahead[notice.round.number] = content
            elif notice.kind == _PARTED:
                self.parting = content
                self._network.announce(Notice(Round(self._name, self._count), _ABORTED))  # This ends any wait.
                self._on_parting(content)


def _different_calls(one: str, another: str) -> str:
    where = f"one is at {one} and another at {another}" if one != another else f"they reached {one} in different ways"
    return (
        f"The ranks have parted ways: {where}. All ranks must make the same passes, steps and calls that need all "
        "ranks, in the same order. Look for code that only some ranks run, such as an evaluation on the master."
    )
