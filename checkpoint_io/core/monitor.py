"""Watching a save or load: the time of each phase, the log, the progress bar and the final report."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from rich.filesize import decimal as format_size

logger = logging.getLogger("booster")

Operation = Literal["save", "load", "memory"]

PROGRESS_BAR_DELAY = 1.0
"""Seconds before the bar appears, so that a short save shows none."""


@dataclass(frozen=True)
class CheckpointReport:
    """What one finished save or load did. The sizes are those of the whole job, and the times are this rank's."""

    operation: Operation
    """A save to the memory tier alone is "memory", and not "save"."""
    path: str
    """The path or URL, without credentials."""
    bytes: int
    """For a save, the size of all its files. For a load, the size of the stored tensors that it loaded."""
    reused_bytes: int
    """The part of `bytes` that a save shares with the checkpoint before it, and so did not write."""
    blocked_seconds: float
    """How long training was held up: the call itself and, with "overlap", the next step's wait for the copy."""
    total_seconds: float
    """From the call to the end of the last phase."""
    phases: dict[str, float]
    """The seconds in each phase that ran, in order."""

    def metrics(self) -> dict[str, float]:
        """The numbers as a flat dict for a metrics logger, with keys such as "checkpoint/save/write_seconds"."""
        values = {name: getattr(self, name) for name in ("bytes", "reused_bytes", "blocked_seconds", "total_seconds")}
        values |= {f"{name}_seconds": seconds for name, seconds in self.phases.items()}
        return {f"checkpoint/{self.operation}/{name}": value for name, value in values.items()}

    def __str__(self) -> str:
        verb = {"save": "Saved", "load": "Loaded", "memory": "Kept in memory"}[self.operation]
        if not self.bytes:  # It had no tensors.
            return f"{verb} {self.path} in {self.total_seconds:.2f} s"
        reused = f" ({format_size(self.reused_bytes)} reused)" if self.reused_bytes else ""
        return (
            f"{verb} {self.path}: {format_size(self.bytes)}{reused} in {self.total_seconds:.2f} s, "
            f"{self.bytes / self.total_seconds / 1e6:.0f} MB/s, training blocked for {self.blocked_seconds:.2f} s"
        )


class Monitor:
    """Times one save or load on one rank."""

    def __init__(self, operation: Operation, path: str, rank: int, *, quiet: bool = False) -> None:
        """`quiet` turns the progress bar off, for a caller that shows its own."""
        self._operation, self._path, self._rank, self._quiet = operation, path, rank, quiet
        self._started = time.perf_counter()
        self._phases: dict[str, float] = {}
        self._blocked: float | None = None
        self.nbytes = self.reused_bytes = 0
        self._bar: tuple[threading.Thread, threading.Event] | None = None
        self._phase = ""
        self._jobs_done = 0
        self._jobs_due: int | None = None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._phase, self._jobs_due, started = name, None, time.perf_counter()
        logger.debug("Rank %d, %s of %s: %s begins", self._rank, self._operation, self._path, name)
        try:
            yield
        finally:
            seconds = time.perf_counter() - started
            self._phases[name] = self._phases.get(name, 0.0) + seconds
        logger.debug("Rank %d, %s of %s: %s took %.3f s", self._rank, self._operation, self._path, name, seconds)

    def count_jobs(self, total: int | None, on_progress: Callable[[], None]) -> Callable[[], None]:
        """Wrap a progress function, so that `total` calls of it fill the bar. With None, the bar only pulses."""
        self._jobs_done, self._jobs_due = 0, total

        def advance() -> None:
            self._jobs_done += 1
            on_progress()

        return advance

    def training_resumes(self) -> None:
        """Note that the call returns now, and that the rest runs in the background."""
        self._blocked = time.perf_counter() - self._started

    def training_waited(self, seconds: float) -> None:
        """Note that training was held up again after the call had returned."""
        self._blocked = (self._blocked or 0.0) + seconds

    def finish(self) -> CheckpointReport:
        total = time.perf_counter() - self._started
        blocked = total if self._blocked is None else self._blocked
        report = CheckpointReport(
            self._operation, self._path, self.nbytes, self.reused_bytes, blocked, total, dict(self._phases)
        )
        if self._rank == 0:
            logger.log(logging.DEBUG if self._operation == "memory" else logging.INFO, "%s", report)
        return report

    @contextmanager
    def progress_bar(self) -> Iterator[None]:
        """While the block runs, show the progress of rank 0 if its stderr is a terminal."""
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        # At DEBUG, the log shows the progress, and its lines would run into the bar.
        if self._quiet or self._rank != 0 or not on_terminal or logger.isEnabledFor(logging.DEBUG):
            yield
            return
        done = threading.Event()
        thread = threading.Thread(target=self._draw, args=(done,), name="booster-progress", daemon=True)
        thread.start()
        self._bar = thread, done
        try:
            yield
        finally:
            self._erase_bar()

    def close_progress_bar(self) -> None:
        """Erase the bar for good, from any thread, so that other output does not run into it."""
        self._quiet = True
        self._erase_bar()

    def _erase_bar(self) -> None:
        if self._bar is not None:
            thread, done = self._bar
            done.set()
            thread.join()

    def _draw(self, done: threading.Event) -> None:
        if done.wait(PROGRESS_BAR_DELAY) or self._quiet:
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[time]}")
        # rich would otherwise replace sys.stdout and sys.stderr while the bar shows.
        bar = Progress(
            *columns,
            console=Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        title = "Loading" if self._operation == "load" else "Saving"
        with bar:
            bar.console.show_cursor(True)  # If a signal killed the process, the cursor would stay hidden.
            while not done.is_set():
                elapsed = f"{time.perf_counter() - self._started:.0f} s"
                # A new task for each frame, because a task cannot go back to having no total in the next phase.
                task = bar.add_task(
                    f"{title} checkpoint: {self._phase}", total=self._jobs_due, completed=self._jobs_done, time=elapsed
                )
                done.wait(0.1)
                bar.remove_task(task)
