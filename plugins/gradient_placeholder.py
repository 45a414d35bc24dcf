"""What `.grad` holds for a gradient that only another rank has.

Were it None, `torch.nn.utils.clip_grad_norm_` would measure a part of the model and say nothing.
"""

from typing import Any

import torch

from booster.plugins.torch_internals import tensor_without_memory

_EDITS = ("zero_", "mul_", "div_", "clamp_")
"""Element-wise edits need no values from here: the owner makes the same ones to the real gradient."""


class _Placeholder(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, (target, *operands) = function.overloadpacket.__name__, args
        if not any(isinstance(each, list | tuple | _Placeholder) for each in operands):
            if name in _EDITS:
                return target
            if name.removeprefix("_foreach_") in _EDITS:
                real = [tensor for tensor in target if not is_placeholder(tensor)]
                return function(real, *operands, **kwargs or {}) if real else None
        raise RuntimeError(
            "With reduce_to_owner, only the rank that updates a parameter has its gradient, so `.grad` cannot be read "
            "here. Clip with the plugin's max_norm or optimizer.clip_grad_by_norm(), which also returns the norm, or "
            "turn reduce_to_owner off."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that another rank has>"


def placeholder_for(parameter: torch.Tensor) -> torch.Tensor:
    return tensor_without_memory(_Placeholder, parameter)


def is_placeholder(grad: torch.Tensor | None) -> bool:
    return isinstance(grad, _Placeholder)
