"""Dropout under tensor parallelism: equal on all peers where they compute the same, and different where they do not."""

import torch
from torch import nn

from booster.checkpoint_io.core.torch_internals import disable_dynamo


@disable_dynamo
def begin_stream(device: torch.device, rank: int | None, pass_seed: int | None = None) -> None:
    """Seed the generators anew: for one rank alone, or with None for all peers alike.

    The upper half of the generator's seed is a chain that all peers share. Activation checkpointing restores it.
    """
    high = hash((torch.initial_seed() >> 32 if pass_seed is None else pass_seed,)) & 0x7FFFFFFF
    seed_generators(device, high << 32 | hash((high, 0 if rank is None else rank + 1)) & 0xFFFFFFFF)


def seed_generators(device: torch.device, seed: int) -> None:
    """Those of the host and of this rank's device. `torch.manual_seed` would also seed every other device's."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def has_dropout(root: nn.Module) -> bool:
    """Whether any module keeps a rate of dropout above 0, as `nn.Dropout` and transformers' attention do."""
    return any(
        isinstance(value, float) and value > 0 and "drop" in f"{type(module).__name__} {name}".lower()
        for module in root.modules()
        for name, value in vars(module).items()
    )
