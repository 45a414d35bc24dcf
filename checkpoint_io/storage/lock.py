"""Advisory locks that the kernel releases when their process dies."""

import errno
import fcntl
import os
import time
import weakref
from contextlib import suppress
from pathlib import Path

from booster.checkpoint_io.storage.base import OnProgress

_held: "weakref.WeakSet[FileLock]" = weakref.WeakSet()


class FileLock:
    """An exclusive lock on a file, which is created if need be, or on a folder, which NFS locks on one host only."""

    def __init__(self, path: Path, *, temporary: bool = False) -> None:
        """The file of a `temporary` lock is removed when it is released."""
        self._path, self._temporary = path, temporary
        self._descriptor: int | None = None
        self.enforced = True
        """False once it is known that the file system has no locks."""

    def acquire(self, on_progress: OnProgress = lambda: None, timeout: float = 2.0) -> bool:
        """Returns False if another process keeps the lock. One that was just killed may hold it a moment longer."""
        # A process runs one save at a time. So if it holds this lock, that is from a save that was interrupted.
        for stale in [lock for lock in _held.copy() if lock._temporary and lock._path == self._path]:
            stale._close()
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
            # A mounted bucket cannot open an existing file for writing, and the file may be another user's.
            if error.errno not in (errno.EPERM, errno.EACCES) or not os.access(self._path.parent, os.W_OK):
                raise
        return os.open(self._path, os.O_RDONLY)

    def _try(self) -> bool:
        self._close()
        _held.add(self)
        self._descriptor = self._open()
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                self._close()
                return False
            self.enforced = False
        return self.is_held()  # The holder before may have removed the file just after this process opened it.

    def is_held(self) -> bool:
        """False also if the file has been removed or moved, since another job could then lock a new one."""
        try:
            return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False
            raise

    def release(self) -> None:
        try:
            with suppress(OSError):
                if self._temporary and self.is_held():
                    os.unlink(self._path)
        finally:
            self._close()

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _drop_inherited() -> None:
    # A forked loader worker shares its parent's locks, and would keep them after the parent's death.
    for lock in list(_held):
        lock._close()


os.register_at_fork(after_in_child=_drop_inherited)
