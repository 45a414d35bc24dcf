"""Batches of unknown structure."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.core.torch_internals import uncompiled
from booster.plugins import distributed, huggingface
from booster.plugins.model_wrapper import ModelWrapper

_IGNORED_LABEL = -100


def map_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    """A list or tuple without tensors, such as the samples' names, is one leaf."""
    if isinstance(batch, Mapping):
        mapped = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        mapped.update({key: map_batch(function, value) for key, value in batch.items()})
        return mapped
    if isinstance(batch, list | tuple) and _has_tensors(batch):
        items = [map_batch(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return function(batch)


def _has_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor)


def leaves_of(batch: Any) -> list[Any]:
    leaves: list[Any] = []
    map_batch(leaves.append, batch)
    return leaves


def rows_of(batch: Any) -> int:
    """A tensor of one row beside larger ones, such as positions, is for all rows."""
    lengths = [len(leaf) for leaf in leaves_of(batch) if isinstance(leaf, torch.Tensor) and leaf.ndim]
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return len(ids) if isinstance(ids, torch.Tensor) else next((n for n in lengths if n != 1), min(len(lengths), 1))


def count_labels(batch: Any, model: nn.Module) -> int:
    """How many labels the loss is a mean over; 0 if the batch has no labels for tokens."""
    labels = batch[-1] if isinstance(batch, list | tuple) and len(batch) > 1 else None
    if isinstance(batch, Mapping):
        labels = batch.get("shift_labels", batch.get("labels"))
    if not isinstance(labels, torch.Tensor) or labels.dtype not in (torch.int32, torch.int64):
        return 0
    if (
        labels.ndim > 1
        and isinstance(batch, Mapping)
        and "shift_labels" not in batch
        and huggingface.shifts_labels(model)
    ):
        labels = labels[..., 1:]
    return int((labels != _IGNORED_LABEL).sum())


def is_already_weighted(batch: Any) -> bool:
    """Given this count, transformers divides the sum of the batch's losses by it, in place of taking their mean."""
    return isinstance(batch, Mapping) and batch.get("num_items_in_batch") is not None


def replica_factor(batch: Any, model: nn.Module, device: torch.device, *, by_tokens: bool) -> float:
    """What to multiply a batch's mean loss by, so that the mean over the replicas is that of the global batch."""
    if by_tokens and is_already_weighted(batch):
        return 1.0
    own = [count_labels(batch, model) if by_tokens else 0, rows_of(batch)]
    means = distributed.mean_over_ranks(list(map(float, own)), device)
    return next((count / mean for count, mean in zip(own, means, strict=True) if mean), 1.0)


def call_on_batch(model: ModelWrapper, batch: Any) -> Any:
    """Give the model what its `forward` takes, and leave the rest of the batch to the criterion."""
    parameters = inspect.signature(uncompiled(model.module).forward).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    if isinstance(batch, Mapping):
        everything = inspect.Parameter.VAR_KEYWORD in kinds
        chosen = {key: value for key, value in batch.items() if everything or key in parameters}
        return model(**chosen) if chosen else model(batch)
    if isinstance(batch, list | tuple):
        positional = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
        return model(*(batch if inspect.Parameter.VAR_POSITIONAL in kinds else batch[:positional]))
    return model(batch)
