"""Averaging the weights of several checkpoints. Each part of the average is computed when it is read."""

import threading
from collections.abc import Sequence
from functools import reduce

import torch

from booster.checkpoint_io.core.dtypes import dtype_name
from booster.checkpoint_io.core.geometry import Box
from booster.checkpoint_io.errors import CheckpointError, CheckpointMismatchError, join_truncated
from booster.checkpoint_io.formats.stored import (
    FunctionReader,
    ReadItem,
    StoredPiece,
    StoredTensor,
    StoredTensorSet,
    read_box,
    read_into,
)
from booster.checkpoint_io.handlers.model import export_weights
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.storage.io_workers import IOWorker
from booster.checkpoint_io.tools.verify import slices_of

Stored = dict[str, StoredTensor]

_SLICE = 1 << 21
"""The elements that are averaged at once."""


class _Workspace:
    """Memory for one slice, which the reading threads use in turn. New memory for each would fragment the heap."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._memory = torch.empty(3, _SLICE, dtype=torch.complex128, device="cpu")

    def tensor(self, number: int, dtype: torch.dtype, box: Box) -> torch.Tensor:
        return self._memory[number].view(dtype)[: box.numel].view(box.shape)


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
    averaged, aliases, workspace = {}, {}, _Workspace()
    for name in named[-1]:
        parts = tuple(tensors[name] for tensors in named)
        if (original := first_names.setdefault(parts, name)) != name:  # They are tied in every checkpoint.
            aliases[name] = original
        else:
            averaged[name] = _Mean(name, parts, shares, models, workspace).tensor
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


class _Mean(FunctionReader):
    """One tensor of the average, in the widest of its parts' types."""

    def __init__(
        self,
        name: str,
        parts: Sequence[StoredTensor],
        shares: Sequence[float],
        models: Sequence[StoredTensorSet],
        workspace: _Workspace,
    ) -> None:
        self._name, self._parts, self._shares, self._models, self._workspace = name, parts, shares, models, workspace
        self._dtype = reduce(torch.promote_types, {part.dtype for part in parts})
        boxes = {str(number): box for number, box in enumerate(slices_of(parts[0], _SLICE))}
        compute = self._mean if _can_average(self._dtype) else self._common_value
        super().__init__(lambda key: compute(boxes[key]))
        pieces = [StoredPiece(box, self, key) for key, box in boxes.items()]
        self.tensor = StoredTensor(self._dtype, parts[0].shape, pieces)

    def _copy(self, read: ReadItem, worker: IOWorker) -> None:
        with self._workspace.lock:
            super()._copy(read, worker)

    def _mean(self, box: Box) -> torch.Tensor:
        wide = torch.promote_types(self._dtype, torch.float64)
        total, widened = self._workspace.tensor(0, wide, box).zero_(), self._workspace.tensor(1, wide, box)
        for part, share in zip(self._parts, self._shares, strict=True):
            values = self._workspace.tensor(2, part.dtype, box)
            read_into(part, Piece(self._name, part.shape, box.offset, values))
            total.add_(widened.copy_(values), alpha=share)
        if not total.sum().isfinite():
            self._refuse_divergence(box, ~total.isfinite())
        return self._workspace.tensor(2, self._dtype, box).copy_(total)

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
