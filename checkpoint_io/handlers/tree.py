"""Saving a state tree. Each rank hands over its own, and the checkpoint holds their union."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from booster.checkpoint_io.core.torch_internals import is_dtensor, is_sharded_tensor, local_tensor
from booster.checkpoint_io.formats.checksummed_json import Content, compact_json
from booster.checkpoint_io.formats.filenames import item_target
from booster.checkpoint_io.formats.state_tree import TREE_KIND, TREE_NAME
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.handlers.objects import split_off_tensors
from booster.checkpoint_io.handlers.survey import survey
from booster.checkpoint_io.layouts.ownership import Inventory, Ownership
from booster.checkpoint_io.layouts.pieces import tensor_pieces
from booster.checkpoint_io.layouts.unboosted import comparable_parts
from booster.checkpoint_io.save.request import ContentMerger, SaveRequest, TensorSet
from booster.checkpoint_io.version import TYPED_FORMAT

_LABEL = "state_dict"
_MAPPING_TAGS = ("$dict", "$ordered", "$counter")


def add_tree(
    context: Context, request: SaveRequest, tree: Any, *, trained: Iterable[torch.Tensor] = (), union: bool = True
) -> dict[str, Content]:
    """Returns the manifest's entries. The tensors that share memory with `trained` are checked for NaN.

    Without `union`, the tree is that of rank 0, and the other ranks only contribute to its tensors.
    """
    data, tensors = split_off_tensors(tree, _LABEL, TREE_NAME)
    # A tree does not say which tensors are weights. Matrices count as such, and must be equal on all ranks. Other
    # tensors, such as the statistics of BatchNorm, may differ, and those of the lowest rank count.
    matrices = {
        name: each
        for name, each in tensors.items()
        if not is_sharded_tensor(each) and each.is_floating_point() and each.ndim > 1
    }
    ownership = Ownership()
    if context.comm.size > 1:
        inventory = Inventory(list(tensors), comparable_parts(matrices, context.comm.size), trained=False)
        ownership = survey(context.comm, {_LABEL: inventory}, compare_values=True, tolerant=True)[_LABEL]
    replicas = () if ownership.in_conflict else matrices
    pieces = [
        piece
        for name, each in tensors.items()
        for piece in tensor_pieces(
            name, each, authoritative=is_dtensor(each) or name in replicas or ownership.is_first(name)
        )
    ]
    target = item_target(context.path / TREE_NAME, "state")
    memory = {local_tensor(each).data_ptr() for each in trained}
    trainable = {
        name
        for name, each in tensors.items()
        if memory and not is_sharded_tensor(each) and local_tensor(each).data_ptr() in memory
    }
    merger = _TreeMerger() if union else ContentMerger()
    request.sets.append(TensorSet(target, pieces, {"tree": data}, merger, trainable=trainable))
    request.manifest["format"] = TYPED_FORMAT
    return {TREE_NAME: {"kind": TREE_KIND, "class": None}}


class _TreeMerger(ContentMerger):
    def dedup_key(self, content: Content) -> object:
        return content

    def merge(self, contents: list[Content]) -> Content:
        differing: list[str] = []
        tree = _union([content["tree"] for content in contents], _LABEL, differing)
        if differing:
            warnings.warn(
                f"{differing[0]} differs between ranks, and only that of the lowest rank is saved. To keep each "
                "rank's, put the rank into its key.",
                stacklevel=1,
            )
        return {"tree": tree}


def _union(nodes: list[Any], where: str, differing: list[str]) -> Any:
    """Join the ranks' encoded values for one place in the tree. `differing` gets the places where they conflict."""
    first = nodes[0]
    if all(node == first for node in nodes):
        return first
    if all(_pairs(node) is not None for node in nodes):
        members: dict[str, tuple[Any, list[Any]]] = {}
        for key, value in (pair for node in nodes for pair in _pairs(node) or ()):
            members.setdefault(compact_json(key), (key, []))[1].append(value)
        pairs = [[key, _union(values, f"{where}[{key!r}]", differing)] for key, values in members.values()]
        return {next((tag for tag in _MAPPING_TAGS if tag in first), "$dict"): pairs}
    are_lists = all(isinstance(node, list) for node in nodes)
    if are_lists and where.endswith("['params']") and all(isinstance(name, str) for node in nodes for name in node):
        return list(dict.fromkeys(name for node in nodes for name in node))  # Each stage of a pipeline lists its own.
    if are_lists and all(len(node) == len(first) for node in nodes) and all(isinstance(each, dict) for each in first):
        columns = enumerate(zip(*nodes, strict=True))
        return [_union(list(column), f"{where}[{number}]", differing) for number, column in columns]
    differing.append(where)
    return first


def _pairs(node: Any) -> list[Any] | None:
    """The keys and values of an encoded mapping, or None for any other value."""
    if not isinstance(node, dict):
        return None
    if not any(key.startswith("$") for key in node):
        return list(node.items())
    return next((node[tag] for tag in _MAPPING_TAGS if tag in node), None)
