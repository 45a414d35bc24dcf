"""Mixed precision: its names, and the loss scale that fp16 needs."""

import weakref
from typing import Any, Protocol

import torch

from booster.checkpoint_io.dtypes import parse_dtype
from booster.checkpoint_io.stateful import Stateful


def parse_precision(value: str | torch.dtype | None) -> torch.dtype | None:
    """The type to compute in, or None if the value leaves that open."""
    if value is None:
        return None
    dtype = torch.float32 if str(value).lower() in ("no", "none") else parse_dtype(value)
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"The precision {value!r} is not supported. Use 'fp32', 'bf16' or 'fp16'.")
    return dtype


class GradientOwner(Protocol):
    def _has_unsynced_gradients(self) -> bool: ...

    def _rescale_gradients(self, factor: float, scale: float) -> None: ...


class LossScaler(Stateful):
    """The policy of `torch.amp.GradScaler`, for any number of optimizers and without its `update()` call.

    One loss may feed several optimizers, so all share one scale. It changes at the first backward pass after a step,
    and gradients that are still being accumulated are converted to it.
    """

    def __init__(self, scale: float, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
        self._scale = float(scale)
        self._growth, self._backoff, self._interval = growth_factor, backoff_factor, growth_interval
        self._good_steps = 0
        self._overflow: bool | None = None
        """Whether a step since the last update overflowed; None if there was no step."""
        self.owners: weakref.WeakSet[GradientOwner] = weakref.WeakSet()
        self.backward_passes = 0

    @property
    def scale(self) -> float:
        """The scale that present gradients carry."""
        return self._scale

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        before = self._scale
        if not any(owner._has_unsynced_gradients() for owner in self.owners):  # an engine may hold those out of reach
            self._scale, self._good_steps = self._updated()
            self._overflow = None
        for owner in self.owners:
            owner._rescale_gradients(self._scale / before, self._scale)
        self.backward_passes += 1
        return loss.float() * self._scale

    def record_step(self, *, overflow: bool) -> None:
        self._overflow = overflow or bool(self._overflow)

    def _updated(self) -> tuple[float, int]:
        if self._overflow is None:
            return self._scale, self._good_steps
        if self._overflow:
            return max(self._scale * self._backoff, torch.finfo(torch.float32).tiny), 0
        if self._good_steps + 1 < self._interval:
            return self._scale, self._good_steps + 1
        grown = self._scale * self._growth
        return (grown if grown <= torch.finfo(torch.float32).max else self._scale), 0

    def state_dict(self) -> dict[str, Any]:
        scale, good_steps = self._updated()
        return {"scale": scale, "good_steps": good_steps}

    def misfit(self, state: Any) -> str | None:
        usable = 0 < float(state["scale"]) < float("inf") and int(state["good_steps"]) >= 0
        return None if usable else "the loss scale is out of range"

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale, self._good_steps, self._overflow = float(state["scale"]), int(state["good_steps"]), None
