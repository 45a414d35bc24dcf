"""What a checkpoint of any format holds, described without a model and without reading its tensors."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from booster.checkpoint_io.errors import CheckpointMismatchError, listing
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.stored import Stored

_GENERIC = set(
    "app checkpoint dict lr model modeling models module optim optimizer optimizers pytorch scheduler schedulers state "
    "states 0".split()
)


def essence(name: str) -> tuple[str, ...]:
    """What tells a name from others of its kind: "model_gen_state_dict" and "models/gen" are both ("gen",)."""
    return tuple(word for word in re.findall(r"[^\W_]+", name.lower()) if word not in _GENERIC)


class Item(NamedTuple):
    kind: str
    """"model", "optimizer", "lr_scheduler", "object" or "per_rank"."""
    tensors: Stored | None = None
    value: Any = None
    """A scheduler's or another object's state, whose tensors may be `StoredTensor`s."""


@dataclass
class Contents:
    path: Location
    format: str
    identity: str
    items: dict[str, Item] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    loss_scale: dict[str, Any] | None = None

    def names(self, kind: str) -> list[str]:
        return [name for name, item in self.items.items() if item.kind == kind]

    def match(self, kind: str, wanted: str, *, alone: bool) -> str | None:
        """The saved name for an object of the user's. `alone` says that the user has no other of its kind."""
        names = self.names(kind)
        if wanted in names:
            return wanted
        alike = [name for name in names if essence(name) == essence(wanted)]
        if len(alike) == 1:
            return alike[0]
        averaged = {"ema" in essence(name) for name in (wanted, *names)}
        return names[0] if alone and len(names) == 1 and len(averaged) == 1 else None

    def choose(self, kind: str, wanted: str | None, how: str) -> Item:
        """The item that the user named, or else the main one of a kind. `how` is the argument that names one."""
        names = self.names(kind)
        name = names[0] if wanted is None and len(names) == 1 else self.match(kind, wanted or kind, alone=False)
        if name is not None:
            return self.items[name]
        if names:
            raise CheckpointMismatchError(f"{self.path} holds the {kind}s {listing(names)}. Choose one with {how}.")
        raise CheckpointMismatchError(f"{self.path} holds no {kind}, but {listing(self.items) or 'nothing known'}.")

    def tensors(self, kind: str, wanted: str | None, how: str) -> Stored:
        stored = self.choose(kind, wanted, how).tensors
        if stored is None:
            raise CheckpointMismatchError(f"The {kind} in {self.path} has no tensors.")
        return stored


class Reader(NamedTuple):
    """This process among those that open a checkpoint together."""

    rank: int = 0
    size: int = 1
    tick: Callable[[], None] = lambda: None
