"""Requests to stop: by signal, as schedulers announce a preemption, or from the program."""

import os
import signal
import threading
import warnings
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class PreemptionHandler:
    """A flag on this rank. The manager makes the ranks agree on it."""

    def __init__(self) -> None:
        self.requested = False
        self._previous: dict[int, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            warnings.warn("Only the main thread can handle signals, so SIGTERM will not save the run.", stacklevel=4)
        elif not self._previous:
            self._previous = {number: signal.signal(number, self._handle) for number in SIGNALS}
            _listening.append(self)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.requested = True
        if callable(previous := self._previous.get(number)):
            previous(number, frame)

    def stop_listening(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL if previous is None else previous)
            self._previous = {}
            if self in _listening:
                _listening.remove(self)


_listening: list[PreemptionHandler] = []


def _stop_listening_in_child() -> None:
    # Otherwise a forked pool worker would swallow the SIGTERM by which its pool ends it.
    for handler in reversed(_listening.copy()):
        handler.stop_listening()


os.register_at_fork(after_in_child=_stop_listening_in_child)
