"""Stages 2 and 3 pair their collectives by order alone. Ranks that differ in it would hang, abort or mix up tensors."""

from functools import partial

from torch import nn

from booster.plugins.checks import Routine
from booster.plugins.groups import ParallelGroup

_TRAINING = "training under DeepSpeed"


class Lockstep:
    """Each rank keeps a hash of the modules and gradients that it has seen, and all compare it before a collective."""

    def __init__(self, root: nn.Module) -> None:
        self._places = [f"at '{name}'" if name else "at the model" for name, _ in root.named_modules()]
        self._numbers = {module: number for number, module in enumerate(root.modules())}
        self._places += ["at the end of the forward pass", "about to reduce gradients"]
        self._history = self._latest_module = 0
        self._everyone, self._routine = ParallelGroup.everyone(), Routine(partial(_different_paths, self._places))
        self.before_step()

    def before_forward(self, *, recording: bool) -> None:
        self._routine.restart(_TRAINING if recording else "a pass without gradients under DeepSpeed")

    def before_step(self) -> None:
        self._routine.restart(_TRAINING, "step")

    def note(self, event: int) -> None:
        self._history = (self._history * 1_000_003 + event + 1) % (2**61 - 1)

    def enter(self, module: nn.Module) -> None:
        if (number := self._numbers.get(module)) is not None:
            self.note(number)
            self._latest_module = number

    def before_gather(self) -> None:
        """DeepSpeed prefetches many modules' parameters in one gather, so this is far rarer than `enter`."""
        self._compare(self._latest_module)

    def after_forward(self) -> None:
        self._compare(len(self._places) - 2)

    def before_reduce(self) -> None:
        self._compare(len(self._places) - 1)

    def _compare(self, place: int) -> None:
        history, self._history = self._history, 0
        if problem := self._routine.compare(self._everyone, (place, history)):
            raise RuntimeError(problem)


def _different_paths(places: list[str], found: dict[tuple[int, int], str]) -> str:
    ((one, _), one_holder), ((another, _), another_holder) = sorted(found.items())
    where = f"one is {places[one]} and another {places[another]}"
    if one == another:
        where = f"they are {places[one]} after different modules or gradients"
    return (
        f"Ranks take different paths through the model: {where} ({one_holder} and {another_holder}). DeepSpeed's "
        "stages 2 and 3 need all ranks to use the same parameters in the same order. Use 'deepspeed:stage=1', or the "
        "plugin 'zero3'."
    )
