"""Converting a checkpoint. Tensors pass through a file beside the result, so that memory stays bounded."""

import json
import re
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import unquote

import torch

from booster.checkpoint_io.api.session import Session
from booster.checkpoint_io.core.dtypes import dtype_name
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import Content, parsing, read_object
from booster.checkpoint_io.formats.contents import CheckpointContents, SavedItem, distinguishing_words
from booster.checkpoint_io.formats.filenames import METADATA, RNG, FileNames, SaveTarget, item_name
from booster.checkpoint_io.formats.stored import StoredTensor, StoredTensorSet, read_into
from booster.checkpoint_io.formats.user_metadata import serialise_metadata
from booster.checkpoint_io.formats.whole_run import describe_run
from booster.checkpoint_io.handlers import huggingface
from booster.checkpoint_io.handlers.base import ConvertibleHandler
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.handlers.model import export_weights
from booster.checkpoint_io.handlers.pretrained import cast_set, check_export_folder, export_target, to_pretrained
from booster.checkpoint_io.handlers.registry import HANDLERS
from booster.checkpoint_io.handlers.scratch import scratch_pieces
from booster.checkpoint_io.handlers.spread_tensors import SpreadTensors
from booster.checkpoint_io.layouts.layout import PlainLayouts
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.save.request import SaveRequest, TensorSet
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.tools.architecture import (
    equal_ties,
    find_architecture,
    follow_weights_in,
    warn_of_replaced_settings,
)
from booster.checkpoint_io.tools.verify import Progress


def _saving(path: Location) -> AbstractContextManager[tuple[Context, SaveRequest]]:
    return Session(PlainLayouts(), float("inf"), progress_bar=False).saving("convert", path)


def _stage(tensors: dict[str, StoredTensor], target: Location, progress: Progress) -> list[Piece]:
    progress(0, sum(tensor.nbytes for tensor in tensors.values()))
    pieces = scratch_pieces(tensors, target)
    for name, tensor in tensors.items():
        read_into(tensor, pieces[name])
        progress(tensor.nbytes, 0)
    return list(pieces.values())


def _convertible_items(contents: CheckpointContents) -> dict[str, tuple[ConvertibleHandler, SavedItem]]:
    """The models, optimizers and schedulers, under the keys that a script would give them."""
    items: dict[str, tuple[ConvertibleHandler, SavedItem]] = {}
    for name, saved in contents.items.items():
        if isinstance(handler := HANDLERS[saved.kind], ConvertibleHandler):
            key = name.removesuffix("_state_dict") if distinguishing_words(name) else saved.kind
            if contents.provenance.get("plugin"):  # Booster wrote it, so its names came from a script's keys.
                key = re.sub(r"^modeling\b", "model", unquote(name))
            items[key if key not in items else name] = handler, saved
    if not items:
        raise CheckpointError(f"{contents.path} holds no model, optimizer or scheduler to convert.")
    return items


def to_booster(contents: CheckpointContents, target: Location, shard_bytes: int, progress: Progress) -> list[str]:
    """Returns the keys under which `load_checkpoint` finds the objects."""
    items, entries = _convertible_items(contents), {}
    with _saving(target) as (_, request):
        request.root = target
        request.documents[target / METADATA] = serialise_metadata(contents.metadata)
        # Readers recognise a whole-run checkpoint that has lost its manifest by this folder.
        request.documents[target / RNG / "none"] = b"Converted without random state.\n"
        for key, (handler, saved) in items.items():
            name = item_name(*key.split("/"))
            entries[name] = handler.manifest_entry(None)
            tensors, content = handler.export(saved)
            if tensors is not None:
                place = SaveTarget.sharded(target / name, FileNames(handler.kind), shard_bytes)
                request.sets.append(TensorSet(place, _stage(tensors, target, progress), content, whole=True))
            request.documents |= handler.export_documents(saved, target / name)
        request.manifest = describe_run(f"converted from {contents.format}", 1, contents.loss_scale, entries)
    return list(items)


