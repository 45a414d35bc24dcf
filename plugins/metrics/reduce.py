"""Sums and means over the replicas."""

import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from booster.plugins import distributed
from booster.plugins.metrics import nested
from booster.plugins.metrics.reporters import Reporters
from booster.plugins.weighting import parse_weight


class _LeafSpec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    kind: str
    """"number", "numpy", "host" for a CPU tensor, or "device" for any other tensor."""


class _Request(NamedTuple):
    """A call without its numbers. Every rank follows the first replica's, so all messages have the same size."""

    reduction: str
    weighted: bool
    structure: Any
    specs: dict[str, _LeafSpec]


def reduce(reporters: Reporters, value: Any, reduction: str, weight: Any) -> Any:
    """It takes one small broadcast and one all-reduce, however many leaves the value has."""
    own, problem, message = None, None, None
    if reporters.replica is not None:
        try:
            own, tensors, factor = _prepare(value, reduction, weight)
            message = pickle.dumps(own)
        except Exception as error:  # The other ranks are waiting, so it is raised below, on all.
            own, problem = None, str(error)
    message = distributed.broadcast_object(message, source=reporters.ranks[0])
    if message is None:
        raise _agreed_error(problem)
    request: _Request = pickle.loads(message)
    if own is not None:
        problem = _difference(own, request)

    # The vector holds a count of problems, the weight, for each leaf whether it is floating-point, and the numbers.
    sizes = [1, 1, len(request.specs), *(spec.shape.numel() for spec in request.specs.values())]
    if own is None or problem:
        vector = torch.zeros(sum(sizes), dtype=torch.float64, device=reporters.device)
        vector[0] = problem is not None
    else:
        ordered = [tensors[path] for path in request.specs]
        header = torch.tensor([0, factor, *(t.is_floating_point() for t in ordered)], dtype=torch.float64)
        vector = torch.cat([t.to(reporters.device, torch.float64).reshape(-1) for t in (header, *ordered)])
        numbers = vector[len(header) :]
        if factor:
            numbers.mul_(factor)
        else:  # A mean over no samples is NaN, and must not spread.
            numbers.zero_()
    problems, total_weight, floating, *sums = reporters.sum(vector).split(sizes)
    if problems:
        raise _agreed_error(problem)

    results = {}
    for (path, spec), total, is_float in zip(request.specs.items(), sums, floating.tolist(), strict=True):
        if request.reduction == "mean":
            total = total / total_weight
        results[path] = _restore(total, spec, bool(is_float) or request.reduction == "mean", reporters.device)
    return nested.unflatten(request.structure, results)


def _prepare(value: Any, reduction: str, weight: Any) -> tuple[_Request, dict[str, torch.Tensor], float]:
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean', not {reduction!r}. A weight is passed as weight=.")
    if weight is not None and reduction == "sum":
        raise ValueError("weight is for a weighted mean. Leave it out, or use reduction='mean'.")
    factor = 1.0 if weight is None else parse_weight(weight)
    structure, leaves = nested.flatten(value)
    tensors = {path: _as_tensor(path, leaf) for path, leaf in leaves.items()}
    specs = {path: _LeafSpec(t.shape, t.dtype, _kind_of(leaves[path])) for path, t in tensors.items()}
    return _Request(reduction, weight is not None, structure, specs), tensors, factor


def _as_tensor(path: str, leaf: Any) -> torch.Tensor:
    if isinstance(leaf, int) and abs(leaf) >= 2**63:
        leaf = float(leaf)
    if isinstance(leaf, int | float | np.ndarray | np.generic) and np.asarray(leaf).dtype.kind in "biuf":
        return torch.from_numpy(np.array(leaf))
    if isinstance(leaf, torch.Tensor) and not leaf.is_complex():
        return leaf.detach()
    raise ValueError(f"{path} is a {type(leaf).__name__}. Pass real numbers or tensors, or dicts and lists of them.")


def _kind_of(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return "host" if leaf.is_cpu else "device"
    return "numpy" if isinstance(leaf, np.ndarray) else "number"


def _difference(own: _Request, first: _Request) -> str | None:
    if (own.reduction, own.weighted) != (first.reduction, first.weighted):
        return "the replicas differ in their reduction, or only some pass a weight. Make the same call on all."
    if problem := nested.different_paths(own.specs, first.specs):
        return problem
    for path, spec in own.specs.items():
        if spec.shape != first.specs[path].shape:
            return (
                f"{path} has the shape {list(spec.shape)}, but {list(first.specs[path].shape)} on the first replica. "
                "For values of each sample, use gather_for_metrics()."
            )
    return None


def _agreed_error(problem: str | None) -> ValueError:
    rank, text = distributed.first_problem(problem)
    return ValueError(f"reduce() failed on rank {rank}: {text}")


def _restore(total: torch.Tensor, spec: _LeafSpec, is_float: bool, device: torch.device) -> Any:
    """The result in the form of the input. Narrow types are widened, as a sum may not fit them."""
    total = total.reshape(spec.shape)
    if not is_float:
        # Only a Python number can hold a sum past the range of int64.
        return int(total) if spec.kind == "number" else _as_kind(total.long(), spec.kind, device)
    if spec.kind == "number":
        return float(total)
    return _as_kind(total.to(torch.float64 if spec.dtype == torch.float64 else torch.float32), spec.kind, device)


def _as_kind(tensor: torch.Tensor, kind: str, device: torch.device) -> Any:
    return tensor.numpy() if kind == "numpy" else tensor.to(device if kind == "device" else "cpu")
