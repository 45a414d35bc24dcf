"""What every storage backend implements: the local disk, S3, and any other fsspec file system."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

P = TypeVar("P")

OnProgress = Callable[[], None]
"""Called after each piece of work, so that other ranks keep waiting for this one."""


class FileStat(NamedTuple):
    size: int
    stamp: object = None
    """Changes when the file is rewritten. None if the backend cannot tell."""


class FileWriter(Protocol):
    """A new file of known size, which several threads fill."""

    def write(self, offset: int, data: memoryview) -> None:
        """Bytes past the file's size are padding, and are dropped."""

    def finish(self) -> None:
        """Make the file durable."""

    def close(self) -> None:
        """Release it, finished or not."""


class Ticket(NamedTuple):
    """What lets a rank write into a file that another has created."""

    id: str
    unit: int
    """Each writer's ranges start at multiples of this."""


Receipts = dict[int, dict[str, str]]
"""What the storage has replied to each part of a file, and wants to hear again when the file is finished."""


class SharedWriter(FileWriter, Protocol):
    def flush(self) -> Receipts:
        """Make this rank's ranges durable, for another rank to `finish` the file."""


class StorageBackend(ABC, Generic[P]):
    """Files under paths of the type `P`. Nothing is cached, and a read of a missing file reports damage."""

    is_remote: bool
    """Whether each operation is a request over a network, so that it pays to overlap many."""
    atomic_writes = False
    """Whether a new file appears whole or not at all, even over an existing one."""

    @abstractmethod
    def stat(self, path: P) -> FileStat | None:
        """None if there is no such file."""

    @abstractmethod
    def scandir(self, folder: P) -> dict[str, bool]:
        """The names in a folder, each with whether it is a subfolder. A missing folder is empty."""

    @abstractmethod
    def sizes(self, folder: P, names: Iterable[str]) -> dict[str, int]:
        """The sizes of those of the named files that exist."""

    @abstractmethod
    def file_size(self, path: P) -> int: ...

    @abstractmethod
    def read_range(self, path: P, start: int, length: int) -> bytes:
        """The result is shorter only at the end of the file."""

    def read_start(self, path: P, length: int) -> tuple[bytes, int]:
        """The first bytes of a file, and its size."""
        size = self.file_size(path)
        return self.read_range(path, 0, min(size, length)), size

    @abstractmethod
    def local_path(self, path: P) -> Path | None:
        """The file's path on this host, if it has one, for what needs a descriptor: direct I/O, mmap and locks."""

    @abstractmethod
    def write_bytes(self, path: P, data: bytes) -> None:
        """Create a small file durably."""

    @abstractmethod
    def open_writer(self, path: P, size: int, *, sequential: bool) -> FileWriter: ...

    def may_share(self, size: int) -> bool:
        """Whether several ranks might write a file with this much data. The answer is the same on all ranks."""
        return False

    def create_shared(self, path: P, size: int, save_id: str) -> Ticket | None:
        """Create a file for several ranks to write. Returns None, with nothing created, if this one cannot be."""
        return None

    def open_shared(self, path: P, size: int, ticket: Ticket, receipts: Receipts) -> SharedWriter:
        """`receipts` are those of all that has been written, if this writer is to finish the file."""
        raise NotImplementedError

    def abandon_shared(self, path: P, ticket: Ticket) -> None:
        """Drop what removing the file would not."""

    @abstractmethod
    def needs_sequential_writes(self, probe: P) -> bool:
        """Whether files must be written from start to end in the folder of `probe`, which is an unused name."""

    @abstractmethod
    def rename(self, source: P, target: P, on_progress: OnProgress) -> bool:
        """Replace a file atomically. Returns False, with nothing changed, if the storage cannot."""

    @abstractmethod
    def link(self, source: P, target: P, on_progress: OnProgress) -> bool:
        """Give a file a second name without sending its bytes from here. Returns False if that fails."""

    @abstractmethod
    def remove(self, path: P) -> None:
        """A missing file is no error."""

    @abstractmethod
    def make_folder(self, folder: P) -> list[P]:
        """Returns the folders to remove again if they stay empty, outermost first."""

    def remove_if_empty(self, folder: P) -> None:
        """Object stores have no folders to remove."""

    def sync_folder(self, folder: P) -> None:
        """Make the creation, renaming and removal of a folder's entries durable, if they are not already."""

    def abort_uploads(self, folder: P, is_ours: Callable[[P], bool]) -> None:
        """Drop any unfinished multipart uploads that killed processes left below a folder."""
