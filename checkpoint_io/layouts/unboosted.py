"""Layouts of the models and optimizers that no plugin has wrapped, as torch or DeepSpeed has placed them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io.core.torch_internals import (
    is_dtensor,
    is_fsdp1_parameter,
    is_instance,
    local_tensor,
    overlaps_with_ddp,
)
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.layouts import deepspeed_internals as deepspeed
from booster.checkpoint_io.layouts.deepspeed import DeepSpeedModelLayout, FlatOptimizerLayout
from booster.checkpoint_io.layouts.layout import ModelLayout, OptimizerLayout, WrapperState, canonical_fqn
from booster.checkpoint_io.layouts.ownership import Inventory
from booster.checkpoint_io.layouts.wrappers import join_stages, parts_of, unwrap_optimizer, wrapper_chain


class UnboostedObjects:
    """The objects of one save or load, which tell about each other: a model names an optimizer's parameters."""

    def __init__(self, objects: Sequence[Any], world_size: int = 1, earlier_models: Iterable[nn.Module] = ()) -> None:
        """`earlier_models` are from earlier calls. They serve only where this one has no model."""
        self._world_size = world_size
        self._models = [parts for each in objects if (parts := parts_of(each))]
        self._has_own_models = bool(self._models)
        self._models = self._models or [[model] for model in earlier_models]
        self._tensors = {each for each in objects if isinstance(each, torch.Tensor)}
        wrappers = (each for parts in self._models for part in parts for each in wrapper_chain(part))
        self._engines = list(filter(deepspeed.is_engine, wrappers))
        optimizers = (*map(unwrap_optimizer, objects), *map(deepspeed.optimizer_of, self._engines))
        self._deepspeed_optimizers = list(filter(deepspeed.is_optimizer, optimizers))
        self._layouts: dict[tuple[nn.Module, ...], ModelLayout] = {}

    def model_layout(self, model: Any) -> ModelLayout:
        return self._layout_of(parts_of(model))

    def _layout_of(self, parts: Sequence[nn.Module]) -> ModelLayout:
        if (key := tuple(parts)) not in self._layouts:
            self._layouts[key] = self._describe_model(parts)
        return self._layouts[key]

    def _describe_model(self, parts: Sequence[nn.Module]) -> ModelLayout:
        chains = list(map(wrapper_chain, parts))
        parameters = [parameter for chain in chains for parameter in chain[-1].parameters()]
        _refuse_fsdp1(parameters)
        module = join_stages([chain[-1] for chain in chains])
        engine = next(filter(deepspeed.is_engine, chains[0]), None)
        optimizer = deepspeed.find_optimizer(parameters, self._deepspeed_optimizers)
        if engine or optimizer or any(map(deepspeed.is_partitioned, parameters)):
            deepspeed.check_supported(engine, optimizer)
            return DeepSpeedModelLayout(module, optimizer)
        return ModelLayout(module, synchronised=all(map(_ddp_in, chains)))

    def model_inventory(self, model: Any) -> Inventory:
        layout = self.model_layout(model)
        parameters = {name: each for name, each in layout.tensors.items() if isinstance(each, nn.Parameter)}
        unproven: dict[str, torch.Tensor] = dict(parameters)
        for ddp in (_ddp_in(wrapper_chain(part)) for part in parts_of(model)):
            if ddp is not None and dist.get_world_size(ddp.process_group) >= self._world_size:
                averaged = {
                    each for name, each in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore
                }
                unproven = {name: each for name, each in unproven.items() if each not in averaged}
        trained = any(each.requires_grad for each in parameters.values())
        buffers = {
            name: each for name, each in layout.tensors.items() if name not in parameters and not is_dtensor(each)
        }
        names = [*layout.tensors, *layout.aliases, *layout.extra]
        return Inventory(
            names, comparable_parts(unproven, self._world_size), trained, comparable_parts(buffers, self._world_size)
        )

    def optimizer_inventory(self, layout: OptimizerLayout) -> Inventory:
        """A model's own inventory covers its parameters."""
        models = map(self._layout_of, self._models if self._has_own_models else ())
        covered = {tensor for model in models for tensor in model.tensors.values()}
        unproven = {name: layout.key(name) for name in layout.parameters if layout.key(name) not in covered}
        return Inventory(list(layout.parameters), comparable_parts(unproven, self._world_size), trained=True)

    def optimizer_layout(self, optimizer: Any) -> OptimizerLayout:
        optimizer = unwrap_optimizer(optimizer)
        wrapper = optimizer if deepspeed.is_optimizer(optimizer) else self._deepspeed_wrapper_of(optimizer)
        engine = next((each for each in self._engines if each.optimizer is (wrapper or optimizer)), None)
        layout = self._describe_flat(wrapper, engine) if wrapper else self._describe_optimizer(optimizer)
        if engine or wrapper:
            layout.wrapper_state = WrapperState(
                partial(deepspeed.read_counters, engine, wrapper), partial(deepspeed.write_counters, engine, wrapper)
            )
        return layout

    def _deepspeed_wrapper_of(self, optimizer: Optimizer) -> Any:
        """The optimizer that was given to `deepspeed.initialize` no longer has the model's parameters."""
        parameters = ([each for part in parts for each in part.parameters()] for parts in self._models)
        linked = (deepspeed.find_optimizer(each, self._deepspeed_optimizers) for each in parameters)
        wrappers = filter(None, (*self._deepspeed_optimizers, *linked))
        return next((each for each in wrappers if each.optimizer is optimizer), None)

    def _describe_flat(self, wrapper: Any, engine: Any) -> OptimizerLayout:
        deepspeed.check_supported(engine, wrapper)
        return FlatOptimizerLayout(wrapper, self._names(list(deepspeed.master_ranges(wrapper)), {}))

    def _describe_optimizer(self, optimizer: Optimizer) -> OptimizerLayout:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        _refuse_fsdp1(parameters)
        own_names = _own_names(optimizer)
        names = self._names(parameters, own_names)
        layout: OptimizerLayout
        if is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
            layout = _ZeroRedundancyLayout(optimizer, names)
        else:
            layout = OptimizerLayout(optimizer, names)
        layout.former_names = {own_names[parameter]: name for parameter, name in names.items() if own_names}
        return layout

    def _names(self, parameters: list[torch.Tensor], own: dict[torch.Tensor, str]) -> dict[torch.Tensor, str]:
        """As a plugin names them: further models get a prefix, and parameters of none their position."""
        if own and not self._has_own_models:
            return own
        tables = [{tensor: name for name, tensor in self._layout_of(parts).tensors.items()} for parts in self._models]
        tables.sort(key=len, reverse=True)  # If one model is part of another, the whole gives the names.
        names: dict[torch.Tensor, str] = {}
        used = 0
        for parameter in parameters:
            if parameter not in names and (table := next((each for each in tables if parameter in each), None)):
                used += 1
                prefix = f"model{used}:" if used > 1 else ""
                names = {tensor: prefix + name for tensor, name in table.items()} | names
        if not used and own:
            return own
        if not used and (not parameters or not self._tensors.issuperset(parameters)):
            raise CheckpointError(
                "Optimizer state is stored by parameter name, and this optimizer's names are unknown. Put its model "
                "into the same state, save or load the model first, or build it from model.named_parameters()."
            )
        others = [parameter for parameter in parameters if parameter not in names]
        names |= {parameter: f"other:{number}" for number, parameter in enumerate(others)}
        return {parameter: names[parameter] for parameter in parameters}


