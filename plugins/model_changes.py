"""Noticing that a script has changed a model after `boost`, when its engine was built for the model as it was."""

import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn


def changed_after_boost(name: str, how: str) -> RuntimeError:
    return RuntimeError(
        f"'{name}' {how} after boost(), which had already distributed the model. Make this change before boost()."
    )


def add_advice(error: Exception, advice: str) -> None:
    """The error keeps its type, since the script may catch it."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and "before boost()" not in error.args[0]:
        error.args = (f"{error.args[0]}\n{advice}",)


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
