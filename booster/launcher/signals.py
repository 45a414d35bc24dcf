"""The launcher's signals, and its one way to wait."""

import os
import select
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

STOPS = (signal.SIGTERM, signal.SIGUSR1)
"""The workers are to save, and then end."""
CANCELS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Inbox:
    """A wait ends as soon as a signal comes, a child exits, or another thread calls `wake`."""

    def __init__(self, more_signals: Iterable[int]) -> None:
        self._signals: list[int] = []
        self._reading, self._writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in {*STOPS, *CANCELS, signal.SIGTSTP, *more_signals}:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup has ignored it.
                signal.signal(number, lambda number, _: self._signals.append(number))

    def wait(self, seconds: float, *files: Any) -> None:
        select.select([self._reading, *files], [], [], seconds)
        with suppress(BlockingIOError):
            os.read(self._reading, 1 << 16)

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._writing, b"\0")

    def next_signal(self) -> int | None:
        return self._signals.pop(0) if self._signals else None


class Clock:
    """Seconds during which this process ran, so that a job that was suspended does not time out when it continues."""

    def __init__(self, tick: float) -> None:
        """It must be read about every `tick` seconds."""
        self._longest_gap = 2 * tick + 0.2
        self._seconds, self._read_at = 0.0, time.monotonic()

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, self._longest_gap)
        return self._seconds
