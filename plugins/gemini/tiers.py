"""Where optimizer state rests between steps, and the copies to and from there."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property, partial
from math import prod
from pathlib import Path

import torch

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.core.geometry import Shape
from booster.checkpoint_io.storage.direct_io import align
from booster.checkpoint_io.storage.io_workers import IOWorker, Job
from booster.checkpoint_io.storage.mmap_file import MmapBacking, MmapFile


class Tier(Enum):
    DEVICE = auto()
    HOST = auto()
    DISK = auto()


class InMemory:
    """One state tensor of one parameter. Ranges count its flattened elements."""

    def __init__(self, view: torch.Tensor, *, pinned: bool) -> None:
        self.view, self._pinned = view, pinned
        self.place: MmapBacking | None = None

    def in_place(self, start: int, stop: int, device: torch.device) -> torch.Tensor | None:
        """A range's own memory, if an optimizer on that device can work on it."""
        return self.view.view(-1)[start:stop] if self.view.device == device else None

    def reads(self, start: int, target: torch.Tensor) -> Iterator[Job]:
        return self._copies(target, self.view.view(-1)[start : start + len(target)])

    def writes(self, start: int, source: torch.Tensor) -> Iterator[Job]:
        return self._copies(self.view.view(-1)[start : start + len(source)], source)

    def _copies(self, target: torch.Tensor, source: torch.Tensor) -> Iterator[Job]:
        """The driver copies pageable memory slowly and without overlap, so that goes through pinned chunks."""
        if self._pinned or target.is_cpu == source.is_cpu:
            yield partial(_copy, target, source)
            return
        step = CHUNK_BYTES // source.element_size()
        for at in range(0, len(source), step):
            yield partial(_copy_through_chunk, target[at : at + step], source[at : at + step])

    def rewritten(self) -> None:
        """All of it has been written."""


def _copy(target: torch.Tensor, source: torch.Tensor, worker: IOWorker) -> None:
    worker.stream.copy(target, source)
    worker.stream.flush()


def _copy_through_chunk(target: torch.Tensor, source: torch.Tensor, worker: IOWorker) -> None:
    chunk = worker.buffer.view(0, source.dtype, tuple(source.shape))
    _copy(chunk, source, worker)
    _copy(target, chunk, worker)


class _Files:
    """An offload file, and a second like it once a background save needs one."""

    def __init__(self, folder: Path, size: int) -> None:
        self.first = MmapFile(folder, size)
        self.used = 0

    @cached_property
    def second(self) -> MmapFile:
        return MmapFile(self.first.folder, self.first.size)


class OnFile(InMemory):
    """While a background save reads it, its next values go to the same position of the other file."""

    def __init__(self, files: _Files, position: int, dtype: torch.dtype, shape: Shape) -> None:
        self._files, self._position = files, position
        self._next = files.first
        self._move(dtype, shape)

    def _move(self, dtype: torch.dtype, shape: Shape) -> None:
        self._file = self._next
        self.view = self._file.view(self._position, dtype, shape)

    @property
    def place(self) -> MmapBacking:  # type: ignore[override]
        return MmapBacking(self._file, self._freeze)

    def _freeze(self) -> None:
        self._next = self._files.second if self._file is self._files.first else self._files.first

    def in_place(self, start: int, stop: int, device: torch.device) -> None:
        return None

    def _windows(self, start: int, values: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """`start` is a multiple of the disk's alignment, and so is the range's length unless it is the last."""
        data = values.view(torch.uint8) if len(values) else values
        for at in range(0, len(data), CHUNK_BYTES):
            yield self._position + start * values.element_size() + at, data[at : at + CHUNK_BYTES]

    def reads(self, start: int, target: torch.Tensor) -> Iterator[Job]:
        return (partial(_read, self._file, *window) for window in self._windows(start, target))

    def writes(self, start: int, source: torch.Tensor) -> Iterator[Job]:
        return (partial(_write, self._next, *window) for window in self._windows(start, source))

    def rewritten(self) -> None:
        if self._next is not self._file:
            self._move(self.view.dtype, tuple(self.view.shape))


def _read(file: MmapFile, position: int, target: torch.Tensor, worker: IOWorker) -> None:
    file.transfer(position, worker.buffer.bytes[: align(len(target))], writing=False)
    _copy(target, worker.buffer.tensor[: len(target)], worker)


def _write(file: MmapFile, position: int, source: torch.Tensor, worker: IOWorker) -> None:
    _copy(worker.buffer.tensor[: len(source)], source, worker)
    file.transfer(position, worker.buffer.bytes[: align(len(source))], writing=True)


class Disk:
    """Hands out room in offload files. A file goes when the last of its tensors does."""

    _LEAST = 64 << 20
    """The size of a file for state that has no reserved room. Each file takes two descriptors."""

    def __init__(self, folder: Path, reserve: int) -> None:
        self._folder = folder
        self._files = _Files(folder, reserve) if reserve else None

    def allocate(self, dtype: torch.dtype, shape: Shape) -> OnFile:
        size, files = align(prod(shape) * dtype.itemsize), self._files
        if files is None or files.used + size > files.first.size:
            files = self._files = _Files(self._folder, max(size, self._LEAST))
        files.used += size
        return OnFile(files, files.used - size, dtype, shape)
