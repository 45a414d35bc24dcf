"""CheckpointManager: when a run saves, what it keeps, where it resumes, and how it stops."""

from __future__ import annotations

import operator
import sys
import time
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, ClassVar, Protocol

from booster.checkpoint_io.api.arguments import Async, check_flag, overlaps
from booster.checkpoint_io.api.checkpoint_io import CheckpointIO
from booster.checkpoint_io.api.load_checkpoint import load_checkpoint
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.api.save_checkpoint import check_state, save_checkpoint
from booster.checkpoint_io.core import heartbeat
from booster.checkpoint_io.core.monitor import CheckpointReport, logger
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import (
    CheckpointDamagedError,
    CheckpointError,
)
from booster.checkpoint_io.formats.user_metadata import simplify, simplify_metadata
from booster.checkpoint_io.handlers.load_options import KeyMapping, LoadOptions, OnShapeMismatch
from booster.checkpoint_io.handlers.source_archive import SourceArchive, SourceFiles
from booster.checkpoint_io.manager import options
from booster.checkpoint_io.manager.memory_tier import MemoryTier
from booster.checkpoint_io.manager.poll import Poll, Wishes
from booster.checkpoint_io.manager.preemption import PreemptionHandler
from booster.checkpoint_io.manager.resume import Resumption
from booster.checkpoint_io.manager.tier_list import TierList
from booster.checkpoint_io.manager.tiers import DiskTier, Load, MirrorTier, PendingSave, Tier, UnfinishedSave
from booster.checkpoint_io.run.directory import RunDirectory
from booster.checkpoint_io.run.managed_step import DedupState, ManagedStep
from booster.checkpoint_io.run.retention import CheckpointInfo, RetentionPolicy, commit_order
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
        memory_every: at multiples of this step, and at every save, keep the state in shared memory, from which a
            restarted job resumes. It takes twice the state's size there.
        memory_replicas: also keep each host's share of that state on this many other hosts.
        gather_weights: as for `Booster.save_checkpoint`.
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
        memory_every: int | None = None,
        memory_replicas: int = 0,
        gather_weights: bool = True,
    ) -> None:
        options.check_counts(every_steps=every_steps, keep_last=keep_last, keep_every=keep_every, keep_best=keep_best)
        options.check_interval(every_seconds)
        options.check_best(keep_best, best_metric, best_mode)
        options.check_mirror(mirror, mirror_every, mirror_keep_last)
        options.check_memory(memory_every, memory_replicas)
        overlaps(use_async)
        check_flag("gather_weights", gather_weights)
        io = getattr(booster, "checkpoint_io", booster)
        if not isinstance(io, CheckpointIO):
            raise TypeError(f"CheckpointManager takes a Booster(...) or a CheckpointIO() first, not {booster!r:.80}.")
        check_state(state, io.session)
        self._io, self._session, self._state, self._use_async = io, io.session, state, use_async
        self._every_steps, self._every_seconds, self._memory_every = every_steps, every_seconds, memory_every
        retention = RetentionPolicy(keep_last, keep_every, keep_best, best_metric, best_mode)
        roots = resolve_all(
            [root] if mirror is None else [root, mirror], storage_options, self._session.storage_options
        )
        if len(set(roots)) < len(roots):
            raise ValueError(f"mirror and root are both {roots[0]}. Mirror to other storage.")
        self._dedup, self._gather_weights = DedupState(enabled=reuse_unchanged), gather_weights
        durable = [DiskTier(RunDirectory(roots[0], retention))]
        if mirror is not None:
            target = RunDirectory(roots[1], replace(retention, keep_last=mirror_keep_last or keep_last))
            durable.append(MirrorTier(target, durable[0], self._session, mirror_every or 1, reuse=reuse_unchanged))
        volatile = [] if memory_every is None else [MemoryTier(durable, self._session, state, int(memory_replicas))]
        self._tiers: TierList = TierList([*durable, *volatile])
        self._directories = self._tiers.directories
        """The run's own, and then the mirror's."""
        self._primary = self._directories[0].local
        self._sources = SourceArchive(source, exclude=self._primary.root)
        self._stop = PreemptionHandler()
        self._release: weakref.finalize[Any, Any] | None = None
        self._entered = self._stopping = self._polled_by_maybe_save = False
        self._knows_earlier_run = False
        self._saved_step: int | None = None
        self._newest_step: int | None = None
        """The last step that was resumed, or saved to any tier."""
        self._has_checked_room = self._is_overdue = False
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
            self._close(ended_well=_is_success(error))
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
            earlier._close(ended_well=False)
            _release(earlier._tiers, earlier._stop)  # An earlier closing may have been interrupted.
        try:
            comm = self._session.connect("CheckpointManager", f"CheckpointManager({root})")
            name = f"manager-{self._session.group().round_number}"
            self._tiers.open(comm, name)
            self._poll = Poll(f"{name}/poll", self._session)
            self._stop.on_request = self._poll.announce_wish
            self._stop.listen()
            self._holders[root] = self
            self._release = weakref.finalize(self, _release_unclosed, self._tiers, self._stop)
        except BaseException:
            _release(self._tiers, self._stop)
            raise
        self._saved_at = time.monotonic()

    def close(self) -> None:
        """Wait for the background save and copy, then free the snapshot, the folder and the signal handlers.

        The state in shared memory is freed too, unless an exception is on its way.
        """
        self._close(ended_well=_is_success(sys.exc_info()[1]))

    def _close(self, *, ended_well: bool) -> None:
        has_waited = False
        try:
            self.wait()
            has_waited = True
        finally:
            release, self._release, self._entered = self._release, None, False
            if release is not None:
                _release(self._tiers, self._stop, ended_well=ended_well and has_waited)
                release.detach()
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
        """Load the newest intact state in memory, on the disk or in the mirror, and return its step; 0 if none.

        A checkpoint is verified before anything is loaded from it. Damaged ones are skipped with a warning; if all
        are, or one does not fit the state, this raises rather than start over. One whose weights were not finite is
        loaded only if there is no other. The options after `step` are as for `load_checkpoint`.

        With `step`, the run goes back to that checkpoint. Those after it stay until they are pruned or saved again, but
        no later `resume()` chooses them.
        """
        step = None if step is None else _step_number(step)
        self._open()

        def load(path: Location, reported_path: Location) -> None:
            load_options = partial(LoadOptions, key_mapping, on_shape_mismatch, keep_lr)
            self.metadata = load_checkpoint(
                self._session,
                path,
                self._state,
                strict=strict,
                verify_first=True,
                load_options=load_options,
                reported_path=reported_path,
            )

        comm = self._scan(step)
        unfinished = [(tier, save) for tier in self._tiers if step is None and (save := tier.unfinished_save())]
        for tier, save in unfinished:
            self._finish_save(tier, save, load)
            comm = self._scan(step)
        resumption = Resumption(comm, self._tiers, load)
        chosen = resumption.newest() if step is None else resumption.at_step(step)
        self._knows_earlier_run = True
        if chosen is not None and step is not None:
            self._tiers.roll_back(comm, chosen.checkpoint)
        for tier in self._tiers:
            tier.after_resume(comm, None if chosen is None else chosen.checkpoint)
        if chosen is None:
            heartbeat.note_resume(0, "")
            return 0
        saved, seconds_since_save = chosen.tier.last_save_of(chosen.checkpoint)
        self._saved_step, self._saved_metrics = (None, None) if saved is None else (saved.step, saved.metrics)
        self._newest_step, self._saved_at = chosen.checkpoint.step, time.monotonic() - seconds_since_save
        heartbeat.note_resume(chosen.checkpoint.step, chosen.tier.name)
        return chosen.checkpoint.step

    def _scan(self, step: int | None) -> Communicator:
        self._wait_for_save()
        self._tiers.join()
        comm = self._session.connect(f"resume(step={step})", f"resume({self._primary.root})")
        self._tiers.scan(comm)
        return comm

    def _finish_save(self, tier: Tier, save: UnfinishedSave, load: Load) -> None:
        """Write a checkpoint that a failure has cut short. It may be the run's best, or its last."""
        if save.source is not None and save.source.finite:
            with suppress(CheckpointDamagedError):
                tier.load(save.source, load)
                managed = ManagedStep(
                    self._directories[0],
                    save.step,
                    save.metrics,
                    self._dedup,
                    force_mirror=save.force_mirror,
                    owner=self,
                    save_id=save.save_id,
                )
                self._knows_earlier_run = True
                self._run_save(PendingSave(managed), self.metadata, use_async=False)
                return
        warnings.warn(
            f"The save of step {save.step} was not finished, and its state is no longer intact in memory. The next "
            "maybe_save() saves in its place.",
            stacklevel=3,
        )
        self._is_overdue = True

    def _warn_of_earlier_run(self) -> None:
        """A script that forgets `resume()` starts over, and its saves push out those of the run before."""
        steps = self._tiers.managed_steps()
        loaded = self._session.last_loaded
        loaded_by_hand = loaded is not None and any(loaded.parent == each.root for each in self._directories)
        if steps and not loaded_by_hand:
            warnings.warn(
                f"{self._primary.root} holds an earlier run, up to step {steps[-1]}, and resume() was not called. This "
                "run's saves will count as newer, and may prune or replace its checkpoints. Call resume() first, or "
                "choose another folder.",
                stacklevel=4,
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
        heartbeat.note_step(step)
        if metrics is None and step == self._saved_step:  # The weights are the same, so the metrics are too.
            metrics = self._saved_metrics
        self._saved_step = None
        managed = ManagedStep(self._directories[0], step, metrics, self._dedup, force_mirror=mirror, owner=self)
        self._run_save(PendingSave(managed), metadata, self._use_async)
        self._is_overdue = False
        self._saved_step, self._saved_at, self._saved_metrics = step, time.monotonic(), simplify(metrics, "metrics")

    def _maybe_save_to_memory(self, step: int, metadata: Mapping[str, Any] | None, is_due: bool) -> None:
        """The first call finds out whether there is room, as the optimizer has its state by then."""
        if is_due or not self._has_checked_room:
            managed = ManagedStep(self._directories[0], step, None, self._dedup, force_mirror=False, owner=self)
            save = PendingSave(
                managed, to_disk=False, is_trial=not is_due, seconds_since_save=time.monotonic() - self._saved_at
            )
            self._run_save(save, metadata, self._use_async if is_due else False)

    def _run_save(self, save: PendingSave, metadata: Mapping[str, Any] | None, use_async: Async) -> None:
        if not self._knows_earlier_run and not save.is_trial:
            self._warn_of_earlier_run()
        for tier in self._tiers:
            tier.join_save(save)
        step = save.managed.step
        save_checkpoint(
            self._session,
            self._primary.path(step),
            self._state,
            metadata,
            use_async,
            self._sources,
            gather_weights=self._gather_weights,
            managed=save.managed,
            memory=save.memory,
        )
        self._has_checked_room = step > 0 and save.memory is not None
        if not save.is_trial:
            self._newest_step, self.metadata = step, simplify_metadata(metadata)

    def maybe_save(
        self, step: int, metadata: Mapping[str, Any] | None = None, metrics: Mapping[str, Any] | None = None
    ) -> bool:
        """Call it after every step. It saves if that is due or any rank was asked to stop, and says if it did.

        A state that goes only to memory does not count as a save.
        """
        step = _step_number(step)
        self._open()
        heartbeat.note_step(step)
        self._polled_by_maybe_save = True
        late = self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds
        is_due = self._is_overdue or _is_multiple(step, self._every_steps)
        is_due_in_memory = _is_multiple(step, self._memory_every) and step != self._newest_step
        uses_memory = is_due_in_memory or (self._memory_every is not None and not self._has_checked_room)
        own = Wishes(self._stop.requested, late, bool(metrics), step, step)
        agreed = self._poll.ask(own, is_due=is_due or uses_memory) or Wishes(stop=False)
        if stop := agreed.stop:
            self._wait_for_save()  # If this step's save has failed, it must not count as saved.
        due = stop or agreed.save or is_due
        saving = due and (step != self._saved_step or agreed.has_metrics)
        if saving:
            self.save(step, metadata, metrics)
        elif due and self._session.group().rank == 0:
            logger.info("Skipped saving step %d, which is already saved", step)
        if uses_memory and not saving:
            self._maybe_save_to_memory(step, metadata, is_due_in_memory)
        if not saving and metrics and metrics.get(self._primary.retention.best_metric or "") is not None:
            warnings.warn("Metrics of a step that is not due are dropped. Call save() after validating.", stacklevel=2)
        if stop:
            self._wait_for_save()
            for tier in self._tiers:
                tier.before_stop(step)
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
            self._tiers.join()
        self._tiers.wait()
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


def _release(tiers: TierList, stop: PreemptionHandler, *, ended_well: bool = False) -> None:
    try:
        stop.stop_listening()
    finally:
        tiers.release(ended_well=ended_well)


def _release_unclosed(tiers: TierList, stop: PreemptionHandler) -> None:
    """For a manager that is dropped, or is still open at the exit. Python notes an uncaught exception in `sys`."""
    _release(tiers, stop, ended_well=_is_success(sys.exc_info()[1] or getattr(sys, "last_value", None)))


def _is_success(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and not error.code)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step > 0 and step % every == 0


def _step_number(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if number < 0:
        raise ValueError(f"A step must be an integer of 0 or more, not {step!r}.")
    return number
