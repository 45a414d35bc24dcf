"""What all remote backends share: `Url`, and the backend interface in terms of a few kinds of request."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from functools import total_ordering
from pathlib import Path, PurePosixPath
from typing import Any

from booster.checkpoint_io.errors import CheckpointError, damaged
from booster.checkpoint_io.storage import posix
from booster.checkpoint_io.storage.base import FileStat, FileWriter, OnProgress, StorageBackend


class RemoteBackend(StorageBackend["Url"]):
    """A subclass's requests raise FileNotFoundError for a missing file, and CheckpointError for any other failure.

    It is read-only unless it also overrides `write_bytes`, `open_writer`, `copy` and `remove`.
    """

    is_remote = True

    @abstractmethod
    def show(self, parts: tuple[str, ...]) -> str:
        """A file's URL, without credentials."""

    @abstractmethod
    def list_folder(self, folder: Url) -> dict[str, FileStat | None]:
        """What a folder holds, with None for each subfolder."""

    @abstractmethod
    def read_into(self, path: Url, start: int, buffer: memoryview) -> int:
        """Returns the number of bytes read, which falls short only at the end of the file."""

    def is_folder(self, path: Url) -> bool:
        return bool(self.list_folder(path))

    def scandir(self, folder: Url) -> dict[str, bool]:
        return {name: found is None for name, found in self.list_folder(folder).items()}

    def sizes(self, folder: Url, names: Iterable[str]) -> dict[str, int]:
        listed = self.list_folder(folder)  # One request lists 1,000 files.
        return {name: found.size for name in names if (found := listed.get(name)) is not None}

    def file_size(self, path: Url) -> int:
        if (found := self.stat(path)) is None:
            raise damaged(path, "the file is missing")
        return found.size

    def read_range(self, path: Url, start: int, length: int) -> bytes:
        buffer = memoryview(bytearray(length))
        with posix.reading(path):
            return bytes(buffer[: self.read_into(path, start, buffer)])

    def local_path(self, path: Url) -> Path | None:
        return None

    def write_bytes(self, path: Url, data: bytes) -> None:
        raise _read_only(path)

    def write_if_unchanged(self, path: Url, data: bytes, before: FileStat | None) -> None:
        """Do nothing if the file is no longer as `stat` found it. A store that cannot check that writes regardless."""
        self.write_bytes(path, data)

    def open_writer(self, path: Url, size: int, *, sequential: bool) -> FileWriter:
        raise _read_only(path)

    def copy(self, source: Url, target: Url, on_progress: OnProgress) -> None:
        """Copy a file within this storage, on the server if it can."""
        raise _read_only(target)

    def remove(self, path: Url) -> None:
        raise _read_only(path)

    def needs_sequential_writes(self, probe: Url) -> bool:
        return True

    def rename(self, source: Url, target: Url, on_progress: OnProgress) -> bool:
        return False

    def link(self, source: Url, target: Url, on_progress: OnProgress) -> bool:
        return False

    def make_folder(self, folder: Url) -> list[Url]:
        return []


def _read_only(path: Url) -> CheckpointError:
    return CheckpointError(f"{path} can only be read.")


@total_ordering
class Url:
    """A file or folder on remote storage, with the part of `Path`'s interface that checkpoints need.

    It is not `os.PathLike`, so that code for local files fails on it rather than create a folder named "s3:".
    """

    def __init__(self, backend: RemoteBackend, parts: tuple[str, ...]) -> None:
        self.backend, self.parts = backend, parts

    def __str__(self) -> str:
        return self.backend.show(self.parts)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # The backend holds credentials, which must not be pickled.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(self.parts)

    def __lt__(self, other: Url) -> bool:
        return self.parts < other.parts

    def __truediv__(self, name: str | PurePosixPath) -> Url:
        parts = list(self.parts)
        for part in str(name).split("/"):
            if part == "..":
                del parts[-1:]
            elif part not in ("", "."):
                parts.append(part)
        return Url(self.backend, tuple(parts))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Url:
        return Url(self.backend, self.parts[:-1])

    @property
    def parents(self) -> list[Url]:
        return [Url(self.backend, self.parts[:count]) for count in reversed(range(len(self.parts)))]

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def resolve(self) -> Url:
        return self

    def is_symlink(self) -> bool:
        return False

    def is_file(self) -> bool:
        return self.backend.stat(self) is not None

    def is_dir(self) -> bool:
        return self.backend.is_folder(self)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()


Location = Path | Url


def relative(path: Location, folder: Location) -> str:
    """The name of a file within a folder that holds it."""
    return "/".join(path.parts[len(folder.parts) :])
