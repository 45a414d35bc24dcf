"""Helpers for file descriptors and OS errors."""

import ctypes
import errno
import fcntl
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.storage.sequential import Append

_LIBC = ctypes.CDLL(None, use_errno=True)
_FUSE_TYPE = 0x65735546

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})
"""How a file system says that it lacks a feature."""
REFUSED_BY_MOUNTS = UNSUPPORTED | {errno.EPERM, errno.EXDEV, errno.ESPIPE}


@cache
def host_id() -> str:
    """A name that all processes on this host share until it reboots."""
    with suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return socket.gethostname()


@contextmanager
def with_filename(path: object) -> Iterator[None]:
    """Attach the path to errors of calls that only know a descriptor."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Report a listed file that is gone or unreadable as damage. Denied access does not count as damage."""
    try:
        with with_filename(path):
            yield
    except (FileNotFoundError, NotADirectoryError):
        if isinstance(path, Path) and path.is_symlink():
            raise damaged(path, f"it is a link to {os.readlink(path)}, which does not exist") from None
        raise damaged(path, "the file is missing") from None
    except OSError as error:
        if error.errno in (errno.EIO, errno.ELOOP, errno.ENAMETOOLONG):
            raise damaged(path, os.strerror(error.errno)) from error
        raise


def write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        if not count:
            raise OSError(errno.EIO, "The file system accepted no data")
        data, offset = data[count:], offset + count


def preallocate(descriptor: int, size: int) -> bool:
    """Reserve a file's space. Returns False if the system cannot, where `os.posix_fallocate` would write each block."""
    try:
        fallocate(descriptor, size)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def fallocate(descriptor: int, size: int) -> None:
    """Linux's system call."""
    if not hasattr(_LIBC, "fallocate"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    while _LIBC.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))


def is_fuse(path: Path) -> bool:
    """Whether a user's program serves the file system. Many such keep a copy of a file for each who opens it."""
    status = (ctypes.c_long * 32)()  # Linux's struct statfs begins with the type.
    return sys.platform == "linux" and not _LIBC.statfs(os.fsencode(path), status) and status[0] == _FUSE_TYPE


def fresh_stat(path: Path) -> os.stat_result:
    """NFS answers `stat` from a cache that may be a minute old, but asks its server when a file is opened."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except PermissionError:  # Its size can be known all the same.
        return os.stat(path)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves data in the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextmanager
def creating(path: Path) -> Iterator[int]:
    """Create a file and yield its descriptor. The file is durable once the block ends."""
    with with_filename(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            yield descriptor
            flush(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def appending(path: Path) -> Iterator[Append]:
    """Like `creating`, for a file that is written from start to end."""
    position = 0

    def append(data: memoryview) -> None:
        nonlocal position
        with with_filename(path):
            write_all(descriptor, data, position)
        position += len(data)

    with creating(path) as descriptor:
        yield append
