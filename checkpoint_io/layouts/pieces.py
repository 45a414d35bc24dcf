"""Pieces: how a plugin tells the engine which part of which tensor a rank holds."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from booster.checkpoint_io.core.geometry import Box, Cut, Shape, chunk_box, range_boxes, strided_boxes
from booster.checkpoint_io.core.torch_internals import is_dtensor, is_sharded_tensor, local_tensor, split_factor
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.layouts.deepspeed_internals import is_partitioned
from booster.checkpoint_io.storage.mmap_file import MmapBacking

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Shard

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


@dataclass(frozen=True, eq=False)
class Piece:
    """A box of the tensor `name`, and the local memory that holds it.

    Equal boxes on several ranks are replicas, and any one of them is saved. Set `authoritative=False` on a replica that
    may have drifted (BatchNorm statistics off rank 0): it is loaded into, but never saved.
    """

    name: str
    global_shape: Shape
    offset: Shape
    view: torch.Tensor
    authoritative: bool = True
    on_disk: MmapBacking | None = None
    """Set if the view is a mapped file, so that saves and loads keep little of it in memory."""
    box: Box = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "box", Box(self.offset, tuple(self.view.shape)))

    def select(self, part: Box) -> torch.Tensor:
        """The memory of a box that lies within this piece."""
        return self.view if part.shape == self.view.shape else self.view[part.slices(self.box)]


def tensor_pieces(name: str, tensor: torch.Tensor, *, authoritative: bool = True) -> list[Piece]:
    """This rank's pieces of a plain tensor (all of it) or of a DTensor (what its placements state)."""
    if nn.parameter.is_lazy(tensor):
        raise CheckpointError(f"'{name}' belongs to a lazy module and has no shape yet. Run one forward pass first.")
    if is_sharded_tensor(tensor):
        shards = cast(Any, tensor).local_shards()
        return [
            Piece(name, tuple(tensor.shape), tuple(each.metadata.shard_offsets), each.tensor.detach())
            for each in shards
        ]
    view = local_tensor(tensor)
    if view.is_meta:
        raise CheckpointError(f"'{name}' is on the meta device and has no memory. Pass its model to boost() first.")
    if (
        view.layout != torch.strided
        or view.is_quantized
        or view.is_nested
        or type(view).__torch_dispatch__ is not _PLAIN_DISPATCH
    ):
        raise CheckpointError(
            f"'{name}' is a sparse, nested, quantized or custom tensor ({type(view).__name__}, {view.layout}, "
            f"{view.dtype}), which safetensors cannot hold. Keep it as dense tensors."
        )
    if is_partitioned(tensor):
        raise CheckpointError(f"'{name}' is partitioned by DeepSpeed's ZeRO-3. Pass its engine or its module instead.")
    shape, view = tuple(tensor.shape), view.detach() if view.requires_grad else view
    if not is_dtensor(tensor) or not all(shape):
        return [Piece(name, shape, (0,) * len(shape), view, authoritative)]
    if tensor.device_mesh.get_coordinate() is None:
        return []
    cuts = _cuts(tensor)
    local_shape, boxes = strided_boxes(shape, cuts or ())
    if cuts is None or (local_shape != view.shape and (boxes or view.numel())):
        raise CheckpointError(
            f"'{name}' has the placements {tensor.placements} and a shard of {list(view.shape)}, which is not a "
            f"regular part of the final values of {list(shape)}. Redistribute it to Shard or Replicate."
        )
    whole = Box.whole(local_shape)
    return [
        Piece(name, shape, box.offset, view if local == whole else view[local.slices(whole)], authoritative)
        for box, local in boxes
    ]


def flat_pieces(name: str, shape: Shape, start: int, values: torch.Tensor) -> list[Piece]:
    """The pieces of a tensor whose flattened elements from `start` on are `values`."""
    if not all(shape):
        return [Piece(name, shape, (0,) * len(shape), values.view(shape))]
    boxes = range_boxes(Box.whole(shape), start, start + len(values))
    parts = values.split([box.numel for box in boxes]) if boxes else ()
    return [Piece(name, shape, box.offset, part.view(box.shape)) for box, part in zip(boxes, parts, strict=True)]


def shard_boxes(tensor: "DTensor") -> list[Box]:
    """The parts of a DTensor that this rank holds. There is one unless it is strided, as under FSDP over TP."""
    shape, cuts = tuple(tensor.shape), _cuts(tensor) or ()
    if any(cut.blocks > 1 for cut in cuts):
        return [box for box, _ in strided_boxes(shape, cuts)[1]] or [Box.whole((0,) * len(shape))]
    dims, _, counts, indices = zip(*cuts, strict=True) if cuts else ((),) * 4
    return [chunk_box(shape, dims, counts, indices)]


def _cuts(tensor: "DTensor") -> tuple[Cut, ...] | None:
    """None if a placement is neither a shard nor a replica."""
    mesh, cuts = tensor.device_mesh, []
    for placement, count, index in zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=False):
        if (blocks := split_factor(placement)) is not None:
            cuts.append(Cut(cast("Shard", placement).dim, blocks, count, index))
        elif not placement.is_replicate():
            return None
    return tuple(cuts)
