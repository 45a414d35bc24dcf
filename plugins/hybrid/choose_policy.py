"""The policy by which `boost` splits a model."""

import torch
from torch import nn

from booster.checkpoint_io.core import rng
from booster.plugins import distributed
from booster.plugins.hybrid.derive import check_policy, find_policy
from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.hybrid.policy import Policy
from booster.plugins.hybrid.shard_spec import ShardSpecs
from booster.plugins.hybrid.tensor_plan import TensorPlan


def choose_policy(
    root: nn.Module, custom: Policy | None, grid: ParallelDims, device: torch.device, *, stages: int, sequences: bool
) -> Policy:
    """All ranks must call it, while the model is still whole."""
    tp_size, pipeline = grid.tensor.size, grid.pipeline.size > 1
    if tp_size == 1 and (custom or not pipeline):
        return custom or find_policy(root, 1, pipeline=False)
    if custom and grid.experts.size > 1 and "experts" in custom.tensor.values():
        raise ValueError("Experts cannot be split by both ep_size and tp_size. Leave their style out of the policy.")
    if custom:
        TensorPlan(root, custom, grid.tensor, ShardSpecs.whole(root, grid.data))  # Its errors are the more exact ones.
    # One rank decides for all, so that no difference in rounding can divide them.
    verdict: Policy | str | None = None
    if distributed.rank() == 0:
        generators = rng.capture(device)  # A model's code may seed the device's too.
        try:
            if custom:
                check_policy(root, custom, tp_size)
            else:
                sequences &= tp_size > 1
                verdict = find_policy(root, tp_size, pipeline=pipeline, sequences=sequences, ep_size=grid.experts.size)
        except ValueError as error:
            verdict = str(error)
        except Exception as error:
            verdict = f"Booster could not work out how to split this model ({error!r}). Use zero_stage instead."
        rng.restore(generators, device, 0)
    if isinstance(verdict := distributed.broadcast_object(verdict), str):
        raise ValueError(verdict)
    policy: Policy = custom or verdict
    return policy
