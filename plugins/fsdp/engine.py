"""A model under FSDP2, with guards where FSDP2 alone would train differently from one process, or hang."""

import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from booster.checkpoint_io.torch_internals import (
    is_view,
    local_tensor,
    map_tensors,
    own_parameters,
    uncompiled,
)
from booster.plugins import half_weights, meta, world
from booster.plugins.engine import Engine, Setting


class FSDPEngine(Engine):
    def __init__(
        self,
        module: nn.Module,
        setting: Setting,
        blocks: dict[str, nn.Module],
        *,
        reshard_after_forward: bool,
        check_control_flow: bool,
        share_buffers: bool,
        host_share: float = 0.0,
        pin_memory: bool = False,
    ) -> None:
        """`host_share` of the parameters, by whole blocks, have their shards and gradients in host memory."""
        self._host_share, self._pin_memory = host_share, pin_memory and setting.device.type != "cpu"
        self._blocks, self._reshard_after_forward = blocks, reshard_after_forward
        self._units: list[Any] = [*blocks.values(), uncompiled(module)]
        self._replacements = WeakIdKeyDictionary()  # weak, so that the unsharded parameters are freed
        self._used: set[torch.Tensor] = set()
        """The parameters that have had a gradient on this rank since their optimizer last stepped."""
        self._watched: set[torch.Tensor] = set()
        self._gathered: set[torch.Tensor] = set()
        self._checking = False
        super().__init__(module, setting, share_buffers=share_buffers)
        self.reduced = {parameter for parameter in self.parameters if isinstance(parameter, DTensor)}
        self._check_control_flow = check_control_flow and bool(blocks) and world.size() > 1
        self._add_hooks()

    def place(self) -> None:
        module, device, dtype = self.module, self.setting.device, self.setting.dtype
        before = dict(module.named_parameters())
        scalars = [parameter for parameter in before.values() if not parameter.ndim]  # FSDP cannot shard those
        meta.materialise_in_place(scalars, device)
        for parameter in before.values():
            parameter.data = parameter.data.contiguous() if parameter.ndim else parameter.data.to(device)
        mixed = dtype != torch.float32
        # Gathering in half precision halves the traffic. With autocast alone, autograd would keep a half-precision
        # copy of every block's weights until the backward pass.
        policy = MixedPrecisionPolicy(
            dtype if mixed else None, torch.float32 if mixed else None, cast_forward_inputs=False
        )
        mesh = init_device_mesh(device.type, (world.size(),))
        left = self._host_share * sum(parameter.numel() for parameter in before.values())
        for unit in self._units:
            size = sum(parameter.numel() for parameter in unit.parameters() if not isinstance(parameter, DTensor))
            on_host = left > size / 2
            left -= size * on_host
            # The root's parameters are the first that the backward pass needs, so they stay.
            reshard = self._reshard_after_forward and unit is not self._units[-1]
            fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=reshard,
                mp_policy=policy,
                offload_policy=CPUOffloadPolicy(self._pin_memory) if on_host else OffloadPolicy(),
                ignored_params=set(scalars),
            )
            meta.materialise_shards(unit, torch.device("cpu") if on_host else device)
        if hasattr(self._units[-1], "generate"):  # it may call an encoder without passing through `forward`
            register_fsdp_forward_method(self._units[-1], "generate")
        if hasattr(self._units[-1], "set_reduce_scatter_unused_params"):
            self._units[-1].set_reduce_scatter_unused_params(True)
        for name, parameter in module.named_parameters():
            if parameter is not before[name]:
                self._replacements[before[name]] = parameter

    def _add_hooks(self) -> None:
        claimed: set[nn.Module] = set()
        for number, unit in enumerate(self._units):
            members = [member for member in unit.modules() if member not in claimed]
            claimed.update(members)
            slots = [
                (own_parameters(member), name, parameter)
                for member in members
                for name, parameter in member.named_parameters(recurse=False)
                if parameter in self.reduced
            ]
            unit.register_forward_pre_hook(partial(self._watch_gradients, slots))
            unit.register_forward_hook(_copy_views, prepend=True)
            if self._check_control_flow and number < len(self._blocks):
                unit.register_forward_pre_hook(partial(self._enter_block, number), prepend=True)
        if self.setting.dtype != torch.float32:
            half_weights.keep_norm_types(half_weights.norm_types(self.module))

    def no_sync(self) -> AbstractContextManager[None]:
        # FSDP can defer, but then holds whole gradients on every rank, where `zero_grad` does not reach them.
        warnings.warn(
            "no_sync has no effect under zero2 and zero3: gradients accumulate in their shards, with the same result.",
            stacklevel=1,
        )
        return super().no_sync()

    def forward(self, args: Any, kwargs: Any) -> Any:
        return self._run(partial(super().forward, args, kwargs), for_backward=torch.is_grad_enabled())

    def generate(self, args: Any, kwargs: Any) -> Any:
        return self._run(partial(super().generate, args, kwargs), for_backward=False)

    def _run(self, compute: Callable[[], Any], *, for_backward: bool) -> Any:
        self._reshard()  # what a pass without backward left gathered may be out of date
        self._checking = self._check_control_flow
        try:
            # Gathered parameters outlive the pass, so they must not be inference tensors.
            with torch.inference_mode(False), torch.set_grad_enabled(for_backward):
                outputs = compute()
            self._enter_block(len(self._blocks))
        finally:
            self._checking = False
        if not for_backward:
            self._reshard()
        return outputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter_block(self, number: int, *_: object) -> None:
        if not self._checking:  # as when activation checkpointing runs a block again
            return
        last, negated_first = world.highest([number, -number])
        if last != -negated_first:
            places = [*(f"'{name}'" for name in self._blocks), "the end of the forward pass"]
            raise RuntimeError(
                f"Ranks take different paths through the model: one is at {places[-negated_first]} and another at "
                f"{places[last]}. All ranks must run the same blocks, which they gather together. Name the classes "
                "that enclose the choice in block_classes ([] for none), or use the plugin 'zero1' or 'ddp'."
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _watch_gradients(self, slots: list[tuple[dict[str, Any], str, nn.Parameter]], *_: object) -> None:
        """Runs when the module's table holds the gathered parameters, which FSDP keeps from pass to pass."""
        for table, name, shard in slots:
            gathered = table[name]
            if shard not in self._gathered:
                self._gathered.add(shard)
                self._replacements[gathered] = shard
            if gathered.requires_grad != shard.requires_grad:
                gathered.requires_grad_(shard.requires_grad)
            if shard.requires_grad and shard not in self._watched:
                self._watched.add(shard)
                handle = gathered.register_post_accumulate_grad_hook(partial(_note, self._used, shard))
                weakref.finalize(self, handle.remove)

    def _reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def current(self, parameter: torch.Tensor) -> torch.Tensor:
        replacement: torch.Tensor = self._replacements.get(parameter, parameter)
        return replacement

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        """FSDP gives zeros to parameters that no rank used. In one process they get no gradient and no decay."""
        self._reshard()  # a gathered copy would outlive the update
        candidates = [p for p in parameters if p in self._watched]
        used = world.highest(
            [p in self._used or (p.grad is not None and bool(local_tensor(p.grad).any())) for p in candidates]
        )
        for parameter, anywhere in zip(candidates, used, strict=True):
            if anywhere:
                self._used.add(parameter)
            else:
                parameter.grad = None

    def after_step(self, parameters: list[torch.Tensor]) -> None:
        self._used.difference_update(parameters)
        super().after_step(parameters)

    def after_zero_grad(self, parameters: list[torch.Tensor]) -> None:
        self._used.difference_update(parameters)
        self._used.update(parameter for parameter in parameters if parameter.grad is not None)

    def copy_module(self, memo: dict[int, Any]) -> nn.Module:
        raise TypeError("A sharded model cannot be copied. Copy it before boost(), and boost the copy as well.")


def _note(used: set[torch.Tensor], shard: torch.Tensor, _: torch.Tensor) -> None:
    used.add(shard)


def _copy_views(module: nn.Module, args: object, outputs: Any) -> Any:
    """An in-place operation on a view would drop the hook by which FSDP gathers the block for its backward pass."""
    return map_tensors(lambda tensor: tensor.clone() if tensor.requires_grad and is_view(tensor) else tensor, outputs)
