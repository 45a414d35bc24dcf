"""The place of one save in a manager's run."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from booster.checkpoint_io.core.geometry import Box
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import Content
from booster.checkpoint_io.formats.json_codec import encode
from booster.checkpoint_io.formats.user_metadata import simplify
from booster.checkpoint_io.run.distributed_directory import DistributedRunDirectory
from booster.checkpoint_io.run.mirror import Mirror
from booster.checkpoint_io.run.retention import newest_finite


@dataclass
class DedupState:
    """What one rank has seen of a run's frozen tensors. A tensor is known by its set's folder and its name."""

    enabled: bool
    """False if no files are to be shared between checkpoints."""
    hashes: dict[tuple[str, str, Box], int] = field(default_factory=dict)
    modified: set[tuple[str, str]] = field(default_factory=set)
    """The tensors that changed although they looked frozen. It is the same on all ranks."""


@dataclass
class ManagedStep:
    directory: DistributedRunDirectory
    step: int
    metrics: Mapping[str, Any] | None
    dedup: DedupState
    force_mirror: bool
    owner: object
    """The manager. This reference keeps it, and so the folders' locks, alive while the save and its copy run."""
    mirror: Mirror | None = None
    save_id: str = ""
    """Set if the checkpoint is to be known as that of a state in memory."""

    def check_metrics(self) -> None:
        """Replace the user's metrics with plain numbers, or raise."""
        self.metrics = _metric_values(self.metrics, self.directory.local.retention.best_metric)

    def begin(self, comm: Communicator) -> Content:
        """Mark the step as being written. On the coordinator, returns the manifest's "run" field."""
        self.directory.begin_step(comm, self.step)
        sequence = 1 + max(self.directory.last_sequence(), self.mirror.sequence if self.mirror else 0)
        return {"step": self.step, "sequence": sequence, "metrics": encode(self.metrics, "metrics")}

    def check_non_finite(self, names: list[str]) -> None:
        """On the coordinator, raise if these NaN or infinite weights would replace the run's last good ones."""
        last_good = newest_finite(self.directory.local.usable(self.directory.listing.checkpoints))
        if last_good is not None and last_good.step == self.step:
            raise CheckpointError(
                f"Step {self.step} was not saved: '{names[0]}' holds NaN or infinite values, and the save would "
                f"replace the newest finite checkpoint, {self.directory.local.path(self.step)}. Resume from that, or "
                "save these weights as another step."
            )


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
