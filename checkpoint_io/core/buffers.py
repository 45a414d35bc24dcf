"""Host memory for staging, and the copies between it and tensors on any device."""

import copy
import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from booster.checkpoint_io.core.geometry import ChunkSlice, Shape

CHUNK_BYTES = 4 << 20
"""The unit of I/O and of exchange between ranks, unless the user sets a larger one."""

_LIBC = ctypes.CDLL(None)


class Buffer:
    """Page-aligned host memory, seen both as bytes and as tensors."""

    def __init__(self, size: int, *, pinned: bool) -> None:
        self.size, self.pinned = size, pinned
        with torch.inference_mode(False):
            if pinned:
                self.tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            else:
                memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                with suppress(AttributeError, OSError):
                    memory.madvise(mmap.MADV_HUGEPAGE)  # Huge pages mean fewer faults and fewer I/O segments.
                self.tensor = torch.frombuffer(memory, dtype=torch.uint8)
        self.bytes = self.tensor.numpy().data
        self.address = self.tensor.data_ptr()

    @classmethod
    def over(cls, memory: mmap.mmap) -> "Buffer":
        """A buffer of a mapped file's memory."""
        buffer = cls.__new__(cls)
        with torch.inference_mode(False):
            buffer.tensor = torch.frombuffer(memory, dtype=torch.uint8)
        buffer.size, buffer.pinned = len(memory), False
        buffer.bytes, buffer.address = memoryview(memory), buffer.tensor.data_ptr()
        return buffer

    def from_offset(self, position: int) -> "Buffer":
        """A view of this buffer that starts at `position`."""
        rest = copy.copy(self)
        rest.size, rest.address = self.size - position, self.address + position
        rest.tensor, rest.bytes = self.tensor[position:], self.bytes[position:]
        return rest

    def view(self, position: int, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
        count = torch.Size(shape).numel() * dtype.itemsize
        return self.tensor[position : position + count].view(dtype).view(shape)

    def select(self, chunk_slice: ChunkSlice, dtype: torch.dtype) -> torch.Tensor:
        slab = self.view(chunk_slice.position, dtype, chunk_slice.slab.shape)
        return slab if chunk_slice.part == chunk_slice.slab else slab[chunk_slice.part.slices(chunk_slice.slab)]


_free: dict[bool, list[Buffer]] = {False: [], True: []}
os.register_at_fork(after_in_child=_free[False].clear)


@contextmanager
def pooled_buffer(*, pinned: bool) -> Iterator[Buffer]:
    """A chunk-sized buffer from a pool that lives as long as the process."""
    try:
        buffer = _free[pinned].pop()
    except IndexError:
        buffer = Buffer(CHUNK_BYTES, pinned=pinned)
    yield buffer
    _free[pinned].append(buffer)  # After an error it is dropped, as a transfer into it may still be pending.


class CopyStream:
    """Copies tensors for one thread. Device copies go to its current stream, and `flush` waits for them."""

    def __init__(self) -> None:
        self._events: dict[torch.device, torch.Event] = {}
        self._pending: set[torch.device] = set()

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.is_cpu and source.is_cpu:
            if (
                target.dtype == source.dtype
                and target.shape == source.shape
                and is_contiguous_host(target)
                and is_contiguous_host(source)
            ):
                # `copy_` would start an OpenMP team for each of our threads.
                ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
            else:
                target.copy_(source)
            return
        host, device = (target, source.device) if target.is_cpu else (source, target.device)
        self._pending.add(device)
        target.copy_(source, non_blocking=host.is_contiguous())

    def flush(self) -> None:
        """Threads share the stream, so each waits for an event of its own."""
        while self._pending:
            device = self._pending.pop()
            if device not in self._events:
                self._events[device] = torch.Event(device)
            self._events[device].record(torch.accelerator.current_stream(device))
            self._events[device].synchronize()


def is_contiguous_host(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are simply the bytes of host memory from its `data_ptr` on."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def align_to_page(empty: torch.Tensor) -> None:
    """Give a large, new tensor on the host memory that starts on a page, so that direct I/O can read into it."""
    if type(empty) is not torch.Tensor or not is_contiguous_host(empty) or empty.nbytes < 1 << 20:
        return
    memory = torch.empty(empty.nbytes + mmap.PAGESIZE, dtype=torch.uint8, device="cpu")
    padding = -memory.data_ptr() % mmap.PAGESIZE
    empty.set_(memory.untyped_storage(), padding // empty.element_size(), empty.shape, empty.stride())
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _LIBC.madvise(ctypes.c_void_p(empty.data_ptr()), ctypes.c_size_t(empty.nbytes), mmap.MADV_HUGEPAGE)


_Memory = ctypes.c_ubyte * (1 << 30)


def memory_at(address: int, length: int) -> memoryview:
    """View up to 1 GiB of a tensor's memory. Unlike `Tensor.numpy`, this leaves its storage resizable."""
    return memoryview(_Memory.from_address(address)).cast("B")[:length]
