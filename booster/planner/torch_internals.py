"""The private names of torch that tracing relies on. tests/planner/test_tracing.py exercises each."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

__all__ = ["TorchDispatchMode"]

GROUPED_MM = torch.ops.aten._grouped_mm.default
ITEM = torch.ops.aten._local_scalar_dense.default
CAST = torch.ops.aten._to_copy.default


def cpu_tensor_without_memory(kind: type[torch.Tensor], like: torch.Tensor) -> Any:
    """An instance of a subclass whose `__torch_dispatch__` answers for all operators."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=torch.device("cpu")
    )


def as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """Make an instance of a tensor subclass count as an `nn.Parameter`."""
    tensor._is_param = True
    return tensor


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def follow_change_of_shape(operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """After an operator such as `squeeze_`, give the subclass's instance its new shape."""
    return return_and_correct_aliasing(operator, args, kwargs, result)


without_torch_function: Callable[..., Any] = torch._C._disabled_torch_function_impl
