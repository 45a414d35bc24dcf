"""Reading boxes from a safetensors file, in windows, checking every block that is read."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from booster.checkpoint_io.buffers import WINDOW, Buffer, is_raw, memory_at
from booster.checkpoint_io.dtypes import DTYPES
from booster.checkpoint_io.errors import damaged, listing
from booster.checkpoint_io.geometry import Cut, window_cuts
from booster.checkpoint_io.header import DIGEST_BYTES, Header, block_digests, read_header
from booster.checkpoint_io.index import Receipt, check_size, compare_size
from booster.checkpoint_io.storage.access import nearest
from booster.checkpoint_io.storage.direct import WindowReader
from booster.checkpoint_io.storage.ranges import STRETCH, fetch, merged
from booster.checkpoint_io.storage.url import Location, Url
from booster.checkpoint_io.stored import Mode, Read, Source, StoredTensor
from booster.checkpoint_io.workers import Job, Worker

_STEP = 256 << 10
"""Bytes read into a tensor before they are hashed: few enough to be still in the processor's cache."""


class _Span(NamedTuple):
    """Bytes of a window that go, as they are, to an address in host memory."""

    start: int
    stop: int
    address: int


class _Copy(NamedTuple):
    """Bytes of a window that hold elements for a device, for another type, or for a strided target."""

    start: int
    stop: int
    cut: Cut
    read: Read


_Windows = dict[int, list[_Span | _Copy]]
"""By the byte of the data at which each begins."""


