"""The private names of torch that checkpoints rely on. tests/checkpoint_io/test_internals.py pins each."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

COMPILED_PREFIX = "_orig_mod."
RECOMPUTED_PREFIX = "_checkpoint_wrapped_module."

F = TypeVar("F", bound=Callable[..., Any])


def disable_dynamo(function: F) -> F:
    """`torch.compiler.disable`, without importing the compiler until the function is called."""
    return cast(F, torch._disable_dynamo(function))


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without importing the class. No instance can exist until something else has imported it."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> "TypeGuard[DTensor]":
    """Importing DTensor would take half as long as importing torch."""
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def is_sharded_tensor(value: object) -> bool:
    """Whether it is the forerunner of DTensor, which FSDP1's sharded state dicts hold."""
    return is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def split_factor(placement: Any) -> int | None:
    """Into how many blocks a sharding placement cuts a dimension before it shards each. None for other placements."""
    if is_instance(placement, "torch.distributed.tensor.placement_types", "_StridedShard"):
        return int(placement.split_factor)
    return 1 if placement.is_shard() else None


def is_fsdp1_parameter(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False)


def overlaps_with_ddp(zero_redundancy_optimizer: Any) -> bool:
    return bool(zero_redundancy_optimizer._overlap_with_ddp)


def pipeline_stages(value: Any) -> list[Any]:
    """This rank's stages, if the value is a schedule, a stage or a list of stages of torch.distributed.pipelining."""
    if is_instance(value, "torch.distributed.pipelining.schedules", "_PipelineSchedule"):
        return list(value._stages) if hasattr(value, "_stages") else [value._stage]
    stages = list(value) if isinstance(value, list | tuple) else [value]
    are_stages = all(is_instance(each, "torch.distributed.pipelining.stage", "_PipelineStageBase") for each in stages)
    return stages if are_stages else []


def is_fsdp_class(kind: type) -> bool:
    """Whether `fully_shard` made this class. Like `is_dtensor`, it imports nothing."""
    return issubclass(kind, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's memory of a tensor. Unlike `to_local`, it costs no autograd call."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper, or the module itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def tensor_version(tensor: torch.Tensor) -> int:
    """How often a tensor has been changed in place."""
    return tensor._version


def loading_functions(module: nn.Module, *, is_root: bool) -> tuple[list[Any], list[Any]]:
    """What `load_state_dict` runs for a module besides the usual copying: up to that copying, and after it."""
    names = ["_load_from_state_dict", *["load_state_dict"] * is_root]
    methods = {name: getattr(module, name) for name in names}
    before = [each for name, each in methods.items() if getattr(each, "__func__", None) is not getattr(nn.Module, name)]
    before += [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    return before, list(module._load_state_dict_post_hooks.values())


@contextmanager
def without_fsdp_load_hooks(root: nn.Module) -> Iterator[None]:
    """They look at the sharded parameters again, in case a load has replaced them."""
    tables = [
        hooks
        for each in root.modules()
        for hooks in (each._load_state_dict_post_hooks, each._load_state_dict_pre_hooks)
    ]
    before = [table.copy() for table in tables]
    try:
        for table in tables:
            for key, hook in list(table.items()):
                if getattr(getattr(hook, "hook", hook), "__module__", "").startswith("torch.distributed.fsdp"):
                    del table[key]
        yield
    finally:
        for table, hooks in zip(tables, before, strict=True):
            table.update(hooks)


def parameter_tables(root: nn.Module) -> list[dict[str, Any]]:
    return [module._parameters for module in root.modules()]


def module_members(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The tables of a module's own parameters, buffers and children, with the entries that are None."""
    return module._parameters, module._buffers, module._modules


def module_versions(state_dict: Any) -> dict[str, Any]:
    """The versions of the modules, by which their loading code knows an old checkpoint."""
    return dict(getattr(state_dict, "_metadata", {}))


def with_versions(state_dict: Any, versions: Any) -> Any:
    if versions is not None:
        state_dict._metadata = versions
    return state_dict


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def run_load_hooks(optimizer: torch.optim.Optimizer) -> None:
    # An optimizer that wraps another often skips the constructor that makes this table.
    for hook in getattr(optimizer, "_optimizer_load_state_dict_post_hooks", {}).values():
        hook(optimizer)


def empty_host_cache() -> None:
    """Unpin the memory that torch keeps for later pinned tensors. In torch 2.11 this has no public name."""
    empty = getattr(torch.accelerator, "empty_host_cache", None) or getattr(torch._C, "_host_emptyCache", None)
    device = torch.accelerator.current_accelerator()
    if empty is not None and device is not None and device.type in ("cuda", "xpu"):  # It crashes without such a cache.
        empty()


def rebuild_tensor(storage: Any, offset: int, size: Any, stride: Any, *_: object) -> torch.Tensor:
    """Rebuild a tensor from the arguments that `torch.save` pickles, without its backward hooks."""
    tensor: torch.Tensor = torch._utils._rebuild_tensor_v2(storage, offset, size, stride, False, OrderedDict())
    return tensor


def rebuild_typed_tensor(storage: Any, offset: int, size: Any, stride: Any, *rest: Any) -> torch.Tensor:
    """Likewise, for the types that have no storage class of their own, such as the 8-bit floating-point ones."""
    tensor: torch.Tensor = torch._utils._rebuild_tensor_v3(storage, offset, size, stride, False, OrderedDict(), rest[2])
    return tensor


@contextmanager
def bad_arguments_as_value_error() -> Iterator[None]:
    """Turn torch's RuntimeError for a bad argument into a ValueError, to tell it from a failing device."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ValueError(str(error)) from error
