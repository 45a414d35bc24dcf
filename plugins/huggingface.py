"""What training needs to know of transformers models, private names included."""

import inspect
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from booster.checkpoint_io.handlers.huggingface import is_pretrained


def block_class_names(module: nn.Module) -> set[str]:
    """The classes of the repeated blocks of the transformers models within a module."""
    models: list[Any] = [child for child in module.modules() if is_pretrained(child)]
    return {name for model in models for name in model._no_split_modules or ()}


def initialise(model: Any, module: nn.Module) -> None:
    """Give one of a model's modules its initial values. This is how transformers computes non-persistent buffers."""
    model._init_weights(module)


def base_model(model: Any) -> nn.Module:
    base: nn.Module = model.base_model
    return base


def input_embedding(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


def parallel_plans(model: Any) -> tuple[dict[str, str], dict[str, list[str]]]:
    """The tensor-parallel style of modules, and the names of the inputs of the pipeline's modules."""
    return dict(model._tp_plan or {}), {name: inputs for name, (inputs, _) in (model._pp_plan or {}).items()}


def head_counts(root: nn.Module) -> dict[str, int]:
    models: list[Any] = [module for module in root.modules() if is_pretrained(module)]
    names = ("num_attention_heads", "num_key_value_heads")
    return {n: count for m in models for n in names if isinstance(count := getattr(m.config, n, None), int)}


def is_transposed_linear(module: nn.Module) -> bool:
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and type(module) is utilities.Conv1D


def routers(model: Any) -> dict[nn.Module, int]:
    """The modules that give router logits, each with their place in its outputs."""
    recorder = (getattr(model.base_model, "_can_record_outputs", None) or {}).get("router_logits")
    kind, index = getattr(recorder, "target_class", recorder), getattr(recorder, "index", 0)
    return dict.fromkeys((module for module in model.modules() if kind in type(module).__mro__), index)


def shifts_labels(root: nn.Module) -> bool:
    """Whether the model predicts each next token, so that its loss has no use for a sequence's first label."""
    models: list[Any] = [module for module in root.modules() if is_pretrained(module)]
    return bool(models) and models[0].can_generate() and not models[0].config.is_encoder_decoder


def in_lockstep(root: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Arguments for `generate` with which a rank that has finished goes on calling the model until all have."""
    return {"synced_gpus": True, **kwargs} if any(map(is_pretrained, root.modules())) else kwargs


def is_cache(value: object) -> bool:
    """Whether it is a key-value cache."""
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def warn_if_cache_joins_sequences(model: Any, kwargs: Mapping[str, Any]) -> None:
    """Call it before turning a pass's key-value cache off.

    Only without a cache does transformers' mask keep packed sequences apart. FlashAttention always does.
    """
    config, positions = model.config.get_text_config(), kwargs.get("position_ids")
    uses_cache = getattr(config, "use_cache", False) if kwargs.get("use_cache") is None else kwargs["use_cache"]
    if not uses_cache or positions is None or kwargs.get("attention_mask") is not None:
        return
    if "flash" not in str(config._attn_implementation) and (positions.diff(dim=-1) != 1).any():
        warnings.warn(
            "This batch packs several sequences into a row, and use_cache is on. Under this plugin's options the pass "
            "runs without a cache, and keeps the sequences apart. With a cache, as in plain PyTorch, transformers lets "
            "them attend to each other. Set model.config.use_cache = False, and all plugins keep them apart.",
            stacklevel=1,
        )


def output_embedding(model: Any) -> Any:
    try:
        return model.get_output_embeddings()
    except (NotImplementedError, AttributeError):
        return None


def is_experts(name: str, module: nn.Module) -> bool:
    """Whether the module is called as `experts(tokens, indices, weights)`."""
    if not name.endswith(".experts") or not hasattr(module, "num_experts"):
        return False
    return len(inspect.signature(module.forward).parameters) == 3


def layer_drop(module: nn.Module) -> float:
    """The probability with which a stack skips each of its layers in training."""
    rates = (getattr(owner, "layerdrop", None) for owner in (module, getattr(module, "config", None)))
    return next((rate for rate in rates if isinstance(rate, int | float)), 0)


def prepare_for_tracing(module: Any) -> None:
    """Have a hookless copy of a module, with a configuration of its own, run on the CPU and keep no cache."""
    vars(module).pop("_output_capturing_hooks_installed", None)
    config: Any = vars(module).get("config")
    if hasattr(config, "_attn_implementation_internal"):
        config._attn_implementation_internal = "sdpa" if config._attn_implementation_internal == "sdpa" else "eager"
        config._experts_implementation_internal = "eager"
        config.use_cache = config.output_attentions = config.output_router_logits = False
        config.return_dict = True
