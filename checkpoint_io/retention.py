"""Which checkpoints of a run to keep: a pure policy over what their manifests say."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Record(NamedTuple):
    step: int
    sequence: int
    """Its place in the order of commits. 0 for a checkpoint that no manager wrote, which is never pruned."""
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class Retention:
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    best_metric: str | None = None
    best_mode: str = "min"

    def ranked(self, records: Sequence[Record]) -> list[Record]:
        """Those that have the metric, best first. Of two equals the earlier wins, and NaN never does."""
        name, sign = self.best_metric or "", 1 if self.best_mode == "min" else -1
        measured = [record for record in records if not math.isnan(record.metrics.get(name, math.nan))]
        return sorted(measured, key=lambda record: (sign * record.metrics[name], record.sequence))

    def expired(self, records: Sequence[Record]) -> list[Record]:
        """Oldest first. The newest checkpoint always stays, and with no `keep_` option, all do."""
        if self.keep_last is None and self.keep_every is None and self.keep_best is None:
            return []
        own = sorted((record for record in records if record.sequence), key=lambda record: record.sequence)
        kept = own[-(self.keep_last or 1) :] + self.ranked(own)[: self.keep_best or 1]
        steps = {record.step for record in kept}
        return [r for r in own if r.step not in steps and not (self.keep_every and r.step % self.keep_every == 0)]
