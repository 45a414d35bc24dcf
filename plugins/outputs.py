"""Finding the tensors in whatever a model takes or returns, and noticing when a backward pass reaches them."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook

from booster.checkpoint_io.core.torch_internals import disable_dynamo
from booster.plugins.torch_internals import accumulates_all_gradients

_MAX_OBJECTS = 10_000
"""The search is breadth first and ends here, since an output may refer to a whole dataset or tokenizer."""

_PLAIN = (str, bytes, int, float, type(None), type, nn.Module)
_ENGINES = ("torch.distributed.", "booster.")
"""Their objects hang on the modules that they manage. They hold no results, and are large."""


def tensors_within(*values: Any) -> list[torch.Tensor]:
    """The tensors in containers and in the attributes of objects, such as a distribution. Modules are not searched."""
    tensors: list[torch.Tensor] = []
    seen: set[int] = set()
    waiting = deque(values)
    while waiting and len(seen) < _MAX_OBJECTS:
        value = waiting.popleft()
        if isinstance(value, _PLAIN) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        else:
            waiting.extend(_contents(value))
    return tensors


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if inspect.isroutine(value) or inspect.ismodule(value) or type(value).__module__.startswith(_ENGINES):
        return ()
    slots = [name for name, member in vars(type(value)).items() if inspect.ismemberdescriptor(member)]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


@disable_dynamo
def when_backward_reaches(outputs: Any, action: Callable[[], None]) -> list[torch.Tensor]:
    """Call a function in each `backward()` that passes through the outputs, but not in `torch.autograd.grad`.

    Returns the tensors that it watches.
    """

    def hook(_: torch.Tensor) -> None:
        if accumulates_all_gradients():
            action()

    if results := [tensor for tensor in tensors_within(outputs) if tensor.grad_fn is not None]:
        register_multi_grad_hook(results, hook, mode="any")
    return results
