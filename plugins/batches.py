"""Calling a model on a batch of unknown structure."""

import inspect
from collections.abc import Mapping
from typing import Any

from booster.checkpoint_io.torch_internals import uncompiled
from booster.plugins.model_wrapper import ModelWrapper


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
