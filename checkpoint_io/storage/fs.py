"""File operations on any location. `backend` picks the storage, and the rest is built on what all backends do."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.core.thread_pool import MAX_REQUESTS, parallel_map
from booster.checkpoint_io.errors import CheckpointError, damaged
from booster.checkpoint_io.storage.base import FileStat, FileWriter, OnProgress, StorageBackend
from booster.checkpoint_io.storage.local import LocalBackend
from booster.checkpoint_io.storage.remote import Location, Url
from booster.checkpoint_io.storage.sequential import SequentialWriter

T = TypeVar("T")
U = TypeVar("U")

FAILURES = (OSError, CheckpointError)
"""What a backend raises."""

LOCAL = LocalBackend()


def backend(path: Location) -> StorageBackend[Any]:
    return LOCAL if isinstance(path, Path) else path.backend


def is_remote(path: Location) -> bool:
    return backend(path).is_remote


def local_path(path: Location) -> Path | None:
    return backend(path).local_path(path)


def stat(path: Location) -> FileStat | None:
    return backend(path).stat(path)


def file_size(path: Location) -> int:
    return backend(path).file_size(path)


def read_range(path: Location, start: int, length: int) -> bytes:
    return backend(path).read_range(path, start, length)


def read_start(path: Location, length: int) -> tuple[bytes, int]:
    return backend(path).read_start(path, length)


def scandir(folder: Location) -> dict[str, bool]:
    return backend(folder).scandir(folder)


def listdir(folder: Location) -> list[str]:
    return sorted(scandir(folder))


def write_bytes(path: Location, data: bytes) -> None:
    backend(path).write_bytes(path, data)


def open_writer(path: Location, size: int, *, sequential: bool) -> FileWriter:
    return backend(path).open_writer(path, size, sequential=sequential)


def remove(path: Location) -> None:
    backend(path).remove(path)


def make_folder(folder: Location) -> list[Location]:
    return backend(folder).make_folder(folder)


def remove_if_empty(folder: Location) -> None:
    backend(folder).remove_if_empty(folder)


def sync_folder(folder: Location) -> None:
    backend(folder).sync_folder(folder)


def map_requests(near: Location, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """`map` for a function that makes small requests to the storage of `near`. Remote requests run in parallel."""
    return parallel_map(function, items, MAX_REQUESTS if is_remote(near) else 1)


def read_bytes(path: Location, limit: int) -> bytes:
    start, size = read_start(path, min(limit, CHUNK_BYTES))
    if size > limit:
        raise damaged(path, f"it has {size} bytes, over the limit of {limit}")
    return start + read_range(path, len(start), size - len(start)) if size > len(start) else start


def walk(folder: Location) -> tuple[list[Location], list[Location]]:
    """Returns the files below a folder, and the folders from the innermost to `folder` itself."""
    files, folders, level = list[Location](), [folder], [folder]
    while level:
        found = [
            (parent / name, is_folder)
            for parent, names in zip(level, map_requests(folder, scandir, level), strict=True)
            for name, is_folder in names.items()
        ]
        files += [path for path, is_folder in found if not is_folder]
        level = [path for path, is_folder in found if is_folder]
        folders += level
    return files, folders[::-1]


def existing_sizes(paths: Iterable[Location]) -> dict[Location, int]:
    """The sizes of those of the files that exist. They all lie on one storage."""
    names: dict[Location, list[str]] = defaultdict(list)
    for path in paths:
        names[path.parent].append(path.name)
    if not names:
        return {}
    found = map_requests(next(iter(names)), lambda folder: backend(folder).sizes(folder, names[folder]), names)
    return {folder / name: size for folder, sizes in zip(names, found, strict=True) for name, size in sizes.items()}


def copy(source: Location, target: Location, on_progress: OnProgress) -> None:
    """Copy within one remote storage, or from or to a local file. A local target must not exist."""
    if isinstance(source, Url) and isinstance(target, Url):
        return target.backend.copy(source, target, on_progress)
    size = file_size(source)

    def copy_chunk(start: int) -> None:
        try:
            length = min(CHUNK_BYTES, size - start)
            if len(data := read_range(source, start, length)) < length:
                raise damaged(source, "it is truncated")
            writer.write(start, memoryview(data))
            on_progress()
        except BaseException:
            if isinstance(writer, SequentialWriter):
                writer.close()  # This releases the threads that are waiting for this chunk.
            raise

    with closing(open_writer(target, size, sequential=True)) as writer:
        parallel_map(copy_chunk, range(0, size, CHUNK_BYTES), 8)
        writer.finish()


@contextmanager
def local_copy(path: Location, on_progress: OnProgress) -> Iterator[Path]:
    """Download a file if need be, for a library that reads only local ones. A mapping of it outlives the block."""
    if (local := local_path(path)) is not None:
        yield local
        return
    with tempfile.TemporaryDirectory(prefix="booster-") as folder:
        copied = Path(folder, os.path.basename(path.name))
        copy(path, copied, on_progress)
        yield copied
