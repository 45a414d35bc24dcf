"""All that Booster knows of transformers, private names included. It is imported only if the user imported it."""

import copy
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from booster.checkpoint_io.dtypes import dtype_name
from booster.checkpoint_io.load import read_box
from booster.checkpoint_io.stored import StoredTensor, TensorSource


def is_pretrained(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _is_5() -> bool:
    """ColossalAI keeps its users on transformers 4."""
    return not sys.modules["transformers"].__version__.startswith("4.")


def user_class(module: nn.Module) -> type:
    """A module's class as it was before FSDP replaced it."""
    return next(
        kind for kind in type(module).__mro__ if issubclass(kind, nn.Module) and not issubclass(kind, FSDPModule)
    )


def side_files(model: Any, dtype: torch.dtype | None) -> dict[str, bytes]:
    """The files that `from_pretrained` needs beside the weights."""
    config = copy.deepcopy(model.config)
    config.architectures = [user_class(model).__name__]
    config.dtype = dtype_name(dtype or model.dtype)
    vars(config).pop("transformers_weights", None)  # it names the file that the model was loaded from
    files = {}
    if getattr(model, "_auto_class", None):
        from transformers.dynamic_module_utils import custom_object_save

        with tempfile.TemporaryDirectory() as folder:
            for owner in (object.__new__(user_class(model)), config):
                if getattr(owner, "_auto_class", None):
                    custom_object_save(owner, folder, config=config)
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    files["config.json"] = config.to_json_string(use_diff=True).encode()
    if model.can_generate() and model.generation_config is not None:
        options = {"keys_to_pop": ["compile_config"]} if _is_5() else {}
        text = model.generation_config.to_json_string(use_diff=True, **options)
        files["generation_config.json"] = text.encode()
    return files


def restored_ties(model: Any) -> set[str]:
    """The names that `from_pretrained` ties again by itself."""
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    if not hasattr(model, "all_tied_weights_keys") and model.config.tie_word_embeddings:  # before transformers 5
        return set(model._tied_weights_keys or ())
    return {*ties, *ties.values()}


def may_be_missing(model: Any, name: str) -> bool:
    patterns = (*(model._keys_to_ignore_on_load_missing or ()), *map(re.escape, model._keys_to_ignore_on_save or ()))
    return any(re.search(pattern, name) for pattern in patterns)


def may_be_unused(model: Any, name: str) -> bool:
    """Whether `from_pretrained` would pass over a key in silence, as it does buffers that older versions saved."""
    legacy = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$")
    return any(re.search(pattern, name) for pattern in (*(model._keys_to_ignore_on_load_unexpected or ()), *legacy))


def translate(model: Any, tensors: dict[str, StoredTensor], wanted: Collection[str]) -> dict[str, StoredTensor]:
    """Give stored tensors the names and shapes that they have in the model's memory, as `from_pretrained` would."""
    if all(name in wanted for name in tensors) or not _is_5():
        return tensors
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    known = dict.fromkeys(wanted, True)
    result: dict[str, StoredTensor] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, known)
        if pattern is None:
            result[name] = tensors[key]
        else:
            groups.setdefault(name, []).append((key, pattern))
    for name, members in groups.items():
        converter = next(each for each in converters if members[0][1] in each.source_patterns)
        result.update(_converted(model, converter, name, [(key, pattern, tensors[key]) for key, pattern in members]))
    return result


_converting = threading.Lock()


def _converted(
    model: Any, converter: Any, name: str, members: list[tuple[str, str, StoredTensor]]
) -> dict[str, StoredTensor]:
    """Tensors that are made from several stored ones (fused experts, say), when they are read and one at a time."""

    def convert(read: Callable[[StoredTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        with _converting:
            instance = copy.deepcopy(converter)
            for key, pattern, tensor in members:
                instance.add_tensor(name, key, pattern, read(tensor))
            results = instance.convert(name, model=model, config=model.config)
            return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    source = TensorSource(lambda key: convert(read_box)[key])
    outline = convert(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    return {key: StoredTensor.whole(value.dtype, tuple(value.shape), source, key) for key, value in outline.items()}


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


def enable_checkpointing(model: Any) -> None:
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    getattr(model, f"{name}_checkpointing_enable")(**{f"{name}_checkpointing_kwargs": {"use_reentrant": False}})
