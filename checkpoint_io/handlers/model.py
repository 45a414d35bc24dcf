"""Models as tensor sets: what to store of one, and how a stored one maps onto it."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.core.geometry import range_boxes
from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.errors import CheckpointError, join_truncated, mismatched
from booster.checkpoint_io.formats.checksummed_json import Content, parse_object, parsing, read_object
from booster.checkpoint_io.formats.contents import CheckpointContents, SavedItem
from booster.checkpoint_io.formats.filenames import FileNames, SaveTarget, item_target
from booster.checkpoint_io.formats.json_codec import decode, encode
from booster.checkpoint_io.formats.stored import StoredTensor, StoredTensorSet, read_box
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers import huggingface
from booster.checkpoint_io.handlers.base import Context, ConvertibleHandler, Export, StateItem
from booster.checkpoint_io.layouts.layout import ModelLayout, canonical_fqn, is_first_rank, without_wrappers
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.save.request import SaveRequest, TensorSet
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location

_INCIDENTAL_CONFIG = {"dtype", "transformers_version", "use_cache"}


class IncompatibleKeys(NamedTuple):
    """The keys that `load_model(strict=False)` skipped."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class ModelHandler(ConvertibleHandler):
    kind = "model"

    def accepts(self, value: object) -> bool:
        return isinstance(value, nn.Module)

    def save(self, context: Context, request: SaveRequest, item: StateItem) -> Content:
        layout, target = context.model_layout(item.value), item_target(context.path / item.name, self.kind)
        add_model(request, layout, target, None, coordinator=context.comm.is_coordinator)
        return self.manifest_entry(huggingface.user_class(layout.module))

    def open(self, reader: RunReader, name: str) -> SavedItem:
        return SavedItem(self.kind, reader.open_tensors(item_target(reader.root / name, self.kind)))

    def load(self, context: Context, reader: RunReader, item: StateItem, *, strict: bool) -> LoadRequest:
        layout = context.model_layout(item.value)
        return prepare_model_load(layout, self.open(reader, item.name).tensor_set, strict=strict)[0]

    def load_foreign(
        self, context: Context, contents: CheckpointContents, saved: SavedItem, item: StateItem, *, strict: bool
    ) -> LoadRequest:
        return prepare_model_load(context.model_layout(item.value), saved.tensor_set, strict=strict)[0]

    def export(self, saved: SavedItem) -> Export:
        return Export(*export_weights(saved.tensor_set, alias_tied=True))

    def export_documents(self, saved: SavedItem, path: Location) -> dict[Location, bytes]:
        return {path / name: data for name, data in huggingface.read_companions(saved.tensor_set.path.parent).items()}

    def to_state_dict(self, content: Content, tensors: dict[str, torch.Tensor]) -> Any:
        return _to_state_dict(content, tensors)


def add_model(
    request: SaveRequest, layout: ModelLayout, target: SaveTarget, dtype: torch.dtype | None, *, coordinator: bool
) -> None:
    layout.before_save()
    pieces, aliases = layout.pieces(), dict(layout.aliases)
    if huggingface.is_pretrained(layout.module):
        # A tie that the model's config does not declare would come back from `from_pretrained` as a random tensor.
        for alias in sorted(aliases.keys() - huggingface.restored_ties(layout.module)):
            original = aliases.pop(alias)
            pieces += [replace(piece, name=alias) for piece in pieces if piece.name == original]
        if coordinator and target.file_names is not None:
            files = huggingface.side_files(layout.module, dtype or layout.float_dtype)
            if request.root is None or not fs.is_remote(request.root):  # Requests would hold up training.
                _check_shared_config(target, files["config.json"])
            request.documents.update({target.folder / name: data for name, data in files.items()})
    if dtype is not None:
        check_range(pieces, dtype)
    content = {"aliases": aliases, "extra": encode(layout.extra, "the model's state_dict()")}
    optimizer_updated: dict[str, torch.Tensor] = {
        name: t for name, t in layout.tensors.items() if isinstance(t, torch.nn.Parameter)
    }
    request.sets.append(
        TensorSet(
            target,
            pieces,
            content,
            whole=True,
            float_dtype=dtype,
            to_state_dict=_to_state_dict,
            optimizer_updated=optimizer_updated,
        )
    )


def _check_shared_config(target: SaveTarget, config: bytes) -> None:
    """Models under different prefixes in one folder share its config, so only their dtypes may differ."""
    path = target.folder / "config.json"
    others = {FileNames.of_entry("model", name) for name in fs.listdir(target.folder)} - {None, target.file_names}
    if others and path.exists():
        old, new = read_object(path), parse_object(config, path)
        if changed := [key for key in old.keys() & new.keys() - _INCIDENTAL_CONFIG if old[key] != new[key]]:
            raise CheckpointError(
                f"{path} also serves a model under another prefix, and this one differs in "
                f"{join_truncated(sorted(changed))}. Save it to a folder of its own."
            )


def check_range(pieces: list[Piece], dtype: torch.dtype) -> None:
    limit = torch.finfo(dtype).max
    for piece in pieces:
        view = piece.view
        if view.is_floating_point() and view.numel() and torch.finfo(view.dtype).max > 2 * limit:
            low, high = (float(bound) for bound in torch.aminmax(view))
            if limit < max(-low, high) < float("inf"):
                raise CheckpointError(
                    f"'{piece.name}' holds {max(low, high, key=abs):g}, beyond the range of {dtype}. Save it as "
                    "bfloat16 or float32."
                )


