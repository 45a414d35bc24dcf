"""Faults injected into the system calls that Booster makes."""

import contextlib
import errno
import fcntl
import os
import shutil
import threading
from unittest import mock

from booster.checkpoint_io.storage import fs, posix

CHANGES = ("open", "mkdir", "fallocate", "pwrite", "ftruncate", "fsync", "replace", "unlink", "rmdir", "link")


def owner(name):
    """Python's `os` has no plain `fallocate`."""
    return posix if name == "fallocate" else os


@contextlib.contextmanager
def before(names, hook):
    """Call `hook(name, *args)` before each of the named functions of `os`."""

    def wrap(name, real):
        def wrapped(*args, **kwargs):
            hook(name, *args)
            return real(*args, **kwargs)

        return wrapped

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(owner(name), name, wrap(name, getattr(owner(name), name))))
        yield


def failing(name, code=errno.ENOSPC, when=lambda *args: True):
    def hook(_, *args):
        if when(*args):
            raise OSError(code, os.strerror(code))

    return before([name], hook)


def at_operation(number, action):
    """Call `action` in place of the file operation with this number, counting from 0."""
    lock, count = threading.Lock(), iter(range(10**9))

    def hook(name, *args):
        if name != "open" or args[1] & os.O_CREAT:
            with lock:
                if next(count) == number:
                    action()

    return before(CHANGES, hook)


@contextlib.contextmanager
def photographing(folder, album):
    """Before each file operation of any rank, copy the folder into the album: what a kill at that moment leaves.

    A lock on the album keeps other ranks and threads from changing anything meanwhile.
    """
    lock, busy = threading.Lock(), threading.local()

    def wrap(name, real):
        def wrapped(*args, **kwargs):
            if getattr(busy, "now", False) or (name == "open" and not args[1] & os.O_CREAT):
                return real(*args, **kwargs)
            busy.now = True
            try:
                with lock, open(album / "lock", "w") as file:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    photograph(folder, album)
                    return real(*args, **kwargs)
            finally:
                busy.now = False

        return wrapped

    album.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        for name in CHANGES:
            stack.enter_context(mock.patch.object(owner(name), name, wrap(name, getattr(owner(name), name))))
        yield


def photographs(album):
    return sorted(path for path in album.iterdir() if path.name != "lock")


def photograph(folder, album):
    """Unless nothing has changed since the last."""
    taken = photographs(album)
    if not taken or files_in(taken[-1]) != files_in(folder):
        target = album / f"{len(taken):04d}"
        shutil.copytree(folder, target) if folder.exists() else target.mkdir()


@contextlib.contextmanager
def mounted_bucket():
    """As Mountpoint for S3 has it: new files only, written from start to end, and no renaming."""

    def hook(name, *args):
        if name == "open" and (args[1] & os.O_DIRECT or (args[1] & os.O_ACCMODE and os.path.exists(args[0]))):
            raise OSError(errno.EINVAL if args[1] & os.O_DIRECT else errno.EPERM, "Refused")
        if name == "pwrite" and args[2] != os.fstat(args[0]).st_size:
            raise OSError(errno.EINVAL, "Out of order")
        if name in ("replace", "link", "fallocate", "ftruncate"):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    names = ["open", "pwrite", "replace", "link", "fallocate", "ftruncate"]
    with mock.patch.dict(fs.LOCAL._sequential_devices, clear=True), before(names, hook):
        yield


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
