"""`torch.sim`: the part of `torch.cuda` that torch and other libraries look up by the device's type."""

import contextlib
import functools
import os
from types import SimpleNamespace

import torch
from torch import accelerator

from tests.accelerator.counters import contexts

Stream, Event = torch.Stream, torch.Event
current_device, set_device = accelerator.current_device_index, accelerator.set_device_index
current_stream, set_stream, synchronize = accelerator.current_stream, accelerator.set_stream, accelerator.synchronize
empty_cache, mem_get_info = accelerator.empty_cache, accelerator.get_memory_info
memory_allocated, max_memory_allocated = accelerator.memory_allocated, accelerator.max_memory_allocated
memory_reserved, max_memory_reserved = accelerator.memory_reserved, accelerator.max_memory_reserved
memory_stats, reset_peak_memory_stats = accelerator.memory_stats, accelerator.reset_peak_memory_stats


def is_available():
    return True


def is_initialized():
    return bool(contexts())


def _lazy_init():
    """Without this function, older torch takes the accelerator for unused, and `synchronize` returns at once."""


def _is_in_bad_fork():
    return False


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def _visible():
    return os.environ["SIMULATED_DEVICES"].split(",")


def device_count():
    return len(_visible())


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def get_device_properties(device=None):
    return SimpleNamespace(name="Simulated accelerator", uuid=f"simulated-{_visible()[_index(device)]}")


def device(device):
    return accelerator.device_index(_index(device))


def stream(stream):
    return contextlib.nullcontext() if stream is None else _on_stream(stream)


@contextlib.contextmanager
def _on_stream(stream):
    """A stream's own `with` cannot be nested, or used by two threads."""
    before = current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before)


def default_stream(device=None):
    return Stream(0, _index(device), current_stream().device_type)


@functools.cache
def _generator(index):
    return torch.ops.sim.default_generator(index)


def get_rng_state(device=None):
    return _generator(_index(device)).get_state()


def set_rng_state(state, device=None):
    _generator(_index(device)).set_state(state)


def initial_seed():
    return _generator(current_device()).initial_seed()


def manual_seed(seed):
    _generator(current_device()).manual_seed(seed)


def manual_seed_all(seed):
    for index in range(device_count()):
        _generator(index).manual_seed(seed)
