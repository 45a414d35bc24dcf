"""Real launchers on loopback, whose output a test can wait for."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent.parent
PATIENCE = 120

PRELUDE = """
import os, signal, sys, time
from booster.checkpoint_io.core import heartbeat

rank, size, attempt = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"))

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

def meet(name):
    open(f"{name}-{attempt}-{rank}", "w").close()
    while not all(os.path.exists(f"{name}-{attempt}-{each}") for each in range(size)):
        time.sleep(0.01)

def wait_for(file):
    while not os.path.exists(file):
        heartbeat.beat()
        time.sleep(0.01)
"""
"""For scripts that stand in for training. They import no torch, so that each attempt is over in a moment."""


def write(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(textwrap.dedent, parts)))


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Launcher:
    def __init__(self, folder, arguments, environment, program):
        paths = os.pathsep.join(filter(None, [str(ROOT), str(folder / "site-packages"), os.environ.get("PYTHONPATH")]))
        (folder / "tmp").mkdir(exist_ok=True)
        self.process = subprocess.Popen(
            [sys.executable, "-m", *program, *map(str, arguments)],
            cwd=folder,
            env={
                **os.environ,
                "PYTHONPATH": paths,
                "OMP_NUM_THREADS": "1",
                "TMPDIR": str(folder / "tmp"),
                **environment,
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.output = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self.output += line
            print(self.process.pid, line, end="")  # pytest shows it if the test fails.

    def expect(self, pattern):
        until(lambda: re.search(pattern, self.output) or not self._reader.is_alive())
        found = re.search(pattern, self.output)
        assert found, f"The launcher ended without {pattern!r}."
        return found

    def status(self):
        self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        assert not self._reader.is_alive(), "A process is left that holds the launcher's output."
        return self.process.returncode

    def restarts(self):
        return re.findall(r"booster run: Restart \d+(?: after step \d+)?: (.*)", self.output)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def send(self, number):
        self.process.send_signal(number)

    def send_to_all(self, number):
        """As a scheduler does."""
        for process in [psutil.Process(self.process.pid), *self.descendants()]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        self.send(signal.SIGKILL)
        self.process.wait()
