"""The operations on a checkpoint's files, whether they are on this host's file system or in a store."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from booster.checkpoint_io.buffers import WINDOW
from booster.checkpoint_io.errors import CheckpointError, damaged
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.storage.direct import WindowWriter
from booster.checkpoint_io.storage.parallel import REQUESTS, in_parallel
from booster.checkpoint_io.storage.s3_client import Refusal
from booster.checkpoint_io.storage.sequential import SequentialWriter
from booster.checkpoint_io.storage.url import Location, Status, Url, WritableStore, Writer

T = TypeVar("T")
U = TypeVar("U")

FAILURES = (OSError, CheckpointError)
"""What these functions raise."""


def nearest(path: Location) -> Location:
    """The file on this host, if a store has it there."""
    return path if isinstance(path, Path) else path.store.local(path) or path


def each(where: Location, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """`map`, for a function that makes requests about files near `where`."""
    return in_parallel(function, items, 1 if isinstance(where, Path) else REQUESTS)


def _store(url: Url) -> WritableStore:
    if not isinstance(url.store, WritableStore):
        raise CheckpointError(f"{url} can only be read.")
    return url.store


def is_atomic_store(path: Location) -> bool:
    return isinstance(path, Url) and _store(path).atomic


def status(path: Location) -> Status | None:
    return local.status(path) if isinstance(path, Path) else path.store.status(path)


def file_size(path: Location) -> int:
    if isinstance(path, Path):
        return local.file_size(path)
    if (found := path.store.status(path)) is None:
        raise damaged(path, "the file is missing")
    return found.size


def read_range(path: Location, start: int, length: int) -> bytes:
    if isinstance(path := nearest(path), Path):
        return local.read_range(path, start, length)
    with local.reading(path):
        buffer = memoryview(bytearray(length))
        return bytes(buffer[: path.store.read_into(path, start, buffer)])


def read_start(path: Location, length: int) -> tuple[bytes, int]:
    """The first bytes of a file and its size, in one request where the store allows it."""
    if isinstance(path := nearest(path), Path):
        size = local.file_size(path)
        return local.read_range(path, 0, min(size, length)), size
    with local.reading(path):
        return path.store.read_start(path, length)


def read_bytes(path: Location, limit: int) -> bytes:
    start, size = read_start(path, min(limit, WINDOW))
    if size > limit:
        raise damaged(path, f"it has {size} bytes, over the limit of {limit}")
    return start + read_range(path, len(start), size - len(start)) if size > len(start) else start


def names_in(folder: Location) -> list[str]:
    return local.names_in(folder) if isinstance(folder, Path) else sorted(folder.store.entries(folder))


def kinds_in(folder: Location) -> dict[str, bool]:
    """The names in a folder, each with whether it is a folder. Links are not followed."""
    if isinstance(folder, Path):
        return local.kinds_in(folder)
    return {name: found is None for name, found in folder.store.entries(folder).items()}


def walk(folder: Location) -> tuple[list[Location], list[Location]]:
    """The files below a folder, and the folders, itself included and innermost first."""
    files, folders, level = list[Location](), [folder], [folder]
    while level:
        found = [
            (parent / name, is_folder)
            for parent, kinds in zip(level, each(folder, kinds_in, level), strict=True)
            for name, is_folder in kinds.items()
        ]
        files += [path for path, is_folder in found if not is_folder]
        folders += (level := [path for path, is_folder in found if is_folder])
    return files, folders[::-1]


def sizes_of(paths: Iterable[Location]) -> dict[Location, int | None]:
    """None for a file that is not there. A store is asked for listings, which tell of 1,000 files at a time."""
    paths = list(paths)
    folders = list({path.parent for path in paths if isinstance(path, Url)})
    listed = dict(zip(folders, in_parallel(lambda folder: folder.store.entries(folder), folders), strict=True))
    found = (local.status(path) if isinstance(path, Path) else listed[path.parent].get(path.name) for path in paths)
    return {path: each and each.size for path, each in zip(paths, found, strict=True)}


def write_bytes(path: Location, data: bytes) -> None:
    local.write_bytes(path, data) if isinstance(path, Path) else _store(path).put(path, data)


def make_folder(folder: Location) -> list[Location]:
    """Returns the folders to remove if they stay empty, outermost first."""
    if isinstance(folder, Path):
        return list(local.make_folder(folder))
    _store(folder).make_folder(folder)
    return [folder]


def sync_folder(folder: Location) -> None:
    if isinstance(folder, Path):
        local.sync_folder(folder)


def remove(path: Location) -> None:
    local.remove(path) if isinstance(path, Path) else _store(path).remove(path)


def remove_if_empty(folder: Location) -> None:
    local.remove_if_empty(folder) if isinstance(folder, Path) else _store(folder).remove_if_empty(folder)


def abort_uploads(folder: Location, is_ours: Callable[[Location], bool]) -> None:
    if isinstance(folder, Url):
        _store(folder).abort_uploads(folder, is_ours)


def rename(source: Location, target: Location, tick: Callable[[], None]) -> bool:
    """Replace a file in one step. Returns False, with nothing changed, if that cannot be done there."""
    if isinstance(source, Path) and isinstance(target, Path):
        return local.rename(source, target)
    if is_atomic_store(target):
        copy(source, target, tick)
        remove(source)
    return is_atomic_store(target)


def copy(source: Location, target: Location, tick: Callable[[], None]) -> None:
    """Within one store, or from or to a local file. A local target must not exist."""
    if isinstance(source, Url) and isinstance(target, Url):
        return _store(target).copy(source, target, tick)
    size = file_size(source)
    writer = open_writer(target, size, in_order=True)

    def copy_window(start: int) -> None:
        try:
            if len(data := read_range(source, start, min(WINDOW, size - start))) < min(WINDOW, size - start):
                raise damaged(source, "it is truncated")
            writer.write(start, memoryview(data))
            tick()
        except BaseException:
            if isinstance(writer, SequentialWriter):
                writer.close()  # other threads are waiting for this window
            raise

    try:
        in_parallel(copy_window, range(0, size, WINDOW), 8)
        writer.finish()
    finally:
        writer.close()


def link(source: Location, target: Location, tick: Callable[[], None]) -> bool:
    """A hard link, or a copy that the server makes. Returns False if there is neither, or no such source."""
    if isinstance(source, Path) and isinstance(target, Path):
        return local.link(source, target)
    with suppress(FileNotFoundError, Refusal):
        if is_atomic_store(target):
            copy(source, target, tick)
            return True
    return False


@contextmanager
def local_copy(path: Location, tick: Callable[[], None]) -> Iterator[Path]:
    """For a library that reads only local files. A mapping of the copy stays valid after the block."""
    if isinstance(path := nearest(path), Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="booster-") as folder:
        copy(path, copied := Path(folder, os.path.basename(path.name)), tick)
        yield copied


def writes_in_order(probe: Location) -> bool:
    """Whether files must be written from start to end where `probe`, an unused name, lies."""
    return local.writes_in_order(probe) if isinstance(probe, Path) else not is_atomic_store(probe)


def open_writer(path: Location, size: int, *, in_order: bool) -> Writer:
    if isinstance(path, Url):
        return _store(path).writer(path, size)
    return SequentialWriter(local.appending(path), size) if in_order else WindowWriter(path, size)
