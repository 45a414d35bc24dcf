"""Switching the simulation on. That cannot be undone, so it happens in ranks, and never in pytest's own process."""

import ctypes
import importlib
import sys

import torch
import torch.distributed as dist

from tests.accelerator import build, counters, device_module

_LISTENER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)(counters.note)


def start():
    """Give this process the devices that SIMULATED_DEVICES lists, such as "0,1". Call it before any backward pass."""
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _backend().sim_start(_LISTENER)
    importlib.import_module("tests.accelerator.cuda_only")
    dist.Backend.default_device_backend_map["sim"] = "gloo"
    dist.Backend.backend_capability["gloo"].append("sim")
    if "deepspeed" in sys.modules:
        importlib.import_module("tests.accelerator.for_deepspeed").install()


def is_simulated():
    """Whether this process has the simulated accelerator, and so its counters."""
    return hasattr(torch, "sim")


def pinned_bytes():
    """How much pinned memory is allocated now."""
    read = _backend().sim_pinned_bytes
    read.restype = ctypes.c_int64
    return read()


def _backend():
    return ctypes.CDLL(build.library())
