"""Dividing a transformers batch's images, which lie end to end, along with the rows of text that they belong to."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.handlers.huggingface import is_pretrained

_KINDS = (
    ("pixel_values", "image_grid_thw", "image_token_id"),
    ("pixel_values_videos", "video_grid_thw", "video_token_id"),
)


def images_by_rows(batch: Any, model: nn.Module, ends: list[int]) -> list[dict[str, torch.Tensor | None]]:
    """For each run of rows between two `ends`, the entries to put in place of the batch's.

    A grid gives each image's number of patches, and the text has a placeholder token for each few of them.
    """
    parts: list[dict[str, torch.Tensor | None]] = [{} for _ in ends[1:]]
    for pixels, grid, token in _KINDS if isinstance(batch, Mapping) else ():
        if any(batch.get(key) is None for key in (pixels, grid, "input_ids")):
            continue
        config = getattr(next(filter(is_pretrained, model.modules()), None), "config", None)
        patches = list(accumulate(batch[grid].prod(-1).tolist(), initial=0))
        tokens = list(accumulate((batch["input_ids"] == getattr(config, token, -1)).sum(-1).tolist(), initial=0))
        if not tokens[-1] or patches[-1] != len(batch[pixels]):
            continue
        bounds = [tokens[end] * patches[-1] / tokens[-1] for end in ends]
        if not set(bounds) <= set(patches):
            raise ValueError(f"'{grid}' does not match the placeholders in the rows of text. Use num_microbatches=1.")
        images = [patches.index(int(bound)) for bound in bounds]
        for part, first, last in zip(parts, images, images[1:], strict=False):
            part[pixels] = batch[pixels][patches[first] : patches[last]] if last > first else None
            part[grid] = batch[grid][first:last] if last > first else None
    return parts
