"""A safetensors file: its header, and the jobs that read boxes from it."""

from collections import defaultdict
from collections.abc import Sequence

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.formats.index import FileInfo, check_size, compare_size
from booster.checkpoint_io.formats.safetensors_header import Header, read_header
from booster.checkpoint_io.formats.stored import ReadItem, ReadMode, StoredTensor, TensorReader
from booster.checkpoint_io.formats.window_read import Copy, OpenedFile, Span, WindowRead, divide_read
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.io_workers import IOWorker, Job
from booster.checkpoint_io.storage.ranges import REQUEST_BYTES
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.tuning import window_bytes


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
        window = self._window
        items: dict[int, list[Span | Copy]] = defaultdict(list)
        for read in reads:
            entry = self.header.entries.get(read.key)
            if entry is None or (DTYPES[entry.dtype], entry.shape) != (read.dtype, read.box.shape):
                raise damaged(self.path, f"it does not hold '{read.key}' as the index describes it")
            for origin, item in divide_read(read, entry.start, window):
                items[origin].append(item)
        return [WindowRead(self._opened, origin, window, items[origin], mode) for origin in sorted(items)]

    def checks(self, mode: ReadMode = ReadMode.SCAN) -> list[Job]:
        """Jobs that verify the whole file, one window each."""
        window = self._window
        return [self._whole_window(origin, window, mode) for origin in range(0, self.header.data_size, window)]

    def read_chunk(self, origin: int, worker: IOWorker) -> memoryview:
        """The verified data from this byte on, in the worker's buffer."""
        self._whole_window(origin, CHUNK_BYTES, ReadMode.SCAN).fetch(worker.buffer, worker)
        return worker.buffer.bytes[: min(CHUNK_BYTES, self.header.data_size - origin)]

    def _whole_window(self, origin: int, window: int, mode: ReadMode) -> WindowRead:
        length = min(window, self.header.data_size - origin)
        return WindowRead(self._opened, origin, window, [Span(0, length, 0)], mode)

    @property
    def _window(self) -> int:
        return window_bytes(REQUEST_BYTES if self.is_remote else CHUNK_BYTES)

    @property
    def _opened(self) -> OpenedFile:
        return OpenedFile(self.path, self._file, self.header)
