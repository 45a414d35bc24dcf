"""A state tree: a nested dict of tensors and plain values, as DCP and Lightning hand one over. See docs/format.md."""

from typing import Any

from booster.checkpoint_io.formats.checksummed_json import parsing
from booster.checkpoint_io.formats.filenames import item_target
from booster.checkpoint_io.formats.json_codec import decode
from booster.checkpoint_io.formats.stored import StoredTensor, StoredTensorSet, read_box
from booster.checkpoint_io.formats.whole_run import RunReader

TREE_KIND = "tree"
TREE_NAME = "state"
"""The tree is a checkpoint's only item, and has this name."""


def holds_tree(reader: RunReader) -> bool:
    return TREE_NAME in reader.items and reader.items[TREE_NAME].kind == TREE_KIND


def open_tree_tensors(reader: RunReader) -> StoredTensorSet:
    return reader.open_tensors(item_target(reader.root / TREE_NAME, "state"))


def describe(stored: StoredTensorSet) -> Any:
    """The tree, with a `StoredTensor` in place of each tensor."""
    tensors: dict[str, Any] = stored.tensors
    with parsing(stored.path):
        return decode(stored.content["tree"], tensors.__getitem__, _read)


def _read(part: Any) -> Any:
    return read_box(part) if isinstance(part, StoredTensor) else part
