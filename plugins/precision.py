"""Mixed precision: its names, and the loss scale that fp16 needs."""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from booster.checkpoint_io.core.dtypes import parse_dtype
from booster.checkpoint_io.layouts.stateful import ValidatedStateful
from booster.plugins import gradients


def parse_precision(value: str | torch.dtype | None) -> torch.dtype | None:
    """The type to compute in, or None if the value leaves that open."""
    if value is None:
        return None
    dtype = torch.float32 if str(value).lower() in ("no", "none") else parse_dtype(value)
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"The precision {value!r} is not supported. Use 'fp32', 'bf16' or 'fp16'.")
    return dtype


class LossScaler(ValidatedStateful):
    """The policy of `torch.amp.GradScaler`, for any number of optimizers and without its `update()` call.

    One loss may feed several optimizers, so all share one scale. It changes at the first backward pass after a step.
    Gradients that are still being accumulated are scaled for each backward pass, and unscaled after it.
    """

    def __init__(
        self,
        scale: float,
        growth_factor: float,
        backoff_factor: float,
        growth_interval: int,
        hysteresis: int,
        least: float | None,
        most: float | None,
    ) -> None:
        self._scale = float(scale)
        self._growth, self._backoff, self._interval = growth_factor, backoff_factor, growth_interval
        self._hysteresis, self._least, self._most = hysteresis, least or torch.finfo(torch.float32).tiny, most
        self._good_steps = self._overflows = 0
        self._overflow: bool | None = None
        """Whether a step since the last update overflowed; None if there was no step."""
        self._gradients_are_scaled = False
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.backward_passes = 0

    def _multiply_gradients(self, factor: float) -> None:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        gradients.multiply(gradients.local_values({p for group in groups for p in group["params"]}), factor)

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        if not self._gradients_are_scaled:
            self._scale, self._good_steps, self._overflows = self._updated()
            self._overflow, self._gradients_are_scaled = None, True
            self._multiply_gradients(self._scale)
        self.backward_passes += 1
        return loss.float() * self._scale

    def unscale(self) -> None:
        if self._gradients_are_scaled:
            self._gradients_are_scaled = False
            self._multiply_gradients(1 / self._scale)

    def record_step(self, *, overflow: bool) -> None:
        self._overflow = overflow or bool(self._overflow)

    def _updated(self) -> tuple[float, int, int]:
        if self._overflow is None:
            return self._scale, self._good_steps, self._overflows
        if self._overflow:
            factor = self._backoff if self._overflows + 1 >= self._hysteresis else 1
            return max(self._scale * factor, self._least), 0, self._overflows + 1
        if self._good_steps + 1 < self._interval:
            return self._scale, self._good_steps + 1, self._overflows
        grown = min(self._scale * self._growth, self._most or float("inf"))
        return (grown if grown <= torch.finfo(torch.float32).max else self._scale), 0, 0

    def state_dict(self) -> dict[str, Any]:
        scale, good_steps, overflows = self._updated()
        return {"scale": scale, "good_steps": good_steps, "overflows": overflows}

    def check_state(self, state: Any) -> str | None:
        usable = (
            0 < float(state["scale"]) < float("inf")
            and min(int(state["good_steps"]), int(state.get("overflows", 0))) >= 0
        )
        return None if usable else "the loss scale is out of range"

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.unscale()
        self._scale, self._good_steps, self._overflow = float(state["scale"]), int(state["good_steps"]), None
        self._overflows = int(state.get("overflows", 0))
