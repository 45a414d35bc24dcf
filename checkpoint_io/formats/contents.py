"""What a checkpoint of any format holds, described without a model and without reading its tensors."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from booster.checkpoint_io.errors import CheckpointMismatchError, join_truncated
from booster.checkpoint_io.formats.stored import StoredTensorSet
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.remote import Location

_GENERIC = set(
    "app checkpoint dict lr model modeling models module optim optimizer optimizers pytorch scheduler schedulers state "
    "states 0".split()
)


def distinguishing_words(name: str) -> tuple[str, ...]:
    """The words that are specific to a name: "model_gen_state_dict" and "models/gen" are both ("gen",)."""
    return tuple(word for word in re.findall(r"[^\W_]+", name.lower()) if word not in _GENERIC)


class SavedItem(NamedTuple):
    kind: str
    """"model", "optimizer", "lr_scheduler", "object" or "per_rank"."""
    tensors: StoredTensorSet | None = None
    value: Any = None
    """A scheduler's or another object's state, whose tensors may be `StoredTensor`s."""

    @property
    def tensor_set(self) -> StoredTensorSet:
        """`tensors`, for a kind that always has them."""
        if self.tensors is None:
            raise CheckpointMismatchError(f"The saved {self.kind} has no tensors.")
        return self.tensors


@dataclass
class CheckpointContents:
    path: Location
    format: str
    identity: str
    items: dict[str, SavedItem] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    loss_scale: dict[str, Any] | None = None

    def names(self, kind: str) -> list[str]:
        return [name for name, item in self.items.items() if item.kind == kind]

    def match(self, kind: str, wanted: str, *, alone: bool) -> str | None:
        """Find the saved item for the user's name. `alone` says that the user has only one object of this kind."""
        names = self.names(kind)
        if wanted in names:
            return wanted
        alike = [name for name in names if distinguishing_words(name) == distinguishing_words(wanted)]
        if len(alike) == 1:
            return alike[0]
        averaged = {"ema" in distinguishing_words(name) for name in (wanted, *names)}
        return names[0] if alone and len(names) == 1 and len(averaged) == 1 else None

    def choose(self, kind: str, wanted: str | None, how: str) -> SavedItem:
        """The item that the user named, or else the main one of a kind. `how` is the argument that names one."""
        names = self.names(kind)
        name = names[0] if wanted is None and len(names) == 1 else self.match(kind, wanted or kind, alone=False)
        if name is not None:
            return self.items[name]
        if names:
            raise CheckpointMismatchError(
                f"{self.path} holds the {kind}s {join_truncated(names)}. Choose one with {how}."
            )
        raise CheckpointMismatchError(
            f"{self.path} holds no {kind}, but {join_truncated(self.items) or 'nothing known'}."
        )


class RankInfo(NamedTuple):
    """This process's place among the ranks that open a checkpoint together, and share the checks of its files."""

    rank: int = 0
    size: int = 1
    on_progress: OnProgress = lambda: None
