"""BatchNorm over the batches of all ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from booster.plugins import distributed
from booster.plugins.groups import ParallelGroup
from booster.plugins.torch_internals import BatchNormBase

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        total, ctx.group = tensor.clone(memory_format=torch.contiguous_format), group
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _sum_over_ranks(grad, ctx.group), None


_sum_over_ranks: Callable[[torch.Tensor, dist.ProcessGroup | None], torch.Tensor] = _SumOverRanks.apply


class HostSyncBatchNorm(BatchNormBase):
    """`nn.SyncBatchNorm` for the CPU, where torch has no kernel for it."""

    process_group: dist.ProcessGroup | None

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"BatchNorm expects at least 2 dimensions, not {input.ndim}.")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return super().forward(input)
        self._check_input_dim(input)
        dims, shape = [0, *range(2, input.ndim)], (1, -1) + (1,) * (input.ndim - 2)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        own = torch.cat([values.sum(dims), values.new_tensor([input.numel() / input.shape[1]])])
        sums = _sum_over_ranks(own, self.process_group)
        count = sums[-1].detach()
        mean = sums[:-1] / count
        centred = values - mean.view(shape)
        variance = _sum_over_ranks(centred.square().sum(dims), self.process_group) / count
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            with torch.no_grad():
                self.num_batches_tracked += 1
                rate = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
                self.running_mean.lerp_(mean.to(self.running_mean.dtype), rate)
                self.running_var.lerp_((variance * count / (count - 1)).to(self.running_var.dtype), rate)
        output = centred * torch.rsqrt(variance + self.eps).view(shape)
        if self.weight is not None:
            output = output * self.weight.view(shape)
        if self.bias is not None:
            output = output + self.bias.view(shape)
        result: torch.Tensor = output.to(input.dtype)
        return result


def synchronise_batchnorm(root: nn.Module, device: torch.device, peers: ParallelGroup) -> None:
    """Convert in place, so that parameters, hooks and `state_dict` keys stay as they are."""
    layers = {name: module for name, module in root.named_modules() if isinstance(module, BatchNormBase)}
    for name, layer in layers.items():
        if type(layer) not in (*_PLAIN, HostSyncBatchNorm):
            raise ValueError(
                f"sync_batchnorm cannot convert '{name}': a {type(layer).__name__} may do more than BatchNorm. Convert "
                "the model with its own library's function, and leave the option out."
            )
    group = peers.group
    if layers and group is None and device.type == "cpu":  # On the default group, they would interleave with DDP's.
        group = distributed.once_per_job("batchnorm", dist.new_group)
    for layer in layers.values():
        layer.__class__ = HostSyncBatchNorm if device.type == "cpu" else nn.SyncBatchNorm
        vars(layer)["process_group"] = vars(layer).get("process_group") or group
