"""The threads that carry out a save's or a load's windows."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import torch

from booster.checkpoint_io.buffers import Buffer, Mover, borrowed
from booster.checkpoint_io.storage.direct import WindowReader
from booster.checkpoint_io.storage.ranges import STRETCH
from booster.checkpoint_io.storage.sequential import Abandoned
from booster.checkpoint_io.storage.url import Location, Url

THREADS = 4
STORE_THREADS = 8
"""More for a store, where each request waits for the network."""
MAX_THREADS = 32


def threads_for(path: Location) -> int:
    return STORE_THREADS if isinstance(path, Url) else THREADS


class Worker:
    """What one thread reuses from job to job."""

    def __init__(self, cleanup: ExitStack, pinned: bool) -> None:
        self._cleanup, self._pinned = cleanup, pinned
        self._reader: WindowReader | None = None
        self.mover = Mover()
        cleanup.callback(self._close_reader)

    @cached_property
    def buffer(self) -> Buffer:
        return self._cleanup.enter_context(borrowed(pinned=self._pinned))

    @cached_property
    def inbox(self) -> Buffer:
        return self._cleanup.enter_context(borrowed(pinned=False))

    @cached_property
    def stretch(self) -> Buffer:
        """Several windows in a row, for a file in a store."""
        return Buffer(STRETCH, pinned=self._pinned)

    def reader(self, path: Path) -> WindowReader:
        """An open file. Only the last is kept, as a checkpoint can have more files than a process has descriptors."""
        if self._reader is None or self._reader.path != path:
            self._close_reader()
            self._reader = WindowReader(path)
        return self._reader

    def _close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()


Job = Callable[[Worker], object]


def run_jobs(
    lanes: Sequence[Sequence[Job]], tensors: Iterable[torch.Tensor], tick: Callable[[], None], threads: int = THREADS
) -> None:
    """Run each lane's jobs on threads of its own, starting them in order. The first error stops all and is raised.

    `tensors` are those that the jobs touch, and `tick` is told of progress.
    """
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    for device in devices:
        torch.accelerator.synchronize(device)  # the workers' streams do not wait for the training streams
    errors: list[BaseException] = []

    def work(jobs: deque[Job]) -> None:
        try:
            with ExitStack() as cleanup, torch.inference_mode():
                for device in devices:
                    torch.accelerator.set_device_index(device)  # else pinning would open a context on device 0
                worker = Worker(cleanup, pinned=bool(devices))
                while not errors:
                    try:
                        job = jobs.popleft()
                    except IndexError:
                        break
                    job(worker)
                    tick()
        except BaseException as error:
            errors.append(error)

    # Plain threads, because an executor takes no work once the interpreter is exiting, and a background save may be
    # starting just then.
    pool = [
        threading.Thread(target=work, args=(jobs,), name="booster-io", daemon=True)
        for jobs in map(deque, lanes)
        for _ in range(min(threads, len(jobs)))
    ]
    for thread in pool:
        thread.start()
    try:
        for thread in pool:
            thread.join()
    except BaseException as interrupt:
        errors.append(interrupt)
        for thread in pool:
            thread.join(1)
        raise
    if errors:
        raise next((error for error in errors if not isinstance(error, Abandoned)), errors[0])
