"""Copying some of a run's checkpoints to durable storage, while training and saving go on."""

import time
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from rich.filesize import decimal as format_size

from booster.checkpoint_io.core.background import BackgroundRunner
from booster.checkpoint_io.core.monitor import Monitor, logger
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.group import CheckpointGroup
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.run.copy import copy_checkpoint
from booster.checkpoint_io.run.distributed_directory import DistributedRunDirectory

MAX_FAILURES = 3
"""This many failed copies in a row raise. Fewer only warn, as the checkpoints are saved and an outage may pass."""


class Mirror:
    def __init__(
        self,
        source: DistributedRunDirectory,
        target: DistributedRunDirectory,
        group: CheckpointGroup,
        every: int,
        *,
        reuse: bool,
    ) -> None:
        """`group` is for the mirror alone, because a copy runs beside saves."""
        self._source, self._target, self._group, self._every, self._reuse = source, target, group, every, reuse
        self._runner = BackgroundRunner("booster-mirror")
        self._failures: list[CheckpointError] = []
        self._monitor: Monitor | None = None
        self.sequence = 0
        """The sequence number of the last checkpoint that has been copied, or is being copied."""
        self.step: int | None = None
        """The last step whose copy was started."""

    def open(self, timeout: float) -> None:
        comm = self._connect("opening the mirror", timeout)
        self._target.open(comm)
        self.sequence = self._target.last_sequence()

    def _connect(self, call: str, timeout: float) -> Communicator:
        comm = Communicator(self._group, call, timeout)
        comm.connect(call)
        return comm

    def maybe_copy(self, comm: Communicator, step: int, *, force: bool, owner: object = None) -> None:
        """All ranks call it after a commit. If a copy is due, it waits for the one before, and then starts it.

        `owner` is kept alive while the copy runs.
        """
        sequence = next((each.sequence for each in self._source.listing.checkpoints if each.step == step), 0)
        replaces_a_copy = step == self.step or any(each.step == step for each in self._target.listing.checkpoints)
        with comm.sharing_errors():
            is_due = sequence - self.sequence >= (1 if force or replaces_a_copy else self._every)
            is_due, sequence = comm.broadcast((is_due, sequence))
            if not is_due:
                return
            with comm.keep_alive():
                self.join()
            if len(self._failures) >= MAX_FAILURES:
                self.wait()
            comm.barrier()
        self._source.local.pin(step)
        self._monitor = Monitor("save", str(self._target.local.path(step)), comm.rank)
        task = partial(self._copy, step, self.sequence, comm.timeout, self._monitor, owner)
        self.step, self.sequence = step, sequence
        self._runner.start(task)

    def _copy(self, step: int, previous_sequence: int, timeout: float, monitor: Monitor, owner: object) -> None:
        source, target, started = self._source.local.path(step), self._target.local.path(step), time.perf_counter()
        try:
            comm = self._connect(f"mirroring step {step}", timeout)
            with monitor.phase("mirror"), comm.sharing_errors():
                self._target.begin_step(comm, step)
                newest = self._target.newest() if self._reuse else None
                name = comm.broadcast(newest and newest.name)
                earlier = target.with_name(name) if name else None
                nbytes = copy_checkpoint(comm, source, self._source.topology, target, self._target.topology, earlier)
                monitor.close_progress_bar()
                self._target.finish_step(comm, step)
            self._failures.clear()
            if comm.is_coordinator:
                logger.info(
                    "Mirrored %s to %s: %s in %.2f s",
                    source,
                    target,
                    format_size(nbytes),
                    time.perf_counter() - started,
                )
        except Exception as error:
            monitor.close_progress_bar()
            kind = type(error) if isinstance(error, CheckpointError) else CheckpointError
            self._failures.append(kind(f"{source} is saved, but was not mirrored to {target}: {error}"))
            self.sequence = previous_sequence
            warnings.warn(f"{self._failures[-1]} The next checkpoint will be mirrored instead.", stacklevel=1)
        finally:
            self._source.local.unpin(step)

    def progress_bar(self) -> AbstractContextManager[None]:
        """For a caller that blocks training while it waits for the copy."""
        return nullcontext() if self._monitor is None else self._monitor.progress_bar()

    def join(self) -> None:
        """Block until the copy in flight has ended."""
        self._runner.join()

    def wait(self) -> None:
        """Like `join`, but if the last copy failed, raise its error once."""
        self._runner.wait()
        failures, self._failures = self._failures, []
        if failures:
            raise failures[-1]
