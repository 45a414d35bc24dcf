"""The backend for this host's file systems. What it writes survives a power cut."""

import os
import stat
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from booster.checkpoint_io.core.buffers import Buffer
from booster.checkpoint_io.errors import CheckpointError, damaged
from booster.checkpoint_io.storage import posix
from booster.checkpoint_io.storage.base import (
    FileStat,
    FileWriter,
    OnProgress,
    Receipts,
    SharedWriter,
    StorageBackend,
    Ticket,
)
from booster.checkpoint_io.storage.direct_io import ALIGNMENT, DirectReader, DirectWriter
from booster.checkpoint_io.storage.sequential import SequentialWriter
from booster.checkpoint_io.storage.tuning import PARALLEL_FILE_SYSTEM


class LocalBackend(StorageBackend[Path]):
    is_remote = False

    def __init__(self) -> None:
        self._sequential_devices: dict[int, bool] = {}

    def stat(self, path: Path) -> FileStat | None:
        try:
            found = posix.fresh_stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return FileStat(found.st_size, (found.st_ino, found.st_mtime_ns))

    def scandir(self, folder: Path) -> dict[str, bool]:
        try:
            with os.scandir(folder) as entries:
                return {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def sizes(self, folder: Path, names: Iterable[str]) -> dict[str, int]:
        return {name: found.size for name in names if (found := self.stat(folder / name)) is not None}

    def file_size(self, path: Path) -> int:
        with posix.reading(path):
            found = posix.fresh_stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise damaged(path, "it is not a regular file")
        return found.st_size

    def read_range(self, path: Path, start: int, length: int) -> bytes:
        with posix.reading(path), open(path, "rb") as file:
            file.seek(start)
            return file.read(length)

    def local_path(self, path: Path) -> Path:
        return path

    def write_bytes(self, path: Path, data: bytes) -> None:
        with posix.creating(path) as descriptor:
            posix.write_all(descriptor, memoryview(data), 0)

    def open_writer(self, path: Path, size: int, *, sequential: bool) -> FileWriter:
        return SequentialWriter(posix.appending(path), size) if sequential else DirectWriter(path, size)

    def may_share(self, size: int) -> bool:
        return True

    def create_shared(self, path: Path, size: int, save_id: str) -> Ticket | None:
        """It reserves the file's space. Until the header replaces it, the save's id marks the file."""
        if posix.is_fuse(path.parent):
            return None
        mark = Buffer(ALIGNMENT, pinned=False)
        mark.bytes[: len(save_id)] = save_id.encode()
        with closing(DirectWriter(path, size)) as writer:
            writer.write(0, mark.bytes)
        return Ticket(save_id, ALIGNMENT)

    def open_shared(self, path: Path, size: int, ticket: Ticket, receipts: Receipts) -> SharedWriter:
        """A rank that outlives its job must not write into a later save's file of the same name."""
        writer, mark = DirectWriter(path, size, exists=True), Buffer(ALIGNMENT, pinned=False)
        try:
            with closing(DirectReader(path)) as reader:
                reader.read(0, len(ticket.id), mark.bytes, direct=True)
            if mark.bytes[: len(ticket.id)] != ticket.id.encode():
                raise CheckpointError(
                    f"{path} is not the file that this save has created. Give each job its own folder, and set "
                    f"{PARALLEL_FILE_SYSTEM} only for a parallel file system."
                )
        except BaseException:
            writer.close()
            raise
        return writer

    def needs_sequential_writes(self, probe: Path) -> bool:
        """A mounted bucket refuses a write that leaves a gap. Each file system is tried once."""
        device = os.stat(probe.parent).st_dev
        if device not in self._sequential_devices:
            try:
                with posix.creating(probe) as descriptor:
                    posix.write_all(descriptor, memoryview(b"\0"), 4096)
                    os.ftruncate(descriptor, 1)
                self._sequential_devices[device] = False
            except OSError as error:
                if error.errno not in posix.REFUSED_BY_MOUNTS:
                    raise
                self._sequential_devices[device] = True
            finally:
                with suppress(OSError):
                    os.unlink(probe)
        return self._sequential_devices[device]

    def rename(self, source: Path, target: Path, on_progress: OnProgress) -> bool:
        try:
            os.replace(source, target)
        except OSError as error:
            if error.errno in posix.REFUSED_BY_MOUNTS:
                return False
            raise
        return True

    def link(self, source: Path, target: Path, on_progress: OnProgress) -> bool:
        try:
            os.link(os.path.realpath(source), target)
        except OSError:
            return False  # The caller then writes the file, which reports any real fault.
        return True

    def remove(self, path: Path) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)

    def make_folder(self, folder: Path) -> list[Path]:
        if folder.is_dir():
            return []
        created = self.make_folder(folder.parent)
        try:
            os.mkdir(folder)
        except FileExistsError:
            if folder.is_symlink() and not folder.exists():
                raise CheckpointError(
                    f"{folder} is a link to {os.readlink(folder)}, which does not exist. Create or mount that folder."
                ) from None
            if not folder.is_dir():
                raise CheckpointError(f"{folder} is a file, where a folder is needed. Choose another path.") from None
            return created
        self.sync_folder(folder.parent)
        return [*created, folder]

    def remove_if_empty(self, folder: Path) -> None:
        with suppress(OSError):
            os.rmdir(folder)

    def sync_folder(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with posix.with_filename(folder):
                os.fsync(descriptor)
        except OSError as error:
            if error.errno not in posix.UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)
