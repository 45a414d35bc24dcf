"""A transformers model without weights, and a batch for it, from its config alone.

This module holds what the plan needs of transformers' private names.
"""

import copy
import inspect
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.handlers.huggingface import is_pretrained

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageClassification", "AutoModelForImageTextToText")
_USUAL_LENGTH = 2048


def load_config(source: str | os.PathLike[str], *, trust_remote_code: bool) -> Any:
    try:
        from transformers import AutoConfig
    except ImportError:
        raise ImportError(
            'A plan from a config needs transformers: pip install "booster-train[transformers]"'
        ) from None
    path = Path(source).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{path} has no config.json. Name the folder of a transformers model, or the file.")
    if not path.exists() and (path.is_absolute() or path.suffix == ".json" or os.fspath(source).startswith(".")):
        raise FileNotFoundError(f"{path} does not exist. Name a config.json, its folder, or a model on the hub.")
    try:
        return AutoConfig.from_pretrained(str(path if path.exists() else source), trust_remote_code=trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"{source} needs code of its own, which the plan runs only if asked. If you trust that code, pass "
                "--trust-remote-code, or trust_remote_code=True in Python."
            ) from None
        raise ValueError(f"Cannot read a transformers config from {source}: {_first_line(error)}") from error


def build_model(config: Any, *, trust_remote_code: bool) -> nn.Module:
    """The class that the config names, or else the one with a head for the model's usual task."""
    import transformers

    config = copy.deepcopy(config)
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    remote = getattr(config, "auto_map", None) or {}
    autos = [getattr(transformers, name) for name in (*_usual_tasks(config), *_AUTO_CLASSES)]
    autos = [auto for auto in autos if auto.__name__ in remote or type(config) in auto._model_mapping]
    kind = next((kind for kind in named if getattr(kind, "config_class", None) is type(config)), None)
    build = partial((autos or [transformers.AutoModel])[0].from_config, trust_remote_code=trust_remote_code)
    try:
        with torch.device("meta"):
            model: nn.Module = (kind._from_config if kind else build)(config, dtype=torch.float32)
    except Exception as error:  # transformers raises many kinds of error for a config.
        raise ValueError(
            f"transformers cannot build a model from this {type(config).__name__} ({_first_line(error)}). Check the "
            "config, or pass the model itself to booster.plan() in Python."
        ) from error
    return model


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _usual_tasks(config: Any) -> list[str]:
    """transformers has a causal model also for most encoders and encoder-decoders."""
    if config.is_encoder_decoder:
        return ["AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq"]
    return [] if getattr(config, "is_decoder", False) else ["AutoModelForMaskedLM"]


def longest_sequence(model: Any) -> int | None:
    length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def example_batch(model: Any, rows: int, length: int | None) -> dict[str, torch.Tensor]:
    """Full sequences without padding, images or sounds of the usual size, and labels if the model has a loss."""
    config, takes, name = model.config, inspect.signature(model.forward).parameters, type(model).__name__
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    limits = (longest_sequence(model), getattr(config, "max_target_positions", None), _USUAL_LENGTH)
    tokens = torch.empty(rows, length or min(filter(None, limits)), dtype=torch.int64, device="meta")
    batch = {"input_ids": tokens} if "input_ids" in takes and main in ("input_ids", "pixel_values") else {}
    if main == "pixel_values" or ("pixel_values" in takes and not model.can_generate()):
        batch["pixel_values"] = _images(getattr(config, "vision_config", config), rows)
    elif main == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        batch[main] = torch.empty(rows, config.num_mel_bins, 2 * config.max_source_positions, device="meta")
    if main not in batch:
        raise ValueError(
            f"The plan cannot make up the '{main}' that a {name} takes. Call booster.plan() in Python with an example "
            "batch."
        )
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        batch["decoder_input_ids"] = tokens
    if "labels" in takes and name.endswith(("SequenceClassification", "ImageClassification", "AudioClassification")):
        batch["labels"] = tokens[:, 0] if config.num_labels > 1 else tokens[:, 0].float()
    elif "labels" in takes and batch.keys() & {"input_ids", "decoder_input_ids"}:
        batch["labels"] = tokens
    return batch


def _images(config: Any, rows: int) -> torch.Tensor:
    size = getattr(config, "image_size", None) or 224
    shape = (size, size) if isinstance(size, int) else size
    frames = [config.num_frames] if getattr(config, "num_frames", None) else []
    return torch.empty(rows, *frames, getattr(config, "num_channels", 3), *shape, device="meta")


def caveats(module: Any, batch: Any) -> Iterator[str]:
    """Where the plan may differ from what the user has in mind."""
    if is_pretrained(module) and getattr(module.config, "quantization_config", None):
        yield "The config is that of a quantised model. The plan counts its weights in full, as Booster trains them."
    if not is_pretrained(module) or not isinstance(batch, Mapping) or "input_ids" not in batch:
        return
    if (longest := longest_sequence(module)) and batch["input_ids"].shape[-1] > longest:
        yield f"The sequences are longer than the {longest} positions that the model's config allows."
    if "pixel_values" in inspect.signature(module.forward).parameters and "pixel_values" not in batch:
        yield "The batch has only text. To count images too, call booster.plan() with an example batch."
