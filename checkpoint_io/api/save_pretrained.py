"""Exporting a live transformers model, or its adapters, as a folder for other tools."""

import sys
import warnings
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.api import arguments
from booster.checkpoint_io.api.session import Session
from booster.checkpoint_io.errors import CheckpointError, join_truncated
from booster.checkpoint_io.formats.json_codec import encode
from booster.checkpoint_io.handlers import huggingface
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.handlers.derivation import Derivation
from booster.checkpoint_io.handlers.lora import add_adapter
from booster.checkpoint_io.handlers.lora_merge import has_adapters, plan_merge
from booster.checkpoint_io.handlers.pretrained import cast_set, check_export_folder, export_target, to_pretrained
from booster.checkpoint_io.handlers.spread_tensors import SpreadTensors
from booster.checkpoint_io.layouts.layout import ModelLayout
from booster.checkpoint_io.save.request import SaveRequest, TensorSet
from booster.checkpoint_io.storage.resolve import PathLike, StorageOptions


def save_pretrained(
    session: Session,
    model: nn.Module,
    folder: PathLike,
    dtype: torch.dtype | str | None,
    processor: Any,
    merge_lora: bool,
    options: StorageOptions,
) -> None:
    # Ranks compare this name, so one that disagrees about merging is found before any message is exchanged.
    call = "save_pretrained[merge_lora]" if merge_lora else "save_pretrained"
    with session.saving(call, folder, options=options) as (context, request):
        stored_dtype, layout = arguments.choose_dtype(dtype), context.open_model(model)
        if processor is not None and not callable(getattr(processor, "save_pretrained", None)):
            raise CheckpointError(
                f"processor must be a tokenizer or a processor, and a {type(processor).__name__} has no "
                "save_pretrained(). Pass what AutoTokenizer or AutoProcessor gives."
            )
        if processor is not None and context.comm.is_coordinator:
            files = huggingface.processor_files(processor)
            request.documents |= {context.path / name: data for name, data in files.items()}
        if _is_peft_model(layout.module) and not merge_lora:
            add_adapter(request, layout, context.path, torch_format=False)
            request.sets = [cast_set(each, stored_dtype) for each in request.sets]
        else:
            _add_model(context, request, layout, stored_dtype, merge_lora)


def _is_peft_model(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, peft.PeftModel)


def _exportable_model(module: Any, merge_lora: bool) -> nn.Module:
    """The transformers model that a module is, or that peft has wrapped in it."""
    model: nn.Module = module.get_base_model() if _is_peft_model(module) else module
    if not huggingface.is_pretrained(model):
        raise CheckpointError(
            f"save_pretrained() exports transformers models, and a {huggingface.user_class(model).__name__} is not "
            "one. Pass the transformers model itself, or use save_model()."
        )
    if getattr(model, "hf_quantizer", None) is not None:
        raise CheckpointError("A quantised model's files are its quantiser's to write. Call model.save_pretrained().")
    if merge_lora and (
        not has_adapters(model) or (model is not module and module.active_peft_config.is_prompt_learning)
    ):
        raise CheckpointError("This model has no adapter that can be merged into its weights. Leave merge_lora off.")
    if not merge_lora and has_adapters(model):
        raise CheckpointError(
            "This model has adapters among its layers, under names that from_pretrained does not know. Pass "
            "merge_lora=True, or pass the model that enable_lora() returned to save the adapters alone."
        )
    return model


def _add_model(
    context: Context, request: SaveRequest, layout: ModelLayout, dtype: torch.dtype | None, merge_lora: bool
) -> None:
    comm, model = context.comm, _exportable_model(layout.module, merge_lora)
    if comm.is_coordinator:
        check_export_folder(context.path)
    if comm.is_coordinator and layout.extra:
        warnings.warn(f"Only Booster will load the extra state {join_truncated(layout.extra, 4)}.", stacklevel=1)
    layout.before_save()
    tensors = SpreadTensors(comm, layout.pieces(), layout.aliases, context.path)
    trainable = {name for name, tensor in layout.tensors.items() if tensor.requires_grad}
    tied_copies, untie = huggingface.tied_copies(model), False
    if merge_lora:
        merge = plan_merge(layout.module, model, tensors.meta)
        merge, aliases = _keep_ties(merge, tensors)
        tensors = SpreadTensors(comm, tensors.derive(merge), aliases, context.path)
        trainable = merge.derived_from(trainable)
        # An adapter on one of two tied weights makes them differ, so `from_pretrained` must not tie them again.
        untie = not (tied_copies & tensors.meta.keys()) <= {*aliases, *aliases.values()}

    pieces, aliases, derivation = to_pretrained(model, tensors, set() if untie else tied_copies)
    content = {"aliases": aliases, "extra": encode(layout.extra, "the model's state_dict()")}
    target = export_target(context.path, tensors.meta, dtype, arguments.DEFAULT_SHARD_MIB << 20)
    weights = TensorSet(target, pieces, content, whole=True, trainable=derivation.derived_from(trainable))
    uncast = derivation.derived_from(huggingface.kept_in_fp32(model, tensors.meta, dtype))
    request.sets.append(cast_set(weights, dtype, uncast))
    if comm.is_coordinator:
        files = huggingface.side_files(model, dtype or layout.float_dtype, untie=untie)
        request.documents |= {context.path / name: data for name, data in files.items()}


def _keep_ties(merge: Derivation, tensors: SpreadTensors) -> tuple[Derivation, dict[str, str]]:
    """Tied weights that no adapter touches stay one tensor. Returns the merge without their aliases, and those."""
    first: dict[torch.Tensor, str] = {}
    originals = {name: first.setdefault(tensors.meta[each.source], name) for name, each in merge.slices.items()}
    aliases = {name: original for name, original in originals.items() if original != name}
    return merge._replace(slices={name: merge.slices[name] for name in first.values()}), aliases
