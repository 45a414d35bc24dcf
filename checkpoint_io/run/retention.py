"""Which checkpoints of a run to keep: a pure policy over what their manifests say."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class CheckpointInfo(NamedTuple):
    step: int
    sequence: int
    """Its place in the order of commits. 0 for a checkpoint that no manager wrote, which is never pruned."""
    metrics: Mapping[str, float]
    save_id: str = ""
    finite: bool = True
    """False if the save found NaN or infinite values in trainable weights."""
    rolled_back: bool = False
    """Whether `resume(step=...)` has gone back to a checkpoint before it."""


def commit_order(checkpoint: CheckpointInfo) -> tuple[int, int]:
    return checkpoint.sequence, checkpoint.step


def recency(checkpoint: CheckpointInfo) -> tuple[bool, int, int]:
    """The order of commits, except that a checkpoint that was rolled back counts as older than all others."""
    return not checkpoint.rolled_back, checkpoint.sequence, checkpoint.step


def comes_after(checkpoint: CheckpointInfo, target: CheckpointInfo) -> bool:
    """Whether going back to `target` leaves this checkpoint behind: it has a later step, or was committed later."""
    return checkpoint.step > target.step or commit_order(checkpoint) > commit_order(target)


def newest_finite(checkpoints: Sequence[CheckpointInfo]) -> CheckpointInfo | None:
    return max((each for each in checkpoints if each.finite), key=recency, default=None)


@dataclass(frozen=True)
class RetentionPolicy:
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    best_metric: str | None = None
    best_mode: str = "min"

    def ranked(self, checkpoints: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
        """The checkpoints that have the metric, best first. Ties go to the earlier one, and NaN counts as missing.

        Those with non-finite weights come last, after those that were rolled back.
        """
        name, sign = self.best_metric or "", 1 if self.best_mode == "min" else -1
        measured = [checkpoint for checkpoint in checkpoints if not math.isnan(checkpoint.metrics.get(name, math.nan))]
        return sorted(
            measured, key=lambda each: (not each.finite, each.rolled_back, sign * each.metrics[name], each.sequence)
        )

    def keeps_for_good(self, checkpoint: CheckpointInfo) -> bool:
        """Whether it stays, whatever is saved later. With no `keep_` option, all do."""
        if self.keep_last is None and self.keep_every is None and self.keep_best is None:
            return True
        return not checkpoint.sequence or bool(self.keep_every and checkpoint.step % self.keep_every == 0)

    def keeps_for_now(self, checkpoints: Sequence[CheckpointInfo]) -> set[int]:
        """The steps of the newest and the best checkpoints, and of the newest whose weights are finite."""
        own = sorted((checkpoint for checkpoint in checkpoints if checkpoint.sequence), key=recency)
        finite = [checkpoint for checkpoint in own if checkpoint.finite]
        kept = own[-(self.keep_last or 1) :] + finite[-1:] + self.ranked(own)[: self.keep_best or 1]
        return {checkpoint.step for checkpoint in kept}

    def expired(self, checkpoints: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
        """The checkpoints to prune, oldest first."""
        kept = self.keeps_for_now(checkpoints)
        return sorted(
            (each for each in checkpoints if each.step not in kept and not self.keeps_for_good(each)), key=recency
        )
