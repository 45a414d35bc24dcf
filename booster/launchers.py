"""Starting a rank."""

import os
import warnings
from typing import Any

import torch

from booster.checkpoint_io.core.rng import seed_host
from booster.plugins import devices, distributed


def launch_from_torch(
    backend: str | None = None, seed: int | None = 1024, verbose: bool = True, *, config: Any = None
) -> None:
    """Join the job that torchrun started, or under plain `python`, start one of a single rank.

    The backend defaults to the device's own (NCCL for CUDA, gloo for the CPU). Python, NumPy and torch get the same
    `seed` on every rank; None leaves them as they are. Every rank must call it.
    """
    if isinstance(backend, dict):  # older ColossalAI scripts pass their config first
        backend, config = None, backend
    if config:
        warnings.warn("config has no effect. Give the options to the plugin.", stacklevel=2)
    distributed.init_process_group(backend)
    _leave_device_0()
    if seed is not None:
        seed_host(seed)
        torch.manual_seed(seed)
    if verbose and distributed.rank() == 0:
        ranks = "1 rank" if distributed.size() == 1 else f"{distributed.size()} ranks"
        print(f"Booster: {ranks}, backend {torch.distributed.get_backend()}", flush=True)


def launch(
    rank: int,
    world_size: int,
    host: str,
    port: int,
    backend: str | None = None,
    local_rank: int | None = None,
    seed: int | None = 1024,
    verbose: bool = True,
) -> None:
    """Join a job whose rank 0 listens at `host` and `port`. By default, ranks take a host's devices in turn."""
    if not 0 <= rank < world_size:
        raise ValueError(f"rank={rank} is not one of {world_size} ranks, which count from 0.")
    if local_rank is None:
        local_rank = rank % (torch.accelerator.device_count() or world_size)
    values = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in values.items()})
    launch_from_torch(backend, seed, verbose)


def launch_from_slurm(
    host: str, port: int, backend: str | None = None, seed: int | None = 1024, verbose: bool = True
) -> None:
    """Join the job of the tasks that `srun` started. `host` is the node of task 0."""
    size = "SLURM_NTASKS" if "SLURM_NTASKS" in os.environ else "SLURM_NPROCS"
    rank, world_size = _numbers("srun", "SLURM_PROCID", size)
    local_rank = os.environ.get("SLURM_LOCALID")
    launch(rank, world_size, host, port, backend, None if local_rank is None else int(local_rank), seed, verbose)


def launch_from_openmpi(
    host: str, port: int, backend: str | None = None, seed: int | None = 1024, verbose: bool = True
) -> None:
    """Join the job of the processes that `mpirun` started. `host` is that of rank 0."""
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK"))
    rank, world_size, local_rank = _numbers("mpirun", *names)
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        os.environ["LOCAL_WORLD_SIZE"] = os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"]
    launch(rank, world_size, host, port, backend, local_rank, seed, verbose)


def _leave_device_0() -> None:
    """If the script has made the process group itself and chosen no device, all ranks would take the first."""
    uses_accelerator = devices.available_accelerator() is not None and torch.distributed.get_backend() != "gloo"
    if uses_accelerator and torch.accelerator.current_device_index() == 0:
        devices.find_device()


def _numbers(launcher: str, *names: str) -> list[int]:
    if absent := [name for name in names if name not in os.environ]:
        raise RuntimeError(f"{absent[0]} is not set. Start the script with {launcher}, or use launch_from_torch().")
    return [int(os.environ[name]) for name in names]
