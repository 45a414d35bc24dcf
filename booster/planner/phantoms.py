"""Tensors that have a shape and no memory, and that the model takes for CPU tensors.

Masks, positions and indices stay real while they are small, because models branch on them. With torch's fake tensors
those branches fail, and transformers builds the attention masks that it leaves out in a real run.
"""

from typing import Any

import torch

from booster.planner import torch_internals
from booster.plugins.torch_internals import map_tensors, tensors_in

_MOST_REAL_INTEGERS, _MOST_REAL_FLOATS = 1 << 22, 1 << 14


class Phantom(torch.Tensor):
    meta: torch.Tensor

    __torch_function__ = torch_internals.without_torch_function

    @staticmethod
    def __new__(cls, meta: torch.Tensor) -> "Phantom":
        phantom: Phantom = torch_internals.cpu_tensor_without_memory(cls, meta)
        phantom.meta = meta
        return phantom

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run(operator, args, kwargs or {})


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """It lives as long as the memory of a real tensor would."""
    return (tensor.meta if isinstance(tensor, Phantom) else tensor).untyped_storage()


def phantom_parameter(shape: tuple[int, ...], dtype: torch.dtype, *, trained: bool) -> torch.Tensor:
    phantom = Phantom(torch.empty(shape, dtype=dtype, device="meta"))
    return torch_internals.as_parameter(phantom.requires_grad_(trained))


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """For a buffer or an input on any device. Ones are valid as ids, as labels and as a mask."""
    if not _is_small(tensor):
        return Phantom(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    return torch.ones_like(tensor, device="cpu") if _lacks_values(tensor) else tensor.detach().to("cpu", copy=True)


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= (_MOST_REAL_FLOATS if tensor.is_floating_point() else _MOST_REAL_INTEGERS)


def _lacks_values(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Phantom) or not tensor.is_cpu


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, Phantom):
        return tensor.meta
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Compute an operator's values if they are known and few, and otherwise only its shapes."""
    inputs = tensors_in((args, kwargs))
    known = not any(map(_lacks_values, inputs))
    aliases = operator.is_view or torch_internals.writes_in_place(operator)
    if operator is torch_internals.ITEM:
        return operator(*args) if known else torch.zeros((), dtype=args[0].dtype).item()
    if operator is torch.ops.aten.rand.default and not args[0]:  # The peak comes in a step that drops no layer.
        return torch.ones(())
    on_cpu = {**kwargs, "device": torch.device("cpu")} if "device" in kwargs else kwargs
    needs_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.intersection(operator.tags)
    if known and (aliases or needs_values):
        return operator(*args, **on_cpu)
    results, originals = _run_on_meta(operator, args, kwargs)
    if known and all(map(_is_small, tensors_in(results))):
        return operator(*args, **on_cpu)

    def wrap(result: torch.Tensor) -> torch.Tensor:
        if id(result) in originals:
            return originals[id(result)]
        if aliases or result.is_floating_point() or result.is_complex() or not _is_small(result):
            return Phantom(result)
        if operator is torch.ops.aten.topk.default:  # A router then gives all experts equally many tokens.
            choices = args[0].shape[args[2] if len(args) > 2 else -1]
            return torch.arange(result.numel()).remainder_(choices).view(result.shape)
        return torch.zeros(result.shape, dtype=result.dtype)

    results = map_tensors(wrap, results)
    if torch.Tag.inplace_view in operator.tags:
        return torch_internals.follow_change_of_shape(operator, args, kwargs, results)
    return results


def _run_on_meta(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[int, torch.Tensor]]:
    """Returns the results, and the input that each meta tensor stands for."""
    originals: dict[int, torch.Tensor] = {}
    metas = []

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        metas.append(_to_meta(tensor))
        originals[id(metas[-1])] = tensor
        return metas[-1]

    if operator is torch.ops.aten.index.Tensor:
        args = args[0], [each for index in args[1] for each in _positions(index)]
    args, kwargs = map_tensors(convert, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    results = _grouped_mm(*args, **kwargs) if operator is torch_internals.GROUPED_MM else operator(*args, **kwargs)
    return results, {id(each): originals[id(each)] for each in tensors_in(results) if id(each) in originals}


def _positions(index: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """How much a mask selects depends on its values, which the meta device would not see."""
    is_mask = index is not None and index.dtype == torch.bool and not _lacks_values(index)
    return index.nonzero(as_tuple=True) if index is not None and is_mask else (index,)


def _grouped_mm(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """torch's meta kernel takes only bf16, though the real ones take other types too."""
    if left.ndim == right.ndim:
        return left.new_empty(len(offs if left.ndim == 2 else left), left.shape[-2], right.shape[-1])
    return left.new_empty(left.shape[-2], right.shape[-1])
