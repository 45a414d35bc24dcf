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


def commit_order(checkpoint: CheckpointInfo) -> tuple[int, int]:
    return checkpoint.sequence, checkpoint.step


@dataclass(frozen=True)
class RetentionPolicy:
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    best_metric: str | None = None
    best_mode: str = "min"

    def ranked(self, checkpoints: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
        """The checkpoints that have the metric, best first. Ties go to the earlier one, and NaN counts as missing."""
        name, sign = self.best_metric or "", 1 if self.best_mode == "min" else -1
        measured = [checkpoint for checkpoint in checkpoints if not math.isnan(checkpoint.metrics.get(name, math.nan))]
        return sorted(measured, key=lambda checkpoint: (sign * checkpoint.metrics[name], checkpoint.sequence))

    def expired(self, checkpoints: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
        """The checkpoints to prune, oldest first. The newest always stays, and with no `keep_` option, all do."""
        if self.keep_last is None and self.keep_every is None and self.keep_best is None:
            return []
        own = sorted((checkpoint for checkpoint in checkpoints if checkpoint.sequence), key=lambda each: each.sequence)
        kept = own[-(self.keep_last or 1) :] + self.ranked(own)[: self.keep_best or 1]
        steps = {checkpoint.step for checkpoint in kept}
        return [
            each
            for each in own
            if each.step not in steps and not (self.keep_every and each.step % self.keep_every == 0)
        ]
