"""Tensors that lie on a disk instead of in memory."""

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

from booster.checkpoint_io.geometry import Shape
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.storage.direct import align

_LIBC = ctypes.CDLL(None)
_O_DIRECT = getattr(os, "O_DIRECT", 0)


def release_pages(address: int, size: int) -> None:
    """Hand a mapped file's pages back to the kernel, which reads them again if needed. Threads may be using them."""
    _LIBC.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


class PagedFile:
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
            # Writing to a mapped page that the disk has no room for would kill the process. The first check spares
            # others a disk that is filled for a moment.
            if self.size > shutil.disk_usage(folder).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.posix_fallocate(descriptor, 0, self.size)
            self._map = mmap.mmap(descriptor, self.size)
        except OSError as error:
            close()
            raise OSError(error.errno, f"{error.strerror} for {self.size / 1e9:.3g} GB", str(folder)) from None
        self._address = ctypes.addressof(ctypes.c_ubyte.from_buffer(self._map))
        with suppress(OSError):
            self._set_direct(True)

    def _set_direct(self, direct: bool) -> None:
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & ~_O_DIRECT
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | _O_DIRECT * direct)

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
            if error.errno not in local.UNSUPPORTED | {errno.EFAULT}:
                raise
            self._set_direct(False)
            self._transfer(position, buffer, writing)

    def _transfer(self, position: int, buffer: memoryview, writing: bool) -> None:
        if writing:
            return local.write_all(self._descriptor, buffer, position)
        while buffer:
            if not (done := os.preadv(self._descriptor, [buffer], position)):
                raise OSError(errno.EIO, "The offload file has been cut short")
            buffer, position = buffer[done:], position + done


class OnDisk(NamedTuple):
    """Where a piece lies, if not in memory."""

    file: PagedFile
    freeze: Callable[[], None]
    """Keeps these values as they are until the next background save begins, so that this one needs no copy."""


@contextmanager
def releasing(
    places: Iterable[OnDisk | None], tick: Callable[[], None], every: int = 8
) -> Iterator[Callable[[], None]]:
    """A progress function that also keeps the files' pages from piling up in the process."""
    files, ticks = {place.file for place in places if place is not None}, count()

    def release() -> None:
        for file in files:
            file.release()

    def tick_and_release() -> None:
        if next(ticks) % every == 0:
            release()
        tick()

    try:
        yield tick_and_release if files else tick
    finally:
        release()
