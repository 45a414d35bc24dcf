"""The log of a job, to which its ranks and the benchmark append.

A worker logs "created", "imports", "group", "build", "boost" and "resume" as it completes each part of its start, and
then "begin" and "end" around each step. The step's checkpoint comes after its "end". The benchmark logs "kill".
"""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

PHASES = ["created", "imports", "group", "build", "boost", "resume"]


class Event(NamedTuple):
    kind: str
    time: float
    rank: int
    pid: int
    step: int = 0


def now() -> float:
    """All processes share this clock, and the kernel gives the time of their creation by it."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def append(folder: Path, event: Event) -> None:
    with (folder / "events.jsonl").open("a") as file:
        file.write(json.dumps(event) + "\n")


def read(folder: Path) -> list[Event]:
    """The events so far, without a last line that is still being written."""
    path = folder / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Event(*json.loads(line)) for line in lines]


class WorkerLog:
    """A worker makes this as soon as its imports are done."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.rank = folder, int(os.environ["RANK"])
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        append(folder, Event("created", ticks / os.sysconf("SC_CLK_TCK"), self.rank, os.getpid()))
        self.add("imports")

    def add(self, kind: str, step: int = 0) -> None:
        append(self.folder, Event(kind, now(), self.rank, os.getpid(), step))
