"""Where a GPU keeps other tensors for the backward pass than the CPU does, make a trace keep the GPU's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from booster.plugins.torch_internals import map_tensors

_IN_FP32 = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__ __rpow__ softplus
    layer_norm rms_norm group_norm cosine_similarity logsumexp interpolate""".split()
)
"""CUDA's autocast casts the inputs of these to fp32, and the CPU's does not."""

_WITH_FP32_RESULT = frozenset("softmax log_softmax cumprod cumsum sum".split())
"""It gives these an fp32 result, unless the call names a type."""


class GpuKernels(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function in _REPLACEMENTS:
            return _REPLACEMENTS[function](*args, **kwargs)
        if function is F.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            with self:  # It calls the attention kernel from within.
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        if name in _IN_FP32 and torch.is_autocast_enabled("cpu"):
            args, kwargs = map_tensors(lambda tensor: _cast(tensor, torch.float32), (args, kwargs))
        elif name in _WITH_FP32_RESULT and torch.is_autocast_enabled("cpu") and _stays_half(*args, **kwargs):
            kwargs = {**kwargs, "dtype": torch.float32}
        return function(*args, **kwargs)


def _stays_half(input: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    names_type = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
    return input.dtype in (torch.bfloat16, torch.float16) and not names_type


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


class _FusedAttention(torch.autograd.Function):
    """It keeps its inputs, its output and one number for each query, and never the matrix of scores."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: Any) -> torch.Tensor:
        output = query.new_empty(*query.transpose(-3, -2).shape[:-1], value.shape[-1]).transpose(-3, -2)
        ctx.save_for_backward(query, key, value, bias, output, query.new_empty(query.shape[:-1], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return tuple(torch.empty_like(tensor) if needed else None for tensor, needed in inputs)


_fused_attention: Callable[..., torch.Tensor] = _FusedAttention.apply


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any = None, *_: Any, **__: Any
) -> torch.Tensor:
    inputs = query, key, value, attn_mask
    if torch.is_autocast_enabled("cpu"):
        inputs = map_tensors(lambda tensor: _cast(tensor, torch.get_autocast_dtype("cpu")), inputs)
    bias = inputs[3]
    if bias is not None and bias.dtype == torch.bool:  # Each call turns a boolean mask into one that it can add.
        bias = bias.to(inputs[0].dtype)
    return _fused_attention(*inputs[:3], bias)


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """The fused kernel keeps a mask of bytes, where the CPU keeps one in the input's type."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return F.dropout(input, p, training, inplace)


def _cross_entropy(input: torch.Tensor, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """CUDA's autocast widens the logarithms of the probabilities, and the CPU's the logits."""
    if args or target.is_floating_point() or kwargs.pop("label_smoothing", 0) or input.ndim < 2:
        return F.cross_entropy(input, target, *args, **kwargs)
    return F.nll_loss(input.log_softmax(1), target, **kwargs)


_REPLACEMENTS: dict[Any, Callable[..., torch.Tensor]] = {
    F.scaled_dot_product_attention: _attention,
    F.dropout: _dropout,
    F.cross_entropy: _cross_entropy,
}
