"""Checking the arguments of `save_model` and the like, and turning them into what the engine needs."""

import warnings
from numbers import Real
from typing import Literal

import torch

from booster.checkpoint_io.core.dtypes import DTYPE_NAMES, parse_dtype
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.filenames import TORCH_SUFFIXES, FileNames, SaveTarget
from booster.checkpoint_io.storage.io_workers import threads_for
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.resolve import PathLike
from booster.checkpoint_io.storage.tuning import MAX_THREADS

DEFAULT_SHARD_MIB = 1024

Async = bool | Literal["overlap"]


def no_effect(option: str, reason: str) -> None:
    warnings.warn(f"{option} has no effect: {reason}.", stacklevel=3)


def choose_target(
    kind: str,
    checkpoint: PathLike,
    path: Location,
    shard: bool,
    prefix: str | None,
    size_per_shard: float,
    use_safetensors: bool | None,
) -> SaveTarget:
    """`checkpoint` is the `path` as it was given."""
    file_names = FileNames(kind, prefix or None)
    if not isinstance(size_per_shard, Real) or not 0 < size_per_shard < float("inf"):
        raise CheckpointError(f"size_per_shard must be a positive number of MiB, not {size_per_shard!r}.")
    torch_format = use_safetensors is not None and not use_safetensors
    if shard:
        return SaveTarget.sharded(path, file_names, int(size_per_shard * 2**20), torch_format=torch_format)
    if size_per_shard != DEFAULT_SHARD_MIB:
        no_effect("size_per_shard", "shard=False writes one file")
    if str(checkpoint).endswith("/") or path.is_dir():
        return SaveTarget(
            path / file_names.entry(sharded=False, torch_format=torch_format), kind, file_names, None, torch_format
        )
    if prefix:
        no_effect("prefix", "the path names the file")
    if path.suffix == ".json":
        raise CheckpointError(f"{path} is named like an index. Pass its folder and shard=True, or another name.")
    if path.suffix in (*TORCH_SUFFIXES, ".safetensors"):
        named_torch = wants_torch_format(path)
        if use_safetensors is not None and named_torch != torch_format:
            raise CheckpointError(f"use_safetensors={use_safetensors} contradicts the name {path.name}. Change either.")
        torch_format = named_torch
    return SaveTarget(path, kind, FileNames.of_entry(kind, path.name), None, torch_format)


def wants_torch_format(path: Location) -> bool:
    return path.suffix in TORCH_SUFFIXES


def overlaps(use_async: Async) -> bool:
    if isinstance(use_async, str) and use_async != "overlap":
        raise ValueError(f"use_async must be False, True or 'overlap', not {use_async!r}.")
    return use_async == "overlap"


def check_flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r:.40}.")
    return bool(value)


def choose_dtype(value: torch.dtype | str | None) -> torch.dtype | None:
    if value is None:
        return None
    dtype = parse_dtype(value)
    if dtype is None or not dtype.is_floating_point or dtype not in DTYPE_NAMES:
        raise CheckpointError(f"dtype must be a floating-point type such as torch.bfloat16 or 'fp16', not {value!r}.")
    return dtype


def choose_threads(path: Location, num_threads: int | None, low_cpu_mem_mode: bool) -> int:
    if not low_cpu_mem_mode:
        no_effect("low_cpu_mem_mode=False", "loads always stream through small buffers")
    if num_threads is None:
        return threads_for(path)
    if not isinstance(num_threads, int) or not 1 <= num_threads <= MAX_THREADS:
        raise CheckpointError(f"num_threads must be from 1 to {MAX_THREADS}, not {num_threads!r}.")
    return num_threads