def to_huggingface(
    stored: StoredTensorSet,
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
    tensors, content = export_weights(stored, alias_tied=True)
    aliases = content["aliases"]
    if "n_averaged" in tensors:  # torch's AveragedModel keeps its count beside the model.
        tensors = {name.removeprefix("module."): each for name, each in tensors.items() if name != "n_averaged"}
        aliases = {alias.removeprefix("module."): name.removeprefix("module.") for alias, name in aliases.items()}
    with parsing(stored.path):
        named = tensors | {alias: tensors[original] for alias, original in aliases.items()}
    if any(".base_layer." in name for name in tensors):
        raise CheckpointError(
            f"{stored.path} has adapters among its layers, under names that from_pretrained does not know. Load it "
            "into the peft model, and call booster.save_pretrained(), with merge_lora=True for a whole model."
        )
    floats = (tensor.dtype for tensor in tensors.values() if tensor.dtype.is_floating_point)
    settings = _export_settings(config, dtype or next(floats, torch.float32))
    found = find_architecture(settings, named, config)
    uncast = huggingface.kept_in_fp32(found.model, named, dtype) if found else set()
    model = None if found is None or found.is_file_layout else found.model
    if found is not None and (model is not None or not settings.get("architectures")):
        settings["architectures"] = [type(found.model).__name__]
    if model is not None:
        aliases |= equal_ties(model, tensors)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in aliases}
        aliases = {alias: aliases.get(original, original) for alias, original in aliases.items()}
        if config.parent != stored.path.parent:
            follow_weights_in(config.parent, model)
    elif stored.kind is None:  # Nothing tells which ties `from_pretrained` restores, so each name gets its tensor.
        tensors, aliases = named, {}

    with _saving(target) as (context, request):
        check_export_folder(target)
        own, given = (huggingface.read_companions(each.parent) for each in (stored.path, config))
        warn_of_replaced_settings(own, given | {"config.json": json.dumps(settings).encode()})
        files = own | given
        files["config.json"] = json.dumps(settings, indent=2).encode()
        request.documents = {target / name: data for name, data in files.items()}
        pieces = _stage(tensors, target, progress)
        if model is not None:
            spread = SpreadTensors(context.comm, pieces, aliases, target)
            pieces, aliases, derivation = to_pretrained(model, spread, huggingface.tied_copies(model))
            uncast = derivation.derived_from(uncast)
        place = export_target(target, tensors, dtype, shard_bytes)
        weights = TensorSet(place, pieces, content | {"aliases": aliases}, whole=True)
        request.sets.append(cast_set(weights, dtype, uncast))


def _export_settings(config: Location, dtype: torch.dtype) -> dict[str, Any]:
    """What a config holds, with the type of the exported weights under whichever names it has for that."""
    settings = {key: value for key, value in read_object(config).items() if key != "transformers_weights"}
    keys = sorted(settings.keys() & {"dtype", "torch_dtype"}) or ["dtype"]
    return settings | dict.fromkeys(keys, dtype_name(dtype))


def to_torch(contents: CheckpointContents, target: Location, progress: Progress) -> list[str]:
    """Write one `torch.save` dict of ordinary `state_dict`s, with the metadata beside them. Returns their keys."""
    items = _convertible_items(contents)
    exports = {key: handler.export(saved) for key, (handler, saved) in items.items()}
    tensors = {
        f"{key}\0{name}": tensor for key, each in exports.items() for name, tensor in (each.tensors or {}).items()
    }

    def to_dict(_: Content, values: dict[str, torch.Tensor]) -> dict[str, Any]:
        result = dict(contents.metadata)
        for key, (handler, _saved) in items.items():
            own = {name: values[f"{key}\0{name}"] for name in exports[key].tensors or ()}
            result[key] = handler.to_state_dict(exports[key].content, own)
        return result

    with _saving(target) as (_, request):
        place = SaveTarget(target, "state", None, None, torch_format=True)
        request.sets.append(TensorSet(place, _stage(tensors, target, progress), whole=True, to_state_dict=to_dict))
    return list(items)
