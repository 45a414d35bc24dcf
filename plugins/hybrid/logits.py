"""Logits of which a rank holds only some tokens, or some of the vocabulary, and a cross-entropy that leaves them so."""

import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard

from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.exchange import all_parts, own_part
from booster.plugins.torch_internals import map_tensors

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


_ELEMENTWISE = {Tensor.float, Tensor.to, Tensor.contiguous, Tensor.clone, Tensor.detach, Tensor.tanh, torch.tanh}
_WITH_A_NUMBER = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, Tensor.div, Tensor.__truediv__}
_RESHAPING = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}
_OF_THE_SHAPE = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.shape.__get__, Tensor.ndim.__get__}  # type: ignore[attr-defined]
_OF_THE_PART = {Tensor.register_hook, Tensor.is_floating_point, Tensor.element_size, Tensor.__hash__}
_PROPERTIES_WITH_VALUES = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "data", "real")}


class SplitLogits(Tensor):
    """It stands for the whole logits. What a loss usually does with them stays local, and anything else gathers them.

    Reshaping and slicing change only `_rows`, which has the matrix's row number for each of the logits' tokens.
    """

    _part: Tensor
    _rows: Tensor
    _division: Division

    @classmethod
    def of(cls, part: Tensor, rows: Tensor, division: Division) -> "SplitLogits":
        logits = part.as_subclass(cls)
        logits._part, logits._rows, logits._division = part, rows, division
        return logits

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
            return loss
        if args and isinstance(args[0], cls) and (result := args[0]._locally(function, args[1:], kwargs)):
            return result[0]
        if args and isinstance(args[0], cls) and _is_in_place(function):
            raise RuntimeError(
                f"These logits are divided among ranks, so {function.__name__} cannot change them in place. Assign the "
                "result of the plain operation instead, as in logits = logits / temperature."
            )
        args, kwargs = map_tensors(gathered, (args, kwargs))
        return function(*args, **kwargs)

    def _locally(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
        """The function's result, if it needs no other rank."""
        part, rows, division = self._part, self._rows, self._division
        shape = (*rows.shape, division.columns)
        if function in _OF_THE_SHAPE:
            return (function(torch.empty(shape, device="meta"), *args, **kwargs),)
        if function in _OF_THE_PART or (function.__name__ == "__get__" and function not in _PROPERTIES_WITH_VALUES):
            return (function(part, *args, **kwargs),)
        if function in _ELEMENTWISE or (function in _WITH_A_NUMBER and len(args) == 1 and isinstance(args[0], Real)):
            result = function(part, *args, **kwargs)
            return (SplitLogits.of(result, rows, division),) if result.device == part.device else None
        if function in _RESHAPING:
            result = function(torch.empty(shape, dtype=part.dtype, device="meta"), *args, **kwargs)
            if result.shape[-1:] == shape[-1:] and result.dtype == part.dtype:
                return (SplitLogits.of(part, rows.reshape(result.shape[:-1]), division),)
        if function is Tensor.__getitem__ and _is_basic_index(args[0]):
            result = rows.unsqueeze(-1).expand(shape)[args[0]]
            if result.shape[-1:] == shape[-1:] and result.stride(-1) == 0:
                return (SplitLogits.of(part, result[..., 0], division),)
        return None


def gathered(tensor: Tensor) -> Tensor:
    """Split logits as a plain tensor, for which all ranks that share them must call it. Any other tensor as it is."""
    if not isinstance(tensor, SplitLogits):
        return tensor
    part, division = tensor._part, tensor._division
    columns = division.join_columns(F.pad(part, (0, division.share - part.shape[1])))[:, : division.columns]
    return division.join_rows(columns)[tensor._rows]


def _is_basic_index(index: Any) -> bool:
    """Such an index selects no row twice."""
    return all(each is None or each is ... or type(each) in (int, slice) for each in _as_tuple(index))


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_in_place(function: Callable[..., Any]) -> bool:
    name = function.__name__
    augmented = name.startswith("__i") and hasattr(Tensor, f"__r{name[3:]}")  # such as `__iadd__` beside `__radd__`
    return augmented or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _cross_entropy(*args: Any, **kwargs: Any) -> Tensor | None:
    """Ranks exchange three numbers for each token. None for the forms of the loss that need the whole logits."""
    call = inspect.signature(F.cross_entropy).bind(*args, **kwargs)
    call.apply_defaults()
    logits, target, weight, size_average, ignore_index, reduce, reduction, smoothing = call.arguments.values()
    plain = weight is None and size_average is None and reduce is None and reduction in ("mean", "sum", "none")
    if not (plain and isinstance(logits, SplitLogits) and target.dtype == torch.int64):
        return None
    rows, division = logits._rows, logits._division
    if rows.ndim != 1 or target.shape != rows.shape:
        return None
    part = logits._part.to(torch.promote_types(logits._part.dtype, torch.float32))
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
    return loss if torch.is_autocast_enabled(part.device.type) else loss.to(logits._part.dtype)
