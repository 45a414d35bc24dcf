"""Calls that need neither a Booster nor a CheckpointIO."""

from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.api.checkpoint_io import CheckpointIO
from booster.checkpoint_io.storage.resolve import PathLike, StorageOptions


def save_pretrained(
    model: nn.Module,
    folder: PathLike,
    *,
    dtype: torch.dtype | str | None = None,
    processor: Any = None,
    merge_lora: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """`Booster.save_pretrained` for a transformers model that is plain, boosted, or sharded by the script itself.

    Every rank must call it.
    """
    CheckpointIO().save_pretrained(
        model, folder, dtype=dtype, processor=processor, merge_lora=merge_lora, storage_options=storage_options
    )
