"""Reading a remote file, in as few requests as its wanted ranges allow."""

from collections.abc import Iterable

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.storage import posix
from booster.checkpoint_io.storage.remote import Url

REQUEST_BYTES = 4 * CHUNK_BYTES
"""The most bytes in one request, by default. Each costs the client about as much work as 2 MB of data."""
GAP = 256 << 10
"""Ranges this close together are read in one request, which costs less than two."""

Range = tuple[int, int]


def merge_ranges(ranges: Iterable[Range], gap: int = 0) -> list[Range]:
    runs: list[Range] = []
    for start, stop in sorted(ranges):
        if runs and start <= runs[-1][1] + gap:
            runs[-1] = (runs[-1][0], max(stop, runs[-1][1]))
        else:
            runs.append((start, stop))
    return runs


def fetch_ranges(url: Url, ranges: Iterable[Range], origin: int, buffer: memoryview) -> None:
    """Read the ranges into a buffer whose first byte corresponds to byte `origin` of the file."""
    for start, stop in merge_ranges(ranges, GAP):
        with posix.reading(url):
            if url.backend.read_into(url, start, buffer[start - origin : stop - origin]) < stop - start:
                raise damaged(url, "it is truncated")
