"""Layouts: a model's or an optimizer's tensors as one rank holds them.

The classes here cover plain tensors, which are replicas, and DTensors. A plugin that keeps state in another way
overrides them; the engine knows nothing else about plugins.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io.core.buffers import align_to_page
from booster.checkpoint_io.core.geometry import Box, Shape
from booster.checkpoint_io.core.torch_internals import (
    COMPILED_PREFIX,
    RECOMPUTED_PREFIX,
    is_dtensor,
    is_fsdp_class,
    local_tensor,
    uncompiled,
)
from booster.checkpoint_io.layouts.ownership import Ownership
from booster.checkpoint_io.layouts.pieces import Piece, shard_boxes, tensor_pieces
from booster.checkpoint_io.layouts.stateful import ValidatedStateful

EXTRA_STATE = "_extra_state"

ShardKey = tuple[tuple[int, int], ...]
"""(start, stop) pairs that tell one rank's part of a parameter from the others'. A plugin chooses the coordinates."""


def box_key(box: Box) -> ShardKey:
    return tuple((start, start + size) for start, size in zip(*box, strict=True))


def canonical_fqn(key: str) -> str:
    """A `state_dict` key without the prefix of `torch.compile`."""
    return key.replace(COMPILED_PREFIX, "")


def without_wrappers(names: list[str]) -> list[str]:
    """Keys without the marks of `torch.compile`, activation checkpointing and DistributedDataParallel."""
    names = [canonical_fqn(name).replace(RECOMPUTED_PREFIX, "") for name in names]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def reshard(module: nn.Module) -> None:
    """Reshard FSDP's parameters, which a forward pass without a backward pass leaves gathered."""
    for child in module.modules():
        if is_fsdp_class(type(child)):
            cast(Any, child).reshard()


def memory_id(tensor: torch.Tensor) -> object:
    """A key that two tensors share if they view the same memory in the same way."""
    if (
        type(tensor) not in (torch.Tensor, nn.Parameter)
        or tensor.is_meta
        or tensor.layout != torch.strided
        or tensor.is_nested
    ):
        return id(tensor)
    return (
        (
            tensor.device,
            tensor.data_ptr(),
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            tensor.is_conj(),
            tensor.is_neg(),
        )
        if tensor.numel()
        else id(tensor)
    )


class ModelLayout:
    allows_loading_code = True
    """False if the module's own `load_state_dict` must not be called."""
    ownership = Ownership()
    """Each save and load sets it."""
    omits_frozen = False

    def __init__(self, module: nn.Module, *, synchronised: bool = True) -> None:
        """`synchronised` says that something keeps plain parameters equal on all ranks, so any rank may save them."""
        self._synchronised = synchronised
        self.module = module = uncompiled(module)
        reshard(module)
        self.entries = module.state_dict(keep_vars=True)
        self.tensors: dict[str, torch.Tensor] = {}
        """One name for each distinct tensor."""
        self.aliases: dict[str, str] = {}
        """The further names of tied tensors, each with its name in `tensors`."""
        self.extra: dict[str, Any] = {}
        """Entries other than weights: the values of `get_extra_state`."""
        self.float_dtype: torch.dtype | None = None
        """The type of the stored weights, if the module's own are working copies in another."""
        first: dict[object, str] = {}
        for key, value in self.entries.items():
            name = canonical_fqn(key)
            if not isinstance(value, torch.Tensor) or name.endswith(EXTRA_STATE):
                self.extra[name] = value
            elif (original := first.setdefault(memory_id(value), name)) == name:
                self.tensors[name] = value
            else:
                self.aliases[name] = original

    def omit_frozen(self, kept: Collection[str]) -> None:
        """Leave out frozen weights other than those in `kept`, as beside an adapter whose base model is on the hub."""
        others = {
            *map(id, self.module.buffers()),
            *(id(each) for key, each in self.entries.items() if canonical_fqn(key) in kept),
        }
        self.tensors = {name: each for name, each in self.tensors.items() if each.requires_grad or id(each) in others}
        self.aliases = {alias: name for alias, name in self.aliases.items() if name in self.tensors}
        self.omits_frozen = True

    def shapes(self) -> dict[str, Shape]:
        return {name: self.shape_of(tensor) for name, tensor in self.tensors.items()}

    def shape_of(self, tensor: torch.Tensor) -> Shape:
        return tuple(tensor.shape)

    def unlisted_parameters(self) -> dict[str, torch.Tensor]:
        """The parameters that `state_dict` leaves out, or of which it hands out something computed."""
        listed = set(map(id, self.entries.values()))
        return {canonical_fqn(name): each for name, each in self.module.named_parameters() if id(each) not in listed}

    def pieces(self) -> list[Piece]:
        return [piece for name, tensor in self.tensors.items() for piece in self.pieces_of(name, tensor)]

    def pieces_of(self, name: str, tensor: torch.Tensor) -> list[Piece]:
        # Each rank updates its buffers from its own batches; as in DDP, those of the lowest rank count.
        in_sync = is_dtensor(tensor) or (self._synchronised and isinstance(tensor, nn.Parameter))
        return tensor_pieces(name, tensor, authoritative=in_sync or self.ownership.is_first(name))

    def before_save(self) -> None:
        """Raise if the model cannot be saved at this moment."""

    def after_load(self, names: set[str], extra: dict[str, Any] | None) -> None:
        """Called once the pieces of `names` hold their new values. `extra` is None if the module has loaded itself."""
        if extra is None:
            return
        live = {memory_id(tensor) for tensor in (*self.module.parameters(), *self.module.buffers())}
        # A state_dict hook may hand out copies, which only the module's own loading can put to use.
        if extra or any(memory_id(self.tensors[name]) not in live for name in names):
            entries = self.entries
            entries.update({key: extra[canonical_fqn(key)] for key in entries if canonical_fqn(key) in extra})
            self.module.load_state_dict(entries, strict=False)


