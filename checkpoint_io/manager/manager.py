"""CheckpointManager: when a run saves, what it keeps, where it resumes, and how it stops."""

from __future__ import annotations

import operator
import time
import warnings
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from types import TracebackType
from typing import Any, ClassVar, Protocol

from booster.checkpoint_io.api.arguments import Async, overlaps
from booster.checkpoint_io.api.checkpoint_io import CheckpointIO
from booster.checkpoint_io.api.load_checkpoint import load_checkpoint
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.api.save_checkpoint import check_state, save_checkpoint
from booster.checkpoint_io.core.monitor import CheckpointReport, logger
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.group import CheckpointGroup
from booster.checkpoint_io.errors import (
    CheckpointError,
    join_truncated,
)
from booster.checkpoint_io.formats.user_metadata import simplify, simplify_metadata
from booster.checkpoint_io.handlers.load_options import KeyMapping, LoadOptions, OnShapeMismatch
from booster.checkpoint_io.handlers.source_archive import SourceArchive, SourceFiles
from booster.checkpoint_io.manager.poll import Poll, Wishes
from booster.checkpoint_io.manager.preemption import PreemptionHandler
from booster.checkpoint_io.manager.resume import Resumption
from booster.checkpoint_io.run.directory import RunDirectory
from booster.checkpoint_io.run.distributed_directory import DistributedRunDirectory
from booster.checkpoint_io.run.managed_step import DedupState, ManagedStep
from booster.checkpoint_io.run.mirror import Mirror
from booster.checkpoint_io.run.retention import CheckpointInfo, RetentionPolicy, comes_after, commit_order
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.resolve import PathLike, StorageOptions, resolve_all


class HasCheckpointIO(Protocol):
    """A `Booster`, which this package cannot import."""

    @property
    def checkpoint_io(self) -> CheckpointIO: ...


