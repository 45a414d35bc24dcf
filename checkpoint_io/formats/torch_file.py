"""Files in the format of `torch.save`, written on request and read without running their code.

Booster's checksum goes into the comment of the zip archive, which `torch.load` ignores.
"""

import pickle
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import load_file

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.core.geometry import range_boxes
from booster.checkpoint_io.errors import CheckpointError, damaged
from booster.checkpoint_io.formats.checksummed_json import MALFORMED, check_version, checksum, parsing
from booster.checkpoint_io.formats.index import FileInfo, check_size
from booster.checkpoint_io.formats.lazy_tree import map_tree
from booster.checkpoint_io.formats.safe_pickle import load_torch
from booster.checkpoint_io.formats.stored import FunctionReader, ReadItem, ReadMode, StoredTensor, TensorReader
from booster.checkpoint_io.storage import fs, posix
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.io_workers import IOWorker, Job
from booster.checkpoint_io.storage.mmap_file import mapped_ranges, release_pages
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.version import BASE_FORMAT

_ZIP_START, _ZIP_END, _ZIP_END_BYTES = b"PK\x03\x04", b"PK\x05\x06", 22
_LEGACY_START = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_COMMENT = re.compile(rb"booster:(\d{4}):([0-9a-f]{16})")
_COMMENT_BYTES = 29


def is_torch_file(start: bytes) -> bool:
    """`start` is at least the file's first 16 bytes."""
    return start.startswith((_ZIP_START, _LEGACY_START))


class _Sink:
    """Hashes a stream on its way to `emit`, holding back the last two bytes: the length of the archive's comment."""

    def __init__(self, emit: Callable[[bytes, int], None]) -> None:
        self._emit = emit
        self._held = b""
        self._size = 0
        self._hash = xxhash.xxh3_64()
        self._error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for at in range(0, len(view), CHUNK_BYTES):
            chunk = self._held + view[at : at + CHUNK_BYTES]
            self._held = chunk[-2:]
            self._append(chunk[:-2])
        return len(view)

    def flush(self) -> None:
        """`write` keeps no buffer."""

    def _append(self, data: bytes) -> None:
        if self._error is None:
            try:
                self._emit(data, self._size)
            except OSError as error:
                self._error = error  # It is raised later, because torch's zip writer would hide it behind its own.
        self._hash.update(data)
        self._size += len(data)

    def save(self, value: Any) -> FileInfo:
        torch.save(value, self)  # type: ignore[arg-type]
        self._append(_COMMENT_BYTES.to_bytes(2, "little") + f"booster:{BASE_FORMAT:04d}:".encode())
        digest = self._hash.hexdigest()
        self._append(digest.encode())
        if self._error is not None:
            raise self._error
        return FileInfo(self._size, digest)


def serialise(value: Any) -> bytes:
    chunks: list[bytes] = []
    _Sink(lambda data, _: chunks.append(data)).save(value)
    return b"".join(chunks)


def repack(
    source: Path, target: Location, arrange: Callable[[dict[str, torch.Tensor]], Any], on_progress: OnProgress
) -> FileInfo:
    """Rewrite a safetensors file in torch's format, with about one tensor in memory at a time."""
    if (local := fs.local_path(target)) is None:
        with tempfile.TemporaryDirectory(prefix="booster-") as folder:
            info = repack(source, packed := Path(folder, "packed"), arrange, on_progress)
            fs.copy(packed, target, on_progress)
        return info
    # An empty tensor has the address of the next one, which `torch.save` refuses if their types differ.
    tensors = {key: tensor if tensor.numel() else tensor.clone() for key, tensor in load_file(source).items()}
    mappings = mapped_ranges(source, tensors.values())

    def emit(data: bytes, offset: int) -> None:
        posix.write_all(descriptor, memoryview(data), offset)
        for start, stop in mappings:
            release_pages(start, stop - start)
        on_progress()

    with posix.creating(local) as descriptor:
        return _Sink(emit).save(arrange(tensors))


