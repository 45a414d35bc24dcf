"""Which optimizers still compute the same update once their parameters are split.

That cannot be told from an object, so the known exceptions are listed by class name.
"""

from torch.optim import Optimizer

_COUPLED = ("lbfgs", "prodigy", "dadapt", "fusedlamb")
"""These combine the gradients of all parameters into one quantity."""
_WHOLE_TENSOR = ("muon", "adafactor", "shampoo", "soap", "galore", "sparseadam", "8bit")
"""These need a parameter's rows and columns together, or memory that is no DTensor."""


def _matches(optimizer: Optimizer, words: tuple[str, ...]) -> bool:
    return any(word in kind.__name__.lower() for kind in type(optimizer).__mro__ for word in words)


def require_independent_parameters(optimizer: Optimizer, plugin: str) -> None:
    if _matches(optimizer, _COUPLED) or "max_grad_norm" in optimizer.defaults:
        raise ValueError(
            f"{type(optimizer).__name__} combines all parameters in each update, so it would train differently under "
            f"{plugin}, which divides them among ranks. Use the plugin 'ddp'."
        )


def require_elementwise(optimizer: Optimizer, plugin: str) -> None:
    require_independent_parameters(optimizer, plugin)
    if _matches(optimizer, _WHOLE_TENSOR):
        raise ValueError(
            f"{type(optimizer).__name__} needs each parameter whole, so it would train differently under {plugin}, "
            "which shards them. Use the plugin 'zero1' or 'ddp'."
        )
