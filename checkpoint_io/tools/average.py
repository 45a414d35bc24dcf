"""Averaging the weights of several checkpoints. Each part of the average is computed when it is read."""

import threading
from collections.abc import Sequence
from functools import reduce

import torch

from booster.checkpoint_io.core.dtypes import dtype_name
from booster.checkpoint_io.core.geometry import Box
from booster.checkpoint_io.errors import CheckpointError, CheckpointMismatchError, join_truncated
from booster.checkpoint_io.formats.stored import FunctionReader, StoredPiece, StoredTensor, StoredTensorSet, read_box
from booster.checkpoint_io.handlers.model import export_weights
from booster.checkpoint_io.tools.verify import slices_of

Stored = dict[str, StoredTensor]

_averaging = threading.Lock()
"""Readers have several threads. Taking turns keeps one slice in memory, and torch has threads of its own."""


def average_weights(models: Sequence[StoredTensorSet], shares: Sequence[float]) -> StoredTensorSet:
    """The mean of models of any format, whose `shares` add up to 1. What is not a tensor comes from the last."""
    exports = [export_weights(model, alias_tied=True) for model in models]
    named = [
        tensors | {alias: tensors[original] for alias, original in content["aliases"].items()}
        for tensors, content in exports
    ]
    for model, tensors in zip(models[1:], named[1:], strict=True):
        if problems := _mismatches(named[0], tensors):
            raise CheckpointMismatchError(
                f"{models[0].path} and {model.path} cannot be averaged: {'; '.join(problems)}. Pass checkpoints of one "
                "model. If one is an export and one a training checkpoint, first convert the latter with --to hf."
            )
    first_names: dict[tuple[StoredTensor, ...], str] = {}
    averaged, aliases = {}, {}
    for name in named[-1]:
        parts = tuple(tensors[name] for tensors in named)
        if (original := first_names.setdefault(parts, name)) != name:  # They are tied in every checkpoint.
            aliases[name] = original
        else:
            averaged[name] = _Mean(name, parts, shares, models).tensor
    content = {"aliases": aliases, "extra": exports[-1][1]["extra"]}
    return StoredTensorSet(models[-1].path, "average", averaged, "model", content)


def _can_average(dtype: torch.dtype) -> bool:
    """Numbers of 8 bits or fewer are quantised, and mean nothing without their scales."""
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


def _mismatches(first: Stored, second: Stored) -> list[str]:
    problems = []
    for words, names in (("first", first.keys() - second.keys()), ("second", second.keys() - first.keys())):
        if names:
            problems.append(f"only the {words} has {join_truncated(sorted(names), 4)}")
    unlike = [
        f"'{name}' is {dtype_name(ours.dtype)} {list(ours.shape)} and {dtype_name(theirs.dtype)} {list(theirs.shape)}"
        for name, ours in first.items()
        if (theirs := second.get(name)) is not None
        if ours.shape != theirs.shape
        or (ours.dtype != theirs.dtype and not (_can_average(ours.dtype) and _can_average(theirs.dtype)))
    ]
    return [*problems, join_truncated(unlike, 4)] if unlike else problems


class _Mean:
    """One tensor of the average, in the widest of its parts' types."""

    def __init__(
        self, name: str, parts: Sequence[StoredTensor], shares: Sequence[float], models: Sequence[StoredTensorSet]
    ) -> None:
        self._name, self._parts, self._shares, self._models = name, parts, shares, models
        self._dtype = reduce(torch.promote_types, {part.dtype for part in parts})
        self._boxes = {str(number): box for number, box in enumerate(slices_of(parts[0]))}
        reader = FunctionReader(self._read)
        pieces = [StoredPiece(box, reader, key) for key, box in self._boxes.items()]
        self.tensor = StoredTensor(self._dtype, parts[0].shape, pieces)

    def _read(self, key: str) -> torch.Tensor:
        with _averaging:
            return (self._mean if _can_average(self._dtype) else self._common_value)(self._boxes[key])

    def _mean(self, box: Box) -> torch.Tensor:
        total = torch.zeros(box.shape, dtype=torch.promote_types(self._dtype, torch.float64), device="cpu")
        for part, share in zip(self._parts, self._shares, strict=True):
            total.add_(read_box(part, box), alpha=share)
        if not total.sum().isfinite():
            self._refuse_divergence(box, ~total.isfinite())
        return total.to(self._dtype)

    def _refuse_divergence(self, box: Box, not_finite: torch.Tensor) -> None:
        """An infinity that all checkpoints have, as in an attention mask, is no sign of a failed run."""
        expected = read_box(self._parts[0], box)[not_finite]
        if all(read_box(part, box)[not_finite].eq(expected).all() for part in self._parts[1:]):
            return
        pairs = zip(self._parts, self._models, strict=True)
        paths = [model.path for part, model in pairs if not read_box(part, box).isfinite().all()]
        raise CheckpointError(
            f"'{self._name}' has NaN or infinite values in {join_truncated(paths, 4)}, which would spoil the average. "
            "Average only checkpoints from before the run diverged."
        )

    def _common_value(self, box: Box) -> torch.Tensor:
        last = read_box(self._parts[-1], box)
        if not last.ndim and not self._dtype.is_floating_point:  # It is a counter, such as BatchNorm's.
            return last
        for part, model in zip(self._parts[:-1], self._models, strict=False):
            if not read_box(part, box).flatten().view(torch.uint8).equal(last.flatten().view(torch.uint8)):
                raise CheckpointMismatchError(
                    f"'{self._name}' differs between {model.path} and {self._models[-1].path}, and values of "
                    f"{dtype_name(self._dtype)} have no meaningful average. Pass unquantised checkpoints of one model."
                )
        return last
