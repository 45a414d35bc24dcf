"""Steps that follow the weighted mean of the losses of all replicas and all accumulated backward passes.

Engines average gradients over the replicas. So a pass multiplies its loss by its weight over the total weight so far,
averaged over the ranks, and the gradients of earlier passes shrink as that total grows. After every pass, `.grad` then
holds the gradient of the mean so far, and losses stay at the size for which fp16's loss scale was chosen.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from booster.checkpoint_io.core.torch_internals import local_tensor, tensor_version
from booster.plugins import distributed, gradients
from booster.plugins.data import epoch_end
from booster.plugins.sync_batchnorm import HostSyncBatchNorm

if TYPE_CHECKING:
    from booster.plugins.optimizer_wrapper import OptimizerWrapper

_MIXED = (
    "Only some of this step's backward passes have a weight, so their mean is not defined. Make each with "
    "booster.backward(loss, optimizer, weight=...), and add a term such as a penalty to each pass's loss. To drop the "
    "earlier passes, call zero_grad()."
)


def parse_weight(weight: Any) -> float:
    try:
        number = math.nan if isinstance(weight, str) else float(torch.as_tensor(weight, dtype=torch.float64).detach())
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"weight must be one finite number, 0 or more, such as a count of labels, not {weight!r}.")
    return number


def scaled(loss: torch.Tensor, factor: float) -> torch.Tensor:
    """The loss times a factor. For a factor of 0, the gradients are zeros even if the loss is a mean over nothing."""
    if factor == 1:
        return loss
    if factor == 0:
        # The pass must still run, as other ranks wait for its collectives. But 0 / 0 on the way would give NaN.
        seen, nodes = set(), [loss.grad_fn]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in seen and node.next_functions:
                seen.add(node)
                node.register_hook(_without_nan)
                nodes.extend(following for following, _ in node.next_functions)
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


def _without_nan(grads: tuple[torch.Tensor | None, ...], _: object) -> tuple[torch.Tensor | None, ...]:
    return tuple(grad if grad is None or grad.is_sparse else grad.nan_to_num() for grad in grads)


class TotalWeight:
    """The sum of the weights of one step's passes, averaged over the ranks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shared = self._own = 0.0
        self._problem: str | None = None
        self.is_shared = True
        """Whether all ranks know each other's weights."""
        self.is_closed = False
        """Whether the step is over."""
        self.passes = 0

    @property
    def value(self) -> float:
        """Until the weights are shared, it assumes that the other ranks' are the same as this one's."""
        return self._shared + self._own

    @property
    def shared_value(self) -> float:
        """The part that is the same on all ranks."""
        return self._shared

    def add(self, weight: Any, *, share: bool) -> float:
        """Count a pass, and return its weight. A bad one is reported on all ranks when the weights are next shared."""
        self.passes += 1
        try:
            number = parse_weight(weight)
        except ValueError as error:
            number, self._problem = 0.0, self._problem or str(error)
        if share:
            self.share(number)
        else:
            self._own, self.is_shared = self._own + number, False
        return number

    def share(self, number: float = 0.0) -> None:
        """All ranks must call it."""
        problem, self._problem = self._problem, None
        mean, problems = distributed.mean_over_ranks([self._own + number, problem is not None], self._device)
        if problems:
            rank, text = distributed.first_problem(problem)
            raise ValueError(f"A backward pass on rank {rank} was left out: {text}")
        self._shared, self._own, self.is_shared = self._shared + mean, 0.0, True


@dataclass
class Accumulation:
    """What an optimizer's gradients hold since its last `step` or `zero_grad`."""

    total: TotalWeight | None
    """None if the passes have no weights."""
    is_own: bool = True
    """False if the passes were made with another optimizer, whose loss may reach this one's parameters too."""
    divisor: float = 0.0
    """The gradients are those of the weighted sum of the losses, divided by this."""
    foreign: set[TotalWeight] = field(default_factory=set)
    """The means of other optimizers whose passes have also added to these gradients."""
    # How things stood after the last pass, to tell what the script has done since.
    had_gradients: bool = False
    zero_grad_calls: int = 0
    arrivals: int = 0


@contextmanager
def backward_pass(optimizer: "OptimizerWrapper", weight: Any) -> Iterator[float]:
    """Wrap a backward pass. It yields what to multiply the loss by."""
    if not any(engine.deferred for engine in optimizer._engines):
        epoch_end.before_backward(optimizer._setting.device)
    current = optimizer._accumulation
    if current is None or not current.is_own or _was_cleared(optimizer, current):
        followed = current.total if current is not None and not current.is_own and optimizer._has_gradients() else None
        end(optimizer)
        current = Accumulation(None if weight is None else TotalWeight(optimizer._setting.device))
        if followed is not None and not followed.is_closed:
            current.foreign.add(followed)
    elif (weight is None) != (current.total is None):
        raise ValueError(_MIXED)
    else:
        _refuse_other_passes(optimizer, current)
    optimizer._accumulation, factor, members = current, 1.0, [(optimizer, current)]
    if (total := current.total) is not None:
        members += _followers(optimizer, current)
        number, divisor = _count_pass(optimizer, total, weight)
        for member, accumulation in members:
            _rescale(member, accumulation, divisor)
        factor = number / divisor if number else 0.0
    with _noting_foreign_gradients(optimizer, total):
        yield factor
    for member, accumulation in members:
        accumulation.had_gradients, accumulation.zero_grad_calls = member._has_gradients(), _zero_grad_calls(member)
        accumulation.arrivals = member._gradient_arrivals()


