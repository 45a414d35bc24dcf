"""Opening a checkpoint of any format, and reading chosen tensors of it."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch

from booster.checkpoint_io.contents import Contents, Item, Reader
from booster.checkpoint_io.documents import parse_object, parsing, unseal
from booster.checkpoint_io.encoding import decode
from booster.checkpoint_io.errors import CheckpointMismatchError, listing
from booster.checkpoint_io.foreign import open_foreign
from booster.checkpoint_io.load import read_box
from booster.checkpoint_io.manifest import Manifest
from booster.checkpoint_io.metadata import parse_metadata
from booster.checkpoint_io.naming import MANIFEST, METADATA, Naming, Target
from booster.checkpoint_io.object_state import state_target, tensors_target
from booster.checkpoint_io.opening import missing, open_index
from booster.checkpoint_io.parts import RANKS_SUFFIX
from booster.checkpoint_io.pickles import trusting
from booster.checkpoint_io.storage.resolving import PathLike, StorageOptions, resolve
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.stored import Stored, StoredTensor


def open_any(path: Location) -> Contents:
    root = path.parent if path.name == MANIFEST else path
    if Manifest.exists(root):
        return _open_own(Manifest.read(root))
    if (contents := open_foreign(path, Reader())) is None:
        raise missing(path, "checkpoint of a known format")
    return contents


def _open_own(manifest: Manifest) -> Contents:
    root, content = manifest.root, manifest.content
    manifest.prefetch()

    def tensors(target: Target) -> Stored:
        return open_index(
            parse_object(manifest.read_document(target.entry), target.entry), target.entry, target.kind, Reader()
        )

    contents = Contents(root, "Booster", manifest.save_id)
    contents.metadata = parse_metadata(manifest.read_document(root / METADATA), root / METADATA)
    with parsing(manifest.path):
        contents.provenance = {key: content.get(key) for key in ("time", "plugin", "world_size", "versions")}
        contents.loss_scale = decode(content["loss_scale"])
        for name, fields in content["parts"].items():
            kind, path = fields["kind"], root / name
            if kind in ("model", "optimizer"):
                contents.items[name] = Item(kind, tensors(Target.sharded(path, Naming(kind))))
            elif kind == "per_rank":
                contents.items[name] = Item(kind, tensors(state_target(root / (name + RANKS_SUFFIX))))
            else:
                body = unseal(parse_object(manifest.read_document(path), path), path) or {}
                stored = tensors(tensors_target(path)) if fields.get("tensors") else None
                table = stored.tensors if stored else {}
                contents.items[name] = Item(kind, stored, decode(body["state"], table.__getitem__))  # type: ignore[arg-type]
    return contents


def named_tensors(stored: Stored) -> dict[str, StoredTensor]:
    """Under every name, those of tied weights included."""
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
    with trusting(trust_pickle):
        contents = open_any(resolve(path, storage_options))
    kinds = [item.kind for item in contents.items.values() if item.tensors is not None]
    exact = contents.items[part].kind if part in contents.items else None
    kind = exact or ("optimizer" if "optim" in (part or "") or set(kinds) == {"optimizer"} else "model")
    tensors, chosen = named_tensors(contents.tensors(kind, part, "part=")), []
    for pattern in ["*"] if names is None else [names] if isinstance(names, str) else names:
        matches = [pattern] if pattern in tensors else [name for name in tensors if fnmatchcase(name, pattern)]
        if not matches and names is not None:
            raise CheckpointMismatchError(f"{contents.path} has no tensor {pattern!r}. It has: {listing(tensors, 10)}.")
        chosen += matches
    return {name: read_box(tensors[name]) for name in dict.fromkeys(chosen)}
