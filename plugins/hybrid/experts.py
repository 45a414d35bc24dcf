"""Expert parallelism: each rank keeps some experts, and tokens travel to them and back."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import gcd
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from booster.checkpoint_io.core.torch_internals import disable_dynamo
from booster.plugins.block_wrappers import replace_forward
from booster.plugins.groups import ParallelGroup, divisors
from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.hybrid.policy import Policy, select
from booster.plugins.hybrid.shard_spec import DimRanges, ShardSpecs
from booster.plugins.reducer import Reducer


def rank_local_names(root: nn.Module) -> set[str]:
    """The names of the tensors that the model builds differently on each rank, as Tutel's and Swin-MoE's do."""
    return {name.removeprefix(".") for name in getattr(root, "_ddp_params_and_buffers_to_ignore", None) or ()}


def mark_rank_local(root: nn.Module, grid: ParallelDims, specs: ShardSpecs) -> None:
    """They are stored end to end along their first dimension, which counts a rank's experts."""
    names = rank_local_names(root) & specs.by_name.keys()
    if names and grid.tensor.size > 1:
        raise ValueError("A model that divides its own experts among all ranks cannot also take a tp_size.")
    for spec in {id(specs.by_name[name]): specs.by_name[name] for name in names}.values():
        rows, *rest = spec.shape or (1,)
        spec.shape, spec.data = (rows * grid.data.size, *rest), None
        spec.cut = DimRanges.chunk(0, spec.shape[0], grid.data)


def _members(experts: nn.Module) -> nn.ModuleList | None:
    """The list of separate experts, or None if their weights are stacked."""
    lists = [experts] if isinstance(experts, nn.ModuleList) else list(experts.children())
    lists = [each for each in lists if next(each.parameters(), None) is not None]
    alone = next(experts.parameters(recurse=False), None) is None and len(lists) == 1
    return lists[0] if alone and isinstance(lists[0], nn.ModuleList) else None


def _count(name: str, experts: nn.Module) -> int:
    if (members := _members(experts)) is not None:
        if members is experts and type(experts).forward is nn.ModuleList.forward:
            raise ValueError(
                f"'{name}' is a bare list, so the model sends tokens to each expert by itself. Name a module that "
                "holds the list and is called as experts(tokens, indices, weights)."
            )
        return len(members)
    counts = {parameter.shape[:1] for parameter in experts.parameters()}
    if len(counts) != 1 or not (count := counts.pop()):
        raise ValueError(
            f"'{name}' must hold one nn.ModuleList of experts, or parameters whose first dimension counts the experts."
        )
    return count[0]


class ExpertPlan:
    def __init__(self, root: nn.Module, policy: Policy, grid: ParallelDims, specs: ShardSpecs) -> None:
        self._peers = peers = grid.experts
        named = {name: module for pattern in policy.experts for name, module in select(root, pattern).items()}
        self.counts = {module: _count(name, module) for name, module in named.items()}
        self._launches: dict[nn.Module, Callable[[], None]] = {}
        if not named and not rank_local_names(root):
            raise ValueError(
                f"ep_size={peers.size} needs to know the experts of a {type(root).__name__}. Pass "
                "custom_policy=Policy(experts=...)."
            )
        if odd := next((count for count in self.counts.values() if count % peers.size), None):
            raise ValueError(
                f"ep_size={peers.size} does not divide the {odd} experts of a layer. This model works with an "
                f"ep_size of {divisors(gcd(*self.counts.values()))}."
            )
        for (name, experts), count in zip(named.items(), self.counts.values(), strict=True):
            cut, members = DimRanges.chunk(0, count, peers), _members(experts)
            for number, owner in enumerate(members or [experts]):
                for tensor in (*owner.parameters(), *owner.buffers()):
                    spec = specs[tensor]
                    if members is None and tensor.shape[:1] != (count,):
                        continue
                    if spec.cut is not None:
                        raise ValueError(f"The weights of '{name}' would be split in two ways. Keep one in the policy.")
                    # An expert's gradient adds up the losses of all who send it tokens, and each of those is a mean.
                    spec.data, spec.factor = grid.expert_data, 1 / peers.size
                    if members is None:
                        spec.cut = cut
                    elif number * peers.size // count != peers.rank:
                        spec.held = False

    def install(self) -> None:
        for experts, count in self.counts.items():
            own, members = count // self._peers.size, _members(experts)
            compute = partial(_stacked, experts.forward)
            if members is not None:
                compute = partial(_separate, list(members)[own * self._peers.rank :][:own])
            elif getattr(experts, "num_experts", None) == count:
                experts.num_experts = own  # type: ignore[assignment]
            on_backward = partial(self._on_backward, experts)
            replace_forward(experts, _dispatch, self._peers, count, compute, on_backward)

    def pace(self, reducer: Reducer) -> None:
        """Each layer's exchange in the backward pass launches the buckets of the layers after it.

        All peers reach the exchanges in the same order, whichever parameters they use.
        """
        starts = {experts: min(reducer.positions[p] for p in experts.parameters()) for experts in self.counts}
        for experts, following in pairwise(sorted(starts, key=starts.__getitem__)):
            self._launches[experts] = partial(reducer.reach, starts[following])

    def _on_backward(self, experts: nn.Module) -> None:
        if experts in self._launches:
            self._launches[experts]()


