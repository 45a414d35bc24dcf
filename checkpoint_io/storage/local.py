"""Small files and folders on a POSIX file system, written so that they survive a power cut."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from booster.checkpoint_io.errors import CheckpointError, damaged

PathLike = str | os.PathLike[str]

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})
"""How a file system says that it lacks a feature."""


def resolve(path: PathLike) -> Path:
    """An absolute path, so that a change of directory cannot redirect a background save."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise CheckpointError(f"A checkpoint's path must be a non-empty string or Path, not {path!r:.80}.")
    text = os.fspath(path).removeprefix("file://")
    # Path() collapses the double slash of a URL.
    scheme, separator, _ = text.partition(":/")
    if separator and scheme.isalnum():
        raise CheckpointError(f"{scheme}:// URLs are not supported. Use a local or mounted folder.")
    return Path(text).expanduser().absolute()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Attach the path to errors of calls that only know a descriptor."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def reading(path: Path) -> Iterator[None]:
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


def file_size(path: Path) -> int:
    with reading(path):
        status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise damaged(path, "it is not a regular file")
    return status.st_size


def read_range(path: Path, start: int, length: int) -> bytes:
    with reading(path), open(path, "rb") as file:
        file.seek(start)
        return file.read(length)


def read_bytes(path: Path, limit: int) -> bytes:
    size = file_size(path)
    if size > limit:
        raise damaged(path, f"it has {size} bytes, over the limit of {limit}")
    return read_range(path, 0, size)


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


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


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)


def remove(path: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        os.rmdir(folder)
