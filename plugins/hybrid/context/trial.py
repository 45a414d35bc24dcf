"""Whether a layer may be given a part of a sequence: outside its attention function, tokens must not meet."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from booster.plugins.hybrid.context.arguments import LayerCall, first_output
from booster.plugins.hybrid.context.attention import Sequence, attention_modules

_TOKENS = 13
"""A prime, so that it is unlikely to be the size of anything else."""
_TOLERANCE = 0.02
"""As a share of what the layer adds to the hidden states. It allows for bf16."""


def obstacle(layer: nn.Module, call: LayerCall, length: int) -> str | None:
    """Why the layer cannot take a part of a sequence, if it cannot. `call` is a real one, for sequences of `length`.

    The layer runs on a few random tokens, of which each attends only to itself. They must get the same outputs in
    reverse order, and stay finite between tokens of NaN, which shows even the faintest influence.
    """
    like, generator = call.hidden, torch.Generator().manual_seed(0)
    tokens = torch.randn(len(like), _TOKENS, like.shape[-1], generator=generator, device="cpu").to(like)
    poisoned = tokens.clone()
    poisoned[:, ::2] = math.nan
    positions = torch.arange(_TOKENS, device=like.device) % length

    def run(hidden: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        small = call.for_tokens(lambda tensor, dim: tensor.index_select(dim, index), Sequence(None, length, None))
        small = small.with_hidden(hidden.clone())
        return first_output(type(layer).forward(layer, *small.args, **small.kwargs)).float()

    try:
        with _undisturbed(layer, like.device), _CountingPositions(layer) as counting:
            forwards, backwards = run(tokens, positions), run(tokens.flip(1), positions.flip(0)).flip(1)
            beside_nan = run(poisoned, positions)[:, 1::2]
    except Exception as error:
        return f"a part of a sequence fails with {type(error).__name__}: {error}"
    if counting.has_counted:
        return "attention numbers the tokens itself, instead of taking their position_ids"
    errors, changes = ((forwards - other).norm(dim=-1) for other in (backwards, tokens))
    is_infected = (beside_nan.isnan() & forwards[:, 1::2].isfinite()).any()
    # Rounding may send a single token to another expert, so the median counts.
    if is_infected or (errors / changes).nan_to_num().median() > _TOLERANCE:
        return "tokens affect each other outside transformers' attention function, or that gets no keyword arguments"
    return None


@contextmanager
def _undisturbed(layer: nn.Module, device: torch.device) -> Iterator[None]:
    modes = {module: module.training for module in layer.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class _CountingPositions(TorchFunctionMode):
    """Notices `torch.arange(tokens)` in attention. What a model makes of that may show only in long sequences."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.has_counted = self._in_attention = False
        self._handles = []
        for module in filter(lambda each: hasattr(each, "is_causal"), attention_modules(layer)):
            self._handles += [
                module.register_forward_pre_hook(lambda *_: setattr(self, "_in_attention", True)),
                module.register_forward_hook(lambda *_: setattr(self, "_in_attention", False)),
            ]

    def __exit__(self, *details: object) -> None:
        for handle in self._handles:
            handle.remove()
        super().__exit__(*details)  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.has_counted |= self._in_attention and function is torch.arange and len(result) == _TOKENS
        return result