def _count_pass(optimizer: "OptimizerWrapper", total: TotalWeight, weight: Any) -> tuple[float, float]:
    """Returns the pass's weight, and what to divide it and the earlier gradients by."""
    if not optimizer._rescales_between_passes:
        return total.add(weight, share=False), 1.0
    if not any(engine.deferred for engine in optimizer._engines):
        return total.add(weight, share=True), total.value
    # Gradients may cross between ranks within a pass, as in SyncBatchNorm, so all should divide by the same number.
    if optimizer._setting.scaler is None:
        return total.add(weight, share=False), total.shared_value or 1.0
    # fp16 needs a loss of the usual size. So a rank goes by its own weights, unless the ranks meet in each pass anyway.
    layers = (module for engine in optimizer._engines for module in engine.module.modules())
    meet = any(isinstance(layer, torch.nn.SyncBatchNorm | HostSyncBatchNorm) for layer in layers)
    return total.add(weight, share=meet), total.value


def finish(optimizer: "OptimizerWrapper") -> None:
    """Divide the gradients by the total weight, if that is still to do. All ranks must call it."""
    current = optimizer._accumulation
    if current is not None and current.total is not None and current.zero_grad_calls == _zero_grad_calls(optimizer):
        _refuse_other_passes(optimizer, current)
        if not current.total.is_shared:
            current.total.share()
        _rescale(optimizer, current, current.total.value)


def warn_of_overlap(optimizer: "OptimizerWrapper") -> None:
    """A later pass shrinks all that a gradient holds, including what another optimizer's loss has put there."""
    current = optimizer._accumulation
    if current is None or current.total is None or not current.foreign:
        return
    if max(total.passes for total in (current.total, *current.foreign)) > 1:
        warnings.warn(
            "Weighted passes with different optimizers seem to have accumulated in the same parameters, so this step "
            "is not that of their means. Add the losses up and pass them with one optimizer, or detach what a loss "
            "must not train.",
            stacklevel=4,
        )


def end(optimizer: "OptimizerWrapper") -> None:
    """The optimizer's next pass starts a new mean."""
    current, optimizer._accumulation = optimizer._accumulation, None
    if current is not None and current.is_own and current.total is not None:
        current.total.is_closed = True


@contextmanager
def _noting_foreign_gradients(optimizer: "OptimizerWrapper", total: TotalWeight | None) -> Iterator[None]:
    """Find out whether a weighted pass reaches the parameters of an optimizer that has a mean of its own."""
    others = {
        other: (theirs, _gradient_edits(other))
        for other in optimizer._all_optimizers()
        if other is not optimizer and (theirs := other._accumulation) and theirs.is_own and theirs.total
    }
    yield
    for other, (theirs, before) in others.items():
        if total is not None and _gradient_edits(other) != before:
            theirs.foreign.add(total)


def _gradient_edits(optimizer: "OptimizerWrapper") -> int:
    return sum(1 + tensor_version(local_tensor(p.grad)) for p in optimizer.parameters if p.grad is not None)


def _followers(optimizer: "OptimizerWrapper", leading: Accumulation) -> list[tuple["OptimizerWrapper", Accumulation]]:
    """One loss may train several optimizers. Those that have no passes of their own take part in this one's mean."""
    followers = []
    for other in optimizer._all_optimizers():
        theirs = other._accumulation
        if other is optimizer or (theirs is not None and theirs.is_own):
            continue
        if theirs is None or theirs.total is None or theirs.total.is_closed or not other._has_gradients():
            theirs = other._accumulation = Accumulation(leading.total, is_own=False, divisor=leading.divisor)
        if theirs.total is leading.total:
            followers.append((other, theirs))
    return followers


def _rescale(optimizer: "OptimizerWrapper", accumulation: Accumulation, divisor: float) -> None:
    # With a total of 0, all gradients so far are zeros.
    if divisor and accumulation.divisor and divisor != accumulation.divisor:
        gradients.multiply(optimizer._gradient_values(), accumulation.divisor / divisor)
    accumulation.divisor = divisor or accumulation.divisor


def _refuse_other_passes(optimizer: "OptimizerWrapper", accumulation: Accumulation) -> None:
    if accumulation.total is not None and accumulation.arrivals != optimizer._gradient_arrivals():
        raise ValueError(_MIXED)


def _was_cleared(optimizer: "OptimizerWrapper", accumulation: Accumulation) -> bool:
    """Whether the script has dropped the gradients through the model, or by setting `.grad` to None."""
    if accumulation.zero_grad_calls != _zero_grad_calls(optimizer):
        return True
    return accumulation.had_gradients and not optimizer._has_gradients()


def _zero_grad_calls(optimizer: "OptimizerWrapper") -> int:
    return sum(engine.zero_grad_calls for engine in optimizer._engines)