class WrapperState(NamedTuple):
    """Access to plain values that an engine keeps around an optimizer, such as its loss scale."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


class OptimizerLayout:
    ownership = Ownership()
    """Each save and load sets it."""
    omits_frozen = False
    """Whether parameters that need no gradient have been dropped from the groups."""
    former_names: Mapping[str, str] = {}
    """Other names that a checkpoint may have for the parameters, each with its present one."""
    wrapper_state: WrapperState | None = None

    def __init__(self, optimizer: Optimizer, names: Mapping[torch.Tensor, str]) -> None:
        self.optimizer = optimizer
        self.groups = [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
        self.parameters: dict[str, torch.Tensor] = {
            names[p]: p for group in optimizer.param_groups for p in group["params"]
        }

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The settings of each of `groups`."""
        return self.optimizer.param_groups

    def before_save(self) -> None:
        """Raise if the optimizer cannot be saved at this moment."""

    def holds_state(self, name: str) -> bool:
        """Whether this rank keeps any state for a parameter."""
        return True

    def shard_key(self, name: str) -> ShardKey | None:
        """Identifies the part of a parameter that this rank updates. None if the parameter is not sharded."""
        parameter = self.key(name)
        return sum(map(box_key, shard_boxes(parameter)), ()) if is_dtensor(parameter) else None

    def key(self, name: str) -> torch.Tensor:
        """The parameter as the optimizer knows it. `parameters` may hold meta tensors with the whole shapes."""
        return self.parameters[name]

    def state(self, name: str) -> Mapping[Any, Any]:
        state: Mapping[Any, Any] = self.optimizer.state.get(self.key(name), {})
        return state

    def elementwise_pieces(self, name: str, key: str, value: Any, stored_name: str) -> list[Piece] | None:
        """The pieces of a state value that has one element for each of the parameter's. None for any other value."""
        return tensor_pieces(stored_name, value) if self._is_elementwise(name, key, value) else None

    def _is_elementwise(self, name: str, key: str, value: Any) -> bool:
        parameter = self.key(name)
        return (
            key != "step"
            and isinstance(value, torch.Tensor)
            and value.layout == torch.strided
            and value.shape == parameter.shape
            and is_dtensor(value) == is_dtensor(parameter)
        )

    def allocate(self, name: str, key: str, dtype: torch.dtype) -> Any:
        """Memory for an element-wise state value: the present one if it fits, so that a load needs no more."""
        present = self.state(name).get(key)
        if present is not None and self._is_elementwise(name, key, present) and present.dtype == dtype:
            return present
        value = torch.empty_like(self.key(name), dtype=dtype, requires_grad=False)
        align_to_page(local_tensor(value))
        return value

    def device(self, name: str) -> torch.device:
        return local_tensor(self.key(name)).device

    def install(self, states: dict[str, dict[Any, Any]]) -> None:
        """Make the loaded values the optimizer's whole state."""
        for name in self.parameters:
            self.optimizer.state.pop(self.key(name), None)
            if states.get(name):
                self.optimizer.state[self.key(name)] = states[name]


class RuntimeInfo(NamedTuple):
    """What a save needs to know of the plugin, besides the layouts."""

    plugin: str | None = None
    device: torch.device = torch.device("cpu")
    """The device whose random generator is saved."""
    loss_scaler: ValidatedStateful | None = None
    snapshot_folder: Path | None = None
    """Where a background save keeps its copy, if memory is too scarce for that."""
    steps: int | None = None
    """How many steps its optimizers have taken in this process, if it counts them."""


class Layouts(Protocol):
    """What a plugin gives its CheckpointIO. A layout is valid within its context.

    If it also has a method `owns(model_or_optimizer)`, it is asked only about the objects for which that is true.
    """

    def model_layout(self, model: nn.Module) -> AbstractContextManager[ModelLayout]: ...

    def optimizer_layout(self, optimizer: Optimizer) -> AbstractContextManager[OptimizerLayout]: ...

    def runtime_info(self) -> RuntimeInfo: ...


class Boosted:
    """What `boost` returns. It knows its own layout, so a CheckpointIO without a plugin can save it too."""

    def _layout(self) -> AbstractContextManager[Any]:
        raise NotImplementedError


class PlainLayouts:
    """Stands in for a plugin where there is none."""

    def owns(self, value: object) -> bool:
        return isinstance(uncompiled(value) if isinstance(value, nn.Module) else value, Boosted)

    def model_layout(self, model: nn.Module) -> AbstractContextManager[ModelLayout]:
        return cast(Boosted, uncompiled(model))._layout()

    def optimizer_layout(self, optimizer: Optimizer) -> AbstractContextManager[OptimizerLayout]:
        return cast(Boosted, optimizer)._layout()

    def runtime_info(self) -> RuntimeInfo:
        kind = torch.accelerator.current_accelerator(check_available=True)
        # Asking an unused accelerator for its random state would take memory on it.
        if kind is None or not getattr(torch.get_device_module(kind), "is_initialized", lambda: True)():
            return RuntimeInfo()
        return RuntimeInfo(device=torch.device(kind.type, torch.accelerator.current_device_index()))
