"""Finding out, without any values, how a function of a whole `state_dict` derives each of its results.

The function runs once on meta tensors. A result that is only a part of one input needs no computing: each rank cuts it
from the pieces that it holds. The others fall into small groups, which can be computed one at a time.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from booster.checkpoint_io.core.geometry import Box, Shape
from booster.checkpoint_io.core.torch_internals import tensor_version, tensors_in
from booster.checkpoint_io.errors import CheckpointError, join_truncated
from booster.checkpoint_io.layouts.pieces import Piece

Tensors = dict[str, torch.Tensor]


class Slice(NamedTuple):
    """A tensor that is a box of the tensor `source`, perhaps transposed or with other dimensions of size 1."""

    source: str
    box: Box
    shape: Shape
    dims: tuple[int | None, ...]
    """For each dimension, the source's that it runs along. None for one of size 1."""

    def cut(self, name: str, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """The pieces of this tensor that lie within pieces of its source. They share those pieces' memory."""
        for piece in pieces:
            part = piece.box.intersect(self.box) if self.box.numel else self.box
            if part is not None:
                view = piece.select(part)
                offset = tuple(0 if dim is None else part.offset[dim] - self.box.offset[dim] for dim in self.dims)
                sizes = [1 if dim is None else part.shape[dim] for dim in self.dims]
                strides = [1 if dim is None else view.stride(dim) for dim in self.dims]
                yield Piece(
                    name, self.shape, offset, view.as_strided(sizes, strides), piece.authoritative, piece.on_disk
                )


class Computation(NamedTuple):
    """Tensors that are computed together from the whole of a few others."""

    inputs: tuple[str, ...]
    outputs: Tensors
    """Meta tensors with the results' names, shapes and types."""
    run: Callable[[Tensors], Tensors]
    """It gets copies of the inputs in host memory, which it may change."""


class Derivation(NamedTuple):
    slices: dict[str, Slice]
    computations: list[Computation]

    def derived_from(self, names: set[str]) -> set[str]:
        """The results that depend on any of these inputs."""
        sliced = {name for name, each in self.slices.items() if each.source in names}
        return sliced.union(*(each.outputs for each in self.computations if not names.isdisjoint(each.inputs)))


def whole_slice(name: str, tensor: torch.Tensor) -> Slice:
    shape = tuple(tensor.shape)
    return Slice(name, Box.whole(shape), shape, tuple(range(len(shape))))


def trace(function: Callable[[Tensors], Tensors], tensors: Tensors) -> Derivation:
    """`tensors` give shapes and types. `function` must also work on a part of them, and keep its results' order."""
    with torch.inference_mode(False):  # Only ordinary tensors count their changes.
        inputs = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors.items()}
        with _Tracer(inputs) as tracer:
            results = function(dict(inputs))
    groups: dict[str, frozenset[str]] = {}
    for result in results.values():
        sources = tracer.sources_of(result)
        group = sources.union(*(groups.get(source, ()) for source in sources))
        groups |= dict.fromkeys(group, group)
    by_group: dict[frozenset[str], Tensors] = {}
    for name, result in results.items():
        if not tracer.sources_of(result):
            raise CheckpointError(f"'{name}' derives from none of the model's tensors. Use save_model() instead.")
        by_group.setdefault(groups[min(tracer.sources_of(result))], {})[name] = result

    derivation = Derivation({}, [])
    for group, outputs in by_group.items():
        names = tuple(sorted(group))
        found = {name: _as_slice(names[0], inputs[names[0]], output) for name, output in outputs.items()}
        if None in found.values():
            derivation.computations.append(Computation(names, outputs, partial(_run_part, function, list(outputs))))
        else:
            derivation.slices.update({name: each for name, each in found.items() if each is not None})
    return derivation


def _run_part(function: Callable[[Tensors], Tensors], names: list[str], inputs: Tensors) -> Tensors:
    """A result's name may depend on inputs that are left out here, so the names are those of the complete run."""
    results = function(inputs)
    if len(results) != len(names):
        raise CheckpointError(f"{join_truncated(names, 4)} cannot be computed apart from the rest. Use save_model().")
    return dict(zip(names, results.values(), strict=True))


def _as_slice(name: str, source: torch.Tensor, result: torch.Tensor) -> Slice | None:
    """Read a view's place within a contiguous tensor from its strides. None if it is no view, or not one box."""
    if result.untyped_storage() is not source.untyped_storage() or result.dtype != source.dtype:
        return None
    if tensor_version(source):  # The function has changed it in place.
        return None
    if result is source:
        return whole_slice(name, source)
    if not result.numel():
        return None
    unused = {source.stride(dim): dim for dim in range(source.ndim) if source.shape[dim] > 1}
    offset = tuple(int(result.storage_offset()) // source.stride(dim) % source.shape[dim] for dim in range(source.ndim))
    sizes, dims = [1] * source.ndim, list[int | None]()
    for size, stride in zip(result.shape, result.stride(), strict=True):
        dim = unused.pop(stride, None) if size > 1 else None
        if dim is not None and offset[dim] + size <= source.shape[dim]:
            sizes[dim] = size
        elif size > 1:
            return None
        dims.append(dim)
    return Slice(name, Box(offset, tuple(sizes)), tuple(result.shape), tuple(dims))


class _Tracer(TorchFunctionMode):
    """Follows which inputs each tensor derives from."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        # Tensors are keyed by their storage, so that a write through a view counts for all views of it.
        self._sources = {tensor.untyped_storage(): frozenset([name]) for name, tensor in inputs.items()}

    def sources_of(self, tensor: torch.Tensor) -> frozenset[str]:
        return self._sources.get(tensor.untyped_storage(), frozenset())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A copy would hide that a result is a slice. Without the copy, a later `view` may have to make one.
        if func is torch.Tensor.contiguous:
            return args[0]
        result = (torch.Tensor.reshape if func is torch.Tensor.view else func)(*args, **(kwargs or {}))
        used = frozenset[str]().union(*map(self.sources_of, tensors_in((args, kwargs))))
        for tensor in tensors_in(args[0] if func is torch.Tensor.__setitem__ else result):
            self._sources[tensor.untyped_storage()] = self.sources_of(tensor) | used
        return result
