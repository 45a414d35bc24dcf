"""Start a training job, kill its ranks on a schedule, and collect its events."""

import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.recovery import events, figures
from benchmarks.recovery.events import Event

RANKS = 2
TIMEOUT = 240
"""The seconds that a job may take to start, to recover or to end."""


class JobError(RuntimeError):
    pass


class Job:
    def __init__(self, process: subprocess.Popen, folder: Path) -> None:
        self.process, self.folder = process, folder

    def error(self, problem: str) -> JobError:
        output = (self.folder / "output").read_text(errors="replace")
        return JobError(f"{problem} Its output ends with:\n{output[-4000:]}")

    def wait_until(self, condition: Callable[[list[Event]], bool]) -> list[Event]:
        deadline = events.now() + TIMEOUT
        while not condition(logged := events.read(self.folder)):
            if self.process.poll() is not None:
                raise self.error(f"The job ended early, with status {self.process.returncode}.")
            if events.now() > deadline:
                raise self.error(f"The job made no new step in {TIMEOUT} s.")
            time.sleep(0.2)
        return logged

    def kill(self, rank: int) -> None:
        """Wait until the job has recovered from the kill before, so that each recovery can be measured."""
        logged = self.wait_until(figures.has_recovered)
        pid = next(event.pid for event in reversed(logged) if event.rank == rank)
        worker = self.find_worker(pid)
        events.append(self.folder, Event("kill", events.now(), rank, pid))
        worker.kill()

    def find_worker(self, pid: int) -> psutil.Process:
        """A worker logs the id that it has in its own namespace, which may not be ours."""
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(OSError):  # The child has just ended.
                if re.search(rf"^NSpid:.*\t{pid}$", Path(f"/proc/{child.pid}/status").read_text(), re.MULTILINE):
                    return child
        raise self.error(f"Its worker {pid} ended before it was killed.")

    def finish(self) -> list[Event]:
        """Let the script end by itself, so that a failure in its last save shows in its status."""
        (self.folder / "stop").touch()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(TIMEOUT)
        if self.process.returncode != 0:
            raise self.error(f"The job did not end well: its status is {self.process.returncode}.")
        return events.read(self.folder)


def kill_tree(process: subprocess.Popen) -> None:
    """Launchers give their workers process groups of their own, so a signal to the group would miss those."""
    if process.poll() is None:
        launcher = psutil.Process(process.pid)
        for member in [launcher, *launcher.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@contextmanager
def started(command: list[str], parent: Path) -> Iterator[Job]:
    """Even a job that fails leaves no process, file or checkpoint in memory."""
    parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="benchmark-", dir=parent) as name,
        tempfile.TemporaryDirectory(prefix="benchmark-", dir="/dev/shm") as memory,
    ):
        folder = Path(name).resolve()
        environment = {"OMP_NUM_THREADS": "1", **os.environ, "CUDA_VISIBLE_DEVICES": "", "BOOSTER_MEMORY_DIR": memory}
        with (folder / "output").open("w") as output:
            process = subprocess.Popen([*command, f"--folder={folder}"], env=environment, stdout=output, stderr=output)
        try:
            yield Job(process, folder)
        finally:
            kill_tree(process)


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - events.now()))


def run_undisturbed(command: list[str], parent: Path, steps: int) -> list[Event]:
    with started(command, parent) as job:
        for step in range(1, steps + 1):
            job.wait_until(lambda logged, step=step: figures.highest_step(logged) >= step)
        return job.finish()


def run_with_kills(command: list[str], parent: Path, kills: int, interval: float, seed: int) -> list[Event]:
    """Train for `kills` intervals, and kill a random rank in each. The same seed gives the same moments and ranks.

    A kill falls in the second quarter of its interval, so that the run also covers the recovery from the last one.
    """
    generator = random.Random(seed)
    with started(command, parent) as job:
        start = figures.select(job.wait_until(figures.has_recovered), "begin")[0].time
        for number in range(kills):
            sleep_until(start + (number + generator.uniform(0.25, 0.5)) * interval)
            job.kill(generator.randrange(RANKS))
        sleep_until(start + kills * interval)
        job.wait_until(figures.has_recovered)
        return job.finish()
