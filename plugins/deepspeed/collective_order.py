"""Stages 2 and 3 pair their collectives by order alone. Ranks that differ in it would hang, abort or mix up tensors."""

from torch import nn

from booster.plugins import distributed


class Lockstep:
    """Each rank keeps a hash of the modules and gradients that it has seen, and all compare it before a collective."""

    def __init__(self, root: nn.Module) -> None:
        self._places = [f"at '{name}'" if name else "at the model" for name, _ in root.named_modules()]
        self._numbers = {module: number for number, module in enumerate(root.modules())}
        self._places += ["at the end of the forward pass", "about to reduce gradients"]
        self._history = self._latest_module = 0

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
        last, negated_first, high, negated_low = distributed.all_reduce_max([place, -place, history, -history])
        if last != -negated_first or high != -negated_low:
            where = f"they are {self._places[last]} after different modules or gradients"
            if last != -negated_first:
                where = f"one is {self._places[-negated_first]} and another {self._places[last]}"
            raise RuntimeError(
                f"Ranks take different paths through the model: {where}. DeepSpeed's stages 2 and 3 need all ranks to "
                "use the same parameters in the same order. Use 'deepspeed:stage=1', or the plugin 'zero3'."
            )
