"""A transformers model's weights as its own `save_pretrained` stores them, which may differ from those in memory."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.handlers import huggingface
from booster.checkpoint_io.handlers.derivation import Derivation, Tensors, trace
from booster.checkpoint_io.handlers.model import check_range
from booster.checkpoint_io.handlers.scratch import release
from booster.checkpoint_io.handlers.spread_tensors import SpreadTensors
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.save.request import TensorSet
from booster.checkpoint_io.storage.remote import Location


def to_pretrained(
    model: Any, tensors: SpreadTensors, tied_copies: set[str]
) -> tuple[list[Piece], dict[str, str], Derivation]:
    """Returns this rank's pieces to store, the tied names that are left out, and how the pieces were derived.

    Every rank must call it. Of tied names, only those in `tied_copies` may be left out.
    """
    ignored = huggingface.never_saved(model)
    saved = {name: meta for name, meta in tensors.meta.items() if name not in ignored}
    aliases = _ties_to_leave_out(saved, tied_copies)
    kept = {name: meta for name, meta in saved.items() if name not in aliases}
    derivation = trace(partial(huggingface.to_file_layout, model, tensors.meta), kept)
    # Booster's own readers know a tied name from the index, which can point only to a tensor that is stored as it was.
    aliases = {alias: original for alias, original in aliases.items() if original in derivation.slices}
    return tensors.derive(derivation), aliases, derivation


def _ties_to_leave_out(tensors: Tensors, tied_copies: Collection[str]) -> dict[str, str]:
    """The tied names that need not be stored, each with a name of the same tensor that is."""
    names: dict[torch.Tensor, list[str]] = defaultdict(list)
    for name in sorted(tensors):
        names[tensors[name]].append(name)
    aliases = {}
    for tied in names.values():
        kept = [name for name in tied if name not in tied_copies] or tied[-1:]
        aliases |= {name: kept[0] for name in tied if name not in kept}
    return aliases


def cast_set(tensors: TensorSet, dtype: torch.dtype | None) -> TensorSet:
    """The same set, stored as `dtype`. Raises if a value does not fit that type."""
    if dtype is None:
        return tensors
    for piece in tensors.pieces:
        check_range([piece], dtype)
        release(piece)
    return replace(tensors, float_dtype=dtype)


def refuse_adapter_folder(folder: Location) -> None:
    if (folder / "adapter_config.json").is_file():
        raise CheckpointError(
            f"{folder} holds an adapter, which from_pretrained would add to the export. Choose another folder."
        )
