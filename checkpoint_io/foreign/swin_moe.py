"""Swin-MoE's file for each rank. A rank's experts have the same keys as every other's, and are joined here."""

import re
from dataclasses import replace
from typing import Any

from booster.checkpoint_io.core.geometry import Box
from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.foreign.nested_dict import from_tree
from booster.checkpoint_io.formats.contents import CheckpointContents, RankInfo
from booster.checkpoint_io.formats.stored import StoredTensor, read_box
from booster.checkpoint_io.formats.torch_file import TorchFile
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location

_SUFFIX = re.compile(r"\.(master|global|rank(\d+))$")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked", "step")
"""These tensors may differ between ranks without being experts. The values of rank 0 are used."""


def read(path: Location, rank_info: RankInfo) -> CheckpointContents | None:
    stem = _SUFFIX.sub("", path.name)
    if stem == path.name and path.exists():
        return None
    matches = [_SUFFIX.fullmatch(name, len(stem)) for name in fs.listdir(path.parent) if name.startswith(stem)]
    ranks = [int(match[2]) for match in matches if match and match[2]]
    if not ranks and path.suffix == ".master":
        raise damaged(path.with_name(f"{stem}.rank0"), "the file is missing")
    if path.suffix == ".global" or not ranks:  # A ".global" file has only the experts of rank 0.
        if not (whole := path.with_name(f"{stem}.global")).exists():
            return None
        file = TorchFile(whole, on_progress=rank_info.on_progress)
        return from_tree(file.tree, whole, file.identity, "Swin-MoE")
    files = [
        TorchFile(path.with_name(f"{stem}.rank{rank}"), on_progress=rank_info.on_progress)
        for rank in range(max(ranks) + 1)
    ]
    trees = [file.tree for file in files]
    if (master := path.with_name(f"{stem}.master")).exists():
        experts = {key: _joined([tree["model"][key] for tree in trees], master) for key in trees[0]["model"]}
        tree = TorchFile(master).tree
        tree = {**tree, "model": {**tree["model"], **experts}}
    else:
        parts = (key for key in ("model", "optimizer") if key in trees[0])
        tree = trees[0] | {key: _merge([each[key] for each in trees], "", files[0].path, rank_info) for key in parts}
    contents = from_tree(tree, path.with_name(stem), files[0].identity, "Swin-MoE")
    contents.provenance = {"world_size": len(files)}
    return contents


def _merge(values: list[Any], key: str, path: Location, rank_info: RankInfo) -> Any:
    """The files do not mark experts. A tensor that differs between ranks is one, and an equal one may be."""
    first = values[0]
    if isinstance(first, dict):
        return {name: _merge([value[name] for value in values], str(name), path, rank_info) for name in first}
    if not isinstance(first, StoredTensor) or key.endswith(_STATISTICS) or not first.shape:
        return first
    rank_info.on_progress()
    joined, ours = _joined(values, path), read_box(first)
    same = all(other.shape == first.shape and read_box(other).equal(ours) for other in values[1:])
    return replace(first, alternative=joined) if same else joined


def _joined(tensors: list[StoredTensor], path: Location) -> StoredTensor:
    pieces, rows = [], 0
    for tensor in tensors:
        if tensor.shape[1:] != tensors[0].shape[1:] or not tensor.shape:
            raise damaged(path, f"its ranks' experts have the shapes {tensors[0].shape} and {tensor.shape}")
        for piece in tensor.pieces:
            offset = (piece.box.offset[0] + rows, *piece.box.offset[1:])
            pieces.append(piece._replace(box=Box(offset, piece.box.shape)))
        rows += tensor.shape[0]
    return StoredTensor(tensors[0].dtype, (rows, *tensors[0].shape[1:]), pieces)
