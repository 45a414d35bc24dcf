"""The environment's settings for the storage: threads, windows, and whether hosts may share a file."""

import os

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.errors import CheckpointError

THREADS = "BOOSTER_IO_THREADS"
WINDOW = "BOOSTER_IO_WINDOW_MIB"
PARALLEL_FILE_SYSTEM = "BOOSTER_PARALLEL_FILE_SYSTEM"
MAX_THREADS = 32

_WINDOWS_MIB = (4, 8, 16, 32, 64)
"""Each is a multiple of the largest block that a checksum covers."""


def io_threads(*, remote: bool = False) -> int:
    """A fast array keeps a core busy for each thread. A remote store has them all waiting for the network."""
    if (threads := _setting(THREADS, range(1, MAX_THREADS + 1), f"a number from 1 to {MAX_THREADS}")) is not None:
        return threads
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = (os.cpu_count() or 1) // max(1, int(ranks) if ranks.isdecimal() else 1)
    return 8 if remote else min(8, max(4, cores))


def window_bytes(default: int = CHUNK_BYTES) -> int:
    mebibytes = _setting(WINDOW, _WINDOWS_MIB, "4, 8, 16, 32 or 64")
    return default if mebibytes is None else mebibytes << 20


def hosts_may_share_files() -> bool:
    return bool(_setting(PARALLEL_FILE_SYSTEM, (0, 1), "0 or 1"))


def check_settings() -> None:
    """Raise for a bad value before ranks depend on each other's transfers."""
    io_threads()
    window_bytes()
    hosts_may_share_files()


def _setting(name: str, allowed: range | tuple[int, ...], expected: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if text not in map(str, allowed):
        raise CheckpointError(f"{name} is {text!r:.40}. Set it to {expected}, or leave it unset.")
    return int(text)
