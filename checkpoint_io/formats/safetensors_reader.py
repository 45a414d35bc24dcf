"""Reading boxes from a safetensors file, in chunks, checking every block that is read."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from booster.checkpoint_io.core.buffers import CHUNK_BYTES, Buffer, is_contiguous_host, memory_at
from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.core.geometry import ChunkSlice, chunk_slices
from booster.checkpoint_io.errors import damaged, join_truncated
from booster.checkpoint_io.formats.index import FileInfo, check_size, compare_size
from booster.checkpoint_io.formats.safetensors_header import DIGEST_BYTES, Header, block_digests, read_header
from booster.checkpoint_io.formats.stored import ReadItem, ReadMode, StoredTensor, TensorReader
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.direct_io import DirectReader
from booster.checkpoint_io.storage.io_workers import IOWorker, Job
from booster.checkpoint_io.storage.ranges import MAX_REQUEST_BYTES, fetch_ranges, merge_ranges
from booster.checkpoint_io.storage.remote import Location, Url

_STEP = 256 << 10
"""Bytes read into a tensor before they are hashed: few enough to be still in the processor's cache."""


class _Span(NamedTuple):
    """Bytes of a chunk that go, as they are, to an address in host memory."""

    start: int
    stop: int
    address: int


class _Copy(NamedTuple):
    """Bytes of a chunk that hold elements for a device, for another type, or for a strided target."""

    start: int
    stop: int
    chunk_slice: ChunkSlice
    read: ReadItem


_Chunks = dict[int, list[_Span | _Copy]]
"""What to take from each chunk, keyed by the chunk's offset in the data."""


