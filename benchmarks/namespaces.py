"""Several hosts on one machine: each rank has a network namespace of its own, and every packet is delayed.

As on a stock Debian or Ubuntu, a host's own name resolves to 127.0.1.1 there. It needs root and iproute2, and changes
nothing outside the ranks' processes.
"""

import ctypes
import fcntl
import os
import pickle
import select
import shutil
import socket
import struct
import subprocess
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

_NEW_NAMESPACES = 0x40000000 | 0x04000000 | 0x00020000  # Those of the network, the host name and the mounts.
_TUNSETIFF, _IP_PACKETS_ONLY = 0x400454CA, 0x1001
_DESTINATION_HOST = 19
"""Where an IPv4 packet has the last byte of its destination."""


def is_possible() -> bool:
    if not (shutil.which("ip") and shutil.which("unshare") and os.access("/dev/net/tun", os.W_OK)):
        return False
    return subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode == 0


def _address(rank: int) -> str:
    return f"192.0.2.{rank + 1}"


def _become_host(rank: int, size: int) -> int:
    """Returns the descriptor through which this host's packets come and go."""
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_NAMESPACES):
        raise OSError(ctypes.get_errno(), "unshare failed")
    socket.sethostname(f"host{rank}")
    wire = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(wire, _TUNSETIFF, struct.pack("16sH", b"wire", _IP_PACKETS_ONLY))
    with tempfile.NamedTemporaryFile("w") as hosts:
        hosts.write(f"127.0.0.1 localhost\n127.0.1.1 host{rank}\n")
        hosts.writelines(f"{_address(other)} host{other}\n" for other in range(size) if other != rank)
        hosts.flush()
        for command in (
            ["mount", "--make-rprivate", "/"],
            ["mount", "--bind", hosts.name, "/etc/hosts"],
            ["ip", "link", "set", "lo", "up"],
            ["ip", "address", "add", f"{_address(rank)}/24", "dev", "wire"],
            ["ip", "link", "set", "wire", "mtu", "65000", "up"],
        ):
            subprocess.run(command, check=True)
    return wire


def _host_main(rank: int, size: int, parent: socket.socket, function: Callable[..., Any], args: tuple) -> None:
    socket.send_fds(parent, [b"."], [_become_host(rank, size)])
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0", MASTER_ADDR="host0", MASTER_PORT="29500")
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    for name in ("GLOO_SOCKET_IFNAME", "TORCHELASTIC_USE_AGENT_STORE"):
        os.environ.pop(name, None)
    try:
        outcome = True, function(*args)
    except BaseException:
        outcome = False, traceback.format_exc()
    parent.sendall(pickle.dumps(outcome))
    parent.recv(1)  # The others may still need this host, until the parent ends it.


def run(context: Any, size: int, delay: float, function: Callable[..., Any], *args: Any, limit: float = 200) -> list:
    """Each rank's result. `context` is one of multiprocessing, and `delay` a packet's time on its way, in seconds."""
    pairs = [socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(size)]
    hosts = [context.Process(target=_host_main, args=(r, size, pairs[r][1], function, args)) for r in range(size)]
    wires: list[int] = []
    try:
        for host, (ours, theirs) in zip(hosts, pairs, strict=True):
            host.start()
            theirs.close()
            wires += socket.recv_fds(ours, 1, 1)[1]
        return _route(wires, [ours for ours, _ in pairs], delay, time.monotonic() + limit)
    finally:
        for host, (ours, _) in zip(hosts, pairs, strict=True):
            if host.is_alive():
                host.kill()
                host.join()
            ours.close()
        for wire in wires:
            os.close(wire)


def _route(wires: list[int], reports: list[socket.socket], delay: float, deadline: float) -> list:
    """Pass the packets on until every host has reported its result."""
    on_the_way: deque[tuple[float, bytes]] = deque()
    results = {}
    while len(results) < len(reports):
        if (now := time.monotonic()) > deadline:
            raise TimeoutError(f"Only the ranks {sorted(results)} have finished.")
        for ready in select.select([*wires, *reports], [], [], max(0, on_the_way[0][0] - now) if on_the_way else 1)[0]:
            if ready in wires:
                on_the_way.append((time.monotonic() + delay, os.read(ready, 1 << 16)))
                continue
            succeeded, results[reports.index(ready)] = pickle.loads(ready.recv(1 << 17))
            if not succeeded:
                raise RuntimeError(f"Rank {reports.index(ready)} failed: {results[reports.index(ready)]}")
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            packet = on_the_way.popleft()[1]
            if packet[0] >> 4 == 4 and 1 <= packet[_DESTINATION_HOST] <= len(wires):
                os.write(wires[packet[_DESTINATION_HOST] - 1], packet)
    return [results[rank] for rank in range(len(reports))]
