"""The streams on which tensors are copied to and from an accelerator, and their order with the script's work."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Literal

import torch

Lane = Literal["main", "second"]
"""Each lane is one stream on each device. The second lets copies run in both directions at once."""

_copy_streams: dict[tuple[torch.device, Lane], torch.Stream] = {}
os.register_at_fork(after_in_child=_copy_streams.clear)


def _copy_stream(device: torch.device, lane: Lane) -> torch.Stream:
    """torch deals out 32 streams of each priority in turn, so a "new" one may be NCCL's, and would queue behind its
    collectives. These are therefore taken once, and at high priority, which NCCL does not use by default."""
    if (device, lane) not in _copy_streams:
        _copy_streams.setdefault((device, lane), torch.Stream(device, priority=-1))
    return _copy_streams[device, lane]


def select_used_device() -> None:
    """A new thread starts on device 0, where even dropping an event would open a context. Call this first."""
    for device, _ in list(_copy_streams)[:1]:
        torch.accelerator.set_device_index(device.index)


class Fence:
    """The work that this thread has queued so far on the devices of some tensors. Making one waits for nothing."""

    def __init__(self, tensors: Iterable[torch.Tensor], lane: Lane = "main") -> None:
        self.devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        self._copy_streams = [_copy_stream(device, lane) for device in self.devices]
        self._callers_streams = [torch.accelerator.current_stream(device) for device in self.devices]
        self._events: dict[int, torch.Event] = {}
        for stream in self._callers_streams:
            # A thread of the script's may still be on device 0, where using an event would open a context.
            with torch.accelerator.device_index(stream.device_index):
                self._events[stream.device_index] = stream.record_event()

    def wait(self) -> None:
        """Block until that work is done, whatever has been queued since.

        The host waits, and not just a stream, because the work may include copies to or from pinned tensors.
        """
        for index, event in self._events.items():
            with torch.accelerator.device_index(index):
                event.synchronize()

    def on_copy_streams(self) -> AbstractContextManager[None]:
        """Work within it runs beside the script's. Call `wait` first."""
        return _using(self._copy_streams)

    def on_callers_streams(self) -> AbstractContextManager[None]:
        """Work within it comes after all that the script has queued by then."""
        return _using(self._callers_streams)


@contextmanager
def _using(streams: list[torch.Stream]) -> Iterator[None]:
    """`with stream` keeps the previous one in the stream object, so threads could not share that."""
    with ExitStack() as stack:
        for stream in streams:
            stack.enter_context(torch.accelerator.device_index(stream.device_index))
            stack.callback(torch.accelerator.set_stream, torch.accelerator.current_stream(stream.device_index))
            torch.accelerator.set_stream(stream)
        yield
