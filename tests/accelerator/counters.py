"""What the backend reports, with the line that caused it."""

import contextlib
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Report(NamedTuple):
    category: str
    kind: str
    amount: int
    """Bytes, for a copy, a collective or pinning."""
    line: str
    thread: str


@dataclass
class Counts:
    """What all threads of this process did within `counting()`. Its text lists that by source line."""

    reports: list[Report] = field(default_factory=list)

    def of(self, category):
        """One of "sync", "stream", "pin", "pinned copy", "pageable copy", "collective" and "freed in use"."""
        return [report for report in self.reports if report.category == category]

    @property
    def syncs(self):
        """How often the host waited for the device, by kind: "device", "stream", "event", "item", a blocking "copy to
        host" or "copy to device", or the name of an operator whose result the host needs."""
        return Counter(report.kind for report in self.of("sync"))

    @property
    def streams(self):
        return len(self.of("stream"))

    @property
    def pageable_copies(self):
        return len(self.of("pageable copy"))

    def bytes(self, category):
        return sum(report.amount for report in self.of(category))

    def __str__(self):
        lines = Counter(f"{each.category}: {each.kind} at {each.line} ({each.thread})" for each in self.reports)
        return "\n".join(f"{count:5} x {line}" for line, count in sorted(lines.items()))


_counting = []
_contexts = {}


@contextlib.contextmanager
def counting():
    counts = Counts()
    _counting.append(counts)
    try:
        yield counts
    finally:
        _counting[:] = [other for other in _counting if other is not counts]


def contexts():
    """The indices of the devices on which this process has opened a context, each with what opened it."""
    return dict(_contexts)


def note(category, kind, amount):
    if category == b"context":
        _contexts[amount] = f"{kind.decode()} at {_line()} ({threading.current_thread().name})"
    for counts in _counting:
        counts.reports.append(
            Report(category.decode(), kind.decode(), amount, _line(), threading.current_thread().name)
        )


def _line():
    """The innermost line outside torch and the simulation: Booster's, another library's or the test's."""
    frame = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", "contextlib", __package__)):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}" if frame else "a thread of torch"
