"""The ways in which tensor parallelism splits a module, and the modules that allow them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from booster.checkpoint_io.errors import join_truncated
from booster.plugins import huggingface
from booster.plugins.hybrid.isolation import isolated


class Style(NamedTuple):
    kind: str
    """"column" splits the outputs, "row" the inputs and "embedding" the vocabulary. "heads" is applied to split
    activations but is whole itself. "experts" are given whole inputs, and their outputs are summed."""
    whole_outside: bool = False
    """The side that is split is whole for the rest of the model."""
    packed: int = 1
    partial_output: bool = False
    """All heads use the output, so each rank has only a term of its gradient."""
    partial_input: bool = False
    """The input is such an output, so its gradient is summed further up."""


_STYLES = {
    "colwise": Style("column"),
    "packed_colwise": Style("column", packed=2),
    "colwise_gather_output": Style("column", whole_outside=True),
    "colwise_shared_output": Style("column", whole_outside=True, partial_output=True),
    "colwise_shared_input": Style("column", partial_input=True),
    "rowwise": Style("row"),
    "rowwise_split_input": Style("row", whole_outside=True),
    "embedding_rowwise": Style("embedding", whole_outside=True),
    "replicated_with_grad_allreduce": Style("heads", whole_outside=True),
    "experts": Style("experts", whole_outside=True),
}


def parse_style(text: str, name: str) -> Style:
    base, _, count = text.partition(":")
    if base not in _STYLES or (count and not (base == "packed_colwise" and count.isdigit() and int(count))):
        raise ValueError(
            f"'{name}' has the tensor-parallel style {text!r}. Pass a policy with: {join_truncated(_STYLES)}."
        )
    return _STYLES[base]._replace(packed=int(count)) if count else _STYLES[base]


def weight_dim(module: nn.Module, style: Style) -> int:
    """GPT-2's Conv1D keeps its weight transposed."""
    return int((style.kind == "row") != huggingface.is_transposed_linear(module))


def widths(linear: Any) -> tuple[int, int]:
    """The numbers of inputs and of outputs."""
    rows, columns = linear.weight.shape
    return (rows, columns) if huggingface.is_transposed_linear(linear) else (columns, rows)


def leaves_no_rank_empty(size: int, ranks: int) -> bool:
    return -(-size // ranks) * (ranks - 1) < size


def is_plain_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.max_norm is None and not module.sparse and _is_plain(module)


def is_plain_linear(module: nn.Module) -> bool:
    if type(module).forward is nn.Linear.forward or huggingface.is_transposed_linear(module):
        return _is_plain(module)
    return isinstance(module, nn.Linear) and _is_plain(module) and isolated(lambda: _computes_linear(module))


def _is_plain(module: nn.Module) -> bool:
    return {name for name, _ in module.named_parameters()} in ({"weight"}, {"weight", "bias"})


def _computes_linear(module: nn.Linear) -> bool:
    """Try a subclass's own `forward` with small weights. The inputs are large, so that any clamping shows."""
    small: Any = object.__new__(type(module))
    vars(small).update(vars(module) | vars(nn.Linear(3, 2, module.bias is not None, dtype=torch.float64)))
    x = torch.randn(2, 5, 3, dtype=torch.float64) * 1e4
    try:
        same = torch.allclose(type(module).forward(small, x), F.linear(x, small.weight, small.bias))
    except Exception:
        return False
    return same and module.weight.is_floating_point()
