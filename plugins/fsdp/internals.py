"""Every private name of FSDP2 that Booster relies on. tests/plugins/test_loss_terms.py checks what comes of them.

A unit is a module that `fully_shard` was applied to.
"""

from typing import Any

import torch


def initialise(root: Any) -> None:
    """FSDP takes the first unit that runs for the root, unless this was called."""
    root._get_fsdp_state()._lazy_init()


def is_idle(unit: Any) -> bool:
    """Whether the unit is in neither its forward nor its backward pass."""
    return bool(unit._get_fsdp_state()._training_state.name == "IDLE")


def begin_forward(unit: Any) -> None:
    unit._get_fsdp_state()._pre_forward(unit, (), {})


def end_forward(unit: Any, outputs: Any) -> Any:
    return unit._get_fsdp_state()._post_forward(unit, (), outputs)


def begin_backward(unit: Any, grad: torch.Tensor) -> None:
    """Gather the parameters, and have the gradients reduced by the end of the pass. It does nothing a second time."""
    unit._get_fsdp_state()._pre_backward(grad)


def is_in_backward(root: Any) -> bool:
    """It stays true after a backward pass that has raised an error, as FSDP never hears of that pass's end."""
    return bool(root._get_fsdp_state()._state_ctx.post_backward_final_callback_queued)
