"""A loss that does not depend on the model, as a script makes for a batch without labels.

The other ranks wait for this one's gradients, so its backward pass must go through the model all the same.
"""

from collections.abc import Sequence

import torch
from torch.autograd.function import BackwardCFunction

from booster.plugins.engine import Engine
from booster.plugins.weighting import scaled

_MAX_NODES = 16
"""A graph that is larger than this is taken to include a model."""


def through_models(loss: torch.Tensor, engines: Sequence[Engine]) -> torch.Tensor:
    """The loss, plus zero times the models' latest outputs if it is a constant."""
    references = [reference for engine in engines for reference in engine.latest_outputs]
    for engine in engines:
        engine.latest_outputs = []
    if not references or not is_constant(loss):
        return loss
    outputs = [output for reference in references if (output := reference()) is not None]
    if not outputs:
        raise RuntimeError(
            "This rank's loss does not depend on the model, so the other ranks would wait for its gradients without "
            "end. Compute it from the outputs, as by outputs.sum() * 0, or pass the usual loss with weight=0."
        )
    return plus_zero_times(loss, outputs)


def plus_zero_times(loss: torch.Tensor, outputs: list[torch.Tensor]) -> torch.Tensor:
    sums = [output.sum().real.float() for output in outputs if output.requires_grad]
    return loss + scaled(torch.stack(sums).sum(), 0).nan_to_num() if sums else loss


def is_constant(loss: torch.Tensor) -> bool:
    waiting = [loss.grad_fn]
    for _ in range(_MAX_NODES):
        if not waiting:
            return True
        if (node := waiting.pop()) is not None:
            # A custom function, such as reentrant checkpointing, may hide the parameters that it uses.
            if isinstance(node, BackwardCFunction) or isinstance(getattr(node, "variable", None), torch.nn.Parameter):
                return False
            waiting += [following for following, _ in node.next_functions]
    return False
