"""LoRA adapters, in the files that peft reads. peft is imported only when they are used."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.filenames import SaveTarget
from booster.checkpoint_io.handlers import huggingface
from booster.checkpoint_io.layouts.layout import ModelLayout
from booster.checkpoint_io.save.request import SaveRequest, TensorSet
from booster.checkpoint_io.storage.remote import Location


def import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise ImportError('LoRA needs peft. Run: pip install "booster-train[lora]"') from error
    return peft


def add_adapter(request: SaveRequest, layout: ModelLayout, folder: Location, *, torch_format: bool) -> None:
    peft, model = import_peft(), layout.module
    if not isinstance(model, peft.PeftModel):
        raise CheckpointError("This model has no adapter. Call enable_lora() before boost(), or use save_model().")
    layout.before_save()
    for adapter in sorted(model.peft_config, key=lambda name: name != "default"):
        # As in peft, the default adapter goes into the folder itself, and each other into a subfolder.
        own_folder = folder if adapter == "default" or len(model.peft_config) == 1 else folder / adapter
        _add_one(request, layout, adapter, own_folder, torch_format)
    request.folder = folder


def _add_one(request: SaveRequest, layout: ModelLayout, adapter: str, folder: Location, torch_format: bool) -> None:
    peft, model = import_peft(), layout.module
    # peft chooses and renames the entries. Meta tensors, one for each name, show which it took.
    shapes = layout.shapes()
    originals = {name: name for name in shapes} | layout.aliases
    placeholders = {name: torch.empty(shapes[original], device="meta") for name, original in originals.items()}
    names = {placeholder: originals[name] for name, placeholder in placeholders.items()}
    chosen = peft.get_peft_model_state_dict(model, state_dict=placeholders, adapter_name=adapter)
    if odd := next((key for key, placeholder in chosen.items() if placeholder not in names), None):
        raise CheckpointError(
            f"peft computes '{odd}' from whole weights as it saves. Use save_model() for this adapter."
        )
    pieces = [
        replace(piece, name=key)
        for key, placeholder in chosen.items()
        for piece in layout.pieces_of(names[placeholder], layout.tensors[names[placeholder]])
    ]
    safetensors_file, torch_file = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
    file, other = (torch_file, safetensors_file) if torch_format else (safetensors_file, torch_file)
    request.sets.append(TensorSet(SaveTarget(file, "model", None, None, torch_format), pieces, whole=True))
    request.documents[folder / "adapter_config.json"] = _config(model, adapter)
    request.obsolete.append(other)  # peft might prefer it to the new file.


def _config(model: Any, adapter: str) -> bytes:
    config, base = copy.deepcopy(model.peft_config[adapter]), model.get_base_model()
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path")
    kind = huggingface.user_class(base)
    mapping = None if config.task_type else {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch, auto_mapping_dict=mapping)
        return Path(scratch, "adapter_config.json").read_bytes()
