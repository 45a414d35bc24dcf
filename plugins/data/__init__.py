"""Loaders that divide one global order among the data-parallel ranks, and know how far training has got in it."""

import warnings
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from booster.plugins import distributed
from booster.plugins.data.indexed import IndexedLoader
from booster.plugins.data.loader import DataShard, Loader
from booster.plugins.data.stream import StreamLoader

__all__ = ["DataShard", "Loader", "adopt", "check_on_all_ranks", "distribute"]


def distribute(plain: DataLoader[Any], share: DataShard) -> Loader:
    """This rank's share of what a plain loader yields."""
    if not getattr(plain, "in_order", True):
        raise ValueError(
            "With in_order=False, the order of batches depends on timing and cannot be resumed. Remove it."
        )
    return (StreamLoader if isinstance(plain.dataset, IterableDataset) else IndexedLoader)(plain, share)


def adopt(plain: DataLoader[Any], rank: int, size: int, number: int) -> Loader:
    """Distribute a loader that was built with no thought of ranks. `number` keeps a script's loaders' orders apart."""
    if type(plain).__iter__ is not DataLoader.__iter__ and type(plain).__name__ != "StatefulDataLoader":
        raise TypeError(
            f"boost() cannot divide a {type(plain).__name__} without losing its own __iter__. Pass a plain DataLoader, "
            "or give this one a DistributedSampler and keep it out of boost()."
        )
    generator = getattr(plain.sampler, "generator", None) or plain.generator
    seed = generator.initial_seed() if generator else torch.initial_seed() + number * 1_000_003
    loader = distribute(plain, DataShard(rank, size, distributed.broadcast_object(seed)))
    if isinstance(loader, StreamLoader) and loader.share.split and size > 1:
        warnings.warn(
            "Each rank reads this whole iterable dataset and keeps its share. If the dataset divides itself by rank, "
            "that drops samples: use plugin.prepare_dataloader(..., split=False).",
            stacklevel=4,
        )
    return loader


def check_on_all_ranks(loader: Loader) -> None:
    first, *others = distributed.all_gather_object(loader.fingerprint())
    if all(other == first for other in others):
        return
    if not loader.share.split:
        raise ValueError("This loader has more batches on some ranks than on others, which would hang. Even them out.")
    raise ValueError(
        "This loader's length, seed or order differs between ranks, so it cannot be divided among them. If it already "
        "holds only this rank's share, use plugin.prepare_dataloader(..., split=False)."
    )
