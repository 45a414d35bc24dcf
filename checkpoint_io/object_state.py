"""The state of any other object: JSON, with its tensors in a set of their own.

An object that all ranks share is one document. Each rank's own state is JSON as well, but stored as a uint8 tensor
named after the rank, so that ranks write and read only their own.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from booster.checkpoint_io.documents import checksum, compact, parse_object, parsing, seal
from booster.checkpoint_io.draft import Draft, TensorSet
from booster.checkpoint_io.encoding import decode, encode
from booster.checkpoint_io.errors import CheckpointError, mismatched
from booster.checkpoint_io.layout import is_first_rank
from booster.checkpoint_io.load import Fill, Restore, read_box
from booster.checkpoint_io.naming import Naming, Target
from booster.checkpoint_io.parts import TENSORS_SUFFIX, Part
from booster.checkpoint_io.pieces import Piece, tensor_pieces
from booster.checkpoint_io.stateful import Stateful
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.stored import Stored

_COMPARED_BYTES = 1 << 14
"""Tensors up to this size are compared between ranks, to warn of state that should have been marked per rank."""


def state_target(folder: Location) -> Target:
    return Target.sharded(folder, Naming("state"))


def tensors_target(document: Location) -> Target:
    return state_target(document.with_name(document.name + TENSORS_SUFFIX))


def _split(state: Any, label: str, prefix: str) -> tuple[Any, dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}

    def sink(tensor: torch.Tensor, where: str) -> str:
        tensors[name := prefix + where.removeprefix(label)] = tensor
        return name

    return encode(state, label, sink), tensors


def add_shared(draft: Draft, part: Part, path: Location) -> bool:
    """Returns whether the object has tensors."""
    data, tensors = _split(part.value.state_dict(), f"{part.label}.state_dict()", "state")
    draft.documents[path] = seal({"kind": "object", "state": data})
    if not isinstance(part.value, DataLoader):
        small = [t for t in tensors.values() if not isinstance(t, DTensor) and t.nbytes <= _COMPARED_BYTES]
        draft.fingerprints[part.label] = checksum(compact([data, encode(small[:64], part.label)]).encode())
    if tensors:
        pieces = [
            piece
            for name, tensor in tensors.items()
            for piece in tensor_pieces(name, tensor, authoritative=is_first_rank() or isinstance(tensor, DTensor))
        ]
        draft.sets.append(TensorSet(tensors_target(path), pieces))
    return bool(tensors)


def add_per_rank(draft: Draft, state: Any, label: str, folder: Location, rank: int) -> None:
    data, tensors = _split(state, label, f"rank{rank}")
    if any(isinstance(tensor, DTensor) for tensor in tensors.values()):
        raise CheckpointError(f"{label} holds DTensors, which all ranks share. Take it out of PerRank.")
    text = compact({"state": data}).encode()
    text = text.ljust(1 << len(text).bit_length())  # a steady size lets background saves reuse their plan
    pieces: list[Piece] = tensor_pieces(f"rank{rank}.json", torch.frombuffer(bytearray(text), dtype=torch.uint8))
    pieces += [piece for name, tensor in tensors.items() for piece in tensor_pieces(name, tensor)]
    draft.sets.append(TensorSet(state_target(folder), pieces))


def read_rank(stored: Stored, rank: int) -> Any:
    """One rank's encoded state."""
    with parsing(stored.path):
        return parse_object(read_box(stored.tensors[f"rank{rank}.json"]).numpy().tobytes(), stored.path)["state"]


def restore_object(part: Part, path: Location, data: Any, stored: Stored | None, prefix: str) -> Restore:
    """Tensors are read into new memory, placed like those that the object has now."""
    present: dict[str, torch.Tensor] = {}
    if stored is not None:
        with suppress(Exception):  # an object that has not been used yet may have no state to give
            present = _split(part.value.state_dict(), "", prefix)[1]
    fills: list[Fill] = []

    def source(name: str) -> torch.Tensor:
        tensor, like = (stored.tensors if stored else {})[name], present.get(name)
        if like is not None and like.shape == tensor.shape:
            value = torch.empty_like(like, dtype=tensor.dtype, requires_grad=False)
        else:
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu" if like is None else like.device)
        fills.extend((tensor, piece) for piece in tensor_pieces(name, value))
        return value

    with parsing(path):
        state = decode(data, source)
    if isinstance(part.value, Stateful) and (problem := part.value.misfit(state)):
        raise mismatched(path, part.label, [problem], "Build it as it was when saved, or leave it out of state.")
    load: Callable[[Any], object] = part.value.load_state_dict
    return Restore(part.name, fills, lambda: load(state), stored.elements if stored else 0)
