"""Faults injected into the system calls that Booster makes."""

import contextlib
import errno
import os
import threading
from unittest import mock

CHANGES = ("open", "mkdir", "posix_fallocate", "pwrite", "ftruncate", "fsync", "replace", "unlink", "rmdir")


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
            stack.enter_context(mock.patch.object(os, name, wrap(name, getattr(os, name))))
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


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
