"""Cutting a model into pipeline stages without rewriting its `forward`.

Every stage calls the whole model on the whole microbatch, so masks and positions come out as the model computes them.
For that call, the modules of other stages give way to stand-ins, and the call ends after the stage's last layer.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from booster.checkpoint_io.errors import join_truncated
from booster.checkpoint_io.layouts.layout import EXTRA_STATE
from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.hybrid.policy import Policy, select
from booster.plugins.hybrid.routers import Routers
from booster.plugins.hybrid.shard_spec import ShardSpecs, named_tensors
from booster.plugins.torch_internals import is_persistent, map_tensors, own_modules


class Handover(NamedTuple):
    """What one stage gives the next."""

    hidden: Any
    router_logits: tuple[torch.Tensor, ...]
    """The router logits of all layers so far: transformers computes one auxiliary loss over them."""


class _EndOfStage(BaseException):
    """Not an `Exception`, so that neither the model nor torch's hooks take it for a failure."""

    def __init__(self, hidden: Any) -> None:
        self.hidden = hidden


class _StandIn(nn.Module):
    """Has a module's attributes, and another's behaviour."""

    def __init__(self, original: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_original=original, forward=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_original"], name)


def layer_list(root: nn.Module, policy: Policy, purpose: str) -> nn.Module:
    if policy.layers is None:
        raise ValueError(
            f"{purpose} needs to know the layers of a {type(root).__name__}. Pass custom_policy=Policy(layers=...)."
        )
    found = list(select(root, policy.layers).values())
    if len(found) > 1 or not isinstance(found[0], nn.ModuleList | nn.Sequential) or not len(found[0]):
        raise ValueError(f"The policy's layers, '{policy.layers}', must be one nn.ModuleList or nn.Sequential.")
    return found[0]


def balance(weights: Sequence[int], stages: int) -> list[int]:
    """How many consecutive layers each stage takes, at least one, so that their weights are about equal."""
    totals, ends = list(accumulate(weights)), [0]
    for stage in range(1, stages):
        options = range(ends[-1] + 1, len(weights) - (stages - stage) + 1)
        ends.append(min(options, key=lambda end: (abs(totals[end - 1] * stages - totals[-1] * stage), -end)))
    return [end - start for start, end in zip(ends, [*ends[1:], len(weights)], strict=True)]


class Stages:
    """Stage `s` is on pipeline rank `s % pp_size`. Build it while the model is still whole."""

    def __init__(
        self,
        root: nn.Module,
        policy: Policy,
        grid: ParallelDims,
        specs: ShardSpecs,
        count: int,
        sizes: Sequence[int] | None,
    ) -> None:
        self._root, self.count = root, count
        self._list = layer_list(root, policy, f"pp_size={grid.pipeline.size}")
        self._layers = dict(own_modules(self._list))
        if len(self._layers) < count:
            raise ValueError(
                f"The model has {len(self._layers)} layers, too few for {count} stages. pp_size times num_model_chunks "
                f"can be at most {len(self._layers)}."
            )
        if sizes is None:
            sizes = balance([1 + sum(p.numel() for p in each.parameters()) for each in self._layers.values()], count)
        elif len(sizes) != count or sum(sizes) != len(self._layers):
            raise ValueError(
                f"num_layers_per_stage={list(sizes)} must be {count} numbers that add up to the model's "
                f"{len(self._layers)} layers, such as {balance([1] * len(self._layers), count)}."
            )
        self._starts = list(accumulate(sizes, initial=0))
        first, last = (
            {name: module for pattern in patterns for name, module in select(root, pattern).items()}
            for patterns in (policy.first, policy.last)
        )
        prefix = f"{policy.layers}." if policy.layers else ""
        homes = dict.fromkeys(first, 0) | dict.fromkeys(last, count - 1)
        stage_of_layer = [stage for stage, size in enumerate(sizes) for _ in range(size)]
        homes |= {prefix + key: stage for key, stage in zip(self._layers, stage_of_layer, strict=True)}
        self._mark(homes, grid, specs)
        self.early_modules = [
            module
            for name, stage in homes.items()
            if stage < count - 1
            for module in root.get_submodule(name).modules()
        ]
        """The modules that run in a stage before the last."""
        self._twins = {name: _on_meta(module) for name, module in first.items()}
        self.routers = Routers(root)

    def _mark(self, homes: dict[str, int], grid: ParallelDims, specs: ShardSpecs) -> None:
        if extra := [key for key in self._root.state_dict() if key.endswith(EXTRA_STATE)]:
            raise ValueError(
                f"Under a pipeline, a checkpoint cannot hold {join_truncated(extra, 3)}. Keep that in buffers."
            )
        ranks, places = grid.pipeline.size, defaultdict[torch.Tensor, set[int]](set)
        for name, tensor in named_tensors(self._root):
            *path, own_name = name.split(".")
            owners = (".".join(path[:depth]) for depth in range(len(path), 0, -1))
            stage = next((homes[owner] for owner in owners if owner in homes), None)
            buffer = not isinstance(tensor, nn.Parameter)
            if stage is None and buffer and is_persistent(self._root.get_submodule(".".join(path)), own_name) and path:
                raise ValueError(
                    f"The buffer '{name}' belongs to no stage. Add its module to the policy's first or last."
                )
            places[tensor] |= set(range(ranks)) if stage is None else {stage % ranks}
        for tensor, holders in places.items():
            spec = specs[tensor]
            spec.held &= grid.pipeline.rank in holders
            if len(holders) > 1:
                spec.stages = grid.across(tuple(sorted(holders)))
                spec.factor *= len(holders)

    def run(self, stage: int, call: Callable[[], Any], received: Handover | None, kwargs: dict[str, Any]) -> Any:
        """The model's outputs in the last stage, and otherwise a `Handover`. `call` calls it with `kwargs`."""
        earlier = received.router_logits if received else ()
        with self._only(stage, received), self.routers.carrying(earlier, kwargs) as router_logits:
            try:
                outputs = call()
            except _EndOfStage as end:
                return Handover(end.hidden, tuple(router_logits))
        if stage < self.count - 1:
            raise RuntimeError("The model did not call all of its layers, so it cannot run as a pipeline.")
        return outputs

    @contextmanager
    def _only(self, stage: int, received: Handover | None) -> Iterator[None]:
        start, stop = self._starts[stage : stage + 2]
        with ExitStack() as stack:

            def replace(parent: nn.Module, key: str, call: Callable[..., Any]) -> None:
                table = own_modules(parent)
                stack.callback(table.__setitem__, key, table[key])
                table[key] = _StandIn(table[key], call)

            keys = list(self._layers)
            if received is not None:
                for name, twin in self._twins.items():
                    parent, _, key = name.rpartition(".")
                    replace(self._root.get_submodule(parent), key, twin)
                for key in keys[: start - 1]:
                    replace(self._list, key, _skip)
                unused = [received.hidden]

                def begin(*args: Any, **kwargs: Any) -> Any:
                    if not unused:
                        raise RuntimeError(
                            "The model runs its layers more than once in a pass, which a pipeline cannot follow. Join "
                            "the inputs into one batch, or use pp_size=1."
                        )
                    return unused.pop()

                replace(self._list, keys[start - 1], begin)
            if stage < self.count - 1:

                def finish(*args: Any, **kwargs: Any) -> None:
                    raise _EndOfStage(self._layers[keys[stop - 1]](*args, **kwargs))

                replace(self._list, keys[stop - 1], finish)
            yield


def _placeholder(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """NaN, so that a model which needs more than the shape cannot go wrong unnoticed."""
    filler = float("nan") if like.is_floating_point() else 0
    return torch.full((), filler, dtype=like.dtype, device=device).expand(like.shape)


def _skip(*args: Any, **kwargs: Any) -> Any:
    return map_tensors(
        lambda tensor: _placeholder(tensor, tensor.device), args[0] if args else next(iter(kwargs.values()))
    )


def _on_meta(module: nn.Module) -> Callable[..., Any]:
    """A function that gives placeholders in the shapes of the module's outputs."""
    memo: dict[int, Any] = {id(vars(each).get("process_group")): None for each in module.modules()}
    for _, tensor in named_tensors(module):
        outline = torch.empty_like(tensor, device="meta")
        memo[id(tensor)] = nn.Parameter(outline, False) if isinstance(tensor, nn.Parameter) else outline
    twin = copy.deepcopy(module, memo).eval()

    def call(*args: Any, **kwargs: Any) -> Any:
        devices = []

        def to_meta(tensor: torch.Tensor) -> torch.Tensor:
            devices.append(tensor.device)
            return torch.empty_like(tensor, device="meta")

        args, kwargs = map_tensors(to_meta, (args, kwargs))
        return map_tensors(lambda tensor: _placeholder(tensor, devices[0]).contiguous(), twin(*args, **kwargs))

    return call
