"""The questions that ranks put to each other in every step. While the answers are as usual, nothing is sent.

All ranks of a group must ask the same questions in the same order. A `topic` says where a rank is, in words that follow
"is at". `checkpoint_io/distributed/optimistic.py` explains how a rank with an unusual answer is heard.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from booster.checkpoint_io.core.torch_internals import disable_dynamo
from booster.checkpoint_io.distributed.optimistic import Overtaken
from booster.plugins import control, distributed
from booster.plugins.groups import ParallelGroup

V = TypeVar("V", bound=Hashable)

_WARM_UP_CALLS = 2
_KEPT_PLACES = 1 << 16


def _as_bits(flags: Sequence[bool]) -> int:
    """The first flag is the lowest bit. It goes through text, as a shift for each flag would take quadratic time."""
    return int("".join("1" if flag else "0" for flag in reversed(flags)) or "0", 2)


def _as_flags(bits: int, count: int) -> list[bool]:
    return [digit == "1" for digit in f"{bits:0{count}b}"[::-1][:count]]


@disable_dynamo
def any_rank(peers: ParallelGroup, topic: str, flags: Sequence[bool]) -> list[bool]:
    """For each flag, whether any rank has set it. A rank that has set all knows that, and so does not wait."""
    if peers.size == 1 or not flags:
        return list(flags)
    channel = control.channel(peers.ranks)
    try:
        bits = channel.all_reduce(topic, _as_bits(flags), operator.or_, control.TIMEOUT_SECONDS, is_usual=all(flags))
    except Overtaken:
        bits = None
    return [True] * len(flags) if bits is None else _as_flags(bits, len(flags))


@disable_dynamo
def note_progress(topic: str) -> None:
    """Let the watchdog see something that all ranks must do at this point."""
    control.channel().all_reduce(topic, 0, max, control.TIMEOUT_SECONDS, is_usual=True)


class RareEvent:
    """Something that most runs never meet. After the first few times, ranks do not wait to hear that it has not."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._usual_in_a_row = 0
        self._has_happened = False

    @disable_dynamo
    def any_rank(
        self,
        peers: ParallelGroup,
        flags: Sequence[bool],
        if_late: Callable[[], str],
        usual: Sequence[bool] = (),
        *,
        wait: bool = False,
    ) -> list[bool]:
        """For each flag, whether any rank has set it. The event is a flag that is not set in `usual`.

        Once it has happened, the ranks always ask. If the first time is late, and on only some ranks, the others have
        gone on. All then fail with `if_late()`. With `wait`, this rank does not go on without the answer.
        """
        if peers.size == 1 or not flags:
            return list(flags)
        channel, own, expected = control.channel(peers.ranks), _as_bits(flags), _as_bits(usual)
        is_usual = own == expected and self._usual_in_a_row >= _WARM_UP_CALLS and not self._has_happened
        is_usual &= not wait
        sent = own | (own != expected) << len(flags)  # The extra bit keeps the warm-up going while any rank differs.
        try:
            bits = channel.all_reduce(self._topic, sent, operator.or_, control.TIMEOUT_SECONDS, is_usual=is_usual)
        except Overtaken:
            if own & ~expected:
                raise channel.part(if_late()) from None
            bits = None
        bits = expected if bits is None else bits
        self._usual_in_a_row = self._usual_in_a_row + 1 if bits == expected else 0
        self._has_happened |= any(_as_flags(bits & ~expected, len(flags)))
        return _as_flags(bits, len(flags))

    def first_problem(self, problem: str | None) -> str | None:
        """The problem of the lowest rank that has one, for all to raise. If others have gone on, it raises itself."""
        if self.any_rank(ParallelGroup.everyone(), [problem is not None], lambda: str(problem))[0]:
            return distributed.first_problem(problem)[1]
        return None


class Routine(Generic[V]):
    """A series of values that must be the same on all ranks, such as the blocks that a forward pass runs.

    Ranks compare a value only if it is not the one that followed the same beginning last time.
    """

    def __init__(self, describe: Callable[[dict[V, str]], str]) -> None:
        """`describe` makes an error's text from two different values, each with who has it, such as "rank 3"."""
        self._describe = describe
        self._topic, self._place, self._topic_is_new = "", 0, False
        self._expected: dict[int, V] = {}
        """By the hash of the values before it."""

    def restart(self, topic: str, part: str = "") -> None:
        """What follows is expected to go as it did after the last call with the same arguments."""
        self._topic_is_new |= topic != self._topic
        self._topic, self._place = topic, hash((topic, part))

    @disable_dynamo
    def compare(self, peers: ParallelGroup, value: V) -> str | None:
        """What differs, for all to raise. If other ranks have gone on with the expected value, it raises itself."""
        if peers.size == 1:
            return None
        place, self._place = self._place, hash((self._place, value))
        channel, is_usual = control.channel(peers.ranks), place in self._expected and self._expected[place] == value
        own = {value: f"rank {distributed.rank()}"}
        try:
            seen = channel.all_reduce(self._topic, own, _two_distinct, control.TIMEOUT_SECONDS, is_usual=is_usual)
        except Overtaken as error:
            if error.by_exit or place not in self._expected:
                raise channel.part(control.lost_contact(self._topic, error)) from None
            raise channel.part(self._describe({self._expected[place]: "other ranks"} | own)) from None
        if seen is None:
            if self._topic_is_new:  # If this rank alone evaluates, say, the watchdog's next report would be too late.
                self._topic_is_new = False
                channel.report_progress()
            return None
        if len(seen) > 1:
            self._expected.clear()
            return self._describe(seen)
        if len(self._expected) == _KEPT_PLACES:
            self._expected.clear()
        self._expected[place] = value
        return None


def _two_distinct(first: dict[V, str], second: dict[V, str]) -> dict[V, str]:
    others = ((value, who) for value, who in second.items() if value not in first)
    return dict([*first.items(), *others][:2])
