"""FSDP2, with guards where it alone would train differently from one process, or hang."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from booster.checkpoint_io.core.torch_internals import disable_dynamo, local_tensor
from booster.plugins import checks, half_weights, master_weights, meta_init
from booster.plugins.engine import ComputeConfig
from booster.plugins.fsdp import internals, pinned
from booster.plugins.fsdp.exits import Exits, Slot
from booster.plugins.fsdp.replaced import hand_over, run_gradient_hooks
from booster.plugins.fsdp.side_calls import SideCalls
from booster.plugins.groups import ParallelGroup
from booster.plugins.model_changes import EditWatch, changed_after_boost
from booster.plugins.torch_internals import count_forward_hooks, current_backward_id, gradient_hooks, own_parameters

_WATCHED_PASSES = 3
"""In each block's first passes, its weights are compared before and after, to notice that the model edits them."""


@dataclass
class ShardingOptions:
    blocks: Mapping[str, nn.Module]
    reshard_after_forward: bool
    check_control_flow: bool
    host_share: float = 0.0
    """This share of the parameters, by whole blocks, has its shards and gradients in host memory."""
    pin_memory: bool = False
    apart: Mapping[nn.Module, ParallelGroup] = field(default_factory=dict)
    """Modules that are sharded over other ranks than the rest."""
    meshes: Mapping[ParallelGroup, DeviceMesh | None] = field(default_factory=dict)
    """For the groups of ranks that shard only within parts of the group, the mesh of replicas and shards."""
    ignored: Collection[nn.Parameter] = ()
    on_gradient: Callable[[torch.Tensor, torch.Tensor], object] | None = None
    """Called once for each trained shard, with the gathered parameter that takes its gradient."""


def warn_of_no_sync() -> None:
    # FSDP can defer, but then holds whole gradients on every rank, where `zero_grad` does not reach them.
    warnings.warn(
        "no_sync has no effect under zero2 and zero3: gradients accumulate in their shards, with the same result.",
        stacklevel=1,
    )


