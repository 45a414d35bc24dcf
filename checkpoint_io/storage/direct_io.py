"""Large files, read and written in chunks, past the page cache where the file system allows it."""

import ctypes
import errno
import mmap
import os
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.storage import posix
from booster.checkpoint_io.storage.base import Receipts

ALIGNMENT = 4096
"""Direct I/O wants offsets, lengths and addresses that are multiples of this."""

_LIBC = ctypes.PyDLL(None)  # PyDLL keeps the GIL, which takes longer to get back than the call does.
_O_DIRECT = getattr(os, "O_DIRECT", 0)
# EFAULT comes from drivers whose pinned memory does not allow direct I/O.
_REFUSALS = posix.UNSUPPORTED | {errno.EFAULT}


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _File:
    """A buffered descriptor, and a direct one for as long as the file system accepts it."""

    def __init__(self, path: Path, flags: int) -> None:
        self.path = path
        self._buffered = os.open(path, flags, 0o666)
        self._direct: int | None = None
        try:
            if _O_DIRECT:
                self._direct = os.open(path, flags & os.O_ACCMODE | _O_DIRECT)
        except OSError as error:
            if error.errno not in _REFUSALS:
                os.close(self._buffered)
                raise
        self._refused = False

    def _give_up_direct(self, error: OSError) -> None:
        if error.errno not in _REFUSALS:
            raise error
        self._refused = True

    def close(self) -> None:
        try:
            os.close(self._buffered)
        finally:
            if self._direct is not None:
                os.close(self._direct)


class DirectWriter(_File):
    """A file of known size, into which several threads write aligned chunks."""

    def __init__(self, path: Path, size: int, *, exists: bool = False) -> None:
        """With `exists`, another writer has created the file and reserved its space."""
        super().__init__(path, os.O_WRONLY | (os.O_NOFOLLOW if exists else os.O_CREAT | os.O_EXCL))
        self._size = size
        self._reserved = exists
        self._lock = threading.Lock()

    def _reserve(self) -> None:
        # Writes that extend a file are serialised by the kernel; and this way a full disk shows at once.
        with self._lock:
            if not self._reserved and self._direct is not None:
                posix.preallocate(self._direct, align(self._size))
            self._reserved = True

    def write(self, offset: int, data: memoryview) -> None:
        """Write an aligned buffer, or the end of the file. Padding past the file's size is cut off by `finish`."""
        with posix.with_filename(self.path):
            self._reserve()
            if self._direct is not None and not self._refused:
                try:
                    return posix.write_all(self._direct, data, offset)
                except OSError as error:
                    self._give_up_direct(error)
            posix.write_all(self._buffered, data, offset)

    def finish(self) -> None:
        with posix.with_filename(self.path):
            os.ftruncate(self._buffered, self._size)
        self.flush()

    def flush(self) -> Receipts:
        with posix.with_filename(self.path):
            posix.flush(self._buffered)
        return {}


class DirectReader(_File):
    """An existing file, read by one thread."""

    def __init__(self, path: Path) -> None:
        with posix.reading(path):
            super().__init__(path, os.O_RDONLY)
        with suppress(AttributeError, OSError):
            os.posix_fadvise(self._buffered, 0, 0, os.POSIX_FADV_SEQUENTIAL)

    @cached_property
    def _mapping(self) -> "np.ndarray[Any, Any]":
        """A mapping of the file that is never read. It is only for asking the kernel which pages are cached."""
        try:
            return np.frombuffer(mmap.mmap(self._buffered, 0, access=mmap.ACCESS_READ), np.uint8)
        except (OSError, ValueError):
            return np.empty(0, np.uint8)

    def is_cached(self, offset: int) -> bool:
        """Whether the file is in the page cache. It looks 2 MiB past `offset`, beyond the header's read-ahead."""
        if not len(self._mapping):
            return False
        start = min(offset + (2 << 20), len(self._mapping) - 1) // mmap.PAGESIZE * mmap.PAGESIZE
        address, residency = ctypes.c_void_p(self._mapping.ctypes.data + start), ctypes.c_ubyte()
        return not _LIBC.mincore(address, ctypes.c_size_t(1), ctypes.byref(residency)) and bool(residency.value & 1)

    def close(self) -> None:
        vars(self).pop("_mapping", None)
        super().close()

    def read(self, offset: int, length: int, buffer: memoryview, *, direct: bool) -> None:
        """Fill the start of a buffer. For a direct read it is aligned, and has room for `length` rounded up."""
        done = 0
        try:
            if direct and self._direct is not None and not self._refused and offset % ALIGNMENT == 0:
                try:
                    done = os.preadv(self._direct, [buffer[: align(length)]], offset)
                except OSError as error:
                    self._give_up_direct(error)
            while done < length:
                count = os.preadv(self._buffered, [buffer[done:length]], offset + done)
                if not count:
                    raise damaged(self.path, "it is truncated")
                done += count
        except OSError:
            with posix.reading(self.path):  # Entering this only on failure keeps the common path fast.
                raise