def _to_state_dict(content: Content, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    aliases = {alias: tensors[original] for alias, original in content["aliases"].items()}
    return {**tensors, **aliases, **decode(content["extra"])}


def prepare_model_load(
    layout: ModelLayout, stored: StoredTensorSet, *, strict: bool
) -> tuple[LoadRequest, IncompatibleKeys]:
    shapes, module = layout.shapes(), layout.module
    names = {name: [name] for name in shapes}
    for alias, original in layout.aliases.items():
        names[original].append(alias)
    wanted = {*shapes, *layout.aliases}

    with parsing(stored.path):
        tensors = {canonical_fqn(name): tensor for name, tensor in stored.tensors.items()}
        tensors |= {alias: tensors[original] for alias, original in stored.content.get("aliases", {}).items()}
        extra = dict(decode(stored.content.get("extra", {})))
    if wanted.isdisjoint(tensors):  # One side may have the prefix of DistributedDataParallel or AveragedModel.
        prefix = "module." if all(name.startswith("module.") for name in wanted) else ""
        tensors = {
            prefix + name: tensor
            for name, tensor in zip(without_wrappers(list(tensors)), tensors.values(), strict=True)
        }
    if stored.kind is None and wanted.isdisjoint(tensors) and all(f"model.{name}" in tensors for name in shapes):
        # A LightningModule adds this prefix.
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    pretrained = huggingface.is_pretrained(module)
    if pretrained:
        tensors = huggingface.translate(module, tensors, wanted)
    tensors |= {
        each: tensors[each].as_shape(shapes[name]) for name, tied in names.items() for each in tied if each in tensors
    }
    found = {name: [tensors[each] for each in tied if each in tensors] for name, tied in names.items()}
    used = {tensor for candidates in found.values() for tensor in candidates}

    absent = [name for name, candidates in found.items() if not candidates]
    absent += [name for name in layout.extra if name not in extra]
    unused = [name for name, tensor in tensors.items() if tensor not in used]
    unused += [name for name in extra if name not in layout.extra]
    if pretrained:
        absent = [name for name in absent if not huggingface.may_be_missing(module, name)]
        unused = [name for name in unused if not huggingface.may_be_unused(module, name)]
    misshapen = [
        f"'{name}' is {list(tensor.shape)} in the checkpoint and {list(shapes[name])} in the model"
        for name, candidates in found.items()
        for tensor in dict.fromkeys(candidates)
        if tensor.shape != shapes[name]
    ]
    pieces = [piece for piece in layout.pieces() if found[piece.name]]
    problems = (
        [f"wrong shape: {join_truncated(misshapen)}"] if misshapen else _value_problems(pieces, found, names, strict)
    )
    if strict and absent:
        problems.append(f"missing from the checkpoint: {join_truncated(absent)}")
    if strict and unused:
        problems.append(f"not in the model: {join_truncated(unused)}")
    if problems:
        hint = " strict=False passes over missing and unexpected keys." if strict and (absent or unused) else ""
        raise mismatched(stored.path, "model", problems, f"Build the model as it was when saved.{hint}")
    if shapes and not used:
        warnings.warn(f"No key of {stored.path} matches the model, so nothing was loaded.", stacklevel=2)

    if (absent or unused) and is_first_rank():
        missing, unexpected = join_truncated(absent) or "none", join_truncated(unused) or "none"
        logger.info("Skipped weights of %s. Missing: %s. Unexpected: %s.", stored.path, missing, unexpected)

    loaded = {name for name, candidates in found.items() if candidates}
    extra = {name: value for name, value in extra.items() if name in layout.extra}
    fills = [(found[piece.name][0], piece) for piece in pieces]
    request = LoadRequest(
        stored.identity, fills, partial(layout.after_load, loaded, extra), sum(t.nbytes for t in used)
    )
    return request, IncompatibleKeys(absent, unused)


def _value_problems(
    pieces: list[Piece], found: dict[str, list[StoredTensor]], names: dict[str, list[str]], strict: bool
) -> list[str]:
    """Find the tensors that could be loaded only by losing information."""
    problems = []
    for piece in pieces:
        first, *others = dict.fromkeys(found[piece.name])
        if not torch.can_cast(first.dtype, piece.view.dtype) and piece.view.dtype != torch.bool:
            problems.append(f"'{piece.name}' is {first.dtype} in the checkpoint and {piece.view.dtype} in the model")
        elif strict and not all(_same_values(first, other, piece) for other in others):
            problems.append(f"{join_truncated(names[piece.name])} are tied in the model but differ in the checkpoint")
    return problems


def _same_values(first: StoredTensor, second: StoredTensor, piece: Piece) -> bool:
    size = piece.box.numel
    return all(
        torch.allclose(read_box(first, box), read_box(second, box).to(first.dtype), rtol=0, atol=0, equal_nan=True)
        for start in range(0, size, CHUNK_BYTES)
        for box in range_boxes(piece.box, start, min(size, start + CHUNK_BYTES))
    )


def export_weights(stored: StoredTensorSet, *, alias_tied: bool) -> tuple[dict[str, StoredTensor], Content]:
    """The weights and content of a model of any format. With `alias_tied`, a tied tensor is kept only once."""
    tensors, aliases, first = {}, dict(stored.content.get("aliases", {})), dict[StoredTensor, str]()
    names = without_wrappers(list(stored.tensors)) if stored.kind is None else stored.tensors
    for name, tensor in zip(names, stored.tensors.values(), strict=True):
        if alias_tied and (original := first.setdefault(tensor, name)) != name:
            aliases[name] = original
        else:
            tensors[name] = tensor
    return tensors, {"aliases": aliases, "extra": stored.content.get("extra", {})}