class TorchFile(TensorReader):
    def __init__(self, path: Location, info: FileInfo | None = None, on_progress: OnProgress = lambda: None) -> None:
        self.path, self._info, self._on_progress = path, info, on_progress
        self._views: dict[str, torch.Tensor] = {}
        self._unreleased = 0

    @cached_property
    def _file(self) -> Path:
        """torch needs a local file to map, so a remote one is downloaded and kept while this object lives."""
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        return cleanup.enter_context(fs.local_copy(self.path, self._on_progress))

    @staticmethod
    def is_ours(path: Location) -> bool:
        tail = fs.read_range(path, max(0, fs.file_size(path) - _COMMENT_BYTES), _COMMENT_BYTES)
        return _COMMENT.fullmatch(tail) is not None

    def check(self) -> None:
        check_size(self.path, self._info)

    @cached_property
    def identity(self) -> str:
        """Verify the file, if Booster wrote it, and return something that tells it from other saves."""
        self.check()
        size = fs.file_size(self._file)
        tail = fs.read_range(self._file, max(0, size - 4096), 4096)
        comment = _COMMENT.fullmatch(tail[-_COMMENT_BYTES:])
        if comment is None:
            if self._info is not None or (self._is_zip and not tail[-_ZIP_END_BYTES:].startswith(_ZIP_END)):
                raise damaged(self.path, "it is truncated, or its end is corrupt")
            if self._is_zip and tail[-2:] != b"\0\0":
                raise damaged(self.path, "it is truncated")
            return checksum(tail)
        running = xxhash.xxh3_64()
        covered = size - len(comment[2])
        for at in range(0, covered, CHUNK_BYTES):
            running.update(fs.read_range(self._file, at, min(CHUNK_BYTES, covered - at)))
            self._on_progress()
        digest = comment[2].decode()
        listed = self._info is None or self._info.checksum == digest
        intact = listed and running.hexdigest() == digest
        check_version(int(comment[1]), self.path, intact=intact)
        return digest

    @property
    def _is_zip(self) -> bool:
        return fs.read_range(self._file, 0, 4) == _ZIP_START

    @cached_property
    def value(self) -> Any:
        _ = self.identity
        with unreadable(self.path):
            return load_torch(self._file, self.path, mmap=self._is_zip)

    @cached_property
    def tree(self) -> Any:
        """The file's value, with a `StoredTensor` in place of each tensor."""
        with parsing(self.path):
            return describe_tree(self.value, self)

    def register(self, tensor: torch.Tensor) -> str:
        """A key under which one of the file's tensors, or a view of one, can be read."""
        self._views[key := f"\0{len(self._views)}"] = tensor
        return key

    def _tensor(self, key: str) -> torch.Tensor | None:
        if key in self._views:
            return self._views[key]
        if not isinstance(self.value, dict):
            raise damaged(self.path, f"it holds a {type(self.value).__name__}, not a dict of tensors")
        return tensor if isinstance(tensor := self.value.get(key), torch.Tensor) else None

    def tensors(self) -> dict[str, StoredTensor]:
        self._tensor("")
        return {key: value for key, value in self.tree.items() if isinstance(value, StoredTensor)}

    def jobs(self, reads: Sequence[ReadItem], mode: ReadMode) -> list[Job]:
        jobs: list[Job] = []
        for read in reads:
            if (tensor := self._tensor(read.key)) is None or tensor.shape != read.box.shape:
                raise damaged(self.path, f"it does not hold '{read.key}' as the index describes it")
            part = read.box.intersect(read.target.box) if mode is not ReadMode.VERIFY else None
            if part is None:
                continue
            for start in range(0, part.numel, CHUNK_BYTES):
                for box in range_boxes(part, start, min(part.numel, start + CHUNK_BYTES)):
                    jobs.append(partial(self._copy, tensor.detach()[box.slices(read.box)], read.target.select(box)))
        return jobs

    def _copy(self, source: torch.Tensor, target: torch.Tensor, worker: IOWorker) -> None:
        worker.stream.copy(target, source)
        worker.stream.flush()
        self._unreleased += source.nbytes
        if self._unreleased >= CHUNK_BYTES:
            self._unreleased = 0
            for start, stop in self._mappings:
                release_pages(start, stop - start)

    @cached_property
    def _mappings(self) -> list[tuple[int, int]]:
        """Where torch has mapped the file for this object. Its pages would otherwise pile up in the process."""
        values = self.value.values() if isinstance(self.value, dict) else ()
        return mapped_ranges(self._file, [*self._views.values(), *(t for t in values if type(t) is torch.Tensor)])


@contextmanager
def unreadable(path: Location) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (RuntimeError, EOFError, pickle.UnpicklingError, *MALFORMED) as error:
        raise damaged(path, f"torch cannot read it: {str(error)[:200]}") from error


def describe_tree(tree: Any, file: TorchFile | None = None) -> Any:
    """Describe the tensors within a value, which are in memory or in `file`. Tied ones get one description."""
    seen: dict[object, StoredTensor] = {}

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, torch.nn.Module):  # The module was pickled whole, and the user trusts the file.
            return map_tree(describe, leaf.state_dict())
        if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
            return leaf
        if type(leaf).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise CheckpointError(f"{file and file.path} holds a {type(leaf).__name__}, not plain tensors.")
        if (memory := (leaf.data_ptr() or id(leaf), leaf.dtype, leaf.shape, leaf.stride())) not in seen:
            reader, key = (file, file.register(leaf)) if file else (FunctionReader(lambda _: leaf.detach()), "")
            seen[memory] = StoredTensor.whole(leaf.dtype, tuple(leaf.shape), reader, key)
        return seen[memory]

    return map_tree(describe, tree)
