"""Reading boxes from a safetensors file, in windows, checking every block before its bytes are used."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from booster.checkpoint_io.buffers import WINDOW
from booster.checkpoint_io.dtypes import DTYPES
from booster.checkpoint_io.errors import damaged, listing
from booster.checkpoint_io.geometry import Cut, window_cuts
from booster.checkpoint_io.header import DIGEST_BYTES, Header, read_header
from booster.checkpoint_io.index import Receipt, check_size
from booster.checkpoint_io.stored import Read, Source, StoredTensor
from booster.checkpoint_io.workers import Job, Worker


class _Copy(NamedTuple):
    """A cut, with the bytes of the window that it needs."""

    start: int
    stop: int
    cut: Cut
    read: Read


class SafetensorsFile(Source):
    def __init__(self, path: Path, receipt: Receipt | None = None) -> None:
        """`receipt` is what the index says of the file."""
        self.path, self._receipt = path, receipt

    def check(self) -> None:
        check_size(self.path, self._receipt)

    @cached_property
    def header(self) -> Header:
        self.check()
        header = read_header(self.path)
        if self._receipt is not None and (header.body is None or header.checksum != self._receipt.checksum):
            raise damaged(self.path, "it is not the file that the index lists: the checksum of its header differs")
        return header

    def tensors(self) -> dict[str, StoredTensor]:
        slots = self.header.slots
        return {key: StoredTensor.whole(DTYPES[slot.dtype], slot.shape, self, key) for key, slot in slots.items()}

    def jobs(self, reads: Sequence[Read], *, copy: bool) -> list[Job]:
        windows: dict[int, list[_Copy]] = defaultdict(list)
        for read in reads:
            slot = self.header.slots.get(read.key)
            if slot is None or (DTYPES[slot.dtype], slot.shape) != (read.dtype, read.box.shape):
                raise damaged(self.path, f"it does not hold '{read.key}' as the index describes it")
            itemsize = read.dtype.itemsize
            shift = slot.start % itemsize  # early safetensors writers did not align; such files have no blocks
            for number, cut in window_cuts(slot.start - shift, itemsize, read.box, read.target.box, WINDOW):
                start, stop = (cut.position + element * itemsize for element in cut.part.span(cut.slab))
                windows[number * WINDOW + shift].append(_Copy(start, stop, cut, read))
        return [partial(self._read_window, origin, windows[origin], copy) for origin in sorted(windows)]

    def _read_window(self, origin: int, copies: list[_Copy], copy: bool, worker: Worker) -> None:
        header, buffer = self.header, worker.buffer
        reader = worker.reader(self.path)
        for start, stop in _block_runs(copies, header.block):
            length = min(stop, header.data_size - origin) - start
            reader.read(header.data_start + origin + start, length, buffer.bytes[start:], direct=False)
            if header.body is not None:
                self._verify(origin + start, buffer.bytes[start : start + length])
        if copy:
            for _, _, cut, read in copies:
                worker.mover.copy(read.target.select(cut.part), buffer.select(cut, read.dtype))
            worker.mover.flush()

    def _verify(self, start: int, data: memoryview) -> None:
        block, digests = self.header.block, self.header.digests
        for at in range(0, len(data), block):
            first = (start + at) // block * DIGEST_BYTES
            if xxhash.xxh3_64_digest(data[at : at + block]) != digests[first : first + DIGEST_BYTES]:
                low, high = start + at, start + at + block
                keys = [f"'{key}'" for key, slot in self.header.slots.items() if slot.start < high and slot.stop > low]
                raise damaged(self.path, f"checksum mismatch in {listing(keys, 4)}")


def _block_runs(copies: list[_Copy], block: int) -> list[tuple[int, int]]:
    """The fewest runs of whole blocks that contain the needed bytes."""
    runs: list[tuple[int, int]] = []
    for start, stop in sorted((copy.start // block * block, -(-copy.stop // block) * block) for copy in copies):
        if runs and start <= runs[-1][1]:
            runs[-1] = (runs[-1][0], max(stop, runs[-1][1]))
        else:
            runs.append((start, stop))
    return runs
