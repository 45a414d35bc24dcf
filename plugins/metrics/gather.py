"""The replicas' results for their samples, joined in the order of the data."""

import io
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from booster.plugins.data.history import Batches, LoopHistory
from booster.plugins.metrics import nested
from booster.plugins.metrics.reporters import Reporters
from booster.plugins.torch_internals import map_tensors, tensors_in


class _Part(NamedTuple):
    """What one replica sends."""

    structure: Any
    leaves: dict[str, Any]
    on_device: set[str]
    """The paths of the tensors that were not on the CPU."""
    sources: list[Batches]
    """The batches that the value may come from, the likeliest choice first."""
    interleaved: bool


def gather(reporters: Reporters, value: Any, history: LoopHistory | None, padding_value: float | None) -> Any:
    """Every rank joins the same parts in the same way, so all get the same result or the same error."""
    payload = bytearray() if reporters.replica is None else _pack(value, history)
    parts = [torch.load(io.BytesIO(each), "cpu", weights_only=False) for each in reporters.all_gather(payload)]
    for rank, part in zip(reporters.ranks, parts, strict=True):
        if problem := part if isinstance(part, str) else nested.different_paths(part.leaves, parts[0].leaves):
            raise ValueError(f"gather_for_metrics() failed on rank {rank}: {problem}")
    results = {}
    for path in parts[0].leaves:
        result = _join(path, [part.leaves[path] for part in parts], parts, padding_value)
        on_device = any(path in part.on_device for part in parts)
        results[path] = map_tensors(lambda tensor: tensor.to(reporters.device), result) if on_device else result
    return nested.unflatten(parts[0].structure, results)


def _pack(value: Any, history: LoopHistory | None) -> bytearray:
    """This replica's part, or the reason why it has none. Raising here would leave the other ranks waiting."""
    file = io.BytesIO()
    try:
        structure, leaves = nested.flatten(value, _may_be_samples)
        on_device = {path for path, leaf in leaves.items() if not all(tensor.is_cpu for tensor in tensors_in(leaf))}
        # A copy, because saving a view would send all of its base.
        leaves = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), leaves)
        sources, interleaved = (history.start_gather(), history.interleaved) if history else ([[]], False)
        torch.save(_Part(structure, leaves, on_device, sources, interleaved), file)
    except Exception as error:
        file = io.BytesIO()
        torch.save(str(error), file)
    return bytearray(file.getbuffer())


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _may_be_samples(value: Any) -> bool:
    """Tell `["cat", "dog"]` from `[ids, names]`. torch's collate function puts strings in a tuple."""
    if isinstance(value, tuple):
        return bool(value) and not hasattr(value, "_fields") and all(isinstance(item, str) for item in value)
    return isinstance(value, list) and len(set(map(_is_array, value))) < 2


def _holds_several_values(path: str, lists: list[list[Any]], parts: list[_Part]) -> bool:
    """Tell `[logits, labels]` from a list with a tensor for each sample. It takes all replicas' lists to be sure."""
    rows = [[len(_as_rows(item)) for item in each] for each in lists]
    equally_long = len(set(map(len, lists))) == 1
    has_rows = all(item.ndim for each in lists for item in each)
    if equally_long and has_rows and all(_find_sources(list(column), parts) for column in zip(*rows, strict=True)):
        return True
    alike = len({(item.ndim, item.dtype) for each in lists for item in each}) == 1
    if alike and _find_sources(list(map(len, lists)), parts):
        return False
    if not equally_long or (alike and has_rows and _find_sources(list(map(sum, rows)), parts)):
        raise ValueError(
            f"gather_for_metrics() got {path} as a list of tensors that are neither one for each sample nor several "
            "values with a row for each. If they are the results of several batches, join them with torch.cat()."
        )
    return True


