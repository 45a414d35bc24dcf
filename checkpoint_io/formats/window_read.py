"""Reading one window of a safetensors file into tensors, checking every block that is read."""

import ctypes
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from booster.checkpoint_io.core.buffers import Buffer, is_contiguous_host, memory_at
from booster.checkpoint_io.core.geometry import ChunkSlice, chunk_slices
from booster.checkpoint_io.errors import damaged, join_truncated
from booster.checkpoint_io.formats.safetensors_header import DIGEST_BYTES, Header, block_digests
from booster.checkpoint_io.formats.stored import ReadItem, ReadMode
from booster.checkpoint_io.storage.direct_io import ALIGNMENT, DirectReader
from booster.checkpoint_io.storage.io_workers import IOWorker
from booster.checkpoint_io.storage.ranges import Range, fetch_ranges, merge_ranges
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.spool import Spool

_STEP = 256 << 10
"""Bytes read into a tensor before they are hashed: few enough to be still in the processor's cache."""


class Span(NamedTuple):
    """Bytes of a window that go, as they are, to an address in host memory."""

    start: int
    stop: int
    address: int
    allows_direct_io: bool = False


class Copy(NamedTuple):
    """Bytes of a window that hold elements for a device, for another type, or for a strided target."""

    start: int
    stop: int
    chunk_slice: ChunkSlice
    read: ReadItem


class OpenedFile(NamedTuple):
    name: Location
    """For messages."""
    source: Location
    """A `Path` if this host has the file."""
    header: Header


