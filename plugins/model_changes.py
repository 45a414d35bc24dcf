"""Noticing that a script has changed a model after `boost`, when its engine was built for the model as it was."""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from booster.checkpoint_io.core.torch_internals import local_tensor, tensor_version

_SUM_TYPES = {torch.bfloat16: torch.float32, torch.float16: torch.float32}


def changed_after_boost(name: str, how: str) -> RuntimeError:
    return RuntimeError(
        f"'{name}' {how} after boost(), which had already distributed the model. Make this change before boost()."
    )


def add_advice(error: Exception, advice: str) -> None:
    """The error keeps its type, since the script may catch it."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and "before boost()" not in error.args[0]:
        error.args = (f"{error.args[0]}\n{advice}",)


class EditWatch:
    """Tells whether the script has changed some tensors in place since this was created."""

    def __init__(self, tensors: Iterable[torch.Tensor], *, by_value: bool) -> None:
        """torch counts edits, but not those through `.data`. `by_value` finds those too, by reading all the values."""
        self._tensors, self._by_value = list(tensors), by_value
        self._before = self._marks()

    def _marks(self) -> list[tuple[int, str]]:
        sums = (_sum_of(each) if self._by_value else "" for each in self._tensors)
        return list(zip(map(tensor_version, self._tensors), sums, strict=True))

    def edited(self) -> torch.Tensor | None:
        """The first that has changed. Only the first call compares values."""
        now, self._by_value = self._marks(), False
        found = (each for each, old, new in zip(self._tensors, self._before, now, strict=True) if old != new)
        edited, self._before = next(found, None), [(version, "") for version, _ in now]
        return edited


def _sum_of(tensor: torch.Tensor) -> str:
    """As text, in which NaN equals NaN. The 8-bit floating-point types have no sum of their own."""
    values = local_tensor(tensor).detach()
    return repr(
        (values.view(torch.uint8) if values.element_size() == 1 else values)
        .sum(dtype=_SUM_TYPES.get(values.dtype))
        .item()
    )


class _Entry(NamedTuple):
    name: str
    shape: torch.Size
    dtype: torch.dtype


class ModelOutline:
    """A model's parameters as the engine knows them."""

    def __init__(self, module: nn.Module, current: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """`current` leads from a temporary copy of a parameter to the parameter."""
        self._module = module
        self._weak_current = weakref.WeakMethod(current)  # A cycle would keep the engine's memory until a collection.
        self._entries = {current(p): _Entry(name, p.shape, p.dtype) for name, p in module.named_parameters()}

    def _current(self, parameter: torch.Tensor) -> torch.Tensor:
        current = self._weak_current()
        return parameter if current is None else current(parameter)

    def refuse_resized(self, parameters: Container[torch.Tensor]) -> None:
        for parameter, entry in self._entries.items():
            if parameter.shape != entry.shape and parameter in parameters:
                raise changed_after_boost(entry.name, "was resized")

    def refuse_converted(self, parameters: Container[torch.Tensor]) -> None:
        for parameter, entry in self._entries.items():
            if parameter.dtype != entry.dtype and parameter in parameters:
                raise changed_after_boost(entry.name, f"was converted to {parameter.dtype}")

    def refuse_added(self) -> None:
        for name, parameter in self._module.named_parameters():
            if parameter not in self._entries and self._current(parameter) not in self._entries:
                raise changed_after_boost(name, "was added or replaced")

    @contextmanager
    def blaming_changes(self) -> Iterator[None]:
        """Many changes work under some engines. If an engine fails after one, its error also names the change."""
        try:
            yield
        except Exception as error:
            if change := self._first_change():
                add_advice(error, f"{change} after boost(). If that is the cause, do it before boost().")
            raise

    def _first_change(self) -> str | None:
        for name, held in self._module.named_parameters():
            parameter = self._current(held)
            entry = self._entries.get(parameter)
            if entry is None:
                return f"'{name}' was added or replaced"
            if entry.dtype != parameter.dtype:
                return f"'{name}' was converted to {parameter.dtype}"
        return None
