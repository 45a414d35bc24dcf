"""Noticing ranks of this host that are stopped or make no progress, and finding the one that the others wait for."""

import logging
import re
import signal
import time
from collections import Counter
from typing import NamedTuple

from booster.checkpoint_io.core import heartbeat
from booster.launcher import processes
from booster.launcher.failures import Cause, Kind, first_cause
from booster.launcher.workers import Worker, Workers

logger = logging.getLogger("booster.run")

_STOPPED_SECONDS = 10.0
"""A stopped rank is certainly not working, so it need not get the whole timeout."""
_SAMPLES, _SAMPLE_SECONDS = 8, 0.05
_ANSWER_SECONDS = 1.0
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_WAITS = re.compile(r"/(torch|checkpoint_io)/distributed/|/plugins/(distributed|reducer|control)\.py|/deepspeed/comm/")


class Frame(NamedTuple):
    file: str
    line: str
    function: str


Stack = tuple[Frame, ...]
"""A main thread's, with the innermost frame first."""


class HangWatch:
    """The job hangs when every host has a suspect, so that one rank may work alone while all others wait."""

    def __init__(self, workers: Workers, timeout: float, longest_startup: float | None) -> None:
        """`longest_startup` is the time to the first step in earlier attempts. Without any, start-up has no limit."""
        self._workers, self._timeout, self._longest_startup = workers, timeout, longest_startup
        self._seen: object = None
        self._seen_at = self._sampled_at = 0.0
        self._stopped_since: dict[int, float] = {}
        self._has_warned = False
        self.suspect: Cause | None = None
        """While no rank of this host makes progress, the one that is most likely to be the reason."""
        self.is_overdue = False
        """Whether there is a suspect, and start-up is no excuse."""

    def check(self, now: float) -> Cause | None:
        """A failure that needs no word from other hosts. `now` counts from the start of the workers."""
        if not self._timeout:
            return None
        if (stopped := self._stopped_worker(now)) is not None:
            details = _describe(stopped, _stacks([stopped], resume=True)[0])
            return stopped.cause(Kind.KILLED, "was stopped by a signal, and not continued", details=details)
        workers = self._workers.all
        known = [worker.progress for worker in workers]
        has_raised = [worker.has_raised() for worker in workers]
        if (seen := ([each.beat_at for each in known], has_raised)) != self._seen:
            self._seen, self._seen_at, self._sampled_at, self.suspect = seen, now, now, None
        if any(has_raised) and now - self._seen_at > self._timeout:
            return self._workers.failure()  # A thread or an exit handler keeps its process alive.
        reports_progress = self._longest_startup is not None or any(each.beat_at >= 0 for each in known)
        # Once a rank has finished, the others are taken to be doing work of their own, such as an upload.
        if len(self._workers.running()) < len(workers) or not reports_progress:
            self.suspect = None
        elif now - self._sampled_at > self._timeout and not self._stopped_since:
            self._sampled_at, self.suspect = now, self._find_suspect()
        has_started = any(each.first_step_at >= 0 for each in known)
        is_late = self._longest_startup is not None and now > 2 * self._longest_startup + self._timeout
        self.is_overdue = self.suspect is not None and (has_started or is_late)
        return None

    def _stopped_worker(self, now: float) -> Worker | None:
        stopped = [worker for worker in self._workers.running() if processes.is_stopped(_python_pid(worker))]
        self._stopped_since = {worker.rank: self._stopped_since.get(worker.rank, now) for worker in stopped}
        limit = min(self._timeout, _STOPPED_SECONDS)
        return next((worker for worker in stopped if now - self._stopped_since[worker.rank] > limit), None)

    def _find_suspect(self) -> Cause | None:
        """None if a rank is moving from function to function, as in an evaluation that makes no call to Booster."""
        workers = self._workers.all
        stacks = _stacks(workers)
        for _ in range(_SAMPLES - 1):
            time.sleep(_SAMPLE_SECONDS)
            earlier, stacks = stacks, _stacks(workers)
            for worker, before, after in zip(workers, earlier, stacks, strict=True):
                if _has_moved(before, after):
                    self._mention_work(worker, after)
                    return None
        alike, now = Counter(stacks), time.monotonic()
        suspects = []
        for worker, stack in zip(workers, stacks, strict=True):
            # First come ranks outside a collective, then those whose stack few share, then the first to fall silent.
            share = alike[stack] / len(workers)
            order = (float(_is_waiting(stack)), float(share > 0.5), worker.progress.beat_at - now + time.time())
            what = f"made no progress for {self._timeout:g} s"
            if _is_waiting(stack):
                what += ", and like all others, it is waiting for another rank"
            cause = worker.cause(Kind.HUNG, what, details=_describe(worker, stack), order=order)
            suspects.append(cause)
        return first_cause(*suspects)

    def _mention_work(self, worker: Worker, stack: Stack) -> None:
        if not self._has_warned and worker.progress.first_step_at >= 0:
            self._has_warned = True
            message = "No step for %g s, but %s is working, in %s at %s:%s. It is left to go on."
            logger.info(message, self._timeout, worker, stack[0].function, stack[0].file, stack[0].line)


def _python_pid(worker: Worker) -> int:
    """Under --no-python, the worker may be a shell that has started Python."""
    return int(pid) if (pid := worker.progress.pid) > 0 else worker.pid


def _stacks(workers: list[Worker], *, resume: bool = False) -> list[Stack]:
    """A stack is empty if its rank does not answer. A stopped one answers only if it is resumed."""
    asked = [worker for worker in workers if worker.progress.pid > 0]
    for worker in asked:
        (worker.folder / "stacks").write_bytes(b"")
        processes.send_to_main_thread(_python_pid(worker), heartbeat.stack_signal())
        if resume:
            processes.send(_python_pid(worker), signal.SIGCONT)
    deadline = time.monotonic() + _ANSWER_SECONDS
    texts: dict[int, str] = {}
    while True:  # The ranks write word by word, so they are done when nothing more comes.
        time.sleep(0.02)
        earlier, texts = texts, {each.rank: (each.folder / "stacks").read_text(errors="replace") for each in asked}
        if (texts == earlier and all(text.endswith("\n") for text in texts.values())) or time.monotonic() > deadline:
            return [_main_thread(texts.get(worker.rank, "")) for worker in workers]


def _main_thread(dump: str) -> Stack:
    """faulthandler lists the newest thread first."""
    frames = [Frame(*found) for found in _FRAME.findall(dump.strip().rpartition("\n\n")[2])]
    return tuple(frame for frame in frames if "/booster/launcher/" not in frame.file)


def _has_moved(earlier: Stack, later: Stack) -> bool:
    """A loop within one function does not count, nor does one that polls for another rank."""
    if not earlier or not later or (_is_waiting(earlier) and _is_waiting(later)):
        return False
    return (earlier[0].function, earlier[1:]) != (later[0].function, later[1:])


def _is_waiting(stack: Stack) -> bool:
    """A collective may also be behind a backward pass. On an accelerator, it may be behind any line."""
    callers = [frame for frame in stack if not frame.file.endswith(("/threading.py", "/queue.py"))]
    return any(_WAITS.search(frame.file) or frame.function == "_engine_run_backward" for frame in callers[:1])


def _describe(worker: Worker, stack: Stack) -> str:
    if not stack:
        return f"Rank {worker.rank} did not answer with its stack. It may be blocked in the kernel or a driver."
    lines = [f'  File "{frame.file}", line {frame.line}, in {frame.function}' for frame in reversed(stack)]
    return "\n".join([f"Stack of rank {worker.rank} (most recent call last):", *lines])
