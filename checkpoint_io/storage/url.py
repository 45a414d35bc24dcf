"""Files that are not on this host's file system: what names them, and what a store of them must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import total_ordering
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Protocol


class Status(NamedTuple):
    size: int
    stamp: object = None
    """Differs once the file has been rewritten. None if the store cannot tell."""


class Writer(Protocol):
    """A new file of known size, which several threads fill."""

    def write(self, offset: int, data: memoryview) -> None:
        """Bytes past the file's size are padding."""

    def finish(self) -> None:
        """Make the file durable."""

    def close(self) -> None:
        """Release it, finished or not."""


class Store(ABC):
    """Nothing is cached. A missing file raises FileNotFoundError; any other failure a CheckpointError."""

    @abstractmethod
    def show(self, parts: tuple[str, ...]) -> str:
        """A file's address, without credentials."""

    @abstractmethod
    def status(self, url: Url) -> Status | None:
        """None if there is no such file."""

    @abstractmethod
    def entries(self, folder: Url) -> dict[str, Status | None]:
        """What a folder holds, with None for each subfolder."""

    @abstractmethod
    def read_into(self, url: Url, start: int, buffer: memoryview) -> int:
        """Returns the number of bytes read, which falls short only at the end of the file."""

    def is_folder(self, url: Url) -> bool:
        return bool(self.entries(url))

    def read_start(self, url: Url, length: int) -> tuple[bytes, int]:
        """The first bytes of a file, and its size."""
        if (status := self.status(url)) is None:
            raise FileNotFoundError(str(url))
        buffer = memoryview(bytearray(min(length, status.size)))
        return bytes(buffer[: self.read_into(url, 0, buffer)]), status.size

    def local(self, url: Url) -> Path | None:
        """The same file on this host, if there is one."""
        return None


class WritableStore(Store):
    atomic = False
    """Whether a file appears whole or not at all, also over another, and can be written in any order."""

    @abstractmethod
    def put(self, url: Url, data: bytes) -> None: ...

    @abstractmethod
    def writer(self, url: Url, size: int) -> Writer: ...

    @abstractmethod
    def copy(self, source: Url, target: Url, tick: Callable[[], None]) -> None: ...

    @abstractmethod
    def remove(self, url: Url) -> None:
        """A file that is not there is no error."""

    def make_folder(self, folder: Url) -> None:
        """Object stores have no folders."""

    def remove_if_empty(self, folder: Url) -> None:
        """Likewise."""

    def abort_uploads(self, folder: Url, is_ours: Callable[[Url], bool]) -> None:
        """Drop the unfinished uploads that killed processes left below a folder."""


@total_ordering
class Url:
    """A file or folder in a store, with the part of `Path`'s interface that checkpoints need.

    It is not `os.PathLike`, so that code for local files fails on it rather than create a folder named "s3:".
    """

    def __init__(self, store: Store, parts: tuple[str, ...]) -> None:
        self.store, self.parts = store, parts

    def __str__(self) -> str:
        return self.store.show(self.parts)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # the store holds credentials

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
        return Url(self.store, tuple(parts))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Url:
        return Url(self.store, self.parts[:-1])

    @property
    def parents(self) -> list[Url]:
        return [Url(self.store, self.parts[:count]) for count in reversed(range(len(self.parts)))]

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def resolve(self) -> Url:
        return self

    def is_symlink(self) -> bool:
        return False

    def is_file(self) -> bool:
        return self.store.status(self) is not None

    def is_dir(self) -> bool:
        return self.store.is_folder(self)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()


Location = Path | Url


def relative(path: Location, folder: Location) -> str:
    """The name of a file within a folder that holds it."""
    return "/".join(path.parts[len(folder.parts) :])