class SafetensorsFile(Source):
    def __init__(self, path: Location, receipt: Receipt | None = None) -> None:
        """`receipt` is what the index says of the file."""
        self.path, self._receipt = path, receipt
        self._header: Header | None = None
        self._file = nearest(path)
        self.is_far = isinstance(self._file, Url)

    def check(self) -> None:
        check_size(self.path, self._receipt)

    def open(self) -> None:
        _ = self.header

    @property
    def header(self) -> Header:
        if self._header is None:  # no cached_property: before Python 3.12, all files would share its lock
            header = read_header(self.path, lambda size: compare_size(self.path, size, self._receipt))
            if self._receipt is not None and (header.body is None or header.checksum != self._receipt.checksum):
                raise damaged(self.path, "it is not the file that the index lists: the checksum of its header differs")
            self._header = header
        return self._header

    def tensors(self) -> dict[str, StoredTensor]:
        slots = self.header.slots
        return {key: StoredTensor.whole(DTYPES[slot.dtype], slot.shape, self, key) for key, slot in slots.items()}

    def jobs(self, reads: Sequence[Read], mode: Mode) -> list[Job]:
        windows: _Windows = defaultdict(list)
        for read in reads:
            slot = self.header.slots.get(read.key)
            if slot is None or (DTYPES[slot.dtype], slot.shape) != (read.dtype, read.box.shape):
                raise damaged(self.path, f"it does not hold '{read.key}' as the index describes it")
            for origin, item in _divide(read, slot.start):
                windows[origin].append(item)
        if isinstance(file := self._file, Path):
            return [partial(self._read_window, file, origin, windows[origin], mode) for origin in sorted(windows)]
        # The windows of a misaligned tensor begin off the others', so they get stretches of their own.
        stretches: dict[int, _Windows] = defaultdict(dict)
        for origin in sorted(windows):
            stretches[origin // STRETCH * STRETCH + origin % WINDOW][origin] = windows[origin]
        return [partial(self._read_stretch, file, origin, each, mode) for origin, each in stretches.items()]

    def checks(self) -> list[Job]:
        """Work that verifies all of the file, a window at a time."""
        return [partial(self.read_window, origin) for origin in range(0, self.header.data_size, WINDOW)]

    def read_window(self, origin: int, worker: Worker) -> memoryview:
        """The verified data from this byte on, in one of the worker's buffers."""
        length = min(WINDOW, self.header.data_size - origin)
        if isinstance(self._file, Path):
            self._read_window(self._file, origin, [_Span(0, length, 0)], Mode.SCAN, worker)
            return worker.buffer.bytes[:length]
        self._read_stretch(self._file, origin, {origin: [_Span(0, length, 0)]}, Mode.SCAN, worker)
        return worker.stretch.bytes[:length]

    def _runs(self, origin: int, items: list[_Span | _Copy]) -> list[tuple[int, int]]:
        """The fewest runs of whole blocks that contain the needed bytes of a window."""
        block, end = self.header.block, self.header.data_size - origin
        return merged((item.start // block * block, min(end, -(-item.stop // block) * block)) for item in items)

    def _read_stretch(self, file: Url, first: int, windows: _Windows, mode: Mode, worker: Worker) -> None:
        base, runs = self.header.data_start, {origin: self._runs(origin, items) for origin, items in windows.items()}
        wanted = [(base + origin + start, base + origin + stop) for origin in runs for start, stop in runs[origin]]
        fetch(file, wanted, base + first, worker.stretch.bytes)
        for origin, items in windows.items():
            self._deliver(
                origin, runs[origin], items if mode.fills else [], worker.stretch.onward(origin - first), worker
            )

    def _read_window(self, file: Path, origin: int, items: list[_Span | _Copy], mode: Mode, worker: Worker) -> None:
        reader, base, runs = worker.reader(file), self.header.data_start + origin, self._runs(origin, items)
        direct = mode is Mode.SCAN or (mode is Mode.ALONE and not reader.is_cached(base + runs[0][0]))
        if not direct and mode.fills:
            items = [rest for item in items for rest in self._read_straight(reader, origin, item)]
            runs = self._runs(origin, items)
        for start, stop in runs:
            reader.read(base + start, stop - start, worker.buffer.bytes[start:], direct=direct)
        self._deliver(origin, runs, items if mode.fills else [], worker.buffer, worker)

    def _deliver(
        self, origin: int, runs: list[tuple[int, int]], items: list[_Span | _Copy], buffer: Buffer, worker: Worker
    ) -> None:
        """Verify the runs that have been read into a buffer, and copy the items out of it."""
        for start, stop in runs if self.header.body is not None else ():
            self._verify(origin + start, block_digests(buffer.bytes[start:stop], self.header.block))
        for item in items:
            if isinstance(item, _Span):
                ctypes.memmove(item.address, buffer.address + item.start, item.stop - item.start)
            else:
                worker.mover.copy(item.read.target.select(item.cut.part), buffer.select(item.cut, item.read.dtype))
        worker.mover.flush()

    def _read_straight(self, reader: WindowReader, origin: int, item: _Span | _Copy) -> list[_Span | _Copy]:
        """Read the whole blocks of a span into their target, sparing a copy. Returns what is left to stage."""
        block = self.header.block
        first, last = -(-item.start // block) * block, item.stop // block * block
        if isinstance(item, _Copy) or last - first < _STEP:
            return [item]
        step = max(_STEP, block)
        memory = memory_at(item.address + first - item.start, last - first)
        offset, checked, digests = self.header.data_start + origin + first, self.header.body is not None, b""
        for at in range(0, last - first, step):
            part = memory[at : at + step]
            reader.read(offset + at, len(part), part, direct=False)
            if checked:
                digests += block_digests(part, block)
        self._verify(origin + first, digests)
        edges = (_Span(item.start, first, item.address), _Span(last, item.stop, item.address + last - item.start))
        return [edge for edge in edges if edge.start < edge.stop]

    def _verify(self, start: int, digests: bytes) -> None:
        """Compare the digests of the blocks from byte `start` on with the header's."""
        block = self.header.block
        first = start // block * DIGEST_BYTES
        expected = self.header.digests[first : first + len(digests)]
        if digests != expected:
            low = start + next(at for at, byte in enumerate(digests) if byte != expected[at]) // DIGEST_BYTES * block
            keys = [
                f"'{key}'" for key, slot in self.header.slots.items() if slot.start < low + block and slot.stop > low
            ]
            raise damaged(self.path, f"checksum mismatch in {listing(keys, 4)}")


def _divide(read: Read, start: int) -> Iterator[tuple[int, _Span | _Copy]]:
    """A read of the tensor at byte `start`, window by window, each with the byte at which its window begins."""
    view, wanted, itemsize = read.target.view, read.target.box, read.dtype.itemsize
    overlap = wanted.intersect(read.box)
    if overlap is None:
        return
    (first, stop), (target_first, target_stop) = overlap.span(read.box), overlap.span(wanted)
    if is_raw(view) and view.dtype == read.dtype and stop - first == target_stop - target_first == overlap.numel:
        low, high, address = (
            start + first * itemsize,
            start + stop * itemsize,
            view.data_ptr() + target_first * itemsize,
        )
        for origin in range(low // WINDOW * WINDOW, high, WINDOW):
            begin = max(low, origin)
            yield origin, _Span(begin - origin, min(high - origin, WINDOW), address + begin - low)
        return
    shift = start % itemsize  # early safetensors writers did not align; such files have no checksums
    for number, cut in window_cuts(start - shift, itemsize, read.box, wanted, WINDOW):
        low, high = (cut.position + element * itemsize for element in cut.part.span(cut.slab))
        yield number * WINDOW + shift, _Copy(low, high, cut, read)
