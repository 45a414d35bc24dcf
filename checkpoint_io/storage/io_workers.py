"""The threads that carry out a save's or a load's chunks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import torch

from booster.checkpoint_io.core.buffers import CHUNK_BYTES, Buffer, CopyStream, pooled_buffer
from booster.checkpoint_io.core.streams import Fence, select_used_device
from booster.checkpoint_io.core.thread_pool import run_workers
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.direct_io import DirectReader
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.sequential import WriteAborted
from booster.checkpoint_io.storage.tuning import io_threads


def threads_for(path: Location) -> int:
    return io_threads(remote=fs.is_remote(path))


class IOWorker:
    """The buffers, copy stream and open file that one thread reuses from job to job."""

    def __init__(self, cleanup: ExitStack, pinned: bool) -> None:
        self._cleanup, self.is_pinned = cleanup, pinned
        self._reader: DirectReader | None = None
        self._large: dict[bool, Buffer] = {}
        self.stream = CopyStream()
        cleanup.callback(self._close_reader)

    @cached_property
    def buffer(self) -> Buffer:
        return self._cleanup.enter_context(pooled_buffer(pinned=self.is_pinned))

    @cached_property
    def _receive_buffer(self) -> Buffer:
        return self._cleanup.enter_context(pooled_buffer(pinned=False))

    def window(self, size: int) -> Buffer:
        """A buffer of at least this size."""
        return self.buffer if size <= CHUNK_BYTES else self._large_buffer(size, receives=False)

    def receive_window(self, size: int) -> Buffer:
        """A second one, for a message that is to be unpacked into the first."""
        return self._receive_buffer if size <= CHUNK_BYTES else self._large_buffer(size, receives=True)

    def _large_buffer(self, size: int, *, receives: bool) -> Buffer:
        if receives not in self._large or self._large[receives].size < size:
            self._large[receives] = Buffer(size, pinned=self.is_pinned and not receives)
        return self._large[receives]

    def reader(self, path: Path) -> DirectReader:
        """An open file. Only the last is kept, as a checkpoint can have more files than a process has descriptors."""
        if self._reader is None or self._reader.path != path:
            self._close_reader()
            self._reader = DirectReader(path)
        return self._reader

    def _close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()


Job = Callable[[IOWorker], object]


def run_jobs(
    queues: Sequence[Sequence[Job]],
    tensors: Iterable[torch.Tensor] | Fence,
    on_progress: OnProgress,
    threads: int | None = None,
    on_interrupt: Callable[[], None] = lambda: None,
) -> None:
    """Run each queue's jobs in order, on threads of its own. The first error stops all queues, and is raised.

    `tensors` are those that the jobs read or write. The jobs follow what this thread has queued for them. Any other
    thread than the script's passes a fence that the script's has made. `on_progress` is called after each job.
    """
    fence = tensors if isinstance(tensors, Fence) else Fence(tensors)
    fence.wait()

    def work(jobs: Iterator[Job]) -> None:
        select_used_device()
        with fence.on_copy_streams(), ExitStack() as cleanup, torch.inference_mode():
            worker = IOWorker(cleanup, pinned=bool(fence.devices))
            for job in jobs:
                job(worker)
                on_progress()

    if errors := run_workers(work, queues, threads or io_threads(), on_interrupt):
        raise next((error for error in errors if not isinstance(error, WriteAborted)), errors[0])
