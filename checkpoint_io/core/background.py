"""Running one task at a time beside training: a background save, or a copy to the mirror."""

import concurrent.futures.thread  # noqa: F401
import threading
from collections.abc import Callable

from booster.checkpoint_io.errors import CheckpointError


class _TaskThread(threading.Thread):
    """It is no daemon, so the interpreter finishes the task before it exits."""


class BackgroundRunner:
    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._done.set()
        self._error: BaseException | None = None

    def start(self, task: Callable[[], None]) -> None:
        """Run a task on a new thread. The task before it must have ended."""

        # If this call is interrupted, the thread may or may not exist. Whichever side takes the claim ends the task.
        claim, done = threading.Lock(), threading.Event()

        def run() -> None:
            if claim.acquire(blocking=False):
                try:
                    task()
                except BaseException as error:
                    self._error = error
                finally:
                    done.set()

        try:
            self._thread, self._done = _TaskThread(target=run, name=self._name, daemon=False), done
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
        error, self._error = self._error, None
        if error is not None:
            raise error


def _join_all_tasks() -> None:
    # A save that ends may start a copy to the mirror, so look again after each.
    while threads := [
        thread for thread in threading.enumerate() if isinstance(thread, _TaskThread) and thread.is_alive()
    ]:
        threads[0].join()


# Storage clients resolve host names on executors, which Python shuts down before it joins threads. Exit hooks run in
# reverse order, so importing `concurrent.futures.thread` above makes this one run while the executors still work.
threading._register_atexit(_join_all_tasks)  # type: ignore[attr-defined]
