"""A simulated accelerator, named "sim", for testing device code where there is no GPU. See docs/devices.md.

`tests.ranks.run(n, function, gpu=True)` starts it in each rank. Its memory is the host's and its kernels are the
CPU's, but it keeps CUDA's rules for devices, contexts and streams, and NCCL's for collectives.
"""

import os

import torch

from tests.accelerator.activation import is_simulated, pinned_bytes, start
from tests.accelerator.attention import fuse_attention
from tests.accelerator.counters import contexts, counting

__all__ = ["contexts", "counting", "device_count", "fuse_attention", "is_simulated", "pinned_bytes", "start"]


def device_count():
    """How many devices the ranks of a job with `gpu=True` will find. SIMULATED_DEVICES=0 simulates only one."""
    return torch.cuda.device_count() or len(os.environ.get("SIMULATED_DEVICES", "0,1,2,3").split(","))
