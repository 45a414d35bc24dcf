"""Which part of each tensor this rank holds, and with whom it shares that part."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import nn

from booster.checkpoint_io.core.geometry import Shape
from booster.checkpoint_io.layouts.pieces import Piece
from booster.plugins.groups import ParallelGroup


class DimRanges(NamedTuple):
    """The local tensor is these (start, length) ranges along a dimension of the whole one, end to end."""

    dim: int
    ranges: tuple[tuple[int, int], ...]

    @classmethod
    def chunk(cls, dim: int, size: int, peers: ParallelGroup, packed: int = 1) -> "DimRanges":
        """This rank's part, as `torch.chunk` divides, of each of the `packed` tensors that lie along the dimension."""
        each = size // packed
        share = -(-each // peers.size)
        start = min(share * peers.rank, each)
        return cls(dim, tuple((number * each + start, min(share, each - start)) for number in range(packed)))

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        return torch.cat([whole.narrow(self.dim, *each) for each in self.ranges], self.dim)


@dataclass
class ShardSpec:
    shape: Shape
    """The shape of the whole tensor."""
    data: ParallelGroup | None
    """The ranks that hold the same part and see other data. None if the model itself keeps it different on each."""
    held: bool = True
    cut: DimRanges | None = None
    tensor_replicas: bool = True
    """Whether tensor peers hold the same part."""
    stages: ParallelGroup | None = None
    """The counterparts in other stages that hold it too."""
    factor: float = 1.0
    """Gradients are multiplied by this as they arrive, and then averaged over all who hold the part. Unlike a sum,
    an average can be taken again after more has accumulated."""

    def place(self, local: Piece) -> list[Piece]:
        """A piece of the local tensor as pieces of the whole one."""
        if self.cut is None:
            return [local]
        (dim, ranges), position, pieces = self.cut, 0, []
        view, offset = (local.view, local.offset) if local.offset else (local.view.view(1), (0,))
        for start, length in ranges:
            low, high = max(position, offset[dim]), min(position + length, offset[dim] + view.shape[dim])
            if low < high:
                at = (*offset[:dim], start + low - position, *offset[dim + 1 :])
                part = view.narrow(dim, low - offset[dim], high - low)
                pieces.append(replace(local, global_shape=self.shape, offset=at, view=part))
            position += length
        return pieces


@dataclass
class ShardSpecs:
    """By name, since parameters and buffers are replaced on their way to the device. Tied names share a spec."""

    by_name: dict[str, ShardSpec] = field(default_factory=dict)
    _by_tensor: dict[torch.Tensor, ShardSpec] = field(default_factory=dict)

    @classmethod
    def whole(cls, root: nn.Module, data: ParallelGroup) -> "ShardSpecs":
        specs = cls()
        for name, tensor in named_tensors(root):
            specs.by_name[name] = specs._by_tensor.setdefault(tensor, ShardSpec(tuple(tensor.shape), data))
        return specs

    def __getitem__(self, tensor: torch.Tensor) -> ShardSpec:
        return self._by_tensor[tensor]

    def is_split(self) -> bool:
        return any(spec.cut or not spec.held for spec in self.by_name.values())

    def follow(self, root: nn.Module) -> None:
        """Look the tensors up anew."""
        self._by_tensor = {tensor: self.by_name[name] for name, tensor in named_tensors(root)}

    def shrink(self, root: nn.Module, device: torch.device) -> None:
        """Leave each tensor with only this rank's part. The objects stay, and with them ties and optimizers."""
        self.follow(root)
        for tensor, spec in self._by_tensor.items():
            if not spec.held and isinstance(tensor, nn.Parameter):
                _refill(tensor, torch.empty(0, dtype=tensor.dtype, device=device))
            elif spec.cut is not None and spec.data is not None:
                _refill(tensor, spec.cut.take(tensor.detach()))


def _refill(tensor: torch.Tensor, values: torch.Tensor) -> None:
    tensor.grad = None
    if tensor.is_meta == values.is_meta:
        tensor.data = values
    else:
        real = nn.Parameter(values, tensor.requires_grad)
        vars(real).update(vars(tensor))
        torch.utils.swap_tensors(tensor, real)


def named_tensors(root: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
