"""Reading a file in a store, in as few requests as its wanted ranges allow."""

from collections.abc import Iterable

from booster.checkpoint_io.buffers import WINDOW
from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.storage.url import Url

STRETCH = 4 * WINDOW
"""The most bytes in one request. Each costs the client about as much work as 2 MB of data."""
GAP = 256 << 10
"""This many bytes that nobody needs cost less than another request."""

Range = tuple[int, int]


def merged(ranges: Iterable[Range], gap: int = 0) -> list[Range]:
    runs: list[Range] = []
    for start, stop in sorted(ranges):
        if runs and start <= runs[-1][1] + gap:
            runs[-1] = (runs[-1][0], max(stop, runs[-1][1]))
        else:
            runs.append((start, stop))
    return runs


def fetch(url: Url, ranges: Iterable[Range], origin: int, buffer: memoryview) -> None:
    """Into a buffer that stands for the file from `origin` on."""
    for start, stop in merged(ranges, GAP):
        with local.reading(url):
            if url.store.read_into(url, start, buffer[start - origin : stop - origin]) < stop - start:
                raise damaged(url, "it is truncated")
