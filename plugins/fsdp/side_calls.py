"""Calls that do not come through the boosted model's `forward`: of a submodule, or by another method of the model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn

from booster.plugins.fsdp import internals
from booster.plugins.fsdp.exits import Exits
from booster.plugins.torch_internals import count_forward_hooks, current_backward_id, new_hook_key, surround_forward


class SideCalls:
    """Gathers a unit around a call of any of its members, if the unit's own forward pass has not."""

    def __init__(
        self,
        outermost_call: Callable[[], AbstractContextManager[None]],
        before_gather: Callable[[nn.Module], None],
        after_gather: Callable[[nn.Module], None],
    ) -> None:
        self._outermost_call, self._before_gather, self._after_gather = outermost_call, before_gather, after_gather
        self._members: dict[nn.Module, tuple[nn.Module, Exits, int]] = {}
        """For each module, its unit, that unit's exits, and the number of forward hooks that are Booster's."""
        self._calls: list[tuple[nn.Module, bool, ExitStack]] = []
        """The side calls under way: the module, whether its unit was gathered for it, and what to undo after it."""
        self._hook_key = new_hook_key()
        self.in_pass = False

    def watch(self, member: nn.Module, unit: nn.Module, exits: Exits, scripts_hooks: int) -> None:
        # A deep copy of the member keeps a lambda as it is, but would copy the owner of a bound method.
        surround_forward(
            member,
            self._hook_key,
            lambda module, _: self._enter(module),
            lambda module, _, outputs: self._leave(module, outputs),
        )
        self._members[member] = unit, exits, count_forward_hooks(member) - scripts_hooks

    def _enter(self, module: nn.Module) -> None:
        if torch.compiler.is_compiling() or module not in self._members:
            return
        unit, _, _ = self._members[module]
        gathers = module is not unit and internals.is_idle(unit)
        outermost = not self.in_pass and current_backward_id() == -1  # A backward pass may recompute activations.
        if not outermost and not gathers:
            return
        with ExitStack() as stack:
            if outermost:
                stack.enter_context(self._outermost_call())
            if gathers:
                self._before_gather(unit)
                internals.begin_forward(unit)
                self._after_gather(unit)
            self._calls.append((module, gathers, stack.pop_all()))

    def _leave(self, module: nn.Module, outputs: Any) -> Any:
        if torch.compiler.is_compiling() or module not in self._members:
            return None
        unit, exits, own_hooks = self._members[module]
        if module is not unit and count_forward_hooks(module) > own_hooks:
            exits.seen_by_hooks.append(outputs)
        if not self._calls or self._calls[-1][0] is not module:
            return None
        _, gathered, stack = self._calls.pop()
        with stack:
            return internals.end_forward(unit, exits.end(unit, (), outputs)) if gathered else None
