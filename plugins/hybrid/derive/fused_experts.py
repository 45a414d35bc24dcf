"""Splitting each of a layer's experts, where one module holds them all as stacked weights.

No Linear stands between those weights and the module's code. So the check runs a small copy, with real weights.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from math import gcd, prod
from typing import Any

import torch
from torch import nn

from booster.plugins import huggingface
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.derive.trace import Trace
from booster.plugins.hybrid.policy import Cut, Policy, dim_and_parts, joined
from booster.plugins.hybrid.shard_spec import DimRanges
from booster.plugins.torch_internals import own_modules, own_parameters

_ALIGNMENT = 8  # The kernels for grouped products need rows of a multiple of 16 bytes.
_EXPERTS, _TOKENS, _MOST_ELEMENTS = 3, 6, 1 << 24


def derive_experts(trace: Trace, ranks: int) -> Policy:
    tensor, shard, found = dict[str, str](), dict[str, Cut](), dict[object, dict[str, Cut] | None]()
    for name, width in _called_experts(trace).items():
        module = trace.twin.modules[name]
        kind = type(module), tuple(each.shape for each in module.parameters())
        if kind not in found:
            passing = (c for c in _candidates(module, width, ranks) if _is_same(module, width, c, ranks))
            found[kind] = next(passing, None)
        if (cuts := found[kind]) and name not in trace.twin.adapted:
            tensor[name] = "experts"
            shard |= {joined(name, key): cut for key, cut in cuts.items()}
    return Policy(tensor=tensor, shard=shard)


def check_experts(trace: Trace, policy: Policy, ranks: int) -> str | None:
    for name, width in _called_experts(trace).items():
        cuts = {path.rpartition(".")[2]: cut for path, cut in policy.shard.items() if path.rpartition(".")[0] == name}
        if policy.tensor.get(name) == "experts" and not _is_same(trace.twin.modules[name], width, cuts, ranks):
            return f"the ranks' parts of '{name}' do not add up to its results"
    return None


def _called_experts(trace: Trace) -> dict[str, int]:
    """Each with the width of its tokens."""
    modules = trace.twin.modules
    return {
        each.name: each.x.shape[-1]
        for each in trace.answers
        if huggingface.is_experts(each.name, trace.twin.originals[each.name]) and _is_fused(modules[each.name])
    }


def _is_fused(experts: nn.Module) -> bool:
    return all(next(child.parameters(), None) is None for child in experts.children())


def _candidates(module: nn.Module, width: int, ranks: int) -> Iterator[dict[str, Cut]]:
    """Each matrix is cut, preferably not along the tokens' width. A bias may stay whole."""
    options: dict[str, list[Cut | None]] = {}
    for key, parameter in module.named_parameters():
        dims = sorted(range(1, parameter.ndim), key=lambda dim: parameter.shape[dim] == width)
        cuts = [(d, n) for d in dims for n in (1, 2) if parameter.shape[d] % (n * ranks * _ALIGNMENT) == 0]
        options[key] = [*(dim if parts == 1 else (dim, parts) for dim, parts in cuts), *[None] * (parameter.ndim < 3)]
    for chosen in product(*options.values()):
        yield {key: cut for key, cut in zip(options, chosen, strict=True) if cut is not None}


def _is_same(module: nn.Module, width: int, cuts: Mapping[str, Cut], ranks: int) -> bool:
    """Whether the ranks' outputs and gradients add up to those of the whole experts."""
    sizes = {width, *(size for each in module.parameters() for size in each.shape[1:])}
    small = {size: size // gcd(*sizes) * 2 * ranks for size in sizes}
    shapes = {key: (_EXPERTS, *(small[n] for n in each.shape[1:])) for key, each in module.named_parameters()}
    if sum(map(prod, shapes.values())) > _MOST_ELEMENTS:
        return False
    weights: dict[str, torch.Tensor] = {
        key: torch.randn(shape, dtype=torch.float32) * shape[-1] ** -0.5 for key, shape in shapes.items()
    }
    tokens = torch.randn(_TOKENS, small[width], dtype=torch.float32)
    scores, indices = torch.rand(_TOKENS, _EXPERTS, dtype=torch.float32).topk(2)
    leaves = [each.requires_grad_() for each in (tokens, scores, *weights.values())]

    def part(key: str, rank: int) -> torch.Tensor:
        if key not in cuts:
            return weights[key].div(ranks)
        dim, parts = dim_and_parts(cuts[key])
        ranges = DimRanges.chunk(dim, weights[key].shape[dim], ParallelGroup(rank, ranks), parts)
        return ranges.take(weights[key])

    def run(own: dict[str, torch.Tensor]) -> torch.Tensor:
        copy: Any = object.__new__(type(module))
        nn.Module.__init__(copy)
        for key, value in vars(module).items():
            vars(copy).setdefault(key, small.get(value, value) if type(value) is int else value)
        vars(copy).update(own_modules(module), num_experts=_EXPERTS, training=False)
        own_parameters(copy).update(own)
        result: torch.Tensor = type(module).forward(copy, tokens, indices, scores)
        return result

    try:
        whole, summed = run(weights), torch.stack([run({k: part(k, r) for k in weights}) for r in range(ranks)]).sum(0)
        expected, actual = ([y, *torch.autograd.grad(y, leaves, tokens.detach().cos())] for y in (whole, summed))
    except Exception:
        return False
    return all((a - b).abs().max() <= 2e-4 * b.abs().max() for a, b in zip(actual, expected, strict=True))
