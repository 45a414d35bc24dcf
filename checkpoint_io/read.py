"""Reading boxes from a safetensors file, in windows, checking every block that is read."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from booster.checkpoint_io.buffers import WINDOW, is_raw, memory_at
from booster.checkpoint_io.dtypes import DTYPES
from booster.checkpoint_io.errors import damaged, listing
from booster.checkpoint_io.geometry import Cut, window_cuts
from booster.checkpoint_io.header import DIGEST_BYTES, Header, block_digests, read_header
from booster.checkpoint_io.index import Receipt, check_size, compare_size
from booster.checkpoint_io.storage.access import FileReader, nearest
from booster.checkpoint_io.storage.url import Location, Url
from booster.checkpoint_io.stored import Mode, Read, Source, StoredTensor
from booster.checkpoint_io.workers import Job, Worker

_STEP = 256 << 10
"""Bytes read into a tensor before they are hashed: few enough to be still in the processor's cache."""
_GAP = 256 << 10
"""From a store, this many bytes that nobody needs cost less than another request."""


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


class SafetensorsFile(Source):
    def __init__(self, path: Location, receipt: Receipt | None = None) -> None:
        """`receipt` is what the index says of the file."""
        self.path, self._receipt = path, receipt
        self._header: Header | None = None
        self.is_far = isinstance(nearest(path), Url)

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
        windows: dict[int, list[_Span | _Copy]] = defaultdict(list)
        for read in reads:
            slot = self.header.slots.get(read.key)
            if slot is None or (DTYPES[slot.dtype], slot.shape) != (read.dtype, read.box.shape):
                raise damaged(self.path, f"it does not hold '{read.key}' as the index describes it")
            for origin, item in _divide(read, slot.start):
                windows[origin].append(item)
        return [partial(self._read_window, origin, windows[origin], mode) for origin in sorted(windows)]

    def checks(self) -> list[Job]:
        """Work that verifies all of the file, a window at a time."""
        return [partial(self.read_window, origin) for origin in range(0, self.header.data_size, WINDOW)]

    def read_window(self, origin: int, worker: Worker) -> memoryview:
        """The verified data from this byte on, in the worker's buffer."""
        length = min(WINDOW, self.header.data_size - origin)
        self._read_window(origin, [_Span(0, length, 0)], Mode.SCAN, worker)
        return worker.buffer.bytes[:length]

    def _read_window(self, origin: int, items: list[_Span | _Copy], mode: Mode, worker: Worker) -> None:
        header, reader, buffer = self.header, worker.reader(self.path), worker.buffer
        runs = _block_runs(items, header.block, _GAP if self.is_far else 0)
        direct = mode in (Mode.ALONE, Mode.SCAN) and not reader.is_cached(header.data_start + origin + runs[0][0])
        if not direct and not self.is_far and mode.fills:
            items = [rest for item in items for rest in self._read_straight(reader, origin, item)]
            runs = _block_runs(items, header.block)
        for start, stop in runs:
            length = min(stop, header.data_size - origin) - start
            reader.read(header.data_start + origin + start, length, buffer.bytes[start:], direct=direct)
            if header.body is not None:
                self._verify(origin + start, block_digests(buffer.bytes[start : start + length], header.block))
        if not mode.fills:
            return
        for item in items:
            if isinstance(item, _Span):
                ctypes.memmove(item.address, buffer.address + item.start, item.stop - item.start)
            else:
                worker.mover.copy(item.read.target.select(item.cut.part), buffer.select(item.cut, item.read.dtype))
        worker.mover.flush()

    def _read_straight(self, reader: FileReader, origin: int, item: _Span | _Copy) -> list[_Span | _Copy]:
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


def _block_runs(items: list[_Span | _Copy], block: int, gap: int = 0) -> list[tuple[int, int]]:
    """The fewest runs of whole blocks that contain the needed bytes."""
    runs: list[tuple[int, int]] = []
    for start, stop in sorted((item.start // block * block, -(-item.stop // block) * block) for item in items):
        if runs and start <= runs[-1][1] + gap:
            runs[-1] = (runs[-1][0], max(stop, runs[-1][1]))
        else:
            runs.append((start, stop))
    return runs
