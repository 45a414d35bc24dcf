"""A file that must be written from start to end, as on most remote storage and on mounted buckets."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress

from booster.checkpoint_io.errors import CheckpointError

Append = Callable[[memoryview], object]


class WriteAborted(CheckpointError):
    """Another thread failed, so the file will not be finished."""


class SequentialWriter:
    """Each thread waits until the bytes before its own are written."""

    def __init__(self, stream: AbstractContextManager[Append], size: int) -> None:
        """Leaving `stream` normally makes the file durable."""
        self._stack = ExitStack()
        self._append = self._stack.enter_context(stream)
        self._size, self._position, self._closed = size, 0, False
        self._turn = threading.Condition()

    def write(self, offset: int, data: memoryview) -> None:
        if offset >= self._size:
            return
        with self._turn:
            self._turn.wait_for(lambda: self._closed or self._position == offset)
            if self._closed:
                raise WriteAborted
            self._append(data := data[: self._size - offset])
            self._position += len(data)
            self._turn.notify_all()

    def finish(self) -> None:
        self._stack.close()

    def close(self) -> None:
        with self._turn, suppress(Exception), self._stack:
            self._closed = True
            self._turn.notify_all()
            raise WriteAborted  # A stream that is still open sees the error, and discards its file.
