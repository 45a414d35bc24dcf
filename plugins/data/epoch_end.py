"""Ending an epoch together, when each rank has data of its own and some have less than others.

A loader cannot know whether its loop needs the other ranks, so it never starts a collective by itself. The calls that
all ranks make together do: a step, a sharded model's forward pass, and the combining of metrics. These are the
meetings. At a loop's first meeting, a roll call finds out whether all ranks are in it. If they are, each meeting starts
an all-reduce of how many batches they have in hand, which the loop waits for only when it needs the answer.
"""

import itertools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from booster.checkpoint_io.core.torch_internals import disable_dynamo
from booster.plugins import distributed
from booster.plugins.data import roll_call
from booster.plugins.data.read_ahead import Item, ReadAhead

_MOST_READ_AHEAD = 64
_ROLL_CALLS = 2
"""A rank may be late for the first, but the collective that follows it brings the ranks together."""
_LOOPS_APART = 2
"""After this many loops in a row that the ranks did not share, a loader's loops stop asking."""


@dataclass
class OwnData:
    """What the loops over one loader have in common."""

    kind: str
    """Describes the loader in the same way on all ranks."""
    has_workers: bool
    number: int = field(default_factory=itertools.count().__next__)
    stride: int = 1
    """The most batches that were taken between two meetings."""
    loops_apart: int = 0
    dropped: int = 0
    """How many batches the previous loop read ahead and left unused."""
    _warnings: set[str] = field(default_factory=set)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            warnings.warn(message, stacklevel=4)


class Loop(Iterator[Item]):
    """One loop over a rank's own data. It ends where the shortest rank's does, if the ranks train in it."""

    def __init__(self, batches: ReadAhead, data: OwnData, limit: int | None) -> None:
        """`limit` is what `remaining` returned when the loader was saved."""
        self.batches, self.data = batches, data
        self.thread = threading.current_thread()
        self.trains = limit is not None
        self.roll_calls = 0
        """How often the ranks were asked whether they are in this loop."""
        self.is_shared = self.is_closed = self.is_reading = False
        self._limit, self._longest = limit, 0
        self._certain = 0
        """How many batches all ranks are known to have."""
        self._met_at = 0
        self._answer: Callable[[], list[int]] | None = None
        if data.dropped and not data.has_workers:
            data.warn_once(
                "dropped",
                f"The previous loop over this loader was left with {data.dropped} batches read ahead. If the stream "
                "goes on where it stopped, rather than from its start, they are lost: keep one iterator over it.",
            )
        _MEETINGS.open.append(self)

    def __next__(self) -> Item:
        taken = self.batches.taken
        if taken >= self._certain:
            self.settle()
        if taken == self._limit and self._ends_here():
            raise StopIteration
        self.is_reading = True
        try:
            item = next(self.batches, None)
            if self.is_shared and self.data.has_workers:  # A batch at a time, so that workers load beside training.
                self.batches.count_up_to(self._wanted())
        finally:
            self.is_reading = False
        if item is None:
            _MEETINGS.note_leaving(self)
            raise StopIteration
        return item

    def _ends_here(self) -> bool:
        taken = self.batches.taken
        if self._longest <= taken:
            return True
        if self.trains:
            self.data.warn_once(
                "uneven",
                f"This loader has more batches on some ranks than on others. All ranks end the epoch with the "
                f"shortest, after {taken} batches, and the others' remaining samples are left out. To train on all "
                "of them, even the data out or leave its division to Booster (split=True).",
            )
        elif taken < self._met_at + self.data.stride:
            raise RuntimeError(
                f"Some ranks have run out of data after {taken} batches and others have not, but this loop makes calls "
                "that need all ranks: gather_for_metrics(), reduce() or a sharded model. Combine the results once, "
                "after the loop. For a sharded model, even the data out or leave its division to Booster (split=True)."
            )
        return self.trains

    def _wanted(self) -> int:
        """Workers read ahead anyway, and one more batch lets the loop go on while the all-reduce is under way."""
        return self.batches.taken + min(self.data.stride + self.data.has_workers, _MOST_READ_AHEAD)

    def note_meeting(self) -> None:
        self.data.stride = max(self.data.stride, self.batches.taken - self._met_at)
        self._met_at = self.batches.taken

    def exchange(self, device: torch.device) -> None:
        """All ranks call it at the same meeting, also those that have left the loop since the previous one."""
        self.is_reading = True
        try:
            count = 0 if self.is_closed else self.batches.count_up_to(self._wanted())
        finally:
            self.is_reading = False
        taken, has_end = self.batches.taken, self.batches.length is not None
        self._answer = _start_max([count, -count, taken, -taken, has_end, self.is_closed], device)

    def settle(self) -> None:
        """Take the last exchange's answer, from which all ranks draw the same conclusion."""
        answer, self._answer = self._answer, None
        if answer is None:
            return
        most, negated_fewest, furthest, negated_least_far, any_has_end, any_is_closed = answer()
        self._certain = -negated_fewest
        if any_is_closed:
            self.is_shared = False
        elif furthest != -negated_least_far:
            self.is_shared, self.data.loops_apart = False, _LOOPS_APART
            self.data.warn_once(
                "apart",
                "The ranks take different numbers of batches from this loader in a step, so Booster cannot end its "
                "epochs together. See to it that all ranks make equally many steps.",
            )
        elif any_has_end:
            self.is_shared, self._limit, self._longest = False, self._certain, most

    def remaining(self) -> int | None:
        """How many more batches training takes, if known. A resumed loop needs it before its first meeting."""
        self.settle()
        return self._limit - self.batches.taken if self.trains and self._limit is not None else None

    def close(self) -> None:
        self.is_closed, self.data.dropped = True, self.batches.unused if self._limit != self.batches.taken else 0
        self.batches.close()
        _MEETINGS.open.remove(self)


