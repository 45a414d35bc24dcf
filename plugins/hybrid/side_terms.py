"""Loss terms that do not come through a model's outputs, which a split model cannot always follow.

A hook or a stored tensor may serve a loss or only a log, and nothing shows which. So these warn.
"""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from booster.plugins.torch_internals import forward_hooks, graph_node_number, tensors_in

_FIX = "Take the term from the model's outputs, or use a plugin that does not split the model, such as 'zero3'."
_LIBRARIES = ("booster", "torch", "transformers", "peft")


class SideTerms:
    def __init__(self, root: nn.Module, split: Iterable[nn.Module], early: Iterable[nn.Module]) -> None:
        """`split` modules see only a part of their activations. `early` ones run in a stage before the last."""
        self._names = {module: name for name, module in root.named_modules()}
        self._early = list(early)
        self._unwarned = dict.fromkeys(split, "sees only this rank's part of the activations")
        self._unwarned |= dict.fromkeys(self._early, "runs in another stage than the criterion")
        self._judged: set[tuple[nn.Module, str]] = set()

    def warn_of_hooks(self) -> None:
        for module, problem in self._unwarned.items():
            if any(_library_of(hook) not in _LIBRARIES for hook in forward_hooks(module)):
                warnings.warn(
                    f"A forward hook on '{self._names[module]}' {problem}, so a loss term from it would be wrong. "
                    + _FIX,
                    stacklevel=1,
                )
                self._unwarned = {}
                return

    def warn_of_stored_terms(self, handover: Any) -> None:
        """Look for tensors that a stage has left on its modules, and that do not lead to its result."""
        stored = {
            (module, name): nodes
            for module in self._early
            for name, value in vars(module).items()
            if not name.startswith("_") or isinstance(value, torch.Tensor)
            if isinstance(value, torch.Tensor | list | tuple | dict) and (module, name) not in self._judged
            if (nodes := {tensor.grad_fn for tensor in tensors_in(value)} - {None})
        }
        self._judged.update(stored)
        used = set(_graph(tensors_in(handover))) if stored else set()
        if lost := next((key for key, nodes in stored.items() if not nodes <= used), None):
            warnings.warn(
                f"'{self._names[lost[0]]}.{lost[1]}' is computed in another stage than the criterion, so a loss term "
                f"from it would be lost. {_FIX} If it is not for the loss, detach it.",
                stacklevel=1,
            )


def parameters_used_since(loss: torch.Tensor, first_node: int) -> list[torch.Tensor]:
    """The parameters that enter a loss directly, through operations from that number on."""
    return [node.variable for node in _graph([loss], first_node) if hasattr(node, "variable")]


def _graph(results: list[torch.Tensor], first_node: int = 0) -> Iterator[Node]:
    seen, waiting = set(), [result.grad_fn for result in results]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and graph_node_number(node) >= first_node:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def _library_of(hook: Any) -> str:
    while isinstance(hook, partial):
        hook = hook.func
    return str(getattr(hook, "__module__", "")).partition(".")[0]
