"""The one save that may be in flight in this process."""

import atexit
import concurrent.futures.thread  # noqa: F401
import os
import sys
import threading
import traceback
from collections.abc import Callable

from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.snapshot import Arena


class _Background:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.arena = Arena()
        self.urgent_arena = Arena()
        """For what an overlapping save copies at once."""
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._error: BaseException | None = None

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._error = error
            finally:
                self._done.set()

        self._done.clear()
        # No daemon: the interpreter waits for the write before it exits.
        self._thread = threading.Thread(target=run, name="booster-save", daemon=False)
        try:
            self._thread.start()
        except RuntimeError:  # the system has no thread to spare
            self._thread = None
            raise

    def settle(self) -> None:
        """Block until no save is in flight, leaving any error for `wait`, which all ranks call."""
        if self._thread not in (None, threading.current_thread()):
            self._done.wait()  # an interrupted `join` can leave a running thread marked as finished

    def wait(self) -> None:
        """Block until the save in flight is durable, and raise its error once."""
        if self._thread is threading.current_thread():
            raise CheckpointError("A callback of a background save cannot save, load or wait. Do that in the loop.")
        self.settle()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def at_exit(self) -> None:
        try:
            self.wait()
        except Exception:
            print("A background save failed, and the program ended before it heard of that:", file=sys.stderr)
            traceback.print_exc()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)  # an exception in an exit handler would leave the exit status at 0


def _join_threads() -> None:
    while threads := [thread for thread in threading.enumerate() if thread.name in ("booster-save", "booster-mirror")]:
        threads[0].join()


BACKGROUND = _Background()
atexit.register(BACKGROUND.at_exit)
# Clients of stores look up host names on executors, which Python shuts down before it waits for threads. This hook is
# registered after theirs, and so runs before it.
threading._register_atexit(_join_threads)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=BACKGROUND.reset)
