"""Converting a checkpoint. Tensors pass through a file beside the result, so that memory stays bounded."""

import errno
import fnmatch
import json
import re
import tempfile
from collections.abc import Callable
from datetime import datetime, timezone
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch

from booster.checkpoint_io.calls import Call, Calls
from booster.checkpoint_io.contents import Contents, Item, essence
from booster.checkpoint_io.documents import read_object, seal
from booster.checkpoint_io.draft import Content, Draft, TensorSet
from booster.checkpoint_io.dtypes import dtype_name
from booster.checkpoint_io.encoding import encode
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.layout import PlainLayouts, without_wrappers
from booster.checkpoint_io.load import read_into
from booster.checkpoint_io.metadata import serialise_metadata
from booster.checkpoint_io.model_state import check_range, model_as_plain
from booster.checkpoint_io.naming import METADATA, RNG, Naming, Target, part_name
from booster.checkpoint_io.optimizer_plain import as_plain
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.storage import access, local
from booster.checkpoint_io.storage.direct import align
from booster.checkpoint_io.storage.paged import OnDisk, PagedFile
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.stored import Stored, StoredTensor
from booster.checkpoint_io.tools.checking import Progress
from booster.checkpoint_io.trees import read_tree
from booster.checkpoint_io.whole_run import library_versions

_COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "vocab.*",
    "merges.txt",
)
_KINDS = ("model", "optimizer", "lr_scheduler")


def _save(path: Location, describe: Callable[[Draft], None]) -> None:
    def described(call: Call, _: Location, draft: Draft) -> None:
        describe(draft)

    Calls(PlainLayouts(), float("inf")).save("convert", path, described, use_async=False)


def _room_for(target: Location, size: int) -> PagedFile:
    if isinstance(target, Path):
        try:
            return PagedFile(target.parent, size)
        except OSError as error:
            if error.errno not in local.REFUSED_BY_MOUNTS | {errno.ENODEV}:
                raise
    return PagedFile(Path(tempfile.gettempdir()), size)


def _stage(
    tensors: dict[str, StoredTensor], target: Location, progress: Progress, dtype: torch.dtype | None = None
) -> list[Piece]:
    *starts, size = accumulate((align(tensor.nbytes) for tensor in tensors.values()), initial=0)
    progress(0, sum(tensor.nbytes for tensor in tensors.values()))
    file, pieces = _room_for(target, size), []
    for (name, tensor), start in zip(tensors.items(), starts, strict=True):
        view = file.view(start, tensor.dtype, tensor.shape)
        pieces.append(Piece(name, tensor.shape, (0,) * len(tensor.shape), view, on_disk=OnDisk(file, lambda: None)))
        read_into(tensor, pieces[-1])
        if dtype is not None:
            check_range(pieces[-1:], dtype)
            file.release()
        progress(tensor.nbytes, 0)
    return pieces


def _weights(stored: Stored, *, share: bool) -> tuple[dict[str, StoredTensor], Content]:
    """With `share`, names of one tensor become aliases."""
    tensors, aliases, first = {}, dict(stored.content.get("aliases", {})), dict[StoredTensor, str]()
    names = without_wrappers(list(stored.tensors)) if stored.kind is None else stored.tensors
    for name, tensor in zip(names, stored.tensors.values(), strict=True):
        if share and (original := first.setdefault(tensor, name)) != name:
            aliases[name] = original
        else:
            tensors[name] = tensor
    return tensors, {"aliases": aliases, "extra": stored.content.get("extra", {})}


def _named(contents: Contents) -> dict[str, Item]:
    """The models, optimizers and schedulers, under the keys that a script would give them."""
    named = {}
    for name, item in contents.items.items():
        if item.kind in _KINDS:
            key = name.removesuffix("_state_dict") if essence(name) else item.kind
            if contents.provenance.get("plugin"):  # Booster's own, whose names are a script's already
                key = re.sub(r"^modeling\b", "model", unquote(name))
            named[key if key not in named else name] = item
    if not named:
        raise CheckpointError(f"{contents.path} holds no model, optimizer or scheduler to convert.")
    return named


