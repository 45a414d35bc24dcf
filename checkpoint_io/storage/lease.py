"""A lock for remote storage: a file that its holder keeps rewriting. It does not need the hosts' clocks to agree."""

import json
import os
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

from booster.checkpoint_io.errors import CheckpointDamagedError
from booster.checkpoint_io.storage import fs, posix
from booster.checkpoint_io.storage.base import FileStat, OnProgress
from booster.checkpoint_io.storage.remote import Url

RENEW_SECONDS = 5.0
"""Seconds between rewrites. If a lease does not change for three such periods, its holder counts as dead."""


class Lease:
    enforced = True

    def __init__(self, path: Url) -> None:
        self._path, self._token, self._process = path, secrets.token_hex(8), os.getpid()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def _read(self) -> dict[str, Any]:
        with suppress(CheckpointDamagedError, ValueError, TypeError):
            return dict(json.loads(fs.read_bytes(self._path, 4096)))
        return {}

    def _look(self) -> tuple[FileStat | None, dict[str, Any]]:
        """The version comes first, so that a write which depends on it fails if the holder is newer."""
        return fs.stat(self._path), self._read()

    def _write(self, before: FileStat | None) -> None:
        holder = {"token": self._token, "machine": _machine(), "process": self._process, "beat": secrets.token_hex(4)}
        self._path.backend.write_if_unchanged(self._path, json.dumps(holder).encode(), before)

    def acquire(self, on_progress: OnProgress) -> bool:
        """Returns False if another job is seen to be alive."""
        (version, held), deadline = self._look(), time.monotonic() + 3 * RENEW_SECONDS
        while held and held.get("token") != self._token and not _has_died_here(held) and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 10)
            on_progress()
            version, now = self._look()
            if now not in (held, {}):
                return False
            held = now
        self._write(version)
        if not self.is_held():  # Another job has started at the same moment.
            return False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._renew, args=(self._stop,), name="booster-lease", daemon=True)
        self._thread.start()
        return True

    def is_held(self) -> bool:
        """False if two jobs started at the same moment, or another took this one for dead."""
        return bool(self._read().get("token", self._token) == self._token)

    def _renew(self, stop: threading.Event) -> None:
        while not stop.wait(RENEW_SECONDS):
            with suppress(*fs.FAILURES):  # a save reports what is wrong with the storage
                version, held = self._look()
                if held.get("token", self._token) != self._token:
                    return
                self._write(version)

    def release(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None and os.getpid() == self._process:  # A forked worker must not release its parent's lease.
            self._stop.set()
            # The garbage collector may call this on the storage client's own thread, where a request would deadlock.
            if not threading.current_thread().daemon:
                thread.join()
                with suppress(*fs.FAILURES):
                    if self.is_held():
                        fs.remove(self._path)


def _machine() -> str:
    """Identifies this host and PID namespace."""
    with suppress(OSError):
        return f"{posix.host_id()} {os.readlink('/proc/self/ns/pid')}"
    return posix.host_id()


def _has_died_here(holder: dict[str, Any]) -> bool:
    """Whether the holder ran on this host and has exited. A restarted job then need not wait for the lease."""
    here = holder.get("machine") == _machine() and os.path.isdir("/proc/self")
    return here and not os.path.isdir(f"/proc/{holder.get('process')}")
