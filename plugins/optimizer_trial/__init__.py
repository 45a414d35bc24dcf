"""Whether an optimizer still computes the same update once a plugin has split its parameters.

That cannot be told from its class. So a small copy takes a few steps whole, and again split as the plugin would split
it, and the weights are compared.
"""

import warnings

import torch
from torch.optim import Optimizer

from booster.plugins import distributed
from booster.plugins.inner_optimizers import has_one_state, share_state
from booster.plugins.optimizer_trial.small_copy import kind_of
from booster.plugins.optimizer_trial.trials import Split, Trial

__all__ = ["Split", "adopt_inner_state", "require_same_training"]


def require_same_training(
    optimizer: Optimizer, split: Split, plugin: str, device: torch.device, *, owners: bool = False, stacklevel: int = 5
) -> set[tuple[int, int]] | None:
    """Raise if the optimizer would train differently. All ranks must call it, and all follow rank 0's verdicts.

    `owners` says that the plugin can update a sharded parameter whole on one rank. If the optimizer needs that, the
    result has the group and position of each parameter that can do without.
    """
    name, trial = type(optimizer).__name__, Trial(optimizer, device)
    if obstacle := distributed.broadcast_object(trial.run_whole()):
        warnings.warn(
            f"Booster could not try a small copy of {name} ({obstacle}), so it does not know whether it trains the "
            f"same under {plugin}. Compare a few steps with the plugin 'ddp'.",
            stacklevel=stacklevel,
        )
        return None

    def agrees(way: Split) -> bool:
        return bool(distributed.broadcast_object(trial.agrees(way)))

    # What works on plain shards works on DTensors, and that trial needs no communication.
    if (split is Split.DTENSORS and agrees(Split.SHARDS)) or agrees(split):
        if trial.quantises and split in (Split.SHARDS, Split.DTENSORS):
            warnings.warn(
                f"{name} keeps 8-bit state, which under {plugin} is rounded shard by shard. The training differs from "
                "one process's by that rounding, and its checkpoints may resume only under this plugin and world "
                "size. The plugins 'zero1' and 'ddp' have neither drawback.",
                stacklevel=stacklevel,
            )
        return None
    if owners and split is not Split.PARAMETERS and agrees(Split.OWNERS):
        kinds = distributed.broadcast_object(list(trial.elementwise_kinds()))
        return {
            (number, position)
            for number, group in enumerate(optimizer.param_groups)
            for position, parameter in enumerate(group["params"])
            if kind_of(optimizer, number, parameter) in kinds
        }
    if split is not Split.PARAMETERS and agrees(Split.PARAMETERS):
        on_shards = split is Split.SLICES and (agrees(Split.OWNERS) or agrees(Split.DTENSORS))
        others = "'zero3', 'zero1' or 'ddp'" if on_shards else "'zero1' or 'ddp'"
        raise ValueError(
            f"{name} needs each parameter whole: in a trial on a small copy, it trained differently or failed when "
            f"sharded as under {plugin}. Use the plugin {others}."
        )
    raise ValueError(
        f"{name} needs all parameters together: in a trial on a small copy, it trained differently or failed when "
        f"they were divided among ranks as under {plugin}. Use the plugin 'ddp'."
    )


def adopt_inner_state(optimizer: Optimizer, device: torch.device) -> None:
    """Make the state of any inner optimizers part of the outer one's, if that leaves the training as it is."""
    if has_one_state(optimizer):
        return
    trial = Trial(optimizer, device)
    if distributed.broadcast_object(trial.run_whole() is None and trial.agrees(Split.NOTHING)):
        share_state(optimizer)
    else:
        warnings.warn(
            f"Checkpoints will lack the state of the optimizer within {type(optimizer).__name__}, so a resumed run "
            "will differ. Make the two share one `state`, with keys that differ.",
            stacklevel=4,
        )
