"""A transformers model's weights as its own `save_pretrained` stores them, which may differ from those in memory."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.filenames import FileNames, SaveTarget
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.formats.stored import StoredTensor
from booster.checkpoint_io.handlers import huggingface
from booster.checkpoint_io.handlers.derivation import Derivation, Tensors, trace
from booster.checkpoint_io.handlers.model import check_range
from booster.checkpoint_io.handlers.scratch import release
from booster.checkpoint_io.handlers.spread_tensors import SpreadTensors
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.save.request import TensorSet
from booster.checkpoint_io.storage.remote import Location


class PretrainedWeights(NamedTuple):
    pieces: list[Piece]
    """This rank's pieces of the tensors to store."""
    aliases: dict[str, str]
    """The tied names that are left out."""
    derivation: Derivation


def to_pretrained(model: Any, tensors: SpreadTensors, tied_copies: set[str]) -> PretrainedWeights:
    """Every rank must call it. Of tied names, only those in `tied_copies` may be left out."""
    ignored = huggingface.never_saved(model)
    saved = {name: meta for name, meta in tensors.meta.items() if name not in ignored}
    aliases = _ties_to_leave_out(saved, tied_copies)
    kept = {name: meta for name, meta in saved.items() if name not in aliases}
    derivation = trace(partial(huggingface.to_file_layout, model, tensors.meta), kept)
    # Booster's own readers know a tied name from the index, which can point only to a tensor that is stored as it was.
    unrenamed = {name for name, each in derivation.slices.items() if each.source == name}
    aliases = {alias: original for alias, original in aliases.items() if original in unrenamed}
    return PretrainedWeights(tensors.derive(derivation), aliases, derivation)


def _ties_to_leave_out(tensors: Tensors, tied_copies: Collection[str]) -> dict[str, str]:
    """The tied names that need not be stored, each with a name of the same tensor that is."""
    names: dict[torch.Tensor, list[str]] = defaultdict(list)
    for name in sorted(tensors):
        names[tensors[name]].append(name)
    aliases: dict[str, str] = {}
    for tied in names.values():
        kept = [name for name in tied if name not in tied_copies] or tied[-1:]
        aliases |= {name: kept[0] for name in tied if name not in kept}
    return aliases


def export_target(
    folder: Location, tensors: Mapping[str, torch.Tensor | StoredTensor], dtype: torch.dtype | None, shard_bytes: int
) -> SaveTarget:
    """As in transformers, weights that fit one file get no index. Some tools look only for that file."""
    size = sum(
        prod(tensor.shape) * (dtype if dtype and tensor.dtype.is_floating_point else tensor.dtype).itemsize
        for tensor in set(tensors.values())
    )
    names = FileNames("model")
    if size > shard_bytes:
        return SaveTarget.sharded(folder, names, shard_bytes)
    return SaveTarget(folder / names.entry(sharded=False, torch_format=False), names.kind, names, None)


def cast_set(tensors: TensorSet, dtype: torch.dtype | None, uncast: Collection[str] = ()) -> TensorSet:
    """The same set, stored as `dtype` but for the names in `uncast`. Raises if a value does not fit that type."""
    if dtype is None:
        return tensors
    for piece in tensors.pieces:
        if piece.name not in uncast:
            check_range([piece], dtype)
            release(piece)
    return replace(tensors, float_dtype=dtype, uncast=uncast)


def check_export_folder(folder: Location) -> None:
    index = folder / FileNames("model").entry(sharded=True, torch_format=False)
    for root in (folder, folder.parent, folder.parent.parent) if index.is_file() else ():
        if Manifest.exists(root) and index in Manifest.read(root).documents:
            raise CheckpointError(f"The export would replace weights of the checkpoint {root}. Choose another folder.")
    if (folder / "adapter_config.json").is_file():
        raise CheckpointError(
            f"{folder} holds an adapter, which from_pretrained would add to the export. Choose another folder."
        )
