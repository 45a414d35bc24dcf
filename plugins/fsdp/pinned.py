"""Shards in pinned host memory, which FSDP copies to and from the device without waiting.

FSDP itself waits for the gradients at the end of each backward pass. This covers the host's other accesses.
"""

from collections.abc import Iterable

import torch

from booster.plugins.torch_internals import run_first_after_accumulation


def after_forward(shards: Iterable[torch.Tensor], device: torch.device) -> None:
    """Wait until the pass has read the shards, which the script may change next, as when it swaps in an average."""
    torch.accelerator.current_stream(device).synchronize()
    for shard in shards:
        run_first_after_accumulation(shard, _wait_for_gradient)


def _wait_for_gradient(_: torch.Tensor) -> None:
    """Older versions of FSDP call the script's hooks as soon as the gradient's copy is queued on the current stream."""
    torch.accelerator.current_stream().synchronize()
