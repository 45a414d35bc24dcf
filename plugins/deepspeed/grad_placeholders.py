"""What `.grad` holds while DeepSpeed keeps the gradients elsewhere.

Were it None, `torch.nn.utils.clip_grad_norm_` would clip nothing and say nothing.
"""

from collections.abc import Iterable
from typing import Any

import torch

from booster.plugins.torch_internals import tensor_without_memory


class _Unreadable(torch.Tensor):
    zeroed = False

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.zero_.default:
            args[0].zeroed = True
            return args[0]
        raise RuntimeError(
            "DeepSpeed keeps gradients in its own partitions, so `.grad` cannot be read or changed. Clip with the "
            "plugin's max_norm or optimizer.clip_grad_by_norm(), which also returns the norm."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that DeepSpeed keeps>"


class StandIns:
    def __init__(self) -> None:
        self._parameters: list[torch.Tensor] = []

    def place(self, parameters: Iterable[torch.Tensor]) -> None:
        self._parameters = list(parameters)
        for parameter in self._parameters:
            parameter.grad = tensor_without_memory(_Unreadable, parameter)

    def dropped(self) -> list[torch.Tensor]:
        """The parameters whose gradient the user has dropped or zeroed since the stand-ins were placed."""
        return [p for p in self._parameters if p.grad is None or getattr(p.grad, "zeroed", False)]

    def lift(self) -> list[torch.Tensor]:
        """Take them away, and return the `dropped` parameters."""
        dropped = self.dropped()
        parameters, self._parameters = self._parameters, []
        for parameter in parameters:
            if isinstance(parameter.grad, _Unreadable):
                parameter.grad = None
        return dropped
