"""Cutting a model into pipeline stages without rewriting its `forward`.

Every stage calls the whole model on the whole microbatch, so masks and positions come out as the model computes them.
For that call, the modules of earlier stages give way to stand-ins that repeat what they returned there, mostly as mere
shapes. The call ends after the stage's last layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.errors import join_truncated
from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.checkpoint_io.layouts.layout import EXTRA_STATE
from booster.plugins.hybrid.handover import Handover, keeping, replayed
from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.hybrid.policy import Policy, ancestors, is_within, joined, select
from booster.plugins.hybrid.routers import Routers
from booster.plugins.hybrid.shard_spec import ShardSpecs, named_tensors
from booster.plugins.torch_internals import RunningNormBase, is_persistent, own_modules, own_parameters, tensors_in

__all__ = ["Handover", "Stages", "balance", "layer_list", "tower_of"]


class _EndOfStage(BaseException):
    """Not an `Exception`, so that neither the model nor torch's hooks take it for a failure."""


class _StandIn(nn.Module):
    """Has a module's class and attributes, and another's behaviour."""

    def __init__(self, original: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_original=original, forward=call, training=original.training)
        own_modules(self).update(own_modules(original))
        own_parameters(self).update(own_parameters(original))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(vars(self)["_original"])

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_original"], name)


def _named_lists(root: nn.Module, policy: Policy, purpose: str) -> dict[str, nn.Module]:
    if not policy.layer_lists:
        raise ValueError(
            f"{purpose} needs to know the layers of a {type(root).__name__}. Pass custom_policy=Policy(layers=...)."
        )
    lists: dict[str, nn.Module] = {}
    for pattern in policy.layer_lists:
        (name, found), *others = select(root, pattern).items()
        if others or not isinstance(found, nn.ModuleList | nn.Sequential) or not len(found):
            raise ValueError(f"The policy's layers, '{pattern}', must be one nn.ModuleList or nn.Sequential.")
        lists[name] = found
    return lists


def layer_list(root: nn.Module, policy: Policy, purpose: str) -> nn.Module:
    """The model's own list, or a new one that joins several."""
    lists = list(_named_lists(root, policy, purpose).values())
    return lists[0] if len(lists) == 1 else nn.ModuleList(m for each in lists for m in own_modules(each).values())


def tower_of(root: nn.Module, layers: str, following: str) -> str:
    """The module whose output a list of layers leaves for the following list: its encoder, or else its last layer."""
    tower = next(name for name in ancestors(layers) if not is_within(following, name))
    return joined(layers, list(own_modules(root.get_submodule(layers)))[-1]) if tower == layers else tower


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
        lists = _named_lists(root, policy, f"pp_size={grid.pipeline.size}")
        self._layers = {joined(name, key): m for name, each in lists.items() for key, m in own_modules(each).items()}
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
        first, carried, last = (
            [name for pattern in patterns for name in select(root, pattern)]
            for patterns in (policy.first, policy.carried, policy.last)
        )
        names = list(self._layers)
        self._ends = [names[end - 1] for end in accumulate(sizes)]
        self._carried = set(carried)
        self._towers = [tower_of(root, *pair) for pair in pairwise(lists)]
        stage_of_layer = [stage for stage, size in enumerate(sizes) for _ in range(size)]
        self._homes = dict.fromkeys(first, 0) | dict(zip(names, stage_of_layer, strict=True))
        if stray := sorted(self._carried - {*self._homes, *self._towers}):
            raise ValueError(f"The policy carries '{stray[0]}', which has no stage to come from. Add it to first.")
        self._places = {
            name: (own_modules(root.get_submodule(name.rpartition(".")[0])), name.rpartition(".")[2])
            for name in (*self._homes, *self._towers)
        }
        self._device = torch.device(grid.mesh.device_type)
        homes = dict.fromkeys(last, count - 1) | self._homes
        self._mark(homes, grid, specs)
        self.early_modules = [
            module
            for name, stage in homes.items()
            if stage < count - 1
            for module in root.get_submodule(name).modules()
        ]
        """The modules that run in a stage before the last."""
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
            if stage is None and not isinstance(tensor, nn.Parameter) and self._may_change(".".join(path), own_name):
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

    def _may_change(self, owner: str, buffer: str) -> bool:
        """In a transformers model, a stored buffer outside a norm is a constant, such as a table of positions."""
        module = self._root.get_submodule(owner)
        pretrained = any(is_pretrained(self._root.get_submodule(name)) for name in ancestors(owner))
        return bool(owner) and is_persistent(module, buffer) and (isinstance(module, RunningNormBase) or not pretrained)

    def run(self, stage: int, call: Callable[[], Any], received: Handover | None, kwargs: dict[str, Any]) -> Any:
        """The model's outputs in the last stage, and otherwise a `Handover`. `call` calls it with `kwargs`."""
        earlier, own = received or Handover({}, ()), defaultdict[str, list[Any]](list)
        with ExitStack() as stack:
            for name, (table, key) in self._places.items():
                if behaviour := self._behaviour(name, table[key], stage, earlier.outputs, own):
                    stack.callback(table.__setitem__, key, table[key])
                    table[key] = _StandIn(table[key], behaviour)
            router_logits = stack.enter_context(self.routers.carrying(earlier.router_logits, kwargs))
            try:
                outputs = call()
            except _EndOfStage:
                return Handover(self._still_needed(stage, earlier.outputs | own), tuple(router_logits))
        if stage < self.count - 1:
            raise RuntimeError("The model did not call all of its layers, so it cannot run as a pipeline.")
        return outputs

    def _behaviour(
        self, name: str, module: nn.Module, stage: int, earlier: dict[str, list[Any]], own: dict[str, list[Any]]
    ) -> Callable[..., Any] | None:
        if name in earlier or self._homes.get(name, stage) < stage:
            return partial(self._replay, name, iter(earlier.get(name, ())))
        if self._homes.get(name, stage) == stage < self.count - 1:
            return partial(self._record, name, module, name == self._ends[stage], own)
        return None

    def _replay(self, name: str, calls: Iterator[Any], /, *args: Any, **kwargs: Any) -> Any:
        for outputs in calls:
            return replayed(outputs, self._device)
        raise RuntimeError(
            f"The model runs '{name}' again after its stage, as if it ran its layers more than once in a pass. A "
            "pipeline cannot follow that. Join the inputs into one batch, or use pp_size=1."
        )

    def _record(
        self, name: str, module: nn.Module, is_end: bool, own: dict[str, list[Any]], /, *args: Any, **kwargs: Any
    ) -> Any:
        outputs = module(*args, **kwargs)
        main = tensors_in(outputs)[0] if name in self._towers else None
        own[name].append(keeping(outputs, whole=is_end or name in self._carried, main=main))
        if is_end:
            raise _EndOfStage
        return outputs

    def _still_needed(self, stage: int, outputs: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Leave out what lies within a finished tower, and the values that this stage began with."""
        finished = [tower for tower in self._towers if tower in outputs]
        kept = {n: calls for n, calls in outputs.items() if not any(n != t and is_within(n, t) for t in finished)}
        if stage and (start := self._ends[stage - 1]) in kept and start not in (*self._towers, *self._carried):
            kept[start] = keeping(kept[start])
        return kept
