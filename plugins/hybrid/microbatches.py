"""Dividing a batch into microbatches whose weighted losses add up to the batch's."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import nn

from booster.plugins.batches import count_labels, is_already_weighted, leaves_of, map_batch, rows_of
from booster.plugins.checks import RareEvent, Routine
from booster.plugins.hybrid.image_batches import images_by_rows
from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.torch_internals import map_leaves, tensors_in


class Microbatch(NamedTuple):
    batch: Any
    weight: float


def outline(batch: Any) -> str:
    """Equal for batches that give the model's layers the same shapes."""
    leaves = leaves_of(batch)
    return repr(
        [(*x.shape, x.dtype) if isinstance(x, torch.Tensor) else x if isinstance(x, bool) else 0 for x in leaves]
    )


_DIFFERENT_SHAPES = (
    "Ranks that share one model got batches of different shapes. Divide the data by plugin.dp_rank and "
    "plugin.dp_size, as prepare_dataloader() and boost() do, and not by the global rank."
)
_DIFFERENT_BATCHES = (
    "Ranks that share one model called it with different batches. Divide the data by plugin.dp_rank and "
    "plugin.dp_size, as prepare_dataloader() and boost() do, and seed any random masks or crops by dp_rank too. Or "
    "use booster.execute_pipeline(), which gives them all the first one's values."
)
_COMPARED_CALLS = 2


class BatchSharing:
    """All ranks that share a model must work on one batch, even if each has drawn its own masks or noise."""

    def __init__(self, grid: ParallelDims, device: torch.device) -> None:
        self._device = device
        sharing = grid.pipeline, grid.context, grid.tensor
        self._outlines = {peers: Routine[str](lambda _: _DIFFERENT_SHAPES) for peers in sharing}
        self._mismatch = RareEvent("the start of a batch")
        self._direct_calls = 0

    def check_direct_call(self, inputs: Any) -> None:
        """`model(...)` computes with each rank's own inputs. A script that divides its data wrongly does so from the
        start, so the first calls are compared, by their shapes and their integers. Floats may differ by rounding."""
        self._direct_calls += 1
        if self._direct_calls > _COMPARED_CALLS or all(peers.size == 1 for peers in self._outlines):
            return
        tensors = tensors_in(inputs)
        integers = [each.cpu().numpy().tobytes() for each in tensors if each.dtype in (torch.int64, torch.int32)]
        summary = repr([each.shape for each in tensors]), zlib.crc32(b"".join(integers))
        problems: list[str | None] = []
        for peers in self._outlines:
            routine = Routine[object](lambda _: _DIFFERENT_BATCHES)
            routine.restart("the comparison of a batch")
            problems.append(routine.compare(peers, (summary, any(problems))))
        if any(problems):
            raise ValueError(_DIFFERENT_BATCHES)

    def from_first_peer(self, batch: Any) -> Any:
        if all(peers.size == 1 for peers in self._outlines):
            return batch
        problem = None
        for peers, routine in self._outlines.items():
            routine.restart("the sharing of a batch")
            problem = routine.compare(peers, outline(batch)) or problem
        if self._mismatch.first_problem(problem):
            raise ValueError(_DIFFERENT_SHAPES)
        batch = map_batch(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf, batch)
        for peers in self._outlines:
            peers.broadcast((leaf for leaf in leaves_of(batch) if isinstance(leaf, torch.Tensor)), self._device)
        return batch


def divide(batch: Any, count: int, model: nn.Module, *, by_tokens: bool) -> list[Microbatch]:
    """Sizes differ by one at most, and the larger come first."""
    if count == 1:
        return [Microbatch(batch, 1.0)]
    rows = rows_of(batch)
    ends = [number * (rows // count) + min(number, rows % count) for number in range(count + 1)]

    def part(start: int, stop: int) -> Any:
        def cut(leaf: Any) -> Any:
            sized = isinstance(leaf, list | tuple) or getattr(leaf, "ndim", 0) > 0
            return leaf[start:stop] if sized and len(leaf) == rows else leaf

        return map_batch(cut, batch)

    parts = list(map(part, ends, ends[1:]))
    for each, images in zip(parts, images_by_rows(batch, model, ends), strict=True):
        if images:
            each.update(images)
    if by_tokens and is_already_weighted(batch):
        return [Microbatch(each, 1.0) for each in parts]
    sizes = [count_labels(each, model) for each in parts] if by_tokens else []
    sizes = sizes if any(sizes) else list(map(rows_of, parts))
    return [Microbatch(each, size / sum(sizes)) for each, size in zip(parts, sizes, strict=True)]


def merge(outputs: list[Any], weights: list[float]) -> Any:
    """The outputs of the microbatches as those of one batch. Scalars are averaged."""

    def combine(*values: Any) -> Any:
        if not isinstance(values[0], torch.Tensor):
            return values[0]
        if values[0].ndim:
            return torch.cat(values)
        return sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)

    return outputs[0] if len(outputs) == 1 else map_leaves(combine, outputs[0], lambda node: node is None, *outputs[1:])
