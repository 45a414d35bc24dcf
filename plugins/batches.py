"""Batches of unknown structure."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from booster.checkpoint_io.core.torch_internals import uncompiled
from booster.plugins.model_wrapper import ModelWrapper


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