def _join(path: str, leaves: list[Any], parts: list[_Part], padding_value: float | None) -> Any:
    if all(leaf is None for leaf in leaves):
        return None
    holds_arrays = all(isinstance(leaf, list) and all(map(_is_array, leaf)) for leaf in leaves) and any(leaves)
    if holds_arrays and _holds_several_values(path, leaves, parts):
        columns = enumerate(zip(*leaves, strict=True))
        return [_join(f"{path}[{number}]", list(column), parts, padding_value) for number, column in columns]
    rows = [_as_rows(leaf) for leaf in leaves]
    lengths = [len(each) for each in rows]
    rows = [each for each in rows if len(each)] or rows[:1]  # A replica without samples cannot know their type.
    if len({type(each) for each in rows}) > 1:
        kinds = " and ".join(sorted({type(leaf).__name__ for leaf in leaves}))
        raise ValueError(f"gather_for_metrics() got {path} as {kinds} from different replicas. Use one type on all.")
    order = _row_order(path, lengths, parts)
    if isinstance(rows[0], list):
        items = [item for each in rows for item in each]
        return [items[number] for number in order.tolist()]
    rows = _pad_to_same_shape(path, rows, padding_value)
    return np.concatenate(rows)[order] if isinstance(rows[0], np.ndarray) else torch.cat(rows)[torch.from_numpy(order)]


def _as_rows(leaf: Any) -> Any:
    """A tensor, array or list with a first dimension. A value for the whole batch, such as its loss, is one row."""
    if isinstance(leaf, torch.Tensor | np.ndarray):
        return leaf if leaf.ndim else leaf[None]
    return list(leaf) if isinstance(leaf, list | tuple) else [leaf]


def _find_sources(lengths: list[int], parts: list[_Part]) -> list[Batches] | None:
    """Each replica's batches, if there is a choice in which they have these numbers of samples."""
    for sources in zip(*(part.sources for part in parts), strict=False):
        if lengths == [sum(batch.samples * count for batch, count in batches) for batches in sources]:
            return list(sources)
    return None


def _row_order(path: str, lengths: list[int], parts: list[_Part]) -> np.ndarray[Any, Any]:
    """Which of the replicas' rows, laid end to end, to keep, in the order of the data."""
    if sources := _find_sources(lengths, parts):
        return _sample_order(sources, interleaved=parts[0].interleaved)

    # The rows are not samples, but tokens or totals, say. They stay in the order of the replicas.
    likeliest = [part.sources[0] for part in parts]
    padded = [any(batch.is_padding for batch, _ in batches) for batches in likeliest]
    if all(sum(count for _, count in batches) == 1 for batches in likeliest):
        return np.flatnonzero(~np.repeat(padded, lengths))
    if any(padded):
        warnings.warn(
            f"gather_for_metrics() cannot tell which rows of {path} come from the samples that were repeated to fill "
            "the last step, and keeps them all. Call it after each batch, or pass one row for each sample.",
            stacklevel=5,
        )
    return np.arange(sum(lengths))


def _sample_order(sources: list[Batches], *, interleaved: bool) -> np.ndarray[Any, Any]:
    """Undo the dealing: sort by step, then by place in the batch if samples were dealt singly, then by replica."""
    steps, places, is_padding = [], [], []
    for batches in sources:
        counts = np.array([count for _, count in batches], dtype=int)
        sizes = np.repeat(np.array([batch.samples for batch, _ in batches], dtype=int), counts)
        step = np.repeat(np.arange(len(sizes)), sizes)
        steps.append(step)
        places.append(np.arange(len(step)) - (np.cumsum(sizes) - sizes)[step] if interleaved else np.zeros_like(step))
        is_padding.append(np.repeat(np.array([batch.is_padding for batch, _ in batches], dtype=bool), counts)[step])
    order = np.lexsort((np.concatenate(places), np.concatenate(steps)))  # It is stable, so replicas keep their order.
    kept: np.ndarray[Any, Any] = order[~np.concatenate(is_padding)[order]]
    return kept


def _pad_to_same_shape(path: str, rows: list[Any], padding_value: float | None) -> list[Any]:
    shapes = sorted({tuple(each.shape[1:]) for each in rows})
    if len(shapes) == 1:
        return rows
    if padding_value is None or len(set(map(len, shapes))) > 1:
        raise ValueError(
            f"gather_for_metrics() got rows of {path} with the shapes {list(shapes[0])} and {list(shapes[-1])} from "
            "different replicas. If only their lengths differ, pass padding_value= to fill the shorter ones at the end."
        )
    largest, padded = np.max(shapes, axis=0).tolist(), []
    for each in rows:
        shape = (len(each), *largest)
        is_array = isinstance(each, np.ndarray)
        filled = np.full(shape, padding_value, each.dtype) if is_array else each.new_full(shape, padding_value)
        filled[tuple(map(slice, each.shape))] = each
        padded.append(filled)
    return padded
