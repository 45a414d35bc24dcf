"""SeaweedFS on loopback, and a relay that makes it seem far away."""

import fcntl
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

KEYS = {"key": "BENCHMARKKEY", "secret": "benchmark-secret"}
BUCKET = "benchmark"


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running(*command: object, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def seaweed(program: str, folder: Path) -> Iterator[int]:
    """Its S3 port, once it takes writes."""
    import s3fs

    credentials = [{"accessKey": KEYS["key"], "secretKey": KEYS["secret"]}]
    identity = {"name": "benchmark", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    flags = dict(zip(names, free_ports(len(names)), strict=True))
    flags |= {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "volume.max": 64}
    flags |= {"s3.config": folder / "s3.json", "s3.port.iceberg": 0}
    with running(program, "server", "-s3", *(f"-{a}={b}" for a, b in flags.items()), log=folder / "log") as process:
        system = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{flags['s3.port']}", **KEYS)
        for _ in range(60):
            with suppress(Exception):
                system.makedirs(BUCKET, exist_ok=True)
                system.pipe_file(f"{BUCKET}/ready", bytes(1 << 20))
                break
            if process.poll() is not None:
                raise RuntimeError(f"SeaweedFS has ended:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(1)
        yield flags["s3.port"]


@contextmanager
def delayed(port: int, milliseconds: float, folder: Path) -> Iterator[int]:
    """A port through which each request takes that much longer."""
    if not milliseconds:
        yield port
        return
    (own,) = free_ports(1)
    with running(sys.executable, __file__, own, port, milliseconds / 1000, log=folder / "log"):
        time.sleep(1)
        yield own


def relay(client: socket.socket, port: int, delay: float) -> None:
    """Whenever the server has spoken, the client's next bytes are held back. The kernel does the copying."""
    answered = threading.Event()
    answered.set()

    def pump(source: socket.socket, target: socket.socket) -> None:
        out, into = os.pipe()
        with suppress(OSError):
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 20)
            while count := os.splice(source.fileno(), into, 1 << 20):
                if source is not client:
                    answered.set()
                elif answered.is_set():
                    answered.clear()
                    time.sleep(delay)
                while count:
                    count -= os.splice(out, target.fileno(), count)
            target.shutdown(socket.SHUT_WR)
        os.close(out)
        os.close(into)

    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=pump, args=(server, client))
        back.start()
        pump(client, server)
        back.join()


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=256)
    while True:
        threading.Thread(target=relay, args=(listener.accept()[0], int(sys.argv[2]), float(sys.argv[3]))).start()