class SafetensorsFile(TensorReader):
    def __init__(self, path: Location, info: FileInfo | None = None) -> None:
        """`info` is what the index says of the file."""
        self.path, self._info = path, info
        self._header: Header | None = None
        self._file = fs.local_path(path) or path
        self.is_remote = fs.is_remote(self._file)

    def check(self) -> None:
        check_size(self.path, self._info)

    def open(self) -> None:
        _ = self.header

    @property
    def header(self) -> Header:
        if self._header is None:  # Before Python 3.12, a cached_property would make all files share one lock.
            header = read_header(self.path, lambda size: compare_size(self.path, size, self._info))
            if self._info is not None and (header.body is None or header.checksum != self._info.checksum):
                raise damaged(self.path, "it is not the file that the index lists: the checksum of its header differs")
            self._header = header
        return self._header

    def tensors(self) -> dict[str, StoredTensor]:
        entries = self.header.entries
        return {key: StoredTensor.whole(DTYPES[entry.dtype], entry.shape, self, key) for key, entry in entries.items()}

    def jobs(self, reads: Sequence[ReadItem], mode: ReadMode) -> list[Job]:
        chunks: _Chunks = defaultdict(list)
        for read in reads:
            entry = self.header.entries.get(read.key)
            if entry is None or (DTYPES[entry.dtype], entry.shape) != (read.dtype, read.box.shape):
                raise damaged(self.path, f"it does not hold '{read.key}' as the index describes it")
            for origin, item in _divide(read, entry.start):
                chunks[origin].append(item)
        if isinstance(file := self._file, Path):
            return [partial(self._read_chunk, file, origin, chunks[origin], mode) for origin in sorted(chunks)]
        # The chunks of a misaligned tensor start at odd offsets, so they get requests of their own.
        requests: dict[int, _Chunks] = defaultdict(dict)
        for origin in sorted(chunks):
            requests[origin // MAX_REQUEST_BYTES * MAX_REQUEST_BYTES + origin % CHUNK_BYTES][origin] = chunks[origin]
        return [partial(self._read_request, file, origin, each, mode) for origin, each in requests.items()]

    def checks(self, mode: ReadMode = ReadMode.SCAN) -> list[Job]:
        """Jobs that verify the whole file, one chunk each."""
        return [partial(self.read_chunk, origin, mode=mode) for origin in range(0, self.header.data_size, CHUNK_BYTES)]

    def read_chunk(self, origin: int, worker: IOWorker, mode: ReadMode = ReadMode.SCAN) -> memoryview:
        """The verified data from this byte on, in one of the worker's buffers."""
        length = min(CHUNK_BYTES, self.header.data_size - origin)
        if isinstance(self._file, Path):
            self._read_chunk(self._file, origin, [_Span(0, length, 0)], mode, worker)
            return worker.buffer.bytes[:length]
        self._read_request(self._file, origin, {origin: [_Span(0, length, 0)]}, mode, worker)
        return worker.request_buffer.bytes[:length]

    def _runs(self, origin: int, items: list[_Span | _Copy]) -> list[tuple[int, int]]:
        """The fewest runs of whole blocks that contain the needed bytes of a chunk."""
        block, end = self.header.block, self.header.data_size - origin
        return merge_ranges((item.start // block * block, min(end, -(-item.stop // block) * block)) for item in items)

    def _read_request(self, file: Url, first: int, chunks: _Chunks, mode: ReadMode, worker: IOWorker) -> None:
        base, runs = self.header.data_start, {origin: self._runs(origin, items) for origin, items in chunks.items()}
        wanted = [(base + origin + start, base + origin + stop) for origin in runs for start, stop in runs[origin]]
        fetch_ranges(file, wanted, base + first, worker.request_buffer.bytes)
        for origin, items in chunks.items():
            self._deliver(
                origin,
                runs[origin],
                items if mode.fills else [],
                worker.request_buffer.from_offset(origin - first),
                worker,
            )

    def _read_chunk(
        self, file: Path, origin: int, items: list[_Span | _Copy], mode: ReadMode, worker: IOWorker
    ) -> None:
        reader, base, runs = worker.reader(file), self.header.data_start + origin, self._runs(origin, items)
        direct = mode is ReadMode.SCAN or (mode is ReadMode.ALONE and not reader.is_cached(base + runs[0][0]))
        if not direct and mode.fills:
            items = [rest for item in items for rest in self._read_straight(reader, origin, item)]
            runs = self._runs(origin, items)
        for start, stop in runs:
            reader.read(base + start, stop - start, worker.buffer.bytes[start:], direct=direct)
        self._deliver(origin, runs, items if mode.fills else [], worker.buffer, worker)

    def _deliver(
        self, origin: int, runs: list[tuple[int, int]], items: list[_Span | _Copy], buffer: Buffer, worker: IOWorker
    ) -> None:
        """Verify the runs that have been read into a buffer, and copy the items out of it."""
        for start, stop in runs if self.header.body is not None else ():
            self._verify(origin + start, block_digests(buffer.bytes[start:stop], self.header.block))
        for item in items:
            if isinstance(item, _Span):
                ctypes.memmove(item.address, buffer.address + item.start, item.stop - item.start)
            else:
                worker.stream.copy(
                    item.read.target.select(item.chunk_slice.part), buffer.select(item.chunk_slice, item.read.dtype)
                )
        worker.stream.flush()

    def _read_straight(self, reader: DirectReader, origin: int, item: _Span | _Copy) -> list[_Span | _Copy]:
        """Read the whole blocks of a span into their target, without a copy. Returns the rest of the span."""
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
                f"'{key}'"
                for key, entry in self.header.entries.items()
                if entry.start < low + block and entry.stop > low
            ]
            raise damaged(self.path, f"checksum mismatch in {join_truncated(keys, 4)}")


def _divide(read: ReadItem, start: int) -> Iterator[tuple[int, _Span | _Copy]]:
    """Split a read of the tensor at byte `start` by chunk. Yields each chunk's offset, and what to take from it."""
    view, wanted, itemsize = read.target.view, read.target.box, read.dtype.itemsize
    overlap = wanted.intersect(read.box)
    if overlap is None:
        return
    (first, stop), (target_first, target_stop) = overlap.span(read.box), overlap.span(wanted)
    if (
        is_contiguous_host(view)
        and view.dtype == read.dtype
        and stop - first == target_stop - target_first == overlap.numel
    ):
        low, high, address = (
            start + first * itemsize,
            start + stop * itemsize,
            view.data_ptr() + target_first * itemsize,
        )
        for origin in range(low // CHUNK_BYTES * CHUNK_BYTES, high, CHUNK_BYTES):
            begin = max(low, origin)
            yield origin, _Span(begin - origin, min(high - origin, CHUNK_BYTES), address + begin - low)
        return
    shift = start % itemsize  # Early safetensors writers did not align tensors. Their files have no checksums.
    for number, chunk_slice in chunk_slices(start - shift, itemsize, read.box, wanted, CHUNK_BYTES):
        low, high = (chunk_slice.position + element * itemsize for element in chunk_slice.part.span(chunk_slice.slab))
        yield number * CHUNK_BYTES + shift, _Copy(low, high, chunk_slice, read)
