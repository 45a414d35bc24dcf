"""Tensors in memory-mapped files."""

import ctypes
import errno
import fcntl
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch

from booster.checkpoint_io.core.geometry import Shape
from booster.checkpoint_io.storage import posix
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.direct_io import align

_LIBC = ctypes.CDLL(None)
_O_DIRECT = getattr(os, "O_DIRECT", 0)


def release_pages(address: int, size: int) -> None:
    """Hand a mapped file's pages back to the kernel, which reads them again if needed. Threads may be using them."""
    _LIBC.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def mapped_ranges(path: Path, tensors: Iterable[torch.Tensor]) -> list[tuple[int, int]]:
    """The address ranges at which a library has mapped a file to make these tensors. Empty without Linux's /proc."""
    addresses, suffix = [tensor.data_ptr() for tensor in tensors], f" {path.resolve()}"
    with suppress(OSError):
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        spans = [line.split()[0].split("-") for line in lines if line.endswith(suffix)]
        ranges = [(int(start, 16), int(stop, 16)) for start, stop in spans]
        return [(start, stop) for start, stop in ranges if any(start <= each < stop for each in addresses)]
    return []


class MmapFile:
    """A file without a name, which the kernel removes when the process ends, however it ends.

    Its tensors are mapped into memory. The pages that have been touched count as the process's until `release`.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self.folder, self.size = folder, align(max(size, 1))
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, prefix="booster-offload-") as file:
            self._descriptor = descriptor = os.dup(file.fileno())
        close = weakref.finalize(self, os.close, descriptor)
        close.atexit = False
        try:
            # Writing to a mapped page that the disk has no room for would kill the process. Checking first
            # avoids filling the disk, even briefly, for its other users.
            if self.size > shutil.disk_usage(folder).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if not posix.preallocate(descriptor, self.size):
                os.ftruncate(descriptor, self.size)
            self._map = mmap.mmap(descriptor, self.size)
        except OSError as error:
            close()
            raise OSError(error.errno, f"{error.strerror} for {self.size / 1e9:.3g} GB", str(folder)) from None
        self._address = ctypes.addressof(ctypes.c_ubyte.from_buffer(self._map))
        with suppress(OSError):
            self._set_direct(True)

    def _set_direct(self, direct: bool) -> None:
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & ~_O_DIRECT
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | _O_DIRECT if direct else flags)

    def view(self, position: int, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
        with torch.inference_mode(False):
            if not prod(shape):
                return torch.empty(shape, dtype=dtype, device="cpu")
            return torch.frombuffer(self._map, dtype=dtype, count=prod(shape), offset=position).view(shape)

    def release(self) -> None:
        release_pages(self._address, self.size)

    def transfer(self, position: int, buffer: memoryview, *, writing: bool) -> None:
        """Write or fill an aligned buffer, past the page cache where the file system allows it."""
        try:
            self._transfer(position, buffer, writing)
        except OSError as error:
            if error.errno not in posix.UNSUPPORTED | {errno.EFAULT}:
                raise
            self._set_direct(False)
            self._transfer(position, buffer, writing)

    def _transfer(self, position: int, buffer: memoryview, writing: bool) -> None:
        if writing:
            return posix.write_all(self._descriptor, buffer, position)
        while buffer:
            if not (done := os.preadv(self._descriptor, [buffer], position)):
                raise OSError(errno.EIO, "The offload file has been cut short")
            buffer, position = buffer[done:], position + done


class MmapBacking(NamedTuple):
    """The file behind a memory-mapped piece."""

    file: MmapFile
    freeze: Callable[[], None]
    """Keeps the mapped values unchanged until the next background save begins, so that this save needs no copy."""


@contextmanager
def releasing_pages(
    backings: Iterable[MmapBacking | None], on_progress: OnProgress, every: int = 8
) -> Iterator[Callable[[], None]]:
    """Wrap a progress function so that it also releases the files' pages, which would pile up in the process."""
    files, calls = {backing.file for backing in backings if backing is not None}, count()

    def release() -> None:
        for file in files:
            file.release()

    def release_and_report() -> None:
        if next(calls) % every == 0:
            release()
        on_progress()

    try:
        yield release_and_report if files else on_progress
    finally:
        release()
