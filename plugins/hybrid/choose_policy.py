"""The policy by which `boost` splits a model."""

import torch
from torch import nn

from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.hybrid.policy import Policy, find_policy


def choose_policy(
    root: nn.Module, custom: Policy | None, grid: ParallelDims, device: torch.device, *, stages: int, sequences: bool
) -> Policy:
    """All ranks must call it, while the model is still whole."""
    return custom or find_policy(root)
