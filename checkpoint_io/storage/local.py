"""Small files and folders on a POSIX file system, written so that they survive a power cut."""

import errno
import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from booster.checkpoint_io.errors import CheckpointError, damaged
from booster.checkpoint_io.storage.sequential import Append
from booster.checkpoint_io.storage.url import Location, Status

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})
"""How a file system says that it lacks a feature."""
REFUSED_BY_MOUNTS = UNSUPPORTED | {errno.EPERM, errno.EXDEV, errno.ESPIPE}

_in_order: dict[int, bool] = {}


@cache
def machine() -> str:
    """Equal for the processes of one running host."""
    with suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return socket.gethostname()


@contextmanager
def naming(path: Location) -> Iterator[None]:
    """Attach the path to errors of calls that only know a descriptor."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def reading(path: Location) -> Iterator[None]:
    """Report a listed file that is gone or unreadable as damage. Denied access is no damage."""
    try:
        with naming(path):
            yield
    except (FileNotFoundError, NotADirectoryError):
        raise damaged(path, "the file is missing") from None
    except OSError as error:
        if error.errno in (errno.EIO, errno.ELOOP, errno.ENAMETOOLONG):
            raise damaged(path, os.strerror(error.errno)) from error
        raise


def status(path: Path) -> Status | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Status(found.st_size, (found.st_ino, found.st_mtime_ns))


def file_size(path: Path) -> int:
    with reading(path):
        found = os.stat(path)
    if not stat.S_ISREG(found.st_mode):
        raise damaged(path, "it is not a regular file")
    return found.st_size


def read_range(path: Path, start: int, length: int) -> bytes:
    with reading(path), open(path, "rb") as file:
        file.seek(start)
        return file.read(length)


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def kinds_in(folder: Path) -> dict[str, bool]:
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
    except (FileNotFoundError, NotADirectoryError):
        return {}


def write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        if not count:
            raise OSError(errno.EIO, "The file system accepted no data")
        data, offset = data[count:], offset + count


def flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves data in the drive's cache
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextmanager
def creating(path: Path) -> Iterator[int]:
    """The descriptor of a new file, which is durable once the block ends."""
    with naming(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            yield descriptor
            flush(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def appending(path: Path) -> Iterator[Append]:
    """The same, for a file that is written from start to end."""
    position = 0

    def append(data: memoryview) -> None:
        nonlocal position
        with naming(path):
            write_all(descriptor, data, position)
        position += len(data)

    with creating(path) as descriptor:
        yield append


def writes_in_order(probe: Path) -> bool:
    """Whether a file system refuses a write that leaves a gap, as mounted buckets do. Each is tried once."""
    device = os.stat(probe.parent).st_dev
    if device not in _in_order:
        try:
            with creating(probe) as descriptor:
                write_all(descriptor, memoryview(b"\0"), 4096)
                os.ftruncate(descriptor, 1)
            _in_order[device] = False
        except OSError as error:
            if error.errno not in REFUSED_BY_MOUNTS:
                raise
            _in_order[device] = True
        finally:
            with suppress(OSError):
                os.unlink(probe)
    return _in_order[device]


def write_bytes(path: Path, data: bytes) -> None:
    with creating(path) as descriptor:
        write_all(descriptor, memoryview(data), 0)


def sync_folder(folder: Path) -> None:
    """Make the creation, renaming and removal of a folder's entries durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with naming(folder):
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> list[Path]:
    """Create a folder and its parents durably. Returns the new ones, outermost first."""
    if folder.is_dir():
        return []
    created = make_folder(folder.parent)
    try:
        os.mkdir(folder)
    except FileExistsError:
        if not folder.is_dir():
            raise CheckpointError(f"{folder} is a file, where a folder is needed. Choose another path.") from None
        return created
    sync_folder(folder.parent)
    return [*created, folder]


def rename(source: Path, target: Path) -> bool:
    """Returns False if the file system does not rename."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno in REFUSED_BY_MOUNTS:
            return False
        raise
    return True


def link(source: Path, target: Path) -> bool:
    """Returns False if that cannot be done, for whatever reason: writing the file instead will show a real fault."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        return False
    return True


def remove(path: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        os.rmdir(folder)
