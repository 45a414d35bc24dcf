"""What a managed save does besides saving: take its place in the run, prune, and hand itself to the mirror."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from booster.checkpoint_io.disks import Disks
from booster.checkpoint_io.draft import Content
from booster.checkpoint_io.encoding import encode
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.metadata import simplify
from booster.checkpoint_io.mirror import Mirror
from booster.checkpoint_io.reuse import History
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.tier import Tier


@dataclass
class RunKeeper:
    owner: object
    """Kept alive, and with it the folders' locks, for as long as the save and its copy run."""
    tier: Tier
    mirror: Mirror | None
    step: int
    metrics: Mapping[str, Any] | None
    must_mirror: bool
    history: History | None

    @property
    def disks(self) -> Disks:
        return self.tier.disks

    def earlier(self) -> Location | None:
        return self.tier.newest()

    def prepare(self) -> Callable[[Team], Content]:
        metrics = encode(_metric_values(self.metrics, self.tier.folder.retention.best_metric), "metrics")

        def begin(team: Team) -> Content:
            sequence = 1 + max(self.tier.begin(team, self.step), self.mirror.sequence if self.mirror else 0)
            return {"run": {"step": self.step, "sequence": sequence, "metrics": metrics}}

        return begin

    def committed(self, team: Team) -> None:
        self.tier.committed(team, self.step)
        if self.mirror is not None:
            self.mirror.offer(team, self.step, insist=self.must_mirror, owner=self.owner)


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
