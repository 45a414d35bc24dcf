"""Choosing this rank's device, and moving batches to it."""

import copy
import os
from collections.abc import MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import PackedSequence

from booster.plugins.torch_internals import map_leaves


def local_rank() -> int:
    rank = dist.get_rank() if dist.is_initialized() else os.environ.get("RANK", 0)
    return int(os.environ.get("LOCAL_RANK", rank))


def available_accelerator() -> torch.device | None:
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None or device.type == "mps" else device  # MPS has no collectives


def find_device(requested: str | torch.device | None = None) -> torch.device:
    """The requested device, or this rank's accelerator, or the CPU. An accelerator becomes the current one."""
    try:
        device = torch.device(requested if requested is not None else available_accelerator() or "cpu")
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={requested!r} is not a device. Use 'cpu', 'cuda', or None to find one.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = available_accelerator()
    if accelerator is None or accelerator.type != device.type:
        raise ValueError(f"device={requested!r} is not available to this torch. Leave it out to use what there is.")
    if device.index is None:
        count = torch.accelerator.device_count()
        if count > 1 and int(os.environ.get("LOCAL_RANK", 0)) >= count:
            raise ValueError(f"Local rank {local_rank()} has no device: this host has {count}. Start fewer ranks.")
        device = torch.device(device.type, local_rank() % count)
    torch.accelerator.set_device_index(device)
    return device


def move_to(tree: Any, device: torch.device) -> Any:
    """Move the tensors within lists, tuples and mappings to an accelerator."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # it keeps its sizes on the host
            return leaf.to(device)  # type: ignore[arg-type]
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=True)
        if isinstance(leaf, MutableMapping):  # a tokenizer's BatchEncoding, say
            leaf = copy.copy(leaf)
            leaf.update(map_leaves(move, dict(leaf), PackedSequence))
        return leaf

    return tree if device.type == "cpu" else map_leaves(move, tree, PackedSequence)
