"""Logits of which a rank holds only some tokens, or some of the vocabulary, and a cross-entropy that leaves them so."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard

from booster.checkpoint_io.core.torch_internals import disable_dynamo, tensor_version
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.exchange import all_parts, own_part
from booster.plugins.torch_internals import (
    changes_its_arguments,
    map_tensors,
    shares_memory,
    tensor_without_memory,
    tensors_in,
    without_torch_function,
)

Tensor = torch.Tensor


class Division(NamedTuple):
    """How a matrix with a row for each token and a column for each word is divided."""

    row_peers: ParallelGroup
    column_peers: ParallelGroup
    rows: int
    columns: int

    @property
    def share(self) -> int:
        """The columns of each rank. The last may have fewer."""
        return -(-self.columns // self.column_peers.size)

    def join_rows(self, part: Tensor) -> Tensor:
        return part if self.row_peers.size == 1 else all_parts(part, 0, self.rows, self.row_peers)

    def join_columns(self, part: Tensor) -> Tensor:
        """All parts must be equally wide. Tensor peers compute the same loss, so each takes its own gradient's part."""
        if self.column_peers.size == 1:
            return part
        return DTensor.from_local(part.contiguous(), self.column_peers.mesh, [Shard(1)]).full_tensor()

    def whole(self, part: Tensor, rows: Tensor) -> Tensor:
        """These rows of the matrix, given this rank's part of it."""
        columns = self.join_columns(F.pad(part, (0, self.share - part.shape[1])))[:, : self.columns]
        matrix = self.join_rows(columns)
        # torch does not count the edits of a tensor that was made in inference mode.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            return matrix[rows]


class _Share:
    """This rank's part of the matrix, which the views of the same logits have in common."""

    def __init__(self, part: Tensor, division: Division) -> None:
        self.part, self.division = part, division
        self._lent: list[tuple[Tensor, int]] = []

    def view(self, rows: Tensor) -> "SplitLogits":
        share = self if torch.is_grad_enabled() else self.with_part(self.part.detach())
        logits: SplitLogits = _StandIn.apply(share.part, rows, share)  # type: ignore[no-untyped-call]
        return logits

    def with_part(self, part: Tensor) -> "_Share":
        share = _Share(part, self.division)
        if shares_memory(part, self.part):
            share._lent = self._lent
        return share

    def lend(self, view: Tensor) -> None:
        """The script has got a view of a gathered copy, which it takes for a view of the logits."""
        self._lent.append((view, tensor_version(view)))

    def refuse_edits(self) -> None:
        if any(tensor_version(view) != version for view, version in self._lent):
            raise _in_place_error("an operation on a view of them")


_ELEMENTWISE = {Tensor.float, Tensor.to, Tensor.contiguous, Tensor.clone, Tensor.detach, Tensor.tanh, torch.tanh}
_WITH_A_NUMBER = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, Tensor.div, Tensor.__truediv__}
_RESHAPING = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}
_WITHOUT_VALUES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.stride, Tensor.storage_offset, Tensor.__hash__),
    *(Tensor.is_contiguous, Tensor.is_floating_point, Tensor.is_complex, Tensor.is_conj, Tensor.is_neg),
    *(Tensor.is_inference, Tensor.element_size, Tensor.get_device, Tensor.requires_grad_),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
}
_PROPERTIES_WITH_VALUES = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "data", "real")}