class CheckpointManager:
    """Keeps a run's checkpoints in `root`, one folder for each step. Use it in a `with` block.

    Every rank must call `resume`, `save`, `maybe_save` and `should_stop` together.

    Args:
        booster: a `Booster`, or a bare `CheckpointIO`.
        state: the objects to save and restore, as for `Booster.save_checkpoint`.
        every_steps: `maybe_save` saves at multiples of this.
        every_seconds: `maybe_save` also saves once this long has passed since the last save.
        keep_last: keep this many of the most recently committed. With no `keep_` option, nothing is removed.
        keep_every: also keep the steps that are multiples of this.
        keep_best: also keep this many with the best `best_metric`; 1 if only the metric is named.
        best_metric: a key of the `metrics` passed to `save`.
        best_mode: "min" or "max".
        use_async: write in the background. With "overlap", copying overlaps the next forward and backward pass too.
        reuse_unchanged: share files of unchanged, untrained weights between checkpoints, rather than write them again.
        source: files or folders of source code to store with each checkpoint, as they were at the first save.
        mirror: a URL or folder of durable storage, to which checkpoints are copied in the background.
        mirror_every: copy every Nth checkpoint; by default, each.
        mirror_keep_last: how many the mirror keeps, if not `keep_last`. The other `keep_` options apply to both.
        storage_options: fsspec's options for `root` and `mirror`, where they are URLs.
    """

    _holders: ClassVar[weakref.WeakValueDictionary[Location, CheckpointManager]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        booster: HasCheckpointIO | CheckpointIO,
        root: PathLike,
        state: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        keep_last: int | None = None,
        use_async: Async = True,
        every_seconds: float | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_metric: str | None = None,
        best_mode: str = "min",
        source: SourceFiles = None,
        mirror: PathLike | None = None,
        mirror_every: int | None = None,
        mirror_keep_last: int | None = None,
        reuse_unchanged: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        counts = {"every_steps": every_steps, "keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best}
        counts |= {"mirror_every": mirror_every, "mirror_keep_last": mirror_keep_last}
        if mirror is None and (mirror_every or mirror_keep_last):
            raise ValueError("mirror_every and mirror_keep_last need mirror, the URL or folder to copy to.")
        for name, value in counts.items():
            if value is not None and not (isinstance(value, Integral) and value >= 1):
                raise ValueError(f"{name} must be a positive integer or None, not {value!r}.")
        if every_seconds is not None and not (isinstance(every_seconds, Real) and every_seconds > 0):
            raise ValueError(f"every_seconds must be a positive number or None, not {every_seconds!r}.")
        if best_mode not in ("min", "max"):
            raise ValueError(f"best_mode must be 'min' or 'max', not {best_mode!r}.")
        if keep_best is not None and not best_metric:
            raise ValueError("keep_best needs best_metric, the name of a value in save(metrics=...).")
        overlaps(use_async)
        io = getattr(booster, "checkpoint_io", booster)
        if not isinstance(io, CheckpointIO):
            raise TypeError(f"CheckpointManager takes a Booster(...) or a CheckpointIO() first, not {booster!r:.80}.")
        check_state(state, io.session)
        self._io, self._session, self._state, self._use_async = io, io.session, state, use_async
        self._every_steps, self._every_seconds = every_steps, every_seconds
        retention = RetentionPolicy(keep_last, keep_every, keep_best, best_metric, best_mode)
        roots = resolve_all(
            [root] if mirror is None else [root, mirror], storage_options, self._session.storage_options
        )
        if len(set(roots)) < len(roots):
            raise ValueError(f"mirror and root are both {roots[0]}. Mirror to other storage.")
        policies = [retention, replace(retention, keep_last=mirror_keep_last or keep_last)]
        self._directories = [
            DistributedRunDirectory(each, is_mirror=number > 0)
            for number, each in enumerate(map(RunDirectory, roots, policies))
        ]
        """The run's own, and then the mirror's."""
        self._primary, self._mirror_every = self._directories[0].local, mirror_every or 1
        self._dedup = DedupState(enabled=reuse_unchanged)
        self._mirror: Mirror | None = None
        self._sources = SourceArchive(source, exclude=self._primary.root)
        self._stop = PreemptionHandler()
        self._release: weakref.finalize[Any, Any] | None = None
        self._entered = self._has_saved = self._stopping = self._polled_by_maybe_save = False
        self._knows_earlier_run = False
        self._saved_step: int | None = None
        self._saved_metrics: Mapping[str, Any] | None = None
        self._saved_at = time.monotonic()
        self.metadata: dict[str, Any] = {}
        """That of the checkpoint last resumed or saved."""

    def __enter__(self) -> CheckpointManager:
        self._open()
        self._entered = True
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            self.close()
        except CheckpointError as failure:
            if error is None:
                raise
            warnings.warn(f"The last background save failed as well: {failure}", stacklevel=2)

    def _open(self) -> None:
        if self._release is not None:
            return
        root = self._primary.root
        earlier = self._holders.get(root)
        if earlier is not None and not earlier._entered:  # It was never in a `with` block, so nothing closed it.
            earlier.close()
            _release(earlier._directories, earlier._stop)  # An earlier closing may have been interrupted.
        try:
            comm = self._session.connect("CheckpointManager", f"CheckpointManager({root})")
            name = f"manager-{self._session.group().round_number}"
            self._directories[0].open(comm)
            if len(self._directories) > 1:
                primary, target = self._directories
                self._mirror = Mirror(
                    primary,
                    target,
                    CheckpointGroup(f"{name}/mirror", self._session.ranks),
                    self._mirror_every,
                    reuse=self._dedup.enabled,
                )
                self._mirror.open(self._session.timeout)
            self._poll = Poll(f"{name}/poll", self._session)
            self._stop.on_request = self._poll.announce_wish
            self._stop.listen()
            self._holders[root] = self
            self._release = weakref.finalize(self, _release, self._directories, self._stop)
        except BaseException:
            _release(self._directories, self._stop)
            raise
        self._saved_at = time.monotonic()

    def close(self) -> None:
        """Wait for the background save and copy, then free the snapshot, the folder and the signal handlers."""
        try:
            self.wait()
        finally:
            release, self._release, self._entered = self._release, None, False
            if release is not None:
                release()
            PROCESS.release_staging()

    def resume(
        self,
        *,
        step: int | None = None,
        strict: bool = True,
        key_mapping: KeyMapping = None,
        on_shape_mismatch: OnShapeMismatch = "raise",
        keep_lr: bool = False,
    ) -> int:
        """Load the most recently committed checkpoint that is intact, and return its step; 0 if there are none.

        A checkpoint is verified before anything is loaded from it. Damaged ones are skipped with a warning; if all
        are, or one does not fit the state, this raises rather than start over. One whose weights were not finite is
        loaded only if there is no other. The options after `step` are as for `load_checkpoint`.

        With `step`, the run goes back to that checkpoint. Those after it stay until they are pruned or saved again, but
        no later `resume()` chooses them.
        """
        step = None if step is None else _step_number(step)
        self._open()
        self._wait_for_save()
        if self._mirror is not None:
            self._mirror.join()
        comm = self._session.connect(f"resume(step={step})", f"resume({self._primary.root})")
        for directory in self._directories:
            directory.scan(comm)

        def load(path: Location) -> None:
            options = partial(LoadOptions, key_mapping, on_shape_mismatch, keep_lr)
            self.metadata = load_checkpoint(
                self._session, path, self._state, strict=strict, verify_first=True, load_options=options
            )

        resumption = Resumption(comm, self._directories, load)
        checkpoint = resumption.newest() if step is None else resumption.at_step(step)
        self._knows_earlier_run = True
        if checkpoint is None:
            return 0
        if step is not None:
            self._roll_back(comm, checkpoint)
        self._saved_step, self._saved_at, self._saved_metrics = checkpoint.step, time.monotonic(), checkpoint.metrics
        return checkpoint.step

    def _roll_back(self, comm: Communicator, target: CheckpointInfo) -> None:
        listed = [each for directory in self._directories for each in directory.listing.checkpoints]
        later = {each.step for each in listed if comes_after(each, target) and not each.rolled_back}
        if later or target.rolled_back:
            for directory in reversed(self._directories):  # The run's own has the newest checkpoint, so it goes last.
                directory.roll_back(comm, target)
        if later and comm.is_coordinator:
            logger.info("Rolled back to step %d, leaving behind %s", target.step, join_truncated(sorted(later)))

    def _warn_of_earlier_run(self) -> None:
        """A script that forgets `resume()` starts over, and its saves push out those of the run before."""
        listed = [each for directory in self._directories for each in directory.listing.checkpoints]
        steps = sorted({each.step for each in listed if each.sequence})
        loaded = self._session.last_loaded
        loaded_by_hand = loaded is not None and any(loaded.parent == each.root for each in self._directories)
        if steps and not loaded_by_hand:
            warnings.warn(
                f"{self._primary.root} holds an earlier run, up to step {steps[-1]}, and resume() was not called. This "
                "run's saves will count as newer, and may prune or replace its checkpoints. Call resume() first, or "
                "choose another folder.",
                stacklevel=3,
            )
        self._knows_earlier_run = True

    def save(
        self,
        step: int,
        metadata: Mapping[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        *,
        mirror: bool = False,
    ) -> None:
        """Save this step, replacing any earlier save of it. Rank 0's metadata and metrics count.

        `mirror=True` copies it to the mirror even if that is not due, as the last one of a run should be.
        """
        if mirror and len(self._directories) == 1:
            raise ValueError("save(mirror=True) needs CheckpointManager(mirror=...), the URL or folder to copy to.")
        self._open()
        self._wait_for_save()
        step = _step_number(step)
        if not self._knows_earlier_run:
            self._warn_of_earlier_run()
        if self._mirror is not None and self._mirror.step == step:
            self._mirror.join()
        if metrics is None and step == self._saved_step:  # The weights are the same, so the metrics are too.
            metrics = self._saved_metrics
        managed = ManagedStep(
            self._directories[0], step, metrics, self._dedup, self._mirror, force_mirror=mirror, owner=self
        )
        self._saved_step = None
        save_checkpoint(
            self._session,
            self._primary.path(step),
            self._state,
            metadata,
            self._use_async,
            self._sources,
            managed=managed,
        )
        self._saved_step, self._saved_at, self.metadata = step, time.monotonic(), simplify_metadata(metadata)
        self._saved_metrics, self._has_saved = simplify(metrics, "metrics"), True

    def maybe_save(
        self, step: int, metadata: Mapping[str, Any] | None = None, metrics: Mapping[str, Any] | None = None
    ) -> bool:
        """Call it after every step. It saves if that is due or any rank was asked to stop, and says if it did."""
        step = _step_number(step)
        self._open()
        self._polled_by_maybe_save = True
        late = self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds
        is_due = self._every_steps is not None and step > 0 and step % self._every_steps == 0
        own = Wishes(self._stop.requested, late, bool(metrics), step, step)
        agreed = self._poll.ask(own, is_due=is_due) or Wishes(stop=False)
        if stop := agreed.stop:
            self._wait_for_save()  # If this step's save has failed, it must not count as saved.
        due = stop or agreed.save or is_due
        saving = due and (step != self._saved_step or agreed.has_metrics)
        if saving:
            self.save(step, metadata, metrics)
        elif due and self._session.group().rank == 0:
            logger.info("Skipped saving step %d, which is already saved", step)
        if not saving and metrics and metrics.get(self._primary.retention.best_metric or "") is not None:
            warnings.warn("Metrics of a step that is not due are dropped. Call save() after validating.", stacklevel=2)
        if stop:
            if self._mirror is not None and self._has_saved:  # The hosts, and their disks, may be about to go away.
                self._wait_for_save()
                self._mirror.maybe_copy(self._session.connect("stopping"), step, force=True)
            self.wait()
            self._stopping = True
        return saving

    def request_stop(self) -> None:
        """Do what SIGTERM does. Any one rank, on any thread, may call it."""
        self._stop.request()

    def should_stop(self) -> bool:
        """Whether the ranks have agreed to stop. The step that `maybe_save` was last given is then on the disk.

        In a loop that never calls `maybe_save`, this asks the other ranks itself, and saving is up to the loop.
        """
        if not self._polled_by_maybe_save and not self._stopping:
            self._open()
            agreed = self._poll.ask(Wishes(self._stop.requested))
            self._stopping = agreed is not None and agreed.stop
        return self._stopping

    def wait(self) -> CheckpointReport | None:
        """Block until the background save is durable and mirrored if due, and old ones are pruned. Raises any error.

        Returns the report of the last save or load, as `Booster.wait` does.
        """
        try:
            self._wait_for_save()
        finally:
            if self._mirror is not None:
                with self._mirror.progress_bar():
                    self._mirror.join()
        if self._mirror is not None:
            self._mirror.wait()
        return self._io.wait()

    def _wait_for_save(self) -> None:
        try:
            PROCESS.wait_for_save()
        except CheckpointError:
            self._saved_step = None
            raise

    def _checkpoints(self) -> list[list[CheckpointInfo]]:
        """The usable checkpoints of each directory."""
        PROCESS.saves.join()
        if self._release is not None:
            return [directory.checkpoints() for directory in self._directories]
        return [each.local.usable(each.local.scan().checkpoints) for each in self._directories]

    def steps(self) -> list[int]:
        """The committed steps, the mirror's included, once any background save has ended. One rank alone may ask."""
        return sorted({checkpoint.step for checkpoints in self._checkpoints() for checkpoint in checkpoints})

    def best_step(self) -> int | None:
        """The committed step with the best `best_metric`, if any has it. One rank alone may ask."""
        checkpoints = sorted((checkpoint for each in self._checkpoints() for checkpoint in each), key=commit_order)
        ranked = self._primary.retention.ranked(
            list({checkpoint.step: checkpoint for checkpoint in checkpoints}.values())
        )
        return next((checkpoint.step for checkpoint in ranked), None)

    def path(self, step: int) -> Any:
        """A step's folder: in `root`, unless only the mirror has it.

        For a URL it is no `Path`, but has `/` and `name`, can be passed to any load, and gives the URL as its `str`.
        """
        step = _step_number(step)
        if len(self._directories) == 1:
            return self._primary.path(step)
        for directory, checkpoints in zip(self._directories, self._checkpoints(), strict=True):
            if any(checkpoint.step == step for checkpoint in checkpoints):
                return directory.local.path(step)
        return self._primary.path(step)


def _release(directories: list[DistributedRunDirectory], stop: PreemptionHandler) -> None:
    with ExitStack() as steps:  # If one is interrupted, the others still run.
        for directory in directories:
            steps.callback(directory.local.release)
        stop.stop_listening()


def _step_number(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if number < 0:
        raise ValueError(f"A step must be an integer of 0 or more, not {step!r}.")
    return number