class WindowRead:
    """A job. Its two halves, `fetch` and `deliver`, can also run on different ranks."""

    def __init__(self, file: OpenedFile, origin: int, size: int, items: list[Span | Copy], mode: ReadMode) -> None:
        """The window has `size` bytes, from byte `origin` of the file's data on."""
        self.file, self.origin, self.size, self._items, self.mode = file, origin, size, items, mode
        self.spool: Spool | None = None

    @cached_property
    def runs(self) -> tuple[Range, ...]:
        return tuple(self._runs_of(self._items))

    def _runs_of(self, items: Iterable[Span | Copy]) -> list[Range]:
        """The fewest runs of whole blocks that contain these items."""
        block, end = self.file.header.block, self.file.header.data_size - self.origin
        return merge_ranges((item.start // block * block, min(end, -(-item.stop // block) * block)) for item in items)

    def __call__(self, worker: IOWorker) -> None:
        buffer, items = worker.window(self.size), self._items
        if isinstance(self.file.source, Path) and self.mode.fills:
            reader = worker.reader(self.file.source)
            direct = self._is_direct(reader)
            items = [rest for item in items for rest in self._read_in_place(reader, item, direct)]
            self._read(reader, self._runs_of(items), buffer, direct)
        else:
            self.fetch(buffer, worker)
        if self.mode.fills:
            _deliver(items, buffer, worker)

    def fetch(self, buffer: Buffer, worker: IOWorker) -> None:
        """Read the runs into a buffer, and verify them."""
        if isinstance(source := self.file.source, Path):
            reader = worker.reader(source)
            self._read(reader, self.runs, buffer, self._is_direct(reader))
            return
        key, base = (source, self.origin, self.runs), self.file.header.data_start + self.origin
        if self.spool is None or not self.spool.restore(key, self.runs, buffer.bytes):
            fetch_ranges(source, [(base + start, base + stop) for start, stop in self.runs], base, buffer.bytes)
        for start, stop in self.runs:
            self._verify(start, self._digests(buffer.bytes[start:stop]))
        if self.spool is not None and self.mode is ReadMode.VERIFY:
            self.spool.keep(key, self.runs, buffer.bytes)

    def deliver(self, buffer: Buffer, worker: IOWorker) -> None:
        """Copy the items out of a buffer that `fetch` has filled. For a device, they go through pinned memory."""
        if worker.is_pinned and not buffer.pinned:
            self.copy_runs(pinned := worker.window(self.size), buffer)
            buffer = pinned
        _deliver(self._items, buffer, worker)

    def copy_runs(self, target: Buffer, source: Buffer) -> None:
        for start, stop in self.runs:
            ctypes.memmove(target.address + start, source.address + start, stop - start)

    def is_cached(self, reader: DirectReader) -> bool:
        return reader.is_cached(self.file.header.data_start + self.origin + self.runs[0][0])

    def _is_direct(self, reader: DirectReader) -> bool:
        if self.mode is ReadMode.ALONE:
            return not self.is_cached(reader)
        return self.mode is ReadMode.SCAN

    def _read(self, reader: DirectReader, runs: Iterable[Range], buffer: Buffer, direct: bool) -> None:
        for start, stop in runs:
            self._read_run(reader, start, buffer.bytes[start:], stop - start, direct)

    def _read_run(self, reader: DirectReader, start: int, memory: memoryview, length: int, direct: bool) -> None:
        """The disk gets one large request. The page cache is read in steps."""
        base = self.file.header.data_start + self.origin + start
        step = length if direct else max(_STEP, self.file.header.block)
        digests = b""
        for at in range(0, length, step):
            count = min(step, length - at)
            reader.read(base + at, count, memory[at:], direct=direct)
            digests += self._digests(memory[at : at + count])
        self._verify(start, digests)

    def _read_in_place(self, reader: DirectReader, item: Span | Copy, direct: bool) -> list[Span | Copy]:
        """Read the whole blocks of a span into their target, without a copy. Returns the rest of the span."""
        block = self.file.header.block
        first, last = -(-item.start // block) * block, item.stop // block * block
        if isinstance(item, Copy) or last - first < _STEP or (direct and not item.allows_direct_io):
            return [item]
        self._read_run(reader, first, memory_at(item.address + first - item.start, last - first), last - first, direct)
        edges = (Span(item.start, first, item.address), Span(last, item.stop, item.address + last - item.start))
        return [edge for edge in edges if edge.start < edge.stop]

    def _digests(self, data: memoryview) -> bytes:
        """Another library's file has none to compare them with."""
        return b"" if self.file.header.body is None else block_digests(data, self.file.header.block)

    def _verify(self, start: int, digests: bytes) -> None:
        """Compare the checksums of the blocks from byte `start` of the window on with the header's."""
        header, block = self.file.header, self.file.header.block
        start += self.origin
        first = start // block * DIGEST_BYTES
        expected = header.digests[first : first + len(digests)]
        if digests != expected:
            low = start + next(at for at, byte in enumerate(digests) if byte != expected[at]) // DIGEST_BYTES * block
            keys = [
                f"'{key}'" for key, entry in header.entries.items() if entry.start < low + block and entry.stop > low
            ]
            raise damaged(self.file.name, f"checksum mismatch in {join_truncated(keys, 4)}")


def _deliver(items: list[Span | Copy], buffer: Buffer, worker: IOWorker) -> None:
    for item in items:
        if isinstance(item, Span):
            ctypes.memmove(item.address, buffer.address + item.start, item.stop - item.start)
        else:
            worker.stream.copy(
                item.read.target.select(item.chunk_slice.part), buffer.select(item.chunk_slice, item.read.dtype)
            )
    worker.stream.flush()


def divide_read(read: ReadItem, start: int, window: int) -> Iterator[tuple[int, Span | Copy]]:
    """Split a read of the tensor at byte `start` by window. Yields each window's origin, and what to take from it."""
    view, wanted, itemsize = read.target.view, read.target.box, read.dtype.itemsize
    overlap = wanted.intersect(read.box)
    if overlap is None:
        return
    (first, stop), (target_first, target_stop) = overlap.span(read.box), overlap.span(wanted)
    is_flat = stop - first == target_stop - target_first == overlap.numel
    if is_flat and is_contiguous_host(view) and view.dtype == read.dtype:
        low, high = start + first * itemsize, start + stop * itemsize
        address = view.data_ptr() + target_first * itemsize
        is_aligned = (address - low) % ALIGNMENT == 0 and read.target.on_disk is None
        for origin in range(low // window * window, high, window):
            begin = max(low, origin)
            yield origin, Span(begin - origin, min(high - origin, window), address + begin - low, is_aligned)
        return
    shift = start % itemsize  # Early safetensors writers did not align tensors. Their files have no checksums.
    for number, chunk_slice in chunk_slices(start - shift, itemsize, read.box, wanted, window):
        low, high = (chunk_slice.position + element * itemsize for element in chunk_slice.part.span(chunk_slice.slab))
        yield number * window + shift, Copy(low, high, chunk_slice, read)
