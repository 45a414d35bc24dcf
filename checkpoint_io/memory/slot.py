"""A slot: a folder in shared memory that holds one share, and is overwritten by later ones.

Its files are the share's safetensors files. They stay mapped, so that a save allocates nothing.
"""

import mmap
import os
import secrets
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from booster.checkpoint_io.core.buffers import Buffer
from booster.checkpoint_io.errors import CheckpointDamagedError
from booster.checkpoint_io.memory.share import Share
from booster.checkpoint_io.storage import posix

_RECORD = "record"


def slot_folders(run_folder: Path) -> list[Path]:
    return sorted(run_folder.glob("slot-*"))


def shard_path(slot_folder: Path, number: int) -> Path:
    return slot_folder / f"{number}.safetensors"


def read_share(slot_folder: Path) -> Share | None:
    """None if the slot is empty, was being overwritten when its process died, or has a damaged record."""
    path = slot_folder / _RECORD
    with suppress(FileNotFoundError, CheckpointDamagedError):
        return Share.parse(path.read_bytes(), path)
    return None


class Slot:
    def __init__(self, folder: Path, share: Share | None = None) -> None:
        self.folder, self.share = folder, share
        self.files: list[Buffer] = []

    @classmethod
    def create(cls, run_folder: Path) -> "Slot":
        folder = run_folder / f"slot-{secrets.token_hex(6)}"
        run_folder.mkdir(mode=0o700, exist_ok=True)  # Something may have removed it during the run.
        folder.mkdir()
        return cls(folder)

    @property
    def sizes(self) -> list[int]:
        return [file.size for file in self.files]

    def clear(self) -> None:
        self.share = None
        (self.folder / _RECORD).unlink(missing_ok=True)

    def prepare(self, sizes: list[int]) -> None:
        """Give up the share that it holds, and map files of these sizes."""
        self.clear()
        if self.sizes == sizes:
            return
        for number in count(len(sizes)):
            if not shard_path(self.folder, number).exists():
                break
            shard_path(self.folder, number).unlink()
        mapped, self.files = dict(enumerate(self.files)), []
        for number, size in enumerate(sizes):
            is_fit = number in mapped and mapped[number].size == size
            self.files.append(mapped[number] if is_fit else _map(shard_path(self.folder, number), size))

    def publish(self, share: Share) -> None:
        """A record that a kill cuts short fails its checksum, so it needs no renaming."""
        (self.folder / _RECORD).write_bytes(share.serialise())
        self.share = share

    def remove(self) -> None:
        self.share, self.files = None, []
        shutil.rmtree(self.folder, ignore_errors=True)


def _map(path: Path, size: int) -> Buffer:
    with posix.with_filename(path), open(path, "a+b") as file:
        os.ftruncate(file.fileno(), size)
        # Without this, a full file system would end the process with SIGBUS in the middle of a copy.
        posix.preallocate(file.fileno(), size)
        return Buffer.over(mmap.mmap(file.fileno(), size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE))