def _stacked(
    forward: Callable[..., torch.Tensor], tokens: torch.Tensor, indices: torch.Tensor, _: list[int]
) -> torch.Tensor:
    """One more token, whose result is dropped, gives the weights a gradient also when no real one came."""
    tokens, indices = (
        torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])]),
        torch.cat([indices, indices.new_zeros(1)]),
    )
    return forward(tokens, indices.unsqueeze(1), tokens.new_ones(len(tokens), 1))[:-1]


def _separate(experts: list[nn.Module], tokens: torch.Tensor, indices: torch.Tensor, loads: list[int]) -> torch.Tensor:
    order = indices.argsort(stable=True)
    shares = tokens[order].split(loads)
    results = [expert(share) for expert, share in zip(experts, shares, strict=True) if len(share)]
    if not results:
        with torch.no_grad():  # for the shape alone: as in one process, an idle expert gets no gradient
            return experts[0](tokens).to(tokens.dtype) + tokens.sum()  # type: ignore[no-any-return]
    return torch.cat(results)[order.argsort()]


class _Exchange(torch.autograd.Function):
    """`after` is any tensor whose backward pass must run on every rank, used here or not."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, after: torch.Tensor, sent: list[int], received: list[int], peers: ParallelGroup
    ) -> torch.Tensor:
        ctx.back, ctx.after = (received, sent, peers), (after.shape, after.dtype)
        return _all_to_all(rows, sent, received, peers)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        shape, dtype = ctx.after
        return _all_to_all(grad, *ctx.back), grad.new_zeros((), dtype=dtype).expand(shape), None, None, None


_exchange: Callable[..., torch.Tensor] = _Exchange.apply


def _all_to_all(rows: torch.Tensor, sent: list[int], received: list[int], peers: ParallelGroup) -> torch.Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=peers.group)
    return result


@disable_dynamo
def _dispatch(
    _: nn.Module,
    peers: ParallelGroup,
    count: int,
    compute: Callable[[torch.Tensor, torch.Tensor, list[int]], torch.Tensor],
    on_backward: Callable[[], None],
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """`compute` takes the tokens that have arrived, their experts' numbers, and how many each expert has."""
    tokens, choices = hidden_states.reshape(-1, hidden_states.shape[-1]), top_k_index.reshape(-1)
    order, top_k, own = choices.argsort(stable=True), top_k_index.shape[-1], count // peers.size
    # On a GPU, bincount would make the host wait, and so would repeat_interleave without an output_size.
    wanted = torch.zeros(count, dtype=torch.int64, device=tokens.device)
    wanted.scatter_add_(0, choices.long(), torch.ones_like(choices, dtype=torch.int64))
    offered = _all_to_all(wanted, [own] * peers.size, [own] * peers.size, peers)
    counts = torch.stack([wanted, offered]).view(2, peers.size, own).cpu()  # The layer's only wait for the device.
    (sent, received), loads = counts.sum(2).tolist(), counts[1].sum(0).tolist()
    indices = torch.arange(own, device=tokens.device).repeat(peers.size)
    indices = indices.repeat_interleave(offered, output_size=sum(received))
    # A rank that is sent no tokens must still take part in both exchanges of the backward pass.
    anchor = tokens.new_zeros((), requires_grad=torch.is_grad_enabled())
    arrived = _exchange(tokens[order // top_k], anchor, sent, received, peers)
    results = _exchange(compute(arrived, indices, loads).to(tokens.dtype), arrived, received, sent, peers)
    if results.requires_grad:
        results.register_hook(lambda _: on_backward())
    weighted = results[order.argsort()].view(len(tokens), top_k, results.shape[-1]) * top_k_weights.reshape(
        -1, top_k, 1
    )
    combined: torch.Tensor = weighted.sum(1).to(tokens.dtype)
    return combined.view(*hidden_states.shape[:-1], results.shape[-1])