def to_booster(contents: Contents, target: Location, shard_bytes: int, progress: Progress) -> list[str]:
    """Returns the keys under which `load_checkpoint` finds the objects."""
    named = _named(contents)

    def describe(draft: Draft) -> None:
        draft.root, parts = target, {}
        draft.documents[target / METADATA] = serialise_metadata(contents.metadata)
        # Readers know a whole-run checkpoint that has lost its manifest by this folder.
        draft.documents[target / RNG / "none"] = b"Converted without random state.\n"
        for key, (kind, stored, value) in named.items():
            name = part_name(*key.split("/"))
            path, parts[name] = target / name, {"kind": kind, "class": None}
            if stored is None:
                state = encode(read_tree(value), key)
                draft.documents[path] = seal({"kind": kind, "class": None, "state": state}, indent=1)
                continue
            tensors, content = _weights(stored, share=True) if kind == "model" else (stored.tensors, stored.content)
            place = Target.sharded(path, Naming(kind), shard_bytes)
            draft.sets.append(TensorSet(place, _stage(tensors, target, progress), content, whole=True))
            if kind == "model":
                draft.documents |= {path / file: data for file, data in _companions(stored.path.parent).items()}
        manifest = {
            "time": datetime.now(timezone.utc).isoformat(),
            "versions": library_versions(),
            "plugin": f"converted from {contents.format}",
            "world_size": 1,
            "loss_scale": encode(contents.loss_scale, "the loss scale"),
            "parts": parts,
        }
        draft.manifest = lambda: manifest

    _save(target, describe)
    return list(named)


def _companions(folder: Location) -> dict[str, bytes]:
    if not (folder / "config.json").is_file():
        return {}
    files = [folder / name for pattern in _COMPANIONS for name in fnmatch.filter(access.names_in(folder), pattern)]
    return {file.name: access.read_bytes(file, 1 << 28) for file in files if file.is_file()}


def to_huggingface(
    stored: Stored,
    target: Location,
    config: Location | None,
    dtype: torch.dtype | None,
    shard_bytes: int,
    progress: Progress,
) -> None:
    """`config` is a config.json, or its folder. By default, the one beside the weights."""
    config = config or stored.path.parent
    config = config / "config.json" if config.is_dir() else config
    if not config.is_file():
        raise CheckpointError(f"transformers needs the model's config, and there is no {config}. Pass --config.")
    tensors, content = _weights(stored, share=False)
    settings = {
        key: value for key, value in read_object(config).items() if key not in ("torch_dtype", "transformers_weights")
    }
    floats = (tensor.dtype for tensor in tensors.values() if tensor.dtype.is_floating_point)
    settings["dtype"] = dtype_name(dtype or next(floats, torch.float32))

    def describe(draft: Draft) -> None:
        files = {**_companions(config.parent), "config.json": json.dumps(settings, indent=2).encode()}
        draft.documents = {target / name: data for name, data in files.items()}
        place, pieces = Target.sharded(target, Naming("model"), shard_bytes), _stage(tensors, target, progress, dtype)
        draft.sets.append(TensorSet(place, pieces, content, whole=True, float_dtype=dtype))

    _save(target, describe)


def to_torch(contents: Contents, target: Location, progress: Progress) -> list[str]:
    """One `torch.save` dict of ordinary `state_dict`s, with the metadata beside them. Returns their keys."""
    named, tensors, contents_of = _named(contents), dict[str, StoredTensor](), {}
    for key, (kind, stored, _) in named.items():
        if stored is not None:
            own, contents_of[key] = (
                _weights(stored, share=True) if kind == "model" else (stored.tensors, stored.content)
            )
            tensors |= {f"{key}\0{name}": tensor for name, tensor in own.items()}
    schedulers = {key: read_tree(item.value) for key, item in named.items() if item.tensors is None}

    def arrange(_: Content, values: dict[str, torch.Tensor]) -> dict[str, Any]:
        plain = {**contents.metadata, **schedulers}
        for key, content in contents_of.items():
            own = {name.partition("\0")[2]: value for name, value in values.items() if name.startswith(f"{key}\0")}
            plain[key] = (model_as_plain if named[key].kind == "model" else as_plain)(content, own)
        return plain

    def describe(draft: Draft) -> None:
        place = Target(target, "state", None, None, torch_format=True)
        draft.sets.append(TensorSet(place, _stage(tensors, target, progress), whole=True, as_plain=arrange))

    _save(target, describe)
    return list(named)