class Sharding:
    def __init__(self, root: nn.Module, setting: ComputeConfig, peers: ParallelGroup, options: ShardingOptions) -> None:
        self._root, self._setting, self._peers, self._options = root, setting, peers, options
        self._units: list[Any] = [*options.apart, *(b for b in options.blocks.values() if b not in options.apart), root]
        self._replacements = WeakIdKeyDictionary()  # weak, so that the unsharded parameters are freed
        self.shards: dict[torch.Tensor, ParallelGroup] = {}
        self._used: set[torch.Tensor] = set()
        """The parameters that have had a gradient on this rank since their optimizer last stepped."""
        self._watched: set[torch.Tensor] = set()
        self._gathered: set[torch.Tensor] = set()
        self._hooked: set[torch.Tensor] = set()
        self._passes: Counter[nn.Module] = Counter()
        self._edits: dict[nn.Module, EditWatch] = {}
        self._check_control_flow = options.check_control_flow and bool(options.blocks) and peers.size > 1
        self._checking = False
        self._blocks_run = checks.Routine[int](partial(_different_paths, list(options.blocks)))
        self._block_numbers = {block: number for number, block in enumerate(options.blocks.values())}
        self._unit_of: dict[torch.Tensor, nn.Module] = {}
        self._contents: dict[nn.Module, tuple[list[Slot], Exits]] = {}
        self._side_calls = SideCalls(self._outermost_call, self._before_gather, self._after_gather)
        self._method_calls: list[bool] | None = None
        """Within a method of the model: for each module that it has called, whether gradients were recorded."""
        scripts_hooks = {module: count_forward_hooks(module) for module in root.modules()}
        self._shard()
        self._add_hooks(scripts_hooks)
        self._names: dict[torch.Tensor, str] = {parameter: name for name, parameter in root.named_parameters()}
        self._memory = {shard: (shard.untyped_storage(), local_tensor(shard)) for shard in self.shards}

    def _shard(self) -> None:
        root: Any = self._root
        options, device, dtype = self._options, self._setting.device, self._setting.dtype
        for name, module in root.named_modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                raise ValueError(
                    f"'{name}' has a max_norm, and would rescale only a gathered copy of its weight. Use 'ddp'."
                )
        before = dict(root.named_parameters())
        ignored = {*options.ignored, *(p for p in before.values() if not p.ndim)}  # FSDP cannot shard scalars
        for parameter in before.values():
            parameter.data = parameter.data.contiguous()
        mixed = dtype != torch.float32
        # Gathering in half precision halves the traffic. With autocast alone, autograd would keep a half-precision
        # copy of every block's weights until the backward pass.
        policy = MixedPrecisionPolicy(
            dtype if mixed else None, torch.float32 if mixed else None, cast_forward_inputs=False
        )
        left = options.host_share * sum(parameter.numel() for parameter in before.values())
        for unit in self._units:
            own = [parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor)]
            if self._setting.widens:  # One block at a time, so that no rank holds the whole model in fp32.
                master_weights.widen(own)
            ignored |= _of_minor_types([parameter for parameter in own if parameter not in ignored])
            whole = [parameter for parameter in own if parameter in ignored]
            meta_init.materialise_in_place(whole, device)
            for parameter in whole:
                parameter.data = parameter.data.to(device)
            size = sum(parameter.numel() for parameter in own)
            on_host = left > size / 2
            unsharded = {parameter: parameter.data for parameter in own if parameter not in ignored}
            left -= size * on_host
            peers = options.apart.get(unit, self._peers)
            fully_shard(
                unit,
                mesh=options.meshes.get(peers, peers.mesh),
                # The root's parameters are the first that the backward pass needs, so they stay.
                reshard_after_forward=options.reshard_after_forward and unit is not root,
                mp_policy=policy,
                offload_policy=CPUOffloadPolicy(options.pin_memory and device.type != "cpu")
                if on_host
                else OffloadPolicy(),
                ignored_params=ignored,
            )
            for parameter, data in unsharded.items():  # FSDP has left the replaced ones on the device, whole.
                parameter.data = data
            meta_init.materialise_shards(unit, torch.device("cpu") if on_host else device)
        if hasattr(root, "generate"):  # it may call an encoder without passing through `forward`
            register_fsdp_forward_method(root, "generate")
        if hasattr(root, "set_reduce_scatter_unused_params"):
            root.set_reduce_scatter_unused_params(True)
        for name, parameter in root.named_parameters():
            if parameter is not before[name]:
                self._replacements[before[name]] = parameter
                hand_over(before[name], parameter)

    def _add_hooks(self, scripts_hooks: dict[nn.Module, int]) -> None:
        if self._setting.dtype != torch.float32:
            half_weights.keep_norm_types(half_weights.norm_types(self._root, with_masters=self._setting.widens))
        claimed: set[nn.Module] = set()
        for unit in self._units:
            members = [member for member in unit.modules() if member not in claimed]
            claimed.update(members)
            slots: list[Slot] = [
                (own_parameters(member), name, parameter)
                for member in members
                for name, parameter in member.named_parameters(recurse=False)
                if isinstance(parameter, DTensor)
            ]
            self.shards |= {shard: self._options.apart.get(unit, self._peers) for _, _, shard in slots}
            self._unit_of |= {shard: unit for _, _, shard in slots}
            exits = Exits(unit, members, slots)
            self._contents[unit] = slots, exits
            unit.register_forward_pre_hook(self._before_gather, prepend=True)
            unit.register_forward_pre_hook(self._after_gather)
            unit.register_forward_hook(exits.end, prepend=True)
            unit.register_forward_hook(self._warn_of_edits, prepend=True)
            for member in members:
                if member is unit or any(self._unit_of.get(parameter) is unit for parameter in member.parameters()):
                    self._side_calls.watch(member, unit, exits, scripts_hooks[member])

    def refuse_changes(self) -> None:
        """FSDP would put its own parameters back in place of others, and would not see an assignment to `.data`."""
        for slots, _ in self._contents.values():
            for table, name, shard in slots:
                held = table.get(name)
                if held is not shard and (held is None or self.current(held) is not shard):
                    raise changed_after_boost(self._names[shard], "was replaced or removed")
                # An assignment to a DTensor's `.data` replaces its nominal storage, but not the shard within.
                storage, local = self._memory[shard]
                if local is not local_tensor(shard):  # Torch or FSDP has converted or moved it.
                    self._memory[shard] = shard.untyped_storage(), local_tensor(shard)
                elif storage is not shard.untyped_storage():
                    raise RuntimeError(
                        f"The script has assigned to the `.data` of '{self._names[shard]}', which has no effect on a "
                        "sharded parameter. Change it in place, as with mul_() or clamp_(), or before boost()."
                    )

    def run(self, compute: Callable[[], Any], *, for_backward: bool) -> Any:
        """`compute` calls the root."""
        self.reshard()  # What a pass without backward left gathered may be out of date.
        with self._one_pass(for_backward=for_backward):
            outputs = compute()
        if not for_backward:
            self.reshard()
        return outputs

    @contextmanager
    def _one_pass(self, *, for_backward: bool) -> Iterator[None]:
        self._refuse_failed_backward()
        self._checking, self._side_calls.in_pass = self._check_control_flow, True
        self._blocks_run.restart("a sharded model's forward pass" + " without gradients" * (not for_backward))
        try:
            # Gathered parameters outlive the pass, so they must not be inference tensors.
            with torch.inference_mode(False), torch.set_grad_enabled(for_backward):
                yield
            self._enter_block(len(self._options.blocks))
            if self._options.pin_memory and self._options.host_share and self._setting.device.type != "cpu":
                pinned.after_forward(self.shards, self._setting.device)
        finally:
            self._checking = self._side_calls.in_pass = False

    @contextmanager
    def method_call(self) -> Iterator[None]:
        """The root stays gathered from a method's first call of a module on, for any code that uses it directly."""
        if self._side_calls.in_pass or self._method_calls is not None:
            yield
            return
        calls: list[bool] = []
        self._method_calls = calls
        try:
            yield
        finally:
            self._method_calls = None
            if calls and not any(calls):
                self.reshard()

    @contextmanager
    def _outermost_call(self) -> Iterator[None]:
        internals.initialise(self._root)
        for_backward, calls = torch.is_grad_enabled(), self._method_calls
        if not calls:
            self.reshard()
        with self._one_pass(for_backward=for_backward):
            yield
        if calls is not None:
            calls.append(for_backward)
        elif not for_backward:
            self.reshard()

    @disable_dynamo
    def _before_gather(self, unit: nn.Module, *_: object) -> None:
        if unit in self._block_numbers:
            self._enter_block(self._block_numbers[unit])

    @disable_dynamo
    def _enter_block(self, number: int, *_: object) -> None:
        if not self._checking:  # as when activation checkpointing runs a block again
            return
        if problem := self._blocks_run.compare(self._peers, number):
            raise RuntimeError(problem)

    @disable_dynamo
    def _after_gather(self, unit: nn.Module, *_: object) -> None:
        """Runs when the module's table holds the gathered parameters, which FSDP keeps from pass to pass."""
        slots, exits = self._contents[unit]
        exits.begin()
        self._passes[unit] += 1
        self._edits.pop(unit, None)  # The pass before may have been cut short, as a recomputation is.
        if self._passes[unit] <= _WATCHED_PASSES:
            self._edits[unit] = EditWatch((table[name] for table, name, _ in slots), by_value=True)
        for table, name, shard in slots:
            gathered = table[name]
            if shard not in self._gathered:
                self._gathered.add(shard)
                self._replacements[gathered] = shard
            if gathered.requires_grad != shard.requires_grad:
                gathered.requires_grad_(shard.requires_grad)
            if shard.requires_grad and shard not in self._watched:
                self._watched.add(shard)
                handle = gathered.register_post_accumulate_grad_hook(partial(_after_gradient, weakref.ref(self), shard))
                weakref.finalize(self, handle.remove)
                if self._options.on_gradient is not None:
                    self._options.on_gradient(shard, gathered)
            if shard.requires_grad and shard not in self._hooked and gradient_hooks(shard):
                self._hooked.add(shard)
                weakref.finalize(self, gathered.register_hook(partial(run_gradient_hooks, shard)).remove)

    @disable_dynamo
    def _warn_of_edits(self, unit: nn.Module, *_: object) -> None:
        if (watch := self._edits.pop(unit, None)) is not None and (edited := watch.edited()) is not None:
            warnings.warn(
                f"The forward pass changes '{self._names[self.current(edited)]}' in place. That reaches only a "
                "gathered copy, and is lost. Make the change after optimizer.step(), or use the plugin 'zero1'.",
                stacklevel=1,
            )

    def _note_gradient(self, shard: torch.Tensor, gathered: torch.Tensor) -> None:
        self._used.add(shard)
        internals.begin_backward(self._unit_of[shard], gathered)  # in case that the gradient came by no known exit

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def current(self, parameter: torch.Tensor) -> torch.Tensor:
        replacement: torch.Tensor = self._replacements.get(parameter, parameter)
        return replacement

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        """FSDP gives zeros to parameters that no rank used. In one process they get no gradient and no decay."""
        self._refuse_failed_backward()
        self.reshard()  # a gathered copy would outlive the update
        for peers in dict.fromkeys([self._peers, *self._options.apart.values()]):
            candidates = [p for p in parameters if p in self._watched and self.shards[p] is peers]
            here = [p in self._used or (p.grad is not None and bool(local_tensor(p.grad).any())) for p in candidates]
            used = checks.any_rank(peers, f"a step of {len(candidates)} sharded parameters", here)
            for parameter, anywhere in zip(candidates, used, strict=True):
                if anywhere:
                    self._used.add(parameter)
                else:
                    parameter.grad = None

    def after_step(self, parameters: list[torch.Tensor]) -> None:
        self._used.difference_update(parameters)

    def _backward_has_failed(self) -> bool:
        return current_backward_id() == -1 and internals.is_in_backward(self._root)

    def _refuse_failed_backward(self) -> None:
        if self._backward_has_failed():
            raise RuntimeError(
                "A backward pass has failed, and left only some gradients averaged. To go on, call zero_grad() on all "
                "ranks, which needs torch 2.13 for that, or resume from a checkpoint."
            )

    def after_zero_grad(self, parameters: list[torch.Tensor]) -> None:
        root: Any = self._root
        if self._backward_has_failed() and hasattr(root, "reset_iter_state"):
            root.reset_iter_state()
            for gathered in self._replacements:
                gathered.grad = None
        self._used.difference_update(parameters)
        self._used.update(parameter for parameter in parameters if parameter.grad is not None)


def _different_paths(blocks: list[str], numbers: dict[int, str]) -> str:
    places = [*(f"'{name}'" for name in blocks), "the end of the forward pass"]
    (one, one_holder), (another, another_holder) = sorted(numbers.items())
    return (
        f"Ranks take different paths through the model: one is at {places[one]} and another at {places[another]} "
        f"({one_holder} and {another_holder}). All ranks must run the same blocks, which they gather together. Name "
        "the classes that enclose the choice in block_classes ([] for none), or use the plugin 'zero1' or 'ddp'."
    )


def _of_minor_types(parameters: list[nn.Parameter]) -> set[nn.Parameter]:
    """FSDP trains one type in a block. It gets the commonest, and parameters of the others stay whole on each rank."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    sizes: Counter[torch.dtype] = Counter()
    for parameter in trained:
        sizes[parameter.dtype] += parameter.numel()
    return {parameter for parameter in trained if parameter.dtype != sizes.most_common(1)[0][0]}


def _after_gradient(sharding: Callable[[], Sharding | None], shard: torch.Tensor, gathered: torch.Tensor) -> None:
    if (alive := sharding()) is not None:
        alive._note_gradient(shard, gathered)
