"""What a worker tells `booster run` about its progress. Under any other launcher, these calls have no effect.

A rank stores a few numbers in a file that it and its launcher have mapped, so nothing is sent and no thread is needed.
This module imports no torch, as workers load it before the script has set its environment.
"""

import faulthandler
import mmap
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

FOLDER_VARIABLE = "BOOSTER_WORKER_FOLDER"
TIERS = ("", "memory", "disk", "mirror")


class Progress(NamedTuple):
    """The file's contents. A number is -1 until it is known."""

    pid: float = -1
    """The process that writes its stack when it gets `stack_signal()`."""
    beat_at: float = -1
    """By `time.monotonic()`, which all processes of a host share."""
    first_step_at: float = -1
    step: float = -1
    resumed_step: float = -1
    tier: float = -1
    stop_signal: float = -1
    """The signal that has asked its CheckpointManager to stop, whether or not that came through the launcher."""


_PID, _BEAT_AT, _FIRST_STEP_AT, _STEP, _RESUMED_STEP, _TIER, _STOP_SIGNAL = range(len(Progress._fields))

_numbers: Any = list(Progress())


def beat() -> None:
    """Note that this rank is making progress."""
    _numbers[_BEAT_AT] = time.monotonic()


def note_update() -> None:
    """Note an optimizer step. The first ends the start-up, which may take any time."""
    beat()
    if _numbers[_FIRST_STEP_AT] < 0:
        _numbers[_FIRST_STEP_AT] = time.monotonic()


def note_step(step: int) -> None:
    """Note that this rank has finished a step."""
    beat()
    _numbers[_STEP] = step
    if _numbers[_FIRST_STEP_AT] < 0 and step > max(_numbers[_RESUMED_STEP], 0):
        _numbers[_FIRST_STEP_AT] = time.monotonic()


def note_resume(step: int, tier: str) -> None:
    """Note the step that the run goes on from, and the tier that held it: "memory", "disk", "mirror" or "" for none."""
    beat()
    _numbers[_TIER] = TIERS.index(tier)
    _numbers[_RESUMED_STEP] = step


def note_stop_signal(number: int) -> None:
    _numbers[_STOP_SIGNAL] = number


def stack_signal() -> int:
    """A real-time signal, as scripts and schedulers have their own uses for the named ones."""
    return signal.SIGRTMIN + 7


def map_numbers(folder: Path) -> Any:
    with open(folder / "progress", "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def connect() -> None:
    """Report to the launcher that started this process, if it is `booster run`. Child processes do not."""
    global _numbers
    if (folder := os.environ.pop(FOLDER_VARIABLE, None)) is None:
        return
    with suppress(FileNotFoundError):  # A wrapper script may have started this process in a container of its own.
        _numbers = map_numbers(Path(folder))
        # faulthandler needs no GIL, so it also answers for a rank that is stuck in native code.
        faulthandler.register(stack_signal(), os.open(Path(folder, "stacks"), os.O_WRONLY | os.O_APPEND))
        _numbers[_PID] = os.getpid()


def _disconnect() -> None:
    global _numbers
    _numbers = list(Progress())


os.register_at_fork(after_in_child=_disconnect)
connect()
