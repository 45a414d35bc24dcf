"""Any other object with a `state_dict`: its state is stored as JSON, with its tensors in a set of their own.

An object that is the same on all ranks is one document. Each rank's own state is JSON too, but is stored as a uint8
tensor named after the rank, so that ranks write and read only their own.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader

from booster.checkpoint_io.core.sampling import sample_digests
from booster.checkpoint_io.core.torch_internals import is_dtensor
from booster.checkpoint_io.errors import CheckpointError, damaged, mismatched
from booster.checkpoint_io.formats.checksummed_json import (
    Content,
    checksum,
    compact_json,
    dump_document,
    needs_typed_format,
    parse_object,
    parsing,
    verify_document,
)
from booster.checkpoint_io.formats.contents import SavedItem
from booster.checkpoint_io.formats.filenames import RANKS_SUFFIX, TENSORS_SUFFIX, item_target
from booster.checkpoint_io.formats.json_codec import decode, encode
from booster.checkpoint_io.formats.stored import Fill, StoredTensorSet, read_box
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.base import Handler, StateItem
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.layouts.layout import memory_id
from booster.checkpoint_io.layouts.pieces import Piece, tensor_pieces
from booster.checkpoint_io.layouts.stateful import ValidatedStateful
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.save.request import SaveRequest, TensorSet
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.version import TYPED_FORMAT

_COMPARED_ELEMENTS = 1 << 22
"""This much of an object's tensors is compared between ranks, to warn of state that should be marked per rank."""


class ObjectHandler(Handler):
    kind = "object"

    def accepts(self, value: object) -> bool:
        return True

    def save(self, context: Context, request: SaveRequest, item: StateItem) -> Content:
        data, tensors = split_off_tensors(item.value.state_dict(), f"{item.label}.state_dict()", "state")
        request.documents[context.path / item.name] = dump_document({"kind": self.kind, "state": data})
        if tensors:
            pieces = [
                piece
                for name, tensor in tensors.items()
                for piece in tensor_pieces(
                    name, tensor, authoritative=context.comm.is_coordinator or is_dtensor(tensor)
                )
            ]
            target = item_target(context.path / (item.name + TENSORS_SUFFIX), "state")
            request.sets.append(TensorSet(target, pieces, trainable=trainable_names(tensors)))
        if context.comm.size > 1 and not isinstance(item.value, DataLoader):
            digests = sample_digests([each for each in tensors.values() if not is_dtensor(each)], _COMPARED_ELEMENTS)
            request.replica_hashes[item.label] = checksum(b"".join([compact_json(data).encode(), *digests]))
        return self.manifest_entry(type(item.value), tensors=bool(tensors))

    def open(self, reader: RunReader, name: str) -> SavedItem:
        data, stored = self._read(reader, name)
        tensors: dict[str, Any] = stored.tensors if stored else {}
        with parsing(reader.root / name):
            return SavedItem(self.kind, stored, decode(data, tensors.__getitem__))

    def load(self, context: Context, reader: RunReader, item: StateItem, *, strict: bool) -> LoadRequest:
        data, stored = self._read(reader, item.name)
        return _prepare_load(item, reader.root / item.name, data, stored, "state")

    def _read(self, reader: RunReader, name: str) -> tuple[Any, StoredTensorSet | None]:
        """The encoded state, and its tensors if it has any."""
        path = reader.root / name
        body = verify_document(reader.manifest.read_json(path), path)
        if body is None or "state" not in body:
            raise damaged(path, "it holds no state")
        target = item_target(reader.root / (name + TENSORS_SUFFIX), "state")
        return body["state"], reader.open_tensors(target) if reader.items[name].has_tensors else None


