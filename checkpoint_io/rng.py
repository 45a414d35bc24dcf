"""The global random generators of Python, NumPy, torch and the device, as one value."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from booster.checkpoint_io.encoding import refusal_as_value_error

HostState = dict[str, Any]


def derive_seed(*parts: object) -> int:
    """A seed that differs for any difference in the parts, as sums of small numbers would not."""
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
def host_rng_aside() -> Iterator[None]:
    """Whatever is drawn or seeded within leaves the training's streams where they were."""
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
    with host_rng_aside(), refusal_as_value_error():
        set_host_state(state["host"])
    dict(state["device"])


def restore(state: dict[str, Any] | None, device: torch.device, seed: int) -> None:
    """A generator for which nothing was saved gets the seed."""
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
