"""Opening a checkpoint of any format, and reading chosen tensors of it."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from booster.checkpoint_io.errors import CheckpointMismatchError, damaged, join_truncated
from booster.checkpoint_io.foreign import open_foreign, state_tree
from booster.checkpoint_io.formats.checksummed_json import parsing
from booster.checkpoint_io.formats.contents import CheckpointContents, RankInfo, SavedItem
from booster.checkpoint_io.formats.filenames import checkpoint_root
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.formats.open import missing_error
from booster.checkpoint_io.formats.safe_pickle import trusting_pickles
from booster.checkpoint_io.formats.state_tree import holds_tree
from booster.checkpoint_io.formats.stored import StoredTensor, StoredTensorSet, read_box
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.registry import HANDLERS
from booster.checkpoint_io.load.races import explaining_changes
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.resolve import PathLike, StorageOptions, resolve


def open_any(path: Location) -> CheckpointContents:
    root = checkpoint_root(path)
    if Manifest.exists(root):
        return _open_own(RunReader(root, RankInfo()))
    if (contents := open_foreign(path, RankInfo())) is None:
        raise missing_error(path, "checkpoint of a known format")
    return contents


def _open_own(reader: RunReader) -> CheckpointContents:
    if holds_tree(reader):
        return state_tree.read(reader)
    if unknown := {entry.kind for entry in reader.items.values()} - HANDLERS.keys():
        raise damaged(reader.manifest.path, f"it lists an object of the unknown kind {min(unknown)!r:.40}")
    opened = {name: HANDLERS[entry.kind].open(reader, name) for name, entry in reader.items.items() if not entry.pack}
    with parsing(reader.manifest.path):
        unpacked = {
            name: _unpack(opened[entry.pack], name)
            for name, entry in reader.items.items()
            if entry.pack and entry.kind == "object"
        }
    items = {
        name: item for name, item in opened.items() if name not in reader.packs or item.kind != "object"
    } | unpacked
    return CheckpointContents(
        reader.root,
        "Booster",
        reader.manifest.save_id,
        items,
        reader.read_metadata(),
        reader.provenance,
        reader.loss_scale,
    )


def _unpack(pack: SavedItem, name: str) -> SavedItem:
    """One of a pack's tensors, as it would be if it had files of its own."""
    state = pack.value[name]
    return SavedItem(pack.kind, replace(pack.tensor_set, tensors={"state['value']": state["value"]}), state)


def named_tensors(stored: StoredTensorSet) -> dict[str, StoredTensor]:
    """The tensors under all their names, including the aliases of tied weights."""
    with parsing(stored.path):
        aliases = stored.content.get("aliases", {})
        return stored.tensors | {alias: stored.tensors[original] for alias, original in aliases.items()}


def read_tensors(
    path: PathLike,
    names: str | Iterable[str] | None = None,
    *,
    part: str | None = None,
    trust_pickle: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, torch.Tensor]:
    """Read whole tensors into host memory from a checkpoint of any known format. It needs no model and no other rank.

    Args:
        names: names, or patterns such as "model.layers.0.*". By default, all. Only their bytes are read.
        part: which object to read from, such as "ema" or "optimizer". By default, the model.
    """
    location = resolve(path, storage_options)
    with trusting_pickles(trust_pickle), explaining_changes(location):
        return _read_chosen(open_any(location), names, part)


def _read_chosen(
    contents: CheckpointContents, names: str | Iterable[str] | None, part: str | None
) -> dict[str, torch.Tensor]:
    kinds = [item.kind for item in contents.items.values() if item.tensors is not None]
    exact = contents.items[part].kind if part in contents.items else None
    kind = exact or ("optimizer" if "optim" in (part or "") or set(kinds) == {"optimizer"} else "model")
    tensors, chosen = named_tensors(contents.choose(kind, part, "part=").tensor_set), []
    for pattern in ["*"] if names is None else [names] if isinstance(names, str) else names:
        matches = [pattern] if pattern in tensors else [name for name in tensors if fnmatchcase(name, pattern)]
        if not matches and names is not None:
            raise CheckpointMismatchError(
                f"{contents.path} has no tensor {pattern!r}. It has: {join_truncated(tensors, 10) or 'none'}."
            )
        chosen += matches
    return {name: read_box(tensors[name]) for name in dict.fromkeys(chosen)}
