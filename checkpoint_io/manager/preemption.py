"""Requests to stop: by signal, as schedulers announce a preemption, or from the program."""

import os
import signal
import threading
import warnings
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from booster.checkpoint_io.core import heartbeat

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class PreemptionHandler:
    """A flag on this rank. The manager makes the ranks agree on it."""

    def __init__(self) -> None:
        self.requested = False
        self.on_request: Callable[[], None] = lambda: None
        """It runs within the signal handler."""
        self.links: list[_Link] = []

    def request(self) -> None:
        was_requested, self.requested = self.requested, True
        if not was_requested:
            self.on_request()

    def listen(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            warnings.warn("Only the main thread can handle signals, so SIGTERM will not save the run.", stacklevel=4)
        elif not self.links:
            for number in SIGNALS:
                self.links.append(link := _Link(self, signal.getsignal(number)))
                signal.signal(number, link)

    def stop_listening(self) -> None:
        self.links = []
        if threading.current_thread() is threading.main_thread():
            _remove_unused_links()


class _Link:
    """One signal handler in a chain. Managers close in any order, so a link may be out of use and still be called."""

    def __init__(self, listener: PreemptionHandler, previous: Any) -> None:
        self._listener = weakref.ref(listener)
        self.previous = signal.SIG_DFL if previous is None else previous

    @property
    def listener(self) -> PreemptionHandler | None:
        """None once it has stopped listening, or is gone without having stopped."""
        listener = self._listener()
        return listener if listener is not None and self in listener.links else None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        link: Any = self
        heard = False
        while isinstance(link, _Link):
            if (listener := link.listener) is not None:
                heartbeat.note_stop_signal(number)
                listener.request()
                heard = True
            link = link.previous
        if callable(link):
            link(number, frame)
        elif link == signal.SIG_DFL and not heard and signal.getsignal(number) is self:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _remove_unused_links() -> None:
    for number in SIGNALS:
        while isinstance(link := signal.getsignal(number), _Link) and link.listener is None:
            signal.signal(number, link.previous)


def _stop_listening_in_child() -> None:
    # Otherwise a forked pool worker would swallow the SIGTERM by which its pool ends it.
    for number in SIGNALS:
        while isinstance(link := signal.getsignal(number), _Link):
            signal.signal(number, link.previous)


os.register_at_fork(after_in_child=_stop_listening_in_child)
