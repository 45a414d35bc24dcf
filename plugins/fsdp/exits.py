"""The ways by which tensors leave a unit's forward pass, and by which gradients come back.

FSDP gathers a unit for the backward pass, and reduces its gradients, only if a gradient reaches one of the tensors that
the unit returned in a container. A loss may as well come from an object's attribute, from an auxiliary term that a
layer has kept, or from what a forward hook has seen.
"""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook

from booster.checkpoint_io.core.torch_internals import disable_dynamo
from booster.plugins.fsdp import internals
from booster.plugins.outputs import tensors_within
from booster.plugins.torch_internals import (
    is_view,
    map_tensors,
    next_node_number,
    node_number,
    own_attributes,
    tensors_in,
)

Slot = tuple[dict[str, Any], str, torch.Tensor]
"""A module's table of parameters, a name in it, and the shard that it holds while the unit is not gathered."""


class Exits:
    def __init__(self, unit: nn.Module, members: list[nn.Module], slots: list[Slot]) -> None:
        self._unit, self._members, self._slots = unit, members, slots
        self._first_node = 0
        self.seen_by_hooks: list[Any] = []

    def begin(self) -> None:
        self._first_node = next_node_number()
        self.seen_by_hooks.clear()

    @disable_dynamo
    def end(self, _: nn.Module, args: object, outputs: Any) -> Any:
        """Call it before FSDP ends the forward pass. It returns the outputs to use."""
        seen, self.seen_by_hooks = self.seen_by_hooks, []
        if not torch.is_grad_enabled():
            return outputs
        outputs = _renewed(outputs)
        kept = [value for member in self._members for value in own_attributes(member)]
        exits = [t for t in tensors_within(outputs, seen, kept) if node_number(t) >= self._first_node]
        returned = {id(tensor) for tensor in tensors_in(outputs)}
        for tensor in exits:
            if id(tensor) not in returned:
                tensor.register_hook(partial(internals.begin_backward, self._unit))
        if exits and not hasattr(self._unit, "set_reduce_scatter_unused_params"):
            register_multi_grad_hook(exits, self._start_from_zeros, mode="any")
        return outputs

    def _start_from_zeros(self, grad: torch.Tensor) -> None:
        """Older FSDP exchanges only the gradients that exist, and would mix up parameters across ranks."""
        internals.begin_backward(self._unit, grad)
        for table, name, _ in self._slots:
            if table[name].grad is None and table[name].requires_grad:
                table[name].grad = torch.zeros_like(table[name])


def _renewed(outputs: Any) -> Any:
    """Copy the outputs whose hook could be lost or come too late.

    An in-place operation on a view drops its hooks. And autograd runs the latest nodes first, so a term that the unit
    has computed after its outputs would need the parameters before they are gathered.
    """
    latest = max(map(node_number, tensors_in(outputs)), default=-1)
    late = latest < next_node_number() - 1
    return map_tensors(lambda t: t.clone() if t.requires_grad and (late or is_view(t)) else t, outputs)
