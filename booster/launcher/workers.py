"""The workers of one attempt on this host: their output and progress, their failures, and ending them."""

import json
import re
import shutil
import signal
import socket
import sys
import time
from array import array
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from torch.distributed.elastic.multiprocessing import LogsDest
from torch.distributed.elastic.multiprocessing.tail_log import TailLog

from booster.checkpoint_io.core import heartbeat
from booster.checkpoint_io.core.heartbeat import Progress
from booster.launcher import processes
from booster.launcher.failures import STOPPED_STATUS, Cause, Kind, Outcome, first_cause
from booster.launcher.janitor import Janitor
from booster.launcher.signals import STOPS

_TAIL_SECONDS = 0.02
_SUMMARY_LENGTH, _DETAILS_LENGTH = 300, 16_000
_SIGNAL_KINDS: dict[int, Kind] = {**dict.fromkeys([signal.SIGKILL, *STOPS], Kind.KILLED), signal.SIGABRT: Kind.ABORTED}
_GOOD_CODES = (None, 0, STOPPED_STATUS)


@dataclass
class Worker:
    rank: int
    folder: Path
    pid: int = 0
    exit_code: int | None = None
    _numbers: Any = field(init=False)

    def __post_init__(self) -> None:
        self.folder.mkdir()
        (self.folder / "progress").write_bytes(array("d", Progress()))
        (self.folder / "stacks").touch()
        self._numbers = heartbeat.map_numbers(self.folder)

    def __str__(self) -> str:
        return f"rank {self.rank} on {socket.gethostname()}"

    @property
    def progress(self) -> Progress:
        return Progress(*self._numbers)

    def has_raised(self) -> bool:
        """Whether its script has ended with an error. The process may still be on its way out."""
        return self.exit_code not in (0, STOPPED_STATUS) and (self.folder / "error").exists()

    def cause(self, kind: Kind, what: str, **more: Any) -> Cause:
        """`what` follows the rank's name. Failures that differ only in numbers, such as sizes or ports, are alike."""
        signature = "" if kind is Kind.KILLED else re.sub(r"0x\w+|\d+", "", what)
        return Cause(kind, f"{self} {what}", time.time(), signature=signature)._replace(**more)

    def failure(self) -> Cause | None:
        if self.has_raised():
            kind, what, details, status, at = json.loads((self.folder / "error").read_text())
            line = what.partition("\n")[0][:_SUMMARY_LENGTH]
            return self.cause(Kind(kind), line, time=at, status=status, details=details[-_DETAILS_LENGTH:])
        code = self.exit_code
        if code is None or code in _GOOD_CODES:
            return None
        if code > 0:
            return self.cause(Kind.ERROR, f"exited with status {code}", status=code)
        kind = _SIGNAL_KINDS.get(-code, Kind.ERROR)
        return self.cause(kind, f"was killed by {processes.signal_name(-code)}", status=128 - code)


class Workers:
    """Each worker leads a process group, which has its children, such as a loader's workers."""

    def __init__(self, ranks: list[int], folder: Path, janitor: Janitor) -> None:
        folder.mkdir()
        self._folder, self._janitor = folder, janitor
        self.all = [Worker(rank, folder / str(rank)) for rank in ranks]
        self._logs = ExitStack()
        self._is_killed = False

    def started(self, pids: Iterable[int]) -> None:
        for worker, pid in zip(self.all, pids, strict=True):
            worker.pid = pid
            self._janitor.add(pid)

    def tee(
        self, role: str, logs: LogsDest, prefixes: dict[int, str] | None, filters: Mapping[str, list[str] | None]
    ) -> None:
        """Copy the log files to the console, and their lines that match `filters` to other files, as torchrun does."""

        def tail(files: dict[int, str], target: TextIO, keeps: Callable[[str], bool] = lambda _: True) -> None:
            self._logs.callback(TailLog(role, files, target, prefixes, _TAIL_SECONDS, keeps).start().stop)

        streams = [
            (logs.tee_stdouts, sys.stdout, logs.filtered_stdout, filters["stdout"]),
            (logs.tee_stderrs, sys.stderr, logs.filtered_stderr, filters["stderr"]),
        ]
        for files, console, filtered, words in streams:
            tail(files, console)
            if words:
                file = self._logs.enter_context(open(filtered, "w", errors="replace", buffering=1))  # noqa: SIM115
                tail(files, file, partial(_has_any, words))

    def pids(self) -> dict[int, int]:
        return {local_rank: worker.pid for local_rank, worker in enumerate(self.all)}

    def running(self) -> list[Worker]:
        return [worker for worker in self.all if worker.pid and worker.exit_code is None]

    def collect(self) -> None:
        codes = processes.collect_exits()
        for worker in self.running():
            worker.exit_code = codes.get(worker.pid)

    def has_failed(self) -> bool:
        return any(worker.exit_code not in _GOOD_CODES for worker in self.all)

    def failure(self) -> Cause | None:
        """The first, which may be that of a rank that is slower to exit than one that lost contact with it."""
        return first_cause(*(worker.failure() for worker in self.all))

    def outcome(self, cause: Cause | None, seconds: float) -> Outcome:
        known = [worker.progress for worker in self.all]
        step, resumed_step = max(each.step for each in known), max(each.resumed_step for each in known)
        return Outcome(cause, int(step), int(resumed_step), any(each.first_step_at >= 0 for each in known), seconds)

    def send(self, number: int, *, with_children: bool) -> None:
        for worker in self.running():
            if with_children and processes.group_exists(worker.pid):
                processes.send_to_group(worker.pid, number)
            else:  # A worker that has just been forked may have no group yet.
                processes.send(worker.pid, number)

    def kill(self, *, spare_trackers: bool = True) -> None:
        """With SIGKILL, since on SIGTERM the ranks would try to save together with one that is gone."""
        self._is_killed = True
        self.send(signal.SIGKILL, with_children=False)
        leaders = {worker.pid for worker in self.all if worker.pid}
        if spare_trackers:
            processes.kill_groups_but_trackers(leaders)
            return
        for leader in leaders:
            processes.send_to_group(leader, signal.SIGKILL)

    def remaining(self) -> list[Worker]:
        """Those that still have a process, which may hold a device or a lock."""
        self.collect()
        return [
            worker
            for worker in self.all
            if worker.pid and (worker.exit_code is None or (self._is_killed and processes.group_exists(worker.pid)))
        ]

    def close(self, *_: object) -> None:
        for worker in self.all:
            if worker.exit_code is not None:
                self._janitor.remove(worker.pid)
        self._logs.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _has_any(words: list[str], line: str) -> bool:
    return any(word in line for word in words)