def _start_max(values: list[int], device: torch.device) -> Callable[[], list[int]]:
    """Start an all-reduce on the device, where it takes few hops. The returned function waits for it alone."""
    tensor = torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
    work = dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True)
    wait = work.wait
    if device.type != "cpu":
        work.wait()  # This orders the copy after the all-reduce, and does not block the host.
        tensor, copied = tensor.to("cpu", non_blocking=True), torch.Event(device)
        copied.record()
        wait = copied.synchronize

    def result() -> list[int]:
        wait()
        return tensor.tolist()

    return result


class _Meetings:
    def __init__(self) -> None:
        self.open: list[Loop] = []
        self._shared: list[Loop] = []
        """The loops that all ranks are in, in the same order on all."""
        self._count = 0
        self._calls: Counter[str] = Counter()
        """The roll calls since the last meeting, by kind of loader."""
        self._left: list[str] = []

    def is_reading(self) -> bool:
        """A stream may itself call a sharded model, and that is no meeting of the loops."""
        return any(loop.is_reading for loop in self._own_loops())

    def _own_loops(self) -> list[Loop]:
        """A loop in another thread, such as a prefetcher's, does not keep pace with the meetings."""
        return [loop for loop in reversed(self.open.copy()) if loop.thread is threading.current_thread()]

    def _name(self, loop: Loop) -> str:
        return f"{self._count}/{loop.data.kind}/loader{loop.data.number}"

    def note_leaving(self, loop: Loop) -> None:
        if not loop.roll_calls and (name := self._name(loop)) not in self._left:
            roll_call.report_leaving(name, loop.batches.taken)
            self._left.append(name)

    def call_rolls(self, device: torch.device, *, trains: bool) -> None:
        while self._left:
            roll_call.report_return(self._left.pop())
        for loop in sorted(self._own_loops(), key=lambda loop: loop.data.kind):
            loop.trains |= trains
            if loop.roll_calls < _ROLL_CALLS and loop.data.loops_apart < _LOOPS_APART:
                self._call_roll(loop, device)

    def _call_roll(self, loop: Loop, device: torch.device) -> None:
        if loop.roll_calls and device.type != "cpu":
            torch.accelerator.synchronize(device)  # Only then has the last collective brought the hosts together.
        data = loop.data
        self._calls[data.kind] += 1
        loop.roll_calls += 1
        if roll_call.all_answer(f"{self._count}/{data.kind}/call{self._calls[data.kind]}"):
            loop.is_shared, loop.roll_calls, data.loops_apart = True, _ROLL_CALLS, 0
            self._shared.append(loop)
        elif leaver := roll_call.find_leaver(self._name(loop), loop.batches.taken):
            raise RuntimeError(
                f"Rank {leaver[0]} ran out of data after {leaver[1]} batches and has left the loop, but this call "
                "needs all ranks. Give every rank data for at least one step, or leave the division of the data to "
                "Booster (split=True)."
            )
        elif loop.roll_calls == _ROLL_CALLS:
            data.loops_apart += 1
            data.warn_once(
                "apart",
                "Only some ranks hold an unfinished iterator over this loader, and finding that out has delayed "
                "them. If that is meant, take the batches that you need and drop the iterator.",
            )

    def meet(self, device: torch.device, *, trains: bool) -> None:
        self.call_rolls(device, trains=trains)
        for loop in self._own_loops():
            loop.note_meeting()
        for loop in self._shared:
            loop.settle()
        self._shared = [loop for loop in self._shared if loop.is_shared]
        for loop in self._shared:
            loop.exchange(device)
        self._count += 1
        self._calls.clear()


_MEETINGS = _Meetings()


@disable_dynamo
def _meet(device: torch.device, trains: bool) -> None:
    if not _MEETINGS.is_reading():
        _MEETINGS.meet(device, trains=trains)


def meet(device: torch.device, *, trains: bool = False) -> None:
    """Call it from a call that all ranks make together. It sends nothing unless they loop over data of their own."""
    if dist.is_initialized() and distributed.size() > 1:
        _meet(device, trains)


def before_backward(device: torch.device) -> None:
    """A loop's first backward pass comes before its first step, and would wait forever for a rank without data."""
    _MEETINGS.call_rolls(device, trains=True)
