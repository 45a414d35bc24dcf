"""A job's hosts on one machine. Each is a launcher on loopback, with a disk and shared memory of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch.distributed as dist

_PATIENCE_SECONDS = 180


class Event(NamedTuple):
    kind: str
    step: int
    rank: int
    pid: int


class Host(NamedTuple):
    launcher: subprocess.Popen
    disk: Path
    memory: Path


class Cluster(ExitStack):
    def __init__(self, folder: Path, plugin: str, hosts: int, ranks_per_host: int, mode: str) -> None:
        """The store is outside the job, so that any host may be lost."""
        super().__init__()
        folder.mkdir()
        (folder / "events").touch()
        self.folder, self.world_size, self._plugin, self._mode = folder, hosts * ranks_per_host, plugin, mode
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._flags = [f"--nnodes={hosts}", f"--nproc-per-node={ranks_per_host}", "--local-addr=127.0.0.1"]
        self._flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self._store.port}", "--rdzv-id=faults"]
        self._flags += ["--rdzv-conf=is_host=0", "--max-restarts=100000", "--hang-timeout=3"]
        self._log = self.enter_context(open(folder / "log", "w"))  # noqa: SIM115
        self._reader = self.enter_context(open(folder / "events"))  # noqa: SIM115
        self._events: list[Event] = []
        self.hosts = [self._start_host() for _ in range(hosts)]

    def _start_host(self) -> Host:
        disk = Path(tempfile.mkdtemp(prefix="disk-", dir=self.folder))
        memory = Path(tempfile.mkdtemp(prefix="faults-", dir="/dev/shm"))
        script = [Path(__file__).with_name("train.py"), self._plugin, self.folder, disk, self._mode]
        places = {"BOOSTER_MEMORY_DIR": str(memory), "TMPDIR": str(disk)}
        launcher = subprocess.Popen(
            [sys.executable, "-m", "booster", "run", *self._flags, *script],
            env=os.environ | places | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
            stdout=self._log,
            stderr=self._log,
        )
        self.callback(_lose, host := Host(launcher, disk, memory))
        return host

    def replace_host(self, number: int) -> None:
        _lose(self.hosts[number])
        self.hosts[number] = self._start_host()

    def signal_rank(self, pid: int, number: int) -> bool:
        """Returns False if the rank has ended already."""
        with suppress(psutil.NoSuchProcess):
            for host in self.hosts:
                for process in psutil.Process(host.launcher.pid).children(recursive=True):
                    if process.pid == pid:
                        process.send_signal(number)
                        return True
        return False

    @property
    def events(self) -> list[Event]:
        for kind, *numbers in map(str.split, self._reader.readlines()):
            self._events.append(Event(kind, *map(int, numbers)))
        return self._events

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline or any(host.launcher.poll() is not None for host in self.hosts):
                raise self._failure("has stalled, or has ended too soon")
            time.sleep(0.005)

    def finish(self, last_step: int) -> None:
        (self.folder / "next").write_text(str(last_step))
        (self.folder / "next").rename(self.folder / "last")
        if any(host.launcher.wait(_PATIENCE_SECONDS + last_step) for host in self.hosts):
            raise self._failure("has ended with an error")

    def _failure(self, what: str) -> RuntimeError:
        return RuntimeError(f"The job {what}. Its log ends:\n{(self.folder / 'log').read_text()[-8000:]}")


def _lose(host: Host) -> None:
    """All its processes are stopped before any dies, so that none sees another's end."""
    if host.launcher.poll() is None:
        launcher = psutil.Process(host.launcher.pid)
        processes = [launcher, *launcher.children(recursive=True)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    action(process)
        host.launcher.wait()
    for folder in (host.disk, host.memory):
        shutil.rmtree(folder, ignore_errors=True)
