"""CheckpointManager: when a run saves, what it keeps, where it resumes, and how it stops."""

from __future__ import annotations

import operator
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from numbers import Integral, Real
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar

from booster.booster import Booster
from booster.checkpoint_io import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointMissingError,
    CheckpointTimeoutError,
)
from booster.checkpoint_io.background import BACKGROUND
from booster.checkpoint_io.metadata import simplify, simplify_metadata
from booster.checkpoint_io.parts import find_parts
from booster.checkpoint_io.retention import Retention
from booster.checkpoint_io.run_folder import RunFolder
from booster.checkpoint_io.sources import Sources, archive_sources
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.storage.local import PathLike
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
        use_async: write in the background.
        source: files or folders of source code to store with each checkpoint, as they were at the first save.
    """

    _holders: ClassVar[weakref.WeakValueDictionary[Path, CheckpointManager]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        booster: Booster,
        root: PathLike,
        state: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        keep_last: int | None = None,
        use_async: bool = True,
        every_seconds: float | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_metric: str | None = None,
        best_mode: str = "min",
        source: Sources = None,
    ) -> None:
        counts = {"every_steps": every_steps, "keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best}
        for name, value in counts.items():
            if value is not None and not (isinstance(value, Integral) and value >= 1):
                raise ValueError(f"{name} must be a positive integer or None, not {value!r}.")
        if every_seconds is not None and not (isinstance(every_seconds, Real) and every_seconds > 0):
            raise ValueError(f"every_seconds must be a positive number or None, not {every_seconds!r}.")
        if best_mode not in ("min", "max"):
            raise ValueError(f"best_mode must be 'min' or 'max', not {best_mode!r}.")
        if keep_best is not None and not best_metric:
            raise ValueError("keep_best needs best_metric, the name of a value in save(metrics=...).")
        find_parts(state)  # now, rather than at the first save, hours from now
        self._io, self._state, self._use_async = booster.checkpoint_io, state, use_async
        self._every_steps, self._every_seconds = every_steps, every_seconds
        retention = Retention(keep_last, keep_every, keep_best, best_metric, best_mode)
        self._folder = RunFolder(local.resolve(root), retention)
        self._sources = cache(partial(archive_sources, source, self._folder.root))
        self._stop = StopRequest()
        self._release: weakref.finalize[Any, Any] | None = None
        self._entered = self._stopping = self._polled_by_maybe_save = False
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
        self._io.runs.calls.decide(f"CheckpointManager({root})", self._folder.claim)
        if world.size() > 1:
            world.host_group()
        self._stop.listen()
        self._release = weakref.finalize(self, _release, self._folder, self._stop)
        self._holders[root] = self
        self._saved_at = time.monotonic()

    def close(self) -> None:
        """Wait for the background save, then give up the folder and the signal handlers."""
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
        records, broken = self._io.runs.calls.decide(f"resume({self._folder.root})", lambda _: self._folder.survey())
        problems = list(broken.values())
        for step, problem in broken.items():
            warnings.warn(f"Skipping the checkpoint {self.path(step)}: {problem}", stacklevel=2)
        for record in records:
            try:
                self.metadata = self._io.runs.load(
                    self.path(record.step), self._state, strict=strict, verify_first=True
                )
            except (CheckpointDamagedError, CheckpointMissingError) as error:
                warnings.warn(f"Skipping the checkpoint {self.path(record.step)}: {error}", stacklevel=2)
                self._folder.damaged.append(record)
                problems.append(str(error))
            else:
                self._saved_step, self._saved_at = record.step, time.monotonic()
                self._saved_metrics = record.metrics
                return record.step
        if problems:
            raise CheckpointDamagedError(
                f"None of the checkpoints in {self._folder.root} is intact. Restore them, or to start over, move them "
                "away." + "".join(f"\n  - {problem}" for problem in problems[:10])
            )
        return 0

    def save(
        self, step: int, metadata: Mapping[str, Any] | None = None, metrics: Mapping[str, Any] | None = None
    ) -> None:
        """Save this step, replacing any earlier save of it. Rank 0's metadata and metrics count."""
        self._open()
        self.wait()
        step = _step_number(step)
        if metrics is None and step == self._saved_step:  # the same weights, so the same scores
            metrics = self._saved_metrics
        keeper = _Keeper(self, self._folder, step, metrics)
        self._saved_step = None
        self._io.runs.save(self.path(step), self._state, metadata, self._use_async, self._sources, keeper)
        self._saved_step, self._saved_at, self.metadata = step, time.monotonic(), simplify_metadata(metadata)
        self._saved_metrics = simplify(metrics, "metrics")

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
            self.wait()  # if this step's save has failed, that must not pass for saved
        due = stop or late_anywhere or (self._every_steps is not None and step > 0 and step % self._every_steps == 0)
        saving = bool(due and (step != self._saved_step or has_metrics))
        if saving:
            self.save(step, metadata, metrics)
        elif metrics and metrics.get(self._folder.retention.best_metric or "") is not None:
            warnings.warn("Metrics of a step that is not due are dropped. Call save() after validating.", stacklevel=2)
        if stop:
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
        """Block until the background save is durable and old checkpoints are pruned, and raise its error."""
        try:
            self._io.wait()
        except CheckpointError:
            self._saved_step = None
            raise

    def steps(self) -> list[int]:
        """The committed steps, ascending, once any background save has ended. One rank alone may ask."""
        BACKGROUND.settle()
        return sorted(record.step for record in self._folder.usable())

    def best_step(self) -> int | None:
        """The committed step with the best `best_metric`, if any has it. One rank alone may ask."""
        BACKGROUND.settle()
        return next((record.step for record in self._folder.retention.ranked(self._folder.usable())), None)

    def path(self, step: int) -> Path:
        return self._folder.path(_step_number(step))


@dataclass
class _Keeper:
    manager: CheckpointManager
    """Kept alive, and with it the folder's lock, for as long as its save runs."""
    folder: RunFolder
    step: int
    metrics: Mapping[str, Any] | None

    def prepare(self) -> Callable[[], dict[str, Any]]:
        return partial(self.folder.begin, self.step, _metric_values(self.metrics, self.folder.retention.best_metric))

    def committed(self, tick: Callable[[], None]) -> None:
        self.folder.committed(self.step, tick)


def _release(folder: RunFolder, stop: StopRequest) -> None:
    stop.stop_listening()
    folder.release()


def _step_number(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if number < 0:
        raise ValueError(f"A step must be an integer of 0 or more, not {step!r}.")
    return number


def _metric_values(metrics: Mapping[str, Any] | None, best_metric: str | None) -> dict[str, float]:
    values = {}
    for name, given in (metrics or {}).items():
        value = simplify(given, f"metrics[{name!r}]")
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(value, int | float | None):
            raise CheckpointError(
                f"metrics[{name!r}] must be a number, not {given!r:.80}. Put other values in metadata."
            )
        if value is not None:
            values[str(name)] = float(value)
    if metrics and best_metric and best_metric not in metrics:
        warnings.warn(
            f"The metrics {list(metrics)} lack {best_metric!r}, so this save cannot be the best.", stacklevel=2
        )
    return values
