"""The private names of DeepSpeed that training relies on. tests/plugins/test_deepspeed.py checks what comes of them."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io.core.torch_internals import tensor_version
from booster.checkpoint_io.layouts.deepspeed_internals import (
    INSTALL,
    master_ranges,
    state_was_replaced,
    version_problem,
)
from booster.checkpoint_io.layouts.deepspeed_internals import Range as Range
from booster.checkpoint_io.layouts.deepspeed_internals import is_partitioned as is_partitioned
from booster.checkpoint_io.layouts.deepspeed_internals import shape_of as shape_of
from booster.plugins import distributed
from booster.plugins.deepspeed.collective_order import Lockstep

NOT_GATHERED = (
    "DeepSpeed's stage 3 gathers a parameter only for its module's call, and once for the backward pass from that "
    "module's outputs. So it cannot follow a loss that uses a parameter directly or comes from a hook, nor a second "
    "backward pass through one graph. Use 'deepspeed:stage=2', or the plugin 'zero1'."
)


def require_installed() -> None:
    try:
        problem = version_problem()
    except metadata.PackageNotFoundError:
        raise ImportError(f"The plugin 'deepspeed' needs DeepSpeed, which is not installed. {INSTALL}") from None
    if problem:
        raise ImportError(problem)


@contextmanager
def _device_in_environment(device: torch.device) -> Iterator[None]:
    """DeepSpeed takes the local rank for the index of the device, which it is not where each rank sees only its own."""
    values = {"LOCAL_RANK": str(device.index or 0)}
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:  # It refuses to start if the two differ.
        values["OMPI_COMM_WORLD_LOCAL_RANK"] = values["LOCAL_RANK"]
    if "deepspeed" not in sys.modules:
        values["DS_ACCELERATOR"] = device.type
    before = {name: os.environ.get(name) for name in values if os.environ.get(name) != values[name]}
    os.environ.update({name: values[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@contextmanager
def _deepspeed(device: torch.device) -> Iterator[Any]:
    """DeepSpeed, joined to this job and set to this device."""
    with _device_in_environment(device):
        import deepspeed

        if (theirs := deepspeed.get_accelerator().device_name()) != device.type:
            raise ValueError(
                f"DeepSpeed was imported for the device '{theirs}', and this Booster uses '{device.type}'. Set "
                f"DS_ACCELERATOR={device.type} in the environment."
            )
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # minutes to compile, and for inference only
        deepspeed.init_distributed(dist_init_required=False)
        yield deepspeed


def check_config(config: dict[str, Any], device: torch.device) -> None:
    with _deepspeed(device) as deepspeed:
        try:
            deepspeed.DeepSpeedConfig(config)
        except Exception as error:
            raise ValueError(f"DeepSpeed rejects the config: {error}") from error


@contextmanager
def partitioner(config: dict[str, Any], device: torch.device) -> Iterator[Callable[[nn.Parameter], None]]:
    """A function that turns one parameter into its stage 3 form, so that the whole model is never on the device."""
    with _deepspeed(device) as deepspeed:
        plain_linear = F.linear
        context = deepspeed.zero.Init(module=nn.Module(), config_dict_or_path=config)
        if F.linear is not plain_linear:
            F.linear = _only_for_partitioned(F.linear, plain_linear)
        yield lambda parameter: context._convert_to_zero_parameters([parameter])


def _only_for_partitioned(deepspeed_linear: Any, plain_linear: Any) -> Any:
    """DeepSpeed replaces `F.linear` for the whole process, so that autograd does not keep gathered weights alive.

    Its version turns a missing gradient into zeros, which would decay the unused layers of any other model.
    """

    def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        if not is_partitioned(weight):
            return plain_linear(input, weight, bias)
        if weight.shape != shape_of(weight):
            raise RuntimeError(NOT_GATHERED)
        return deepspeed_linear(input, weight, bias)

    return linear


def stage3_range(numel: int) -> tuple[int, int]:
    """The first of a flattened parameter's elements that this rank keeps, and their number without the padding."""
    share = -(-numel // distributed.size())
    start = min(share * distributed.rank(), numel)
    return start, min(share, numel - start)


def working_copy(parameter: Any, start: int, count: int) -> torch.Tensor:
    """This rank's range of the values that the model computes with."""
    values: torch.Tensor = parameter.ds_tensor if is_partitioned(parameter) else parameter.view(-1)[start:]
    return values.detach()[:count]


def edit_counts(parameter: Any) -> tuple[int, int]:
    """How often the parameter, and the memory behind its working copy, have been changed in place."""
    return tensor_version(parameter), tensor_version(parameter.ds_tensor if is_partitioned(parameter) else parameter)


class Zero:
    """A DeepSpeed engine. Without an optimizer, which only stage 3 needs one for, it just gathers parameters."""

    def __init__(
        self, module: nn.Module, optimizer: Optimizer | None, config: dict[str, Any], device: torch.device
    ) -> None:
        with _deepspeed(device) as deepspeed:
            if type(optimizer) not in (tested := deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS):
                tested.append(type(optimizer))  # else it logs a warning about a class that the user has never seen
            self.engine, self._zero, _, _ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
        self._stage, self._trains = config["zero_optimization"]["stage"], optimizer is not None
        if self._stage == 3:  # It reads the local rank again when it compares the ranks' traces of a pass.
            coordinator = self._gatherer.get_param_coordinator()
            coordinator.reset_step = _device_in_environment(device)(coordinator.reset_step)
        self.ranges: dict[torch.Tensor, Range] = {}
        """The range of each trained parameter. It is empty where this rank keeps none of it."""
        self.unreduced: set[int] = set()
        """Add to it when a gradient arrives. It is cleared when DeepSpeed has dealt with all."""
        if self._trains:
            self.ranges = master_ranges(self._zero)
            self.engine.set_gradient_accumulation_boundary(self._stage > 1)
            self.before_reducing(self.unreduced.clear)
            if self._stage == 2:  # `torch.autograd.grad` gets there without a gradient, and so without buckets
                self.before_reducing(self._zero.setup_buckets)

    def before_reducing(self, action: Callable[[], object]) -> None:
        """Have a function called before the last gradients of a backward pass are reduced."""
        _precede(self._zero, "overlapping_partition_gradients_reduce_epilogue", action)

    def whole_masters(self, device: torch.device) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Stages 1 and 2: each trained parameter with its fp32 values, gathered one group at a time by all ranks."""
        zero = self._zero
        groups = zero.single_partition_of_fp32_groups, zero.round_robin_bit16_groups, zero.round_robin_bit16_offsets
        for flat, parameters, offsets in zip(*groups, strict=True):
            whole = torch.empty(distributed.size(), flat.numel(), dtype=flat.dtype, device=device)
            dist.all_gather(list(whole), flat.detach().to(device))
            for parameter, offset in zip(parameters, offsets, strict=True):
                yield parameter, whole.view(-1)[offset : offset + parameter.numel()].view(parameter.shape)

    @property
    def _gatherer(self) -> Any:
        return self._zero.parameter_offload if self._trains else self._zero

    def guard(self, lockstep: Lockstep) -> None:
        """Tell it of each module that runs, and let it compare the ranks ahead of each of DeepSpeed's collectives."""
        if self._stage == 3:
            coordinator = self._gatherer.get_param_coordinator()
            _precede(coordinator, "fetch_sub_module", lambda module, *_: lockstep.enter(module))
            for parameter in self.engine.module.parameters():
                for name in ("all_gather", "all_gather_coalesced"):
                    _precede(parameter, name, lambda *_: lockstep.before_gather())
        if self._stage > 1 and self._trains:
            name = "reduce_ipg_grads"
            if self._stage == 3:
                name = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"
            _precede(self._zero, name, lambda *_: lockstep.before_reduce())

    def end_backward(self) -> None:
        """Stages 2 and 3 miss the end of a `loss.backward()` that does not follow a call of the engine."""
        if self._stage > 1 and self.unreduced:
            self.engine._backward_epilogue()

    def reduce_local_gradients(self) -> None:
        """Stage 1: add the average of what the parameters' `.grad` hold to the partitioned gradients."""
        self.engine.set_gradient_accumulation_boundary(True)
        self._zero.setup_buckets()
        self.engine.allreduce_gradients()
        self.engine.set_gradient_accumulation_boundary(False)

    def gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        """The memory of this rank's range of each averaged gradient, between a backward pass and the step."""
        zero = self._zero
        held = {parameter: span for parameter, span in self.ranges.items() if span.count}
        if zero.offload_optimizer if self._stage == 3 else zero.cpu_offload:
            if not next(iter(self.ranges)).is_cpu:
                torch.accelerator.synchronize()  # they are copied to the host without blocking
            return {p: span.of(span.flat.grad) for p, span in held.items() if span.flat.grad is not None}
        gradients: dict[torch.Tensor, torch.Tensor] = {}
        for number, parameters in enumerate(zero.fp16_groups if self._stage == 3 else zero.params_in_partition):
            values = [v for v in zero.averaged_gradients.get(number) or () if not getattr(v, "_zero_padding", False)]
            gradients.update(zip(parameters, values, strict=False))
        return {p: value.view(-1)[: held[p].count] for p, value in gradients.items() if p in held}

    def discard_gradients(self) -> None:
        zero = self._zero
        zero.zero_grad()
        if self._stage == 3:
            zero.reset_cpu_buffers()
            return
        zero._release_preflattened_grad_buffers()
        for table in (zero.averaged_gradients, zero.all_grad_tensors):
            table.update(dict.fromkeys(table))
        if zero.cpu_offload:
            zero.reset_cpu_buffers()
            zero._offload_accumulated_param_ids.clear()
            zero._offload_partition_only_param_ids.clear()
            zero._offload_unpublished_param_ids.clear()

    def step(self) -> bool:
        """Returns whether it stepped, which DeepSpeed does not if a gradient is not finite."""
        self.engine.set_gradient_accumulation_boundary(True)
        self.engine.step()
        self.engine.set_gradient_accumulation_boundary(self._stage > 1)
        return bool(self.engine.was_step_applied())

    def state_was_replaced(self) -> None:
        """Let DeepSpeed's own getters see the optimizer's new flat tensors."""
        state_was_replaced(self._zero)

    def share_working_copies(self) -> None:
        """Each rank has changed its ranges. All ranks must call this."""
        if self._stage < 3:
            # In place. DeepSpeed's all-gather would, under gloo, hold a second copy of the weights.
            groups = self._zero.parallel_partitioned_bit16_groups
            parts = [(part.detach(), owner) for partitions in groups for owner, part in enumerate(partitions)]
            for work in [dist.broadcast(part, owner, async_op=True) for part, owner in parts]:
                work.wait()
            return
        self._gatherer.partition_all_parameters()
        if persistent := self._gatherer.persistent_parameters:
            persistent[0].all_gather(persistent)


def _precede(owner: Any, name: str, action: Callable[..., object]) -> None:
    method = getattr(owner, name)

    def preceded(*args: Any, **kwargs: Any) -> Any:
        action(*args)
        return method(*args, **kwargs)

    setattr(owner, name, preceded)
