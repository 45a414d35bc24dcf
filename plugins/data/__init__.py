"""Loaders that divide one global order among the data-parallel ranks, and know how far training has got in it."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from booster.plugins.data.indexed import IndexedLoader
from booster.plugins.data.loader import Loader, Share
from booster.plugins.data.stream import StreamLoader

__all__ = ["Loader", "Share", "distribute"]


def distribute(plain: DataLoader[Any], share: Share) -> Loader:
    """This rank's share of what a plain loader yields."""
    if not getattr(plain, "in_order", True):
        raise ValueError(
            "With in_order=False, the order of batches depends on timing and cannot be resumed. Remove it."
        )
    return (StreamLoader if isinstance(plain.dataset, IterableDataset) else IndexedLoader)(plain, share)
