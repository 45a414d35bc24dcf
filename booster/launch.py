"""Starting a rank."""

import torch

from booster.checkpoint_io.rng import seed_host
from booster.plugins import world


def launch_from_torch(backend: str | None = None, seed: int | None = 1024, verbose: bool = True) -> None:
    """Join the job that torchrun started, or under plain `python`, start one of a single rank.

    The backend defaults to the device's own (NCCL for CUDA, gloo for the CPU). Python, NumPy and torch get the same
    `seed` on every rank; None leaves them as they are. Every rank must call it.
    """
    world.join(backend)
    if seed is not None:
        seed_host(seed)
        torch.manual_seed(seed)
    if verbose and world.rank() == 0:
        ranks = "1 rank" if world.size() == 1 else f"{world.size()} ranks"
        print(f"Booster: {ranks}, backend {torch.distributed.get_backend()}", flush=True)
