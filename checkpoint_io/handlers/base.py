"""What a handler does for its kind of object: save it, load it, describe it without a model, and convert it."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch

from booster.checkpoint_io.formats.checksummed_json import Content
from booster.checkpoint_io.formats.contents import CheckpointContents, SavedItem
from booster.checkpoint_io.formats.lazy_tree import read_tree
from booster.checkpoint_io.formats.stored import StoredTensor
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.storage.remote import Location


class StateItem(NamedTuple):
    """One object of a whole-run checkpoint's `state`."""

    name: str
    """Its path within the checkpoint."""
    label: str
    """How the user would write it, such as state['models'][0]."""
    handler: "Handler"
    value: Any
    # The rest is for a model that another library's loop saves.
    at_top: bool = False
    kept_frozen: Collection[str] | None = None
    """If given, the only frozen weights to save."""


class Handler(ABC):
    kind: ClassVar[str]
    """What the manifest calls such an object."""

    @abstractmethod
    def accepts(self, value: object) -> bool:
        """Whether this is the handler for an object that has `state_dict` and `load_state_dict`."""

    @abstractmethod
    def save(self, context: Context, request: SaveRequest, item: StateItem) -> Content:
        """Add the object to the request. Returns its entry in the manifest."""

    @abstractmethod
    def load(self, context: Context, reader: RunReader, item: StateItem, *, strict: bool) -> LoadRequest:
        """Prepare to load the object from one of Booster's checkpoints."""

    @abstractmethod
    def open(self, reader: RunReader, name: str) -> SavedItem:
        """Describe the saved object without a live one, and without reading its tensors."""

    def load_foreign(
        self, context: Context, contents: CheckpointContents, saved: SavedItem, item: StateItem, *, strict: bool
    ) -> LoadRequest:
        """Prepare to load the object from `saved`, which is in another library's checkpoint."""
        return LoadRequest(item.name, apply=partial(item.value.load_state_dict, read_tree(saved.value)))

    def manifest_entry(self, class_: type | None, **more: object) -> Content:
        return {"kind": self.kind, "class": class_ and f"{class_.__module__}.{class_.__qualname__}", **more}


class Export(NamedTuple):
    """A saved object of any format, in the terms of Booster's own."""

    tensors: dict[str, StoredTensor] | None
    content: Content


class ConvertibleHandler(Handler):
    """The handler of a kind that `booster convert` carries from one format to another."""

    @abstractmethod
    def export(self, saved: SavedItem) -> Export: ...

    def export_documents(self, saved: SavedItem, path: Location) -> dict[Location, bytes]:
        """The files, other than a tensor set, that the object has when it is stored at `path`."""
        return {}

    @abstractmethod
    def to_state_dict(self, content: Content, tensors: dict[str, torch.Tensor]) -> Any:
        """The ordinary `state_dict` for an export whose tensors have been read."""