class _ZeroRedundancyLayout(OptimizerLayout):
    """The wrapper has all parameters and their settings. Its inner optimizer has the state of this rank's."""

    def __init__(self, wrapper: Any, names: Mapping[torch.Tensor, str]) -> None:
        if overlaps_with_ddp(wrapper):
            raise CheckpointError(
                "ZeroRedundancyOptimizer(overlap_with_ddp=True) keeps its state where Booster cannot describe it. "
                "Turn that option off."
            )
        super().__init__(wrapper, names)
        self._wrapper, self.optimizer = wrapper, wrapper.optim
        self._own = {parameter for group in wrapper.optim.param_groups for parameter in group["params"]}

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = self._wrapper.param_groups
        return groups

    def holds_state(self, name: str) -> bool:
        return self.key(name) in self._own


def comparable_parts(parameters: Mapping[str, torch.Tensor], world_size: int) -> dict[str, torch.Tensor]:
    """Of a DTensor whose mesh leaves out some ranks, each mesh's first shard stands for the whole."""
    return {
        name: local_tensor(each)
        for name, each in parameters.items()
        if not deepspeed.is_partitioned(each) and not nn.parameter.is_lazy(each) and not each.is_meta
        if not is_dtensor(each)
        or (each.device_mesh.size() < world_size and not any(each.device_mesh.get_coordinate() or [1]))
    }


def _ddp_in(chain: Sequence[nn.Module]) -> nn.parallel.DistributedDataParallel | None:
    return next((each for each in chain if isinstance(each, nn.parallel.DistributedDataParallel)), None)


def _refuse_fsdp1(parameters: Iterable[torch.Tensor]) -> None:
    if any(map(is_fsdp1_parameter, parameters)):
        raise CheckpointError(
            "FullyShardedDataParallel (FSDP1) flattens its parameters in a way that Booster cannot describe. Use "
            "torch.distributed.fsdp.fully_shard (FSDP2), or pass FSDP1's sharded state_dict() to booster.dcp."
        )


def _own_names(optimizer: Optimizer) -> dict[torch.Tensor, str]:
    """The names that an optimizer has if it was built from `named_parameters()`, and they are all different."""
    if not all("param_names" in group for group in optimizer.param_groups):
        return {}
    names = {
        parameter: canonical_fqn(name)
        for group in optimizer.param_groups
        for name, parameter in zip(group["param_names"], group["params"], strict=True)
    }
    return names if len(set(names.values())) == len(names) else {}
