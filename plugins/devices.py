"""Choosing this rank's device, and moving batches to it."""

import copy
import os
from collections.abc import Callable, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from booster.checkpoint_io.storage.posix import host_id
from booster.plugins.outputs import tensors_within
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


def refuse_shared_device(device: torch.device, all_gather: Callable[[Any], list[Any]]) -> None:
    """Raise on all ranks if two have the same accelerator. Its index cannot tell, as each rank may see only its own."""
    if device.type == "cpu" or not dist.is_initialized() or dist.get_backend() == "gloo":  # gloo lets ranks share one.
        return
    first_user: dict[object, int] = {}
    for rank, identity in enumerate(all_gather(_identity(device))):
        if identity is not None and first_user.setdefault(identity, rank) != rank:
            raise ValueError(
                f"Ranks {first_user[identity]} and {rank} both use the device {identity[1]}, and collectives need one "
                "for each rank. Start no more ranks on a host than it has devices, or give each its own in "
                "CUDA_VISIBLE_DEVICES. To train on the CPU, pass device='cpu'."
            )


def _identity(device: torch.device) -> tuple[str, str, object] | None:
    """None if the accelerator does not name its devices. Some drivers give all one UUID, so the place counts too."""
    module = torch.get_device_module(device)
    properties = module.get_device_properties(device) if hasattr(module, "get_device_properties") else None
    uuid = getattr(properties, "uuid", None)
    return None if uuid is None else (host_id(), str(uuid), getattr(properties, "pci_bus_id", None))


def move_parameter(parameter: torch.Tensor, device: torch.device) -> None:
    """It stays the same object, so that the script and its optimizer follow."""
    if parameter.device != device:
        grad, parameter.grad = parameter.grad, None
        parameter.data = parameter.data.to(device)
        parameter.grad = None if grad is None else grad.to(device)


def move_to(tree: Any, device: torch.device) -> Any:
    """Move the tensors and the objects with a `to` in lists, tuples, mappings and dataclasses to an accelerator."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=True)
        if isinstance(leaf, nn.Module | type):
            return leaf
        if isinstance(leaf, MutableMapping):  # a tokenizer's BatchEncoding, say
            leaf = copy.copy(leaf)
            leaf.update(move_to(dict(leaf), device))
        if _moves_itself(leaf):
            moved = leaf.to(device)
            return leaf if moved is None else moved
        return _move_fields(leaf, device) if is_dataclass(leaf) else leaf

    return tree if device.type == "cpu" else map_leaves(move, tree, _moves_itself)


def _moves_itself(value: object) -> bool:
    """Such an object knows what must stay on the host, as a PackedSequence's sizes must."""
    return callable(getattr(type(value), "to", None))


def _move_fields(batch: Any, device: torch.device) -> Any:
    """A dataclass without tensors stays the same object. So does one that the caller has placed, even in part."""
    if any(tensor.device == device for tensor in tensors_within(batch)):
        return batch
    values = {field.name: getattr(batch, field.name, None) for field in fields(batch)}
    holders = {name: value for name, value in values.items() if tensors_within(value)}
    moved = copy.copy(batch) if holders else batch
    for name, value in holders.items():
        object.__setattr__(moved, name, move_to(value, device))  # It may be frozen.
    return moved
