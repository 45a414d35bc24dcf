"""Host memory for staging, and the copies between it and tensors on any device."""

import copy
import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from booster.checkpoint_io.geometry import Cut, Shape

WINDOW = 4 << 20
"""The unit of I/O, of exchange between ranks, and of staging memory."""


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
                    memory.madvise(mmap.MADV_HUGEPAGE)  # fewer page faults, and fewer segments in a direct request
                self.tensor = torch.frombuffer(memory, dtype=torch.uint8)
        self.bytes = self.tensor.numpy().data
        self.address = self.tensor.data_ptr()

    def onward(self, position: int) -> "Buffer":
        """The same memory, from a position on."""
        rest = copy.copy(self)
        rest.size, rest.address = self.size - position, self.address + position
        rest.tensor, rest.bytes = self.tensor[position:], self.bytes[position:]
        return rest

    def view(self, position: int, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
        count = torch.Size(shape).numel() * dtype.itemsize
        return self.tensor[position : position + count].view(dtype).view(shape)

    def select(self, cut: Cut, dtype: torch.dtype) -> torch.Tensor:
        slab = self.view(cut.position, dtype, cut.slab.shape)
        return slab if cut.part == cut.slab else slab[cut.part.slices(cut.slab)]


_free: dict[bool, list[Buffer]] = {False: [], True: []}
os.register_at_fork(after_in_child=_free[False].clear)


@contextmanager
def borrowed(*, pinned: bool) -> Iterator[Buffer]:
    """A window-sized buffer from a pool that lives as long as the process."""
    try:
        buffer = _free[pinned].pop()
    except IndexError:
        buffer = Buffer(WINDOW, pinned=pinned)
    yield buffer
    _free[pinned].append(buffer)  # not after an error: a transfer into it may still be pending


class Mover:
    """One thread's copies. Those to or from a device run on a stream of their own, and `flush` waits for them."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.Stream] = {}

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.is_cpu and source.is_cpu:
            if target.dtype == source.dtype and target.shape == source.shape and is_raw(target) and is_raw(source):
                # `copy_` would start an OpenMP team for each of our threads.
                ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
            else:
                target.copy_(source)
            return
        host, device = (target, source.device) if target.is_cpu else (source, target.device)
        if device not in self._streams:
            self._streams[device] = torch.Stream(device)
        with self._streams[device]:
            target.copy_(source, non_blocking=host.is_contiguous())

    def flush(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()


def is_raw(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are simply the bytes of host memory from its `data_ptr` on."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


_Window = ctypes.c_ubyte * WINDOW


def memory_at(address: int, length: int) -> memoryview:
    """Up to a window of a tensor's memory. `Tensor.numpy` would serve, but it forbids resizing the storage for good."""
    return memoryview(_Window.from_address(address)).cast("B")[:length]
