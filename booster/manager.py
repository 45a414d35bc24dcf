"""CheckpointManager: when a run saves, what it keeps, where it resumes, and how it stops."""

from __future__ import annotations

import operator
import time
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from numbers import Integral, Real
from types import TracebackType
from typing import Any, ClassVar

from booster.booster import Booster
from booster.checkpoint_io import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointMissingError,
    CheckpointTimeoutError,
)
from booster.checkpoint_io.arguments import Async, overlaps
from booster.checkpoint_io.background import BACKGROUND
from booster.checkpoint_io.keeper import RunKeeper
from booster.checkpoint_io.metadata import simplify, simplify_metadata
from booster.checkpoint_io.mirror import Mirror
from booster.checkpoint_io.parts import find_parts
from booster.checkpoint_io.retention import Record, Retention
from booster.checkpoint_io.reuse import History
from booster.checkpoint_io.run_folder import RunFolder
from booster.checkpoint_io.sources import Sources, archive_sources
from booster.checkpoint_io.storage.resolving import PathLike, StorageOptions, resolve_all
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.tier import Tier
from booster.plugins import world
from booster.stopping import StopRequest


class CheckpointManager:
    """Keeps a run's checkpoints in `root`, one folder for each step. Use it in a `with` block.

    Every rank must call `resume`, `save`, `maybe_save` and `should_stop` together.

    Args:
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
        booster: Booster,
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
        source: Sources = None,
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
        find_parts(state)  # now, rather than at the first save, hours from now
        self._io, self._state, self._use_async = booster.checkpoint_io, state, use_async
        self._calls = self._io.runs.calls
        self._every_steps, self._every_seconds = every_steps, every_seconds
        retention = Retention(keep_last, keep_every, keep_best, best_metric, best_mode)
        roots = resolve_all([root] if mirror is None else [root, mirror], storage_options, self._calls.storage_options)
        if len(set(roots)) < len(roots):
            raise ValueError(f"mirror and root are both {roots[0]}. Mirror to other storage.")
        policies = [retention, replace(retention, keep_last=mirror_keep_last or keep_last)]
        self._folders = list(map(RunFolder, roots, policies))
        self._folder, self._mirror_every = self._folders[0], mirror_every or 1
        self._history = History() if reuse_unchanged else None
        self._tiers: list[Tier] = []
        self._mirror: Mirror | None = None
        self._sources = cache(partial(archive_sources, source, self._folder.root))
        self._stop = StopRequest()
        self._release: weakref.finalize[Any, Any] | None = None
        self._entered = self._has_saved = self._stopping = self._polled_by_maybe_save = False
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
        root = self._folder.root
        earlier = self._holders.get(root)
        if earlier is not None and not earlier._entered:  # it was never in a `with` block, so nothing closed it
            earlier.close()
        self._tiers = [Tier(self._folder, self._calls.team("CheckpointManager", f"CheckpointManager({root})"))]
        if len(self._folders) > 1:
            try:
                self._mirror = Mirror(
                    self._tiers[0], self._folders[1], self._mirror_every, self._calls, reuse=self._history is not None
                )
            except BaseException:
                _release(self._folders, self._stop)
                raise
            self._tiers.append(self._mirror.tier)
        if world.size() > 1:
            world.host_group()
        self._stop.listen()
        self._release = weakref.finalize(self, _release, self._folders, self._stop)
        self._holders[root] = self
        self._saved_at = time.monotonic()

    def close(self) -> None:
        """Wait for the background save and copy, then give up the folder and the signal handlers."""
        try:
            self.wait()
        finally:
            release, self._release, self._entered = self._release, None, False
            if release is not None:
                release()

    def resume(self, *, strict: bool = True) -> int:
        """Load the most recently committed checkpoint that is intact, and return its step; 0 if there are none.

        A checkpoint is verified before anything is loaded from it. Damaged ones are skipped with a warning; if all
        are, or one does not fit the state, this raises rather than start over. `strict` is as for `load_checkpoint`.
        """
        self._open()
        self._wait_for_save()
        if self._mirror is not None:
            self._mirror.settle()
        team = self._calls.team("resume", f"resume({self._folder.root})")
        surveys = {tier.folder: tier.survey(team) for tier in self._tiers}
        problems = []
        for folder, survey in surveys.items():
            for step, problem in survey.broken.items():
                warnings.warn(f"Skipping the checkpoint {folder.path(step)}: {problem}", stacklevel=2)
                problems.append(problem)
        candidates = [(folder, record) for folder, survey in surveys.items() for record in survey.records]
        # Of two copies of one checkpoint, the mirror's comes second.
        for folder, record in sorted(candidates, key=lambda each: (-each[1].sequence, -each[1].step)):
            path = folder.path(record.step)
            try:
                self.metadata = self._io.runs.load(path, self._state, strict=strict, verify_first=True)
            except (CheckpointDamagedError, CheckpointMissingError) as error:
                warnings.warn(f"Skipping the checkpoint {path}: {error}", stacklevel=2)
                folder.damaged.append(record)
                problems.append(str(error))
            else:
                self._saved_step, self._saved_at = record.step, time.monotonic()
                self._saved_metrics = record.metrics
                return record.step
        if problems:
            roots = " and ".join(str(folder.root) for folder in self._folders)
            raise CheckpointDamagedError(
                f"None of the checkpoints in {roots} is intact. Restore them, or to start over, move them away."
                + "".join(f"\n  - {problem}" for problem in problems[:10])
            )
        return 0

    def save(
        self,
        step: int,
        metadata: Mapping[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        *,
        mirror: bool = False,
    ) -> None:
        """Save this step, replacing any earlier save of it. Rank 0's metadata and metrics count.

        `mirror=True` has it mirrored although its turn has not come, as the last one of a run should be.
        """
        if mirror and len(self._folders) == 1:
            raise ValueError("save(mirror=True) needs CheckpointManager(mirror=...), the URL or folder to copy to.")
        self._open()
        self._wait_for_save()
        step = _step_number(step)
        if self._mirror is not None and self._mirror.step == step:
            self._mirror.settle()
        if metrics is None and step == self._saved_step:  # the same weights, so the same scores
            metrics = self._saved_metrics
        keeper = RunKeeper(self, self._tiers[0], self._mirror, step, metrics, mirror, self._history)
        self._saved_step = None
        self._io.runs.save(
            self._folder.path(step), self._state, metadata, self._use_async, lambda _: self._sources(), keeper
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
        stop, late_anywhere, has_metrics, last, negated_first = self._agree(
            self._stop.raised, late, bool(metrics), step, -step
        )
        if last != -negated_first:
            raise CheckpointError(
                f"Ranks are at different steps, from {-negated_first} to {last}. Pass the same on all."
            )
        if stop:
            self._wait_for_save()  # if this step's save has failed, that must not pass for saved
        due = stop or late_anywhere or (self._every_steps is not None and step > 0 and step % self._every_steps == 0)
        saving = bool(due and (step != self._saved_step or has_metrics))
        if saving:
            self.save(step, metadata, metrics)
        elif metrics and metrics.get(self._folder.retention.best_metric or "") is not None:
            warnings.warn("Metrics of a step that is not due are dropped. Call save() after validating.", stacklevel=2)
        if stop:
            if self._mirror is not None and self._has_saved:  # the hosts may be about to go, with their disks
                self._wait_for_save()
                self._mirror.offer(self._calls.team("stopping"), step, insist=True)
            self.wait()
            self._stopping = True
        return saving

    def request_stop(self) -> None:
        """Do what SIGTERM does. Any one rank, on any thread, may call it."""
        self._stop.raised = True

    def should_stop(self) -> bool:
        """Whether the ranks have agreed to stop. The step that `maybe_save` was last given is then on the disk.

        In a loop that never calls `maybe_save`, this asks the other ranks itself, and saving is up to the loop.
        """
        if not self._polled_by_maybe_save and not self._stopping:
            self._open()
            self._stopping = bool(self._agree(self._stop.raised)[0])
        return self._stopping

    def _agree(self, *values: int) -> list[int]:
        try:
            return world.highest(list(values), self._io.timeout)
        except RuntimeError as error:
            raise CheckpointTimeoutError(
                f"A rank died, or did not call maybe_save within {self._io.timeout:g} s (checkpoint_timeout). Every "
                f"rank must call it after every step. Cause: {error}"
            ) from error

    def wait(self) -> None:
        """Block until the background save is durable and mirrored if due, and old ones are pruned. Raises any error."""
        try:
            self._wait_for_save()
        finally:
            if self._mirror is not None:
                self._mirror.settle()
        if self._mirror is not None:
            self._mirror.wait()

    def _wait_for_save(self) -> None:
        try:
            self._io.wait()
        except CheckpointError:
            self._saved_step = None
            raise

    def _records(self) -> list[list[Record]]:
        """Those of each tier."""
        BACKGROUND.settle()
        if self._release is not None:
            return [tier.records() for tier in self._tiers]
        return [folder.usable(folder.survey().records) for folder in self._folders]

    def steps(self) -> list[int]:
        """The committed steps of both tiers, ascending, once any background save has ended. One rank alone may ask."""
        return sorted({record.step for records in self._records() for record in records})

    def best_step(self) -> int | None:
        """The committed step with the best `best_metric`, if any has it. One rank alone may ask."""
        records = sorted((record for each in self._records() for record in each), key=lambda record: record.sequence)
        ranked = self._folder.retention.ranked(list({record.step: record for record in records}.values()))
        return next((record.step for record in ranked), None)

    def path(self, step: int) -> Any:
        """A step's folder: in `root`, unless only the mirror has it.

        For a URL it is no `Path`, but has `/` and `name`, can be passed to any load, and gives the URL as its `str`.
        """
        step = _step_number(step)
        if len(self._folders) == 1:
            return self._folder.path(step)
        held = (
            f for f, records in zip(self._folders, self._records(), strict=True) if step in (r.step for r in records)
        )
        return next(held, self._folder).path(step)


def _release(folders: list[RunFolder], stop: StopRequest) -> None:
    stop.stop_listening()
    for folder in folders:
        folder.release()


def _step_number(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if number < 0:
        raise ValueError(f"A step must be an integer of 0 or more, not {step!r}.")
    return number
