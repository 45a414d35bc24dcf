"""The global random generators of Python, NumPy, torch and the device, as one value."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from booster.checkpoint_io.core.torch_internals import bad_arguments_as_value_error

HostState = dict[str, Any]


def derive_seed(*parts: object) -> int:
    """Hash the parts into a seed. A sum would give the same seed for (1, 2) and (2, 1)."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def host_state() -> HostState:
    return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}


def set_host_state(state: HostState) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])


@contextmanager
def fork_host_rng() -> Iterator[None]:
    """Restore the host's generators after the block, whatever it draws or seeds."""
    state = host_state()
    try:
        yield
    finally:
        set_host_state(state)


def capture(device: torch.device) -> dict[str, Any]:
    on_device = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {"host": host_state(), "device": on_device}


def check(state: dict[str, Any]) -> None:
    """Raise if a state could not be restored, without restoring it."""
    with fork_host_rng(), bad_arguments_as_value_error():
        set_host_state(state["host"])
    dict(state["device"])


def restore(state: dict[str, Any] | None, device: torch.device, seed: int) -> None:
    """Restore the generators, and seed any for which nothing was saved."""
    if state is None:
        seed_host(seed)
    else:
        set_host_state(state["host"])
    if device.type != "cpu":
        module = torch.get_device_module(device)
        if state is not None and device.type in state["device"]:
            module.set_rng_state(state["device"][device.type], device)
        else:
            module.manual_seed(seed)
