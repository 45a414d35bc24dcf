"""Small inputs for a transformers model, made up from its configuration."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

_TOKENS, _DECODER_TOKENS, _SAMPLES = 7, 5, 4000


def example_inputs(model: Any, rows: int = 2) -> Iterator[dict[str, torch.Tensor]]:
    """Sets of arguments to try in turn: the main input alone, and then with each other kind that the model takes."""
    accepted, config = inspect.signature(model.forward).parameters, model.config
    kinds = [name for name in ("input_ids", "pixel_values", "input_features", "input_values") if name in accepted]
    main = model.main_input_name if model.main_input_name in kinds else next(iter(kinds), None)
    if main is None:
        if "grid_thw" in accepted:
            yield _patches(config)
        return
    for chosen in ([main], *([main, other] for other in kinds if other != main)):
        count = rows if "input_ids" in chosen else 1  # One image or sound is long enough.
        inputs = {name: _example(name, config, count) for name in chosen}
        if "input_ids" in inputs and "attention_mask" in accepted:
            inputs["attention_mask"] = (torch.arange(_TOKENS) < _TOKENS - torch.arange(count)[:, None]).long()
        if "decoder_input_ids" in accepted and getattr(config, "is_encoder_decoder", False):
            inputs["decoder_input_ids"] = _ids(config, count, _DECODER_TOKENS)
        yield inputs


def _example(name: str, config: Any, rows: int) -> torch.Tensor:
    if name == "input_ids":
        return _ids(config, rows, _TOKENS)
    if name == "pixel_values":
        size = _setting(config, "image_size", 224)
        frames = [count] if (count := _setting(config, "num_frames", None)) else []
        shape = [*frames, _setting(config, "num_channels", 3), *([size, size] if isinstance(size, int) else size)]
    elif name == "input_features":
        shape = [_setting(config, "num_mel_bins", 80), 2 * _setting(config, "max_source_positions", 50)]
    elif bins := _setting(config, "num_mel_bins", None):
        shape = [_setting(config, "max_length", 100), bins]
    else:
        shape = [_SAMPLES]
    return torch.randn(rows, *shape, dtype=torch.float32)


def _ids(config: Any, rows: int, length: int) -> torch.Tensor:
    """Each row ends as a sentence does, since classifiers look for that token."""
    ids, end = torch.randint(3, 8, (rows, length)), _setting(config, "eos_token_id", None)
    if isinstance(end, int) and end < _setting(config, "vocab_size", 0):
        ids[ids == end] += 1
        ids[:, -1] = end
    return ids


def _patches(config: Any) -> dict[str, torch.Tensor]:
    """For a vision tower that takes images of any size as one sequence of patches."""
    side = 2 * _setting(config, "spatial_merge_size", 2)
    width = 3 * _setting(config, "temporal_patch_size", 1) * _setting(config, "patch_size", 14) ** 2
    patches = torch.randn(side * side, width, dtype=torch.float32)
    return {"hidden_states": patches, "grid_thw": torch.tensor([[1, side, side]])}


def _setting(config: Any, name: str, default: Any) -> Any:
    """From the configuration, or from that of one of its towers."""
    configs = [config, *(getattr(config, key, None) for key in getattr(config, "sub_configs", ()))]
    return next((value for each in configs if (value := getattr(each, name, None)) is not None), default)
