"""The hidden states and attentions that a transformers model can return, of which a split model has only a part."""

import warnings
from typing import Any

from torch import nn

from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.plugins.hybrid.policy import Policy, is_within
from booster.plugins.hybrid.routers import Routers


def guard_inner_outputs(root: nn.Module, policy: Policy, *, pipeline: bool, tensor: bool, sequences: bool) -> None:
    """The flags say in which ways the model is split. A tower whose layers are not divided has all its states."""
    carries_logits = pipeline and len(policy.layer_lists) == 1 and Routers(root).are_known()
    for name, model in root.named_modules():
        if not is_pretrained(model):
            continue
        divided = any(is_within(layers, name) or "*" in layers for layers in policy.layer_lists)
        if pipeline and divided and not carries_logits:
            model.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
        if (pipeline or sequences) and divided:
            model.register_forward_pre_hook(_refuse_inner_outputs, with_kwargs=True)
        if pipeline or tensor:
            model.register_forward_pre_hook(_warn_of_attentions, with_kwargs=True)


def _refuse_inner_outputs(model: Any, args: object, kwargs: dict[str, Any]) -> None:
    asked = kwargs.get("output_hidden_states")
    if getattr(model.config, "output_hidden_states", False) if asked is None else asked:
        raise ValueError(
            "output_hidden_states does not work with a pipeline or with sequence parallelism, where a rank has only a "
            "part of them. Use last_hidden_state, or tp_size alone."
        )


def _refuse_router_logits(model: Any, args: object, kwargs: dict[str, Any]) -> None:
    asked = kwargs.get("output_router_logits")
    if getattr(model.config, "output_router_logits", False) if asked is None else asked:
        raise ValueError(
            f"A pipeline cannot collect the router logits of a {type(model).__name__}, so its auxiliary loss would be "
            "wrong. Turn output_router_logits off, or use pp_size=1."
        )


def _warn_of_attentions(model: Any, args: object, kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions", getattr(model.config, "output_attentions", False)):
        warnings.warn(
            "`attentions` cover only this rank's heads and layers, so a loss term from them would be wrong. For that, "
            "use a plugin that does not split the model, such as 'zero3'.",
            stacklevel=1,
        )
