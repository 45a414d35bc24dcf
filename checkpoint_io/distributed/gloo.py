"""gloo backends that torch.distributed does not know of, and so never destroys. Their options are private to torch."""

import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_UNUSED_TAG = (1 << 31) - 3


def lazy_gloo(store: dist.Store, rank: int, size: int, address: str | None, timeout: float) -> Any:
    """A backend for sending and receiving, in which two ranks connect only when they first use each other."""
    gloo: Any = dist.ProcessGroupGloo
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        device = gloo.create_device(interface=interfaces.split(",")[0], lazy_init=True)
    elif address is not None:
        device = gloo.create_device(hostname=address, lazy_init=True)
    else:
        device = gloo.create_default_device(lazy_init=True)
    options = gloo._Options()
    options._devices, options._timeout = [device], timedelta(seconds=timeout)
    options._threads = 0  # Only collectives run on them.
    return gloo(store, rank, size, options)


def close_gloo(backend: Any, peers: Iterable[int]) -> None:
    """Make every wait on a backend fail. gloo has no call for that, but does so when any receive times out."""
    for peer in list(peers):
        with suppress(RuntimeError):
            backend.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
