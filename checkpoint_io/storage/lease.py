"""A lock for stores, which have none: a file that its holder keeps rewriting. It depends on no clock's time."""

import json
import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError
from booster.checkpoint_io.storage import access, local
from booster.checkpoint_io.storage.url import Url

BEAT = 5.0
"""Seconds between rewrites. A lease that has not changed for three of them is a dead job's."""


class Lease:
    enforced = True

    def __init__(self, url: Url) -> None:
        self._url, self._token, self._process = url, secrets.token_hex(8), os.getpid()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def _read(self) -> dict[str, Any]:
        with suppress(CheckpointDamagedError, ValueError, TypeError):
            return dict(json.loads(access.read_bytes(self._url, 4096)))
        return {}

    def _write(self) -> None:
        holder = {"token": self._token, "machine": _machine(), "process": self._process, "beat": secrets.token_hex(4)}
        access.write_bytes(self._url, json.dumps(holder).encode())

    def acquire(self, tick: Callable[[], None]) -> bool:
        """Returns False if another job is seen to be alive."""
        held, deadline = self._read(), time.monotonic() + 3 * BEAT
        while held and held.get("token") != self._token and not _has_died_here(held) and time.monotonic() < deadline:
            time.sleep(BEAT / 10)
            tick()
            if (now := self._read()) not in (held, {}):
                return False
            held = now
        self._write()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._renew, args=(self._stop,), name="booster-lease", daemon=True)
        self._thread.start()
        return True

    def _is_ours(self) -> bool:
        return bool(self._read().get("token", self._token) == self._token)

    def _renew(self, stop: threading.Event) -> None:
        while not stop.wait(BEAT):
            with suppress(*access.FAILURES):  # a save reports what is wrong with the store
                if not self._is_ours():
                    return
                self._write()

    def check(self) -> None:
        """Two jobs may have started at the same moment, or this one may have been taken for dead."""
        if not self._is_ours():
            raise CheckpointError(
                f"Another job has taken over {self._url.parent}, and each would prune the other's checkpoints. Stop "
                "one of them, or choose another folder."
            )

    def release(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None and os.getpid() == self._process:  # not in a forked worker
            self._stop.set()
            if not threading.current_thread().daemon:  # the collector may run this on a thread that requests need
                thread.join()
                with suppress(*access.FAILURES):
                    if self._is_ours():
                        access.remove(self._url)


def _machine() -> str:
    """Equal for processes that see the same process numbers."""
    with suppress(OSError):
        return f"{local.machine()} {os.readlink('/proc/self/ns/pid')}"
    return local.machine()


def _has_died_here(holder: dict[str, Any]) -> bool:
    """This spares a job that torchrun restarts the wait."""
    here = holder.get("machine") == _machine() and os.path.isdir("/proc/self")
    return here and not os.path.isdir(f"/proc/{holder.get('process')}")