class SplitLogits(Tensor):
    """It stands for the whole logits. What a loss usually does with them stays local, and anything else gathers them.

    Reshaping and slicing change only `_rows`, which has the matrix's row number for each of the logits' tokens. To
    torch it is a tensor of the whole shape with no memory, so that no code can mistake the part for the whole.
    """

    _share: _Share
    _rows: Tensor

    @classmethod
    def of(cls, part: Tensor, rows: Tensor, division: Division) -> "SplitLogits":
        return _Share(part, division).view(rows)

    @classmethod
    @disable_dynamo
    def __torch_function__(cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args and isinstance(args[0], cls) else None
        if function in _WITHOUT_VALUES or (function.__name__ == "__get__" and function not in _PROPERTIES_WITH_VALUES):
            with without_torch_function():
                return function(*args, **kwargs)
        if function is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
            return loss
        if first is not None and first._follows_part() and (result := first._locally(function, args[1:], kwargs)):
            return result[0]
        if first is not None and _is_in_place(function):
            raise _in_place_error(function.__name__)
        return _on_gathered(function, args, kwargs, gathered)

    @classmethod
    @disable_dynamo
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Calls from C++ end up here, as from TorchScript or `vmap`. Autograd has already recorded them."""
        if args and isinstance(args[0], cls) and changes_its_arguments(function):
            raise _in_place_error(function.__name__)
        return _on_gathered(function, args, kwargs or {}, _values_of)

    def _follows_part(self) -> bool:
        """Whether gradients may take the short way to the part. A custom autograd function's result has another."""
        self._share.refuse_edits()
        return self._share.part.requires_grad or not self.requires_grad

    def _locally(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
        """The function's result, if it needs no other rank."""
        share, part, rows, shape = self._share, self._share.part, self._rows, self.shape
        if function is Tensor.register_hook:
            return (function(part, *args, **kwargs),)
        if function in _ELEMENTWISE or (function in _WITH_A_NUMBER and len(args) == 1 and isinstance(args[0], Real)):
            result = function(part, *args, **kwargs)
            return (share.with_part(result).view(rows),) if result.device == part.device else None
        if function in _RESHAPING:
            result = function(torch.empty(shape, dtype=part.dtype, device="meta"), *args, **kwargs)
            if result.shape[-1:] == shape[-1:] and result.dtype == part.dtype:
                return (share.view(rows.reshape(result.shape[:-1])),)
        if function is Tensor.__getitem__ and _is_basic_index(args[0]):
            result = rows.unsqueeze(-1).expand(shape)[args[0]]
            if result.shape[-1:] == shape[-1:] and result.stride(-1) == 0:
                return (share.view(result[..., 0]),)
        return None


class _StandIn(torch.autograd.Function):
    """From the part to the logits. Only gradients of the whole come this way, so it gathers only if they do."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, rows: Tensor, share: _Share) -> SplitLogits:
        logits = tensor_without_memory(SplitLogits, part, (*rows.shape, share.division.columns))
        logits._share, logits._rows = share, rows
        ctx.division, ctx.rows, ctx.shape = share.division, rows, part.shape
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        with torch.enable_grad():
            part = grad.new_zeros(ctx.shape, requires_grad=True)
            whole = ctx.division.whole(part, ctx.rows)
        return torch.autograd.grad(whole, part, grad)[0], None, None


class _Gather(torch.autograd.Function):
    """From the logits to a plain tensor, for a gradient that must pass through them."""

    @staticmethod
    def forward(ctx: Any, logits: SplitLogits) -> Tensor:
        return _values_of(logits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def gathered(tensor: Tensor) -> Tensor:
    """Split logits as a plain tensor, for which all ranks that share them must call it. Any other tensor as it is."""
    if not isinstance(tensor, SplitLogits):
        return tensor
    if tensor._follows_part():
        return tensor._share.division.whole(tensor._share.part, tensor._rows)
    whole: Tensor = _Gather.apply(tensor)  # type: ignore[no-untyped-call]
    return whole


def _values_of(logits: SplitLogits) -> Tensor:
    logits._share.refuse_edits()
    with torch.no_grad():
        return logits._share.division.whole(logits._share.part.detach(), logits._rows)


def _on_gathered(function: Callable[..., Any], args: Any, kwargs: Any, gather: Callable[[SplitLogits], Tensor]) -> Any:
    copies = {id(each): (each, gather(each)) for each in tensors_in((args, kwargs)) if isinstance(each, SplitLogits)}
    args, kwargs = map_tensors(lambda each: copies[id(each)][1] if id(each) in copies else each, (args, kwargs))
    result = function(*args, **kwargs)
    for logits, copy in copies.values():
        if function is Tensor.data_ptr:  # The address must stay valid for as long as the logits exist.
            logits._share.lend(copy)
        for tensor in tensors_in(result):
            if shares_memory(tensor, copy):
                logits._share.lend(tensor)
    return result


def _in_place_error(what: str) -> RuntimeError:
    return RuntimeError(
        f"These logits are divided among ranks, so {what} cannot change them in place. Assign the result of the plain "
        "operation instead, as in logits = logits / temperature, or logits = logits.masked_fill(banned, -inf)."
    )


def _is_basic_index(index: Any) -> bool:
    """Such an index selects no row twice."""
    return all(each is None or each is ... or type(each) in (int, slice) for each in _as_tuple(index))


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_in_place(function: Callable[..., Any]) -> bool:
    name = function.__name__
    augmented = name.startswith("__i") and hasattr(Tensor, f"__r{name[3:]}")  # such as `__iadd__` beside `__radd__`
    return augmented or name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))


def _cross_entropy(*args: Any, **kwargs: Any) -> Tensor | None:
    """Ranks exchange three numbers for each token. None for the forms of the loss that need the whole logits."""
    call = inspect.signature(F.cross_entropy).bind(*args, **kwargs)
    call.apply_defaults()
    logits, target, weight, size_average, ignore_index, reduce, reduction, smoothing = call.arguments.values()
    plain = weight is None and size_average is None and reduce is None and reduction in ("mean", "sum", "none")
    if not (plain and isinstance(logits, SplitLogits) and logits._follows_part() and target.dtype == torch.int64):
        return None
    rows, division = logits._rows, logits._share.division
    if rows.ndim != 1 or target.shape != rows.shape:
        return None
    part = logits._share.part.to(torch.promote_types(logits.dtype, torch.float32))
    targets = own_part(target.new_full([division.rows], ignore_index).scatter(0, rows, target), 0, division.row_peers)
    column = targets - division.share * division.column_peers.rank
    is_here = (column >= 0) & (column < part.shape[1])
    # A label beyond the vocabulary stays beyond it, so that it fails as in one process.
    is_known = ((targets >= 0) & (targets < division.columns)) | (targets == ignore_index)
    chosen = part.gather(1, column.masked_fill(~is_here & is_known, 0).unsqueeze(1)).squeeze(1)
    totals = part.sum(1) if smoothing else torch.zeros_like(chosen)
    own = torch.stack([part.logsumexp(1), chosen.masked_fill(~is_here, 0), totals], 1)
    normalisers, chosen, totals = division.join_columns(own).unflatten(1, (division.column_peers.size, 3)).unbind(2)
    losses = normalisers.logsumexp(1) - (1 - smoothing) * chosen.sum(1) - smoothing * totals.sum(1) / division.columns
    counts = target != ignore_index
    losses = division.join_rows(losses)[rows].masked_fill(~counts, 0)
    loss = losses if reduction == "none" else losses.sum() / (counts.sum() if reduction == "mean" else 1)
    return loss if torch.is_autocast_enabled(part.device.type) else loss.to(logits.dtype)
