"""Files in the format of `torch.save`, written on request and read without running their code.

Booster's checksum goes into the comment of the zip archive, which `torch.load` ignores.
"""

import mmap
import os
import pickle
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash

from booster.checkpoint_io.buffers import WINDOW
from booster.checkpoint_io.documents import check_version, checksum
from booster.checkpoint_io.dtypes import DTYPES
from booster.checkpoint_io.errors import CheckpointError, damaged
from booster.checkpoint_io.header import read_header
from booster.checkpoint_io.index import Receipt, check_size
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.stored import Mode, Read, StoredTensor, TensorSource
from booster.checkpoint_io.version import FORMAT_VERSION
from booster.checkpoint_io.workers import Job

_ZIP_START, _ZIP_END, _ZIP_END_BYTES = b"PK\x03\x04", b"PK\x05\x06", 22
_LEGACY_START = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_COMMENT = re.compile(rb"booster:(\d{4}):([0-9a-f]{16})")
_COMMENT_BYTES = 29


def is_torch_file(start: bytes) -> bool:
    """Judge by a file's first 16 bytes."""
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
        for at in range(0, len(view), WINDOW):
            chunk = self._held + view[at : at + WINDOW]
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
                self._error = error  # raised later, as torch would bury it under an error of its zip writer
        self._hash.update(data)
        self._size += len(data)

    def save(self, value: Any) -> Receipt:
        torch.save(value, self)  # type: ignore[arg-type]
        self._append(_COMMENT_BYTES.to_bytes(2, "little") + f"booster:{FORMAT_VERSION:04d}:".encode())
        digest = self._hash.hexdigest()
        self._append(digest.encode())
        if self._error is not None:
            raise self._error
        return Receipt(self._size, digest)


def serialise(value: Any) -> bytes:
    chunks: list[bytes] = []
    _Sink(lambda data, _: chunks.append(data)).save(value)
    return b"".join(chunks)


def repack(
    source: Path, target: Path, arrange: Callable[[dict[str, torch.Tensor]], Any], tick: Callable[[], None]
) -> Receipt:
    """Rewrite a safetensors file in torch's format, with about one tensor in memory at a time."""
    header = read_header(source)
    with open(source, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    tensors = {}
    for key, slot in header.slots.items():
        dtype, data = DTYPES[slot.dtype], memoryview(memory)[header.data_start :][slot.start : slot.stop]
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
        tensors[key] = flat.view(slot.shape)

    def emit(data: bytes, offset: int) -> None:
        local.write_all(descriptor, memoryview(data), offset)
        memory.madvise(mmap.MADV_DONTNEED)
        tick()

    with local.creating(target) as descriptor:
        return _Sink(emit).save(arrange(tensors))


class TorchFile(TensorSource):
    def __init__(self, path: Path, receipt: Receipt | None = None, tick: Callable[[], None] = lambda: None) -> None:
        super().__init__(lambda key: self.table[key])
        self.path, self._receipt, self._tick = path, receipt, tick

    def check(self) -> None:
        check_size(self.path, self._receipt)

    @cached_property
    def identity(self) -> str:
        """Verify the file, if Booster wrote it, and return something that tells it from other saves."""
        self.check()
        size = local.file_size(self.path)
        tail = local.read_range(self.path, max(0, size - 4096), 4096)
        comment = _COMMENT.fullmatch(tail[-_COMMENT_BYTES:])
        if comment is None:
            if self._receipt is not None or (self._is_zip and not tail[-_ZIP_END_BYTES:].startswith(_ZIP_END)):
                raise damaged(self.path, "it is truncated, or its end is corrupt")
            if self._is_zip and tail[-2:] != b"\0\0":
                raise damaged(self.path, "it is truncated")
            return checksum(tail)
        running = xxhash.xxh3_64()
        covered = size - len(comment[2])
        for at in range(0, covered, WINDOW):
            running.update(local.read_range(self.path, at, min(WINDOW, covered - at)))
            self._tick()
        digest = comment[2].decode()
        listed = self._receipt is None or self._receipt.checksum == digest
        intact = listed and running.hexdigest() == digest
        check_version(int(comment[1]), self.path, intact=intact)
        return digest

    @property
    def _is_zip(self) -> bool:
        return local.read_range(self.path, 0, 4) == _ZIP_START

    @cached_property
    def value(self) -> Any:
        _ = self.identity
        try:
            return torch.load(os.fspath(self.path), map_location="cpu", weights_only=True, mmap=self._is_zip)
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise CheckpointError(
                f"{self.path} holds pickled objects{f' ({found[1]})' if found else ''}, which could run code when "
                "read. If you trust the file, allow them with torch.serialization.add_safe_globals."
            ) from error
        except (RuntimeError, EOFError, ValueError) as error:
            raise damaged(self.path, f"torch cannot read it: {str(error)[:200]}") from error

    @cached_property
    def table(self) -> dict[str, torch.Tensor]:
        if not isinstance(self.value, dict):
            raise damaged(self.path, f"it holds a {type(self.value).__name__}, not a dict of tensors")
        return {key: value for key, value in self.value.items() if isinstance(value, torch.Tensor)}

    def tensors(self) -> dict[str, StoredTensor]:
        return describe_tensors(self.table)

    def jobs(self, reads: Sequence[Read], mode: Mode) -> list[Job]:
        for read in reads:
            if read.key not in self.table or self.table[read.key].shape != read.box.shape:
                raise damaged(self.path, f"it does not hold '{read.key}' as the index describes it")
        return super().jobs(reads, mode)


def describe_tensors(table: dict[str, torch.Tensor]) -> dict[str, StoredTensor]:
    """Describe tensors that are in memory, or mapped into it. Names of the same memory share one description."""
    source = TensorSource(lambda key: table[key].detach())
    seen: dict[object, StoredTensor] = {}
    return {
        key: seen.setdefault(
            (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()),
            StoredTensor.whole(tensor.dtype, tuple(tensor.shape), source, key),
        )
        for key, tensor in table.items()
    }
