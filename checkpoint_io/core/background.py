"""Running one task at a time beside training: a background save, or a copy to the mirror."""

import concurrent.futures.thread  # noqa: F401
import threading
from collections.abc import Callable
from concurrent.futures import Future

from booster.checkpoint_io.core.streams import select_used_device
from booster.checkpoint_io.errors import CheckpointError


class _TaskThread(threading.Thread):
    """It is no daemon, so the interpreter finishes the task before it exits."""


class _Outcome(Future[None]):
    """It notes whether someone has been given its error, which then need not be raised again."""

    was_read = False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_read = True
        return error

    def on_success(self, action: Callable[[], None]) -> None:
        """Run it on the task's thread, before anyone's wait for the task ends, or at once if the task is done."""
        self.add_done_callback(lambda _: None if Future.exception(self) else action())

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error


class BackgroundRunner:
    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._done.set()
        self.outcome: _Outcome | None = None
        """That of the latest task, until `wait` has ended."""

    def start(self, task: Callable[[], None]) -> None:
        """Run a task on a new thread. The task before it must have ended."""

        # If this call is interrupted, the thread may or may not exist. Whichever side takes the claim ends the task.
        claim, done, outcome = threading.Lock(), threading.Event(), _Outcome()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            if claim.acquire(blocking=False):
                try:
                    select_used_device()
                    task()
                except BaseException as error:
                    outcome.set_exception(error)
                else:
                    outcome.set_result(None)
                finally:
                    done.set()

        try:
            thread = _TaskThread(target=run, name=self._name, daemon=False)
            self._thread, self._done, self.outcome = thread, done, outcome
            self._thread.start()
        except BaseException:
            if claim.acquire(blocking=False):
                done.set()
            raise

    @property
    def is_running(self) -> bool:
        return not self._done.is_set()

    def join(self) -> None:
        """Block until the task has ended, and keep its error for `wait`."""
        if self._thread not in (None, threading.current_thread()):
            self._done.wait()  # `Thread.join` can mark a running thread as finished if Ctrl-C interrupts it.

    def wait(self) -> None:
        """Block until the task has ended, and raise its error once."""
        if self._thread is threading.current_thread():
            raise CheckpointError("A callback of a background save cannot save, load or wait. Do that in the loop.")
        self.join()
        outcome, self.outcome = self.outcome, None
        if outcome is not None and outcome.done() and not outcome.was_read:
            outcome.result()


def _join_all_tasks() -> None:
    # A save that ends may start a copy to the mirror, so look again after each.
    while threads := [
        thread for thread in threading.enumerate() if isinstance(thread, _TaskThread) and thread.is_alive()
    ]:
        threads[0].join()


# Storage clients resolve host names on executors, which Python shuts down before it joins threads. Exit hooks run in
# reverse order, so importing `concurrent.futures.thread` above makes this one run while the executors still work.
threading._register_atexit(_join_all_tasks)  # type: ignore[attr-defined]
