"""A run's folder in one host's shared memory: where it is, how much room it has, and when it is removed."""

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from rich.filesize import decimal as format_size

from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.errors import CheckpointError, join_truncated
from booster.checkpoint_io.formats.checksummed_json import checksum
from booster.checkpoint_io.memory.marker import read_markers
from booster.checkpoint_io.memory.slot import read_share, slot_folders
from booster.checkpoint_io.storage import host_memory
from booster.checkpoint_io.storage.lock import FileLock
from booster.checkpoint_io.storage.remote import Location

VARIABLE = "BOOSTER_MEMORY_DIR"
_PREFIX = "booster-memory"
_ROOT = "root"
"""The file that names the run's durable folder."""
_RESTART_SECONDS = 600
"""A job in another container may keep its checkpoints where this one cannot see them. It has this long to restart."""


def shared_memory() -> Path:
    if sys.platform != "linux":
        raise CheckpointError("memory_every works only on Linux. Leave it out.")
    folder = Path(os.environ.get(VARIABLE) or "/dev/shm").expanduser().absolute()
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise CheckpointError(
            f"memory_every needs shared memory, and {folder} is no folder that can be written. Set {VARIABLE} to a "
            "folder on a tmpfs, or leave memory_every out."
        )
    return folder


class HostFolder:
    def __init__(self, root: Location, run_id: str) -> None:
        """A copy of a run has the same id, so the name has the run's place in it too."""
        self._root = root.resolve()
        self._place = f"{_PREFIX}-{checksum(os.fsencode(str(self._root)))}"
        self.path = shared_memory() / f"{self._place}-{run_id}"
        self._lock, self._is_claimed = FileLock(self.path), False

    def claim(self) -> None:
        """One rank of the host calls it, and is then the one to `release` the folder."""
        self._remove_abandoned()
        self.path.mkdir(mode=0o700, exist_ok=True)
        if self.path.lstat().st_uid != os.geteuid() or not self._lock.acquire():
            raise CheckpointError(f"Another job or user holds {self.path}. Stop that job, or choose another root.")
        self._is_claimed = True
        (self.path / _ROOT).write_bytes(os.fsencode(str(self._root)))

    def release(self, *, remove: bool) -> None:
        if remove and self._is_claimed:
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock.release()

    def is_empty(self) -> bool:
        return not any(map(read_share, slot_folders(self.path)))

    def _idle_runs(self) -> dict[Path, str]:
        """The folders that this user's ended jobs have left, each with its run's durable folder."""
        found: dict[Path, str] = {}
        for folder in sorted(set(self.path.parent.glob(f"{_PREFIX}-*")) - {self.path}):
            lock = FileLock(folder)
            with suppress(OSError):  # It is another user's, or is being created or removed.
                if folder.lstat().st_uid == os.geteuid() and (root := (folder / _ROOT).read_bytes()):
                    found |= {folder: os.fsdecode(root)} if lock.acquire(timeout=0) else {}
            lock.release()
        return found

    def _remove_abandoned(self) -> None:
        """Remove the states that no job can resume, because their run has lost its marker."""
        for folder, root in self._idle_runs().items():
            with suppress(OSError):
                if folder.name.startswith(self._place) or _has_lost_its_marker(folder, Path(root)):
                    shutil.rmtree(folder)
                    logger.info("Removed %s, which an earlier run in %s had left", folder, root)

    def capacity(self) -> int:
        """The bytes that the run holds here, and those that it could take."""
        return min(shutil.disk_usage(self.path.parent).free, *host_memory.free_bytes().values()) + _size(self.path)

    def shortage(self, needed: int, replicas: int, *, is_lower_bound: bool = False) -> CheckpointError:
        place, what = self.path.parent, "its ranks' state" + " and of their replicas" * bool(replicas)
        if shutil.disk_usage(place).free <= min(host_memory.free_bytes().values()):
            fix = f"Enlarge it (with docker's --shm-size, for one), set {VARIABLE} to a larger tmpfs"
        else:
            fix = "The limit is the memory that is free on the host or in the job's cgroup. Give the job more"
        left = [f"{folder} ({format_size(_size(folder))}, of {root})" for folder, root in self._idle_runs().items()]
        return CheckpointError(
            f"There is too little shared memory for memory_every: this host needs {'over ' * is_lower_bound}"
            f"{format_size(needed)} in {place}, for two copies of {what}, and has {format_size(self.capacity())}. "
            f"{fix}, or leave memory_every out."
            + (f" Failed jobs have left states that you may remove: {join_truncated(left, 5)}." if left else "")
        )


def _has_lost_its_marker(folder: Path, root: Path) -> bool:
    """A URL is not looked at, as that would take another job's credentials."""
    last_used = max(each.stat().st_mtime for each in folder.iterdir())
    if not root.is_absolute() or time.time() - last_used < _RESTART_SECONDS:
        return False
    return not any(folder.name.endswith(marker.run_id) for marker in read_markers(root))


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # Other ranks are changing their slots.
                total += os.stat(os.path.join(parent, name)).st_blocks * 512
    return total
