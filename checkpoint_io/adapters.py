"""LoRA adapters, in the files that peft reads. peft is imported only when they are used."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io import huggingface
from booster.checkpoint_io.draft import Draft, TensorSet
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.layout import ModelLayout
from booster.checkpoint_io.naming import Target
from booster.checkpoint_io.storage.url import Location


def _peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise ImportError('LoRA needs peft. Run: pip install "booster-train[lora]"') from error
    return peft


def with_lora(model: nn.Module, pretrained_dir: Any, lora_config: Any) -> nn.Module:
    peft = _peft()
    if pretrained_dir is None and not isinstance(lora_config, peft.LoraConfig):
        raise TypeError("enable_lora needs lora_config=peft.LoraConfig(...), or the pretrained_dir of an adapter.")
    if pretrained_dir is not None and any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("peft cannot load an adapter into a model on the meta device. Build it with its weights.")
    adapted: nn.Module = (
        peft.get_peft_model(model, lora_config)
        if pretrained_dir is None
        else peft.PeftModel.from_pretrained(model, str(pretrained_dir), is_trainable=True, config=lora_config)
    )
    return adapted


def add_adapter(draft: Draft, layout: ModelLayout, folder: Location, *, torch_format: bool) -> Location:
    """Returns the adapter's file in the other format, which must go, as peft might prefer it."""
    peft, model = _peft(), layout.module
    if not isinstance(model, peft.PeftModel):
        raise CheckpointError("This model has no adapter. Call enable_lora() before boost(), or use save_model().")
    layout.before_save()
    # peft chooses and renames the entries. Outlines, one for each name, show which it took.
    shapes = layout.shapes()
    originals = {name: name for name in shapes} | layout.aliases
    outlines = {name: torch.empty(shapes[original], device="meta") for name, original in originals.items()}
    names = {outline: originals[name] for name, outline in outlines.items()}
    chosen = peft.get_peft_model_state_dict(model, state_dict=outlines, adapter_name=model.active_adapter)
    if odd := next((key for key, outline in chosen.items() if outline not in names), None):
        raise CheckpointError(
            f"peft computes '{odd}' from whole weights as it saves. Use save_model() for this adapter."
        )
    pieces = [
        replace(piece, name=key)
        for key, outline in chosen.items()
        for piece in layout.pieces_of(names[outline], layout.tensors[names[outline]])
    ]
    files = [folder / "adapter_model.safetensors", folder / "adapter_model.bin"]
    draft.sets.append(TensorSet(Target(files[torch_format], "model", None, None, torch_format), pieces, whole=True))
    draft.documents[folder / "adapter_config.json"] = _config(model)
    return files[not torch_format]


def _config(model: Any) -> bytes:
    config, base = copy.deepcopy(model.peft_config[model.active_adapter]), model.get_base_model()
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path")
    kind = huggingface.user_class(base)
    mapping = None if config.task_type else {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch, auto_mapping_dict=mapping)
        return Path(scratch, "adapter_config.json").read_bytes()
