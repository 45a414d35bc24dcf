"""Choosing the address at which a rank listens.

gloo would take whatever the host's name resolves to, which on many machines is 127.0.1.1. Every rank has reached the
job's store, so the address on the route to that store is one that works.
"""

import ipaddress
import socket

import torch.distributed as dist

_DISCARD_PORT = 9


def store_host(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def local_address_toward(host: str) -> str | None:
    """The address from which this machine would send to `host`. Connecting a UDP socket sends nothing."""
    candidates = socket.getaddrinfo(host, _DISCARD_PORT, type=socket.SOCK_DGRAM)
    for family, kind, _, _, target in sorted(candidates, key=lambda each: each[0] != socket.AF_INET):
        with socket.socket(family, kind) as probe:
            if probe.connect_ex(target) == 0:
                return str(probe.getsockname()[0])
    return None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_of(address: str) -> str | None:
    import psutil

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
