"""Keeping what `resume()` has downloaded to verify it, so that loading it takes no second download."""

import os
import shutil
import tempfile
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress

from booster.checkpoint_io.storage import posix
from booster.checkpoint_io.storage.ranges import Range


class Spool:
    """A nameless file in `TMPDIR`. What it cannot keep is simply downloaded again."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="booster-", buffering=0)  # noqa: SIM115
        self._starts: dict[Hashable, int] = {}
        self._end, self._lock = 0, threading.Lock()

    @classmethod
    def if_there_is_room(cls, bytes_of_host: int) -> "Spool | None":
        """It leaves at least half of the free space to other programs."""
        with suppress(OSError):
            if shutil.disk_usage(tempfile.gettempdir()).free >= 2 * bytes_of_host:
                return cls()
        return None

    def keep(self, key: Hashable, runs: Sequence[Range], buffer: memoryview) -> None:
        with self._lock:
            start = position = self._end
            self._end += sum(stop - first for first, stop in runs)
        with suppress(OSError):
            for first, stop in runs:
                posix.write_all(self._file.fileno(), buffer[first:stop], position)
                position += stop - first
            self._starts[key] = start

    def restore(self, key: Hashable, runs: Sequence[Range], buffer: memoryview) -> bool:
        """Fill the same runs of a buffer again. Returns whether that worked."""
        if (position := self._starts.get(key)) is None:
            return False
        parts = [buffer[first:stop] for first, stop in runs]
        with suppress(OSError):
            return os.preadv(self._file.fileno(), parts, position) == sum(map(len, parts))
        return False

    def close(self) -> None:
        self._file.close()
