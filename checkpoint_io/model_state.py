"""Models as tensor sets: what to store of one, and how a stored one maps onto it."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from booster.checkpoint_io import huggingface
from booster.checkpoint_io.buffers import WINDOW
from booster.checkpoint_io.documents import parse_object, parsing, read_object
from booster.checkpoint_io.draft import Content, Draft, TensorSet
from booster.checkpoint_io.encoding import decode, encode
from booster.checkpoint_io.errors import CheckpointError, listing, mismatched
from booster.checkpoint_io.geometry import range_boxes
from booster.checkpoint_io.layout import ModelLayout, portable_name, without_wrappers
from booster.checkpoint_io.load import Restore, read_box
from booster.checkpoint_io.naming import Naming, Target
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.stored import Stored, StoredTensor

_INCIDENTAL_CONFIG = {"dtype", "transformers_version", "use_cache"}


class IncompatibleKeys(NamedTuple):
    """What `load_model(strict=False)` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def add_model(
    draft: Draft, layout: ModelLayout, target: Target, dtype: torch.dtype | None, *, coordinator: bool
) -> None:
    layout.before_save()
    pieces, aliases = layout.pieces(), dict(layout.aliases)
    if huggingface.is_pretrained(layout.module):
        # A tie that the model's config does not declare would come back from `from_pretrained` as a random tensor.
        for alias in sorted(aliases.keys() - huggingface.restored_ties(layout.module)):
            original = aliases.pop(alias)
            pieces += [replace(piece, name=alias) for piece in pieces if piece.name == original]
        if coordinator and target.naming is not None:
            files = huggingface.side_files(layout.module, dtype or layout.float_dtype)
            if draft.root is None or isinstance(draft.root, Path):  # a request would hold up training
                _check_shared_config(target, files["config.json"])
            draft.documents.update({target.folder / name: data for name, data in files.items()})
    if dtype is not None:
        check_range(pieces, dtype)
    content = {"aliases": aliases, "extra": encode(layout.extra, "the model's state_dict()")}
    stepped: dict[str, torch.Tensor] = {
        name: t for name, t in layout.tensors.items() if isinstance(t, torch.nn.Parameter)
    }
    draft.sets.append(
        TensorSet(target, pieces, content, whole=True, float_dtype=dtype, as_plain=model_as_plain, stepped=stepped)
    )


def _check_shared_config(target: Target, config: bytes) -> None:
    """The models under a folder's prefixes have one config between them, so only their dtypes may differ."""
    path = target.folder / "config.json"
    others = {Naming.of_entry("model", name) for name in access.names_in(target.folder)} - {None, target.naming}
    if others and path.exists():
        old, new = read_object(path), parse_object(config, path)
        if changed := [key for key in old.keys() & new.keys() - _INCIDENTAL_CONFIG if old[key] != new[key]]:
            raise CheckpointError(
                f"{path} also serves a model under another prefix, and this one differs in {listing(sorted(changed))}. "
                "Save it to a folder of its own."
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


def model_as_plain(content: Content, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    aliases = {alias: tensors[original] for alias, original in content["aliases"].items()}
    return {**tensors, **aliases, **decode(content["extra"])}


def restore_model(layout: ModelLayout, stored: Stored, *, strict: bool) -> tuple[Restore, IncompatibleKeys]:
    shapes, module = layout.shapes(), layout.module
    names = {name: [name] for name in shapes}
    for alias, original in layout.aliases.items():
        names[original].append(alias)
    wanted = {*shapes, *layout.aliases}

    with parsing(stored.path):
        tensors = {portable_name(name): tensor for name, tensor in stored.tensors.items()}
        tensors |= {alias: tensors[original] for alias, original in stored.content.get("aliases", {}).items()}
        extra = dict(decode(stored.content.get("extra", {})))
    if wanted.isdisjoint(tensors):  # one side has the prefix of DistributedDataParallel, or of an AveragedModel
        prefix = "module." * all(name.startswith("module.") for name in wanted)
        tensors = {
            prefix + name: tensor
            for name, tensor in zip(without_wrappers(list(tensors)), tensors.values(), strict=True)
        }
    if stored.kind is None and wanted.isdisjoint(tensors) and all(f"model.{name}" in tensors for name in shapes):
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}  # of a LightningModule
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
    problems = [f"wrong shape: {listing(misshapen)}"] if misshapen else _value_problems(pieces, found, names, strict)
    if strict and absent:
        problems.append(f"missing from the checkpoint: {listing(absent)}")
    if strict and unused:
        problems.append(f"not in the model: {listing(unused)}")
    if problems:
        hint = " strict=False passes over missing and unexpected keys." if strict and (absent or unused) else ""
        raise mismatched(stored.path, "model", problems, f"Build the model as it was when saved.{hint}")
    if shapes and not used:
        warnings.warn(f"No key of {stored.path} matches the model, so nothing was loaded.", stacklevel=2)

    loaded = {name for name, candidates in found.items() if candidates}
    extra = {name: value for name, value in extra.items() if name in layout.extra}
    fills = [(found[piece.name][0], piece) for piece in pieces]
    restore = Restore(stored.identity, fills, lambda: layout.after_load(loaded, extra), stored.elements)
    return restore, IncompatibleKeys(absent, unused)


def _value_problems(
    pieces: list[Piece], found: dict[str, list[StoredTensor]], names: dict[str, list[str]], strict: bool
) -> list[str]:
    """Loads that would succeed only by dropping information."""
    problems = []
    for piece in pieces:
        first, *others = dict.fromkeys(found[piece.name])
        if not torch.can_cast(first.dtype, piece.view.dtype) and piece.view.dtype != torch.bool:
            problems.append(f"'{piece.name}' is {first.dtype} in the checkpoint and {piece.view.dtype} in the model")
        elif strict and not all(_same_values(first, other, piece) for other in others):
            problems.append(f"{listing(names[piece.name])} are tied in the model but differ in the checkpoint")
    return problems


def _same_values(first: StoredTensor, second: StoredTensor, piece: Piece) -> bool:
    size = piece.box.numel
    return all(
        torch.allclose(read_box(first, box), read_box(second, box).to(first.dtype), rtol=0, atol=0, equal_nan=True)
        for start in range(0, size, WINDOW)
        for box in range_boxes(piece.box, start, min(size, start + WINDOW))
    )
