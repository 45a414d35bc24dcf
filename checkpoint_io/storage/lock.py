"""Advisory locks that the kernel releases when their process dies."""

import errno
import fcntl
import os
import time
from pathlib import Path

from booster.checkpoint_io.storage.base import OnProgress

_held: set["FileLock"] = set()


class FileLock:
    """An exclusive lock on a folder, or on a file that is created if need be."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self.enforced = True
        """False once it is known that the file system has no locks."""

    def acquire(self, on_progress: OnProgress = lambda: None, timeout: float = 2.0) -> bool:
        """Returns False if another process keeps the lock. One that was just killed may hold it a moment longer."""
        deadline = time.monotonic() + timeout
        while not self._try():
            if time.monotonic() > deadline:
                return False
            on_progress()
            time.sleep(0.05)
        return True

    def _open(self) -> int:
        try:
            return os.open(self._path, os.O_RDONLY if self._path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            if error.errno != errno.EPERM:  # A mounted bucket cannot open an existing file for writing.
                raise
        return os.open(self._path, os.O_RDONLY)

    def _try(self) -> bool:
        descriptor = self._open()
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                os.close(descriptor)
                return False
            self.enforced = False
        self._descriptor = descriptor
        _held.add(self)
        return True

    def check(self) -> None:
        """Do nothing: unlike a lease, a lock cannot be lost."""

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        _held.discard(self)
        if descriptor is not None:
            os.close(descriptor)


def _drop_inherited() -> None:
    # A forked loader worker shares its parent's locks, and would keep them after the parent's death.
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_drop_inherited)