class PerRankHandler(Handler):
    kind = "per_rank"

    def accepts(self, value: object) -> bool:
        # A DataLoader with a state, such as torchdata's, has its own position on each rank.
        return value.per_rank if isinstance(value, ValidatedStateful) else isinstance(value, DataLoader)

    def save(self, context: Context, request: SaveRequest, item: StateItem) -> Content:
        folder = context.path / (item.name + RANKS_SUFFIX)
        add_rank_state(request, item.value.state_dict(), f"{item.label}.state_dict()", folder, context.comm.rank)
        return self.manifest_entry(type(item.value))

    def open(self, reader: RunReader, name: str) -> SavedItem:
        return SavedItem(self.kind, reader.open_tensors(item_target(reader.root / (name + RANKS_SUFFIX), "state")))

    def load(self, context: Context, reader: RunReader, item: StateItem, *, strict: bool) -> LoadRequest:
        stored, rank = self.open(reader, item.name).tensor_set, context.comm.rank
        return _prepare_load(item, stored.path, read_rank_state(stored, rank), stored, f"rank{rank}")


def split_off_tensors(state: Any, label: str, prefix: str) -> tuple[Any, dict[str, torch.Tensor]]:
    """The state as JSON data that refers to its tensors by name, and those tensors."""
    tensors: dict[str, torch.Tensor] = {}
    names: dict[object, str] = {}

    def sink(tensor: torch.Tensor, where: str) -> str:
        """A tensor that occurs twice is stored once, and comes back as one."""
        if (memory := memory_id(tensor)) not in names:
            name = prefix + where.removeprefix(label)
            names[memory] = name if name not in tensors else f"{name}#{len(tensors)}"
            tensors[names[memory]] = tensor
        return names[memory]

    return encode(state, label, sink, arrays_too=True), tensors


def trainable_names(tensors: dict[str, torch.Tensor]) -> set[str]:
    return {name for name, tensor in tensors.items() if tensor.requires_grad and tensor.is_leaf}


def add_rank_state(request: SaveRequest, state: Any, label: str, folder: Location, rank: int) -> None:
    data, tensors = split_off_tensors(state, label, f"rank{rank}")
    if any(is_dtensor(tensor) for tensor in tensors.values()):
        raise CheckpointError(f"{label} holds DTensors, which all ranks share. Take it out of PerRank.")
    text = compact_json({"state": data}).encode()
    if needs_typed_format(text):
        request.manifest["format"] = TYPED_FORMAT
    text = text.ljust(1 << len(text).bit_length())  # A steady size lets later saves reuse the plan.
    pieces: list[Piece] = tensor_pieces(f"rank{rank}.json", torch.frombuffer(bytearray(text), dtype=torch.uint8))
    pieces += [piece for name, tensor in tensors.items() for piece in tensor_pieces(name, tensor)]
    request.sets.append(TensorSet(item_target(folder, "state"), pieces, trainable=trainable_names(tensors)))


def read_rank_state(stored: StoredTensorSet, rank: int) -> Any:
    """One rank's encoded state."""
    with parsing(stored.path):
        return parse_object(read_box(stored.tensors[f"rank{rank}.json"]).numpy().tobytes(), stored.path)["state"]


def _prepare_load(
    item: StateItem, path: Location, data: Any, stored: StoredTensorSet | None, prefix: str
) -> LoadRequest:
    """Tensors are read into new memory, placed like those that the object has now."""
    present: dict[str, torch.Tensor] = {}
    if stored is not None:
        with suppress(Exception):  # An object that has not been used yet may fail to give its state.
            present = split_off_tensors(item.value.state_dict(), "", prefix)[1]
    fills: list[Fill] = []

    @cache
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
    if isinstance(item.value, ValidatedStateful) and (problem := item.value.check_state(state)):
        raise mismatched(path, item.label, [problem], "Build it as it was when saved, or leave it out of state.")

    def apply() -> None:
        # Some values, such as bytes, copy their tensor. So they are decoded again, now that it has been read.
        item.value.load_state_dict(decode(data, source) if fills else state)

    return LoadRequest(item.name, fills, apply, stored.nbytes if stored else 0)
