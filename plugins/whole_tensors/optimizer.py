"""Each sharded parameter that needs it has one owner, which keeps its state and updates it whole."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch.optim import Optimizer

from booster.checkpoint_io import OptimizerLayout, Piece
from booster.checkpoint_io.core.geometry import Shape
from booster.checkpoint_io.core.torch_internals import is_dtensor, local_tensor
from booster.checkpoint_io.layouts.layout import ShardKey
from booster.checkpoint_io.layouts.pieces import tensor_pieces
from booster.plugins.engine import ComputeConfig, Engine
from booster.plugins.groups import ParallelGroup
from booster.plugins.optimizer_trial.small_copy import flags_of
from booster.plugins.optimizer_wrapper import OptimizerWrapper, placed_state
from booster.plugins.sliced_step import Slice, Update, is_elementwise, one_step
from booster.plugins.whole_tensors.exchange import Owned, Round, rounds, tell_owners

Positions = Collection[tuple[int, int]]
"""Parameters by the number of their group and their place in it, which stay when `boost` replaces the objects."""


class WholeTensorOptimizer(OptimizerWrapper):
    """A step brings the weights and gradients to their owners a few at a time, and the new weights back."""

    def __init__(
        self,
        optim: Optimizer,
        setting: ComputeConfig,
        max_norm: float,
        norm_type: float,
        elementwise: Positions | None = None,
    ) -> None:
        """`elementwise` are the parameters whose shards can be updated where they are. None stands for all."""
        super().__init__(optim, setting, max_norm, norm_type)
        self._elementwise = elementwise
        self._owned: dict[torch.Tensor, Owned] = {}
        self._members: list[list[torch.Tensor]] = []
        """Each group's parameters, also while a step sees only this replica's share of them."""
        self._flags: list[dict[str, bool]] = []
        """For each group, the flags that the optimizer expects in a parameter's state, such as `use_muon`."""

    # How a parameter is sharded. A plugin that does more than FSDP overrides these.

    def _holders(self, parameter: torch.Tensor) -> ParallelGroup | None:
        """The ranks whose parts make up one whole copy of a parameter. None if this rank has all of it, or none."""
        if not is_dtensor(parameter):
            return None
        mesh = parameter.device_mesh  # Under HSDP, its first dimension counts the replicas.
        return ParallelGroup.of_process_group(mesh.get_group(mesh.ndim - 1))

    def _whole_shape(self, parameter: torch.Tensor) -> Shape:
        return tuple(parameter.shape)

    def _pieces(self, parameter: torch.Tensor, values: torch.Tensor) -> list[Piece]:
        """This rank's parts of a parameter or of its gradient."""
        return tensor_pieces("", values)

    def _updates(self, parameter: torch.Tensor) -> bool:
        """Whether this rank's holders update a parameter, rather than receive the update from another replica."""
        return True

    def _needing_owners(self, engines: list[Engine]) -> dict[torch.Tensor, torch.Tensor]:
        """For each such parameter as the groups list it now, what the engines have put in its place."""
        found: dict[torch.Tensor, torch.Tensor] = {}
        if self._elementwise is None:
            return found
        for number, group in enumerate(self.param_groups):
            for position, old in enumerate(group["params"]):
                new = old
                for engine in engines:
                    new = engine.current(new)
                if (number, position) not in self._elementwise and self._holders(new) is not None:
                    found[old] = new
        return found

    def _adopt(self, all_engines: Callable[[], list[Engine]]) -> None:
        self._all_engines = all_engines
        self._members = [group["params"] for group in self.param_groups]
        self._flags += [
            flags_of(self.state.get(each[0], {})) if each else {} for each in self._members[len(self._flags) :]
        ]
        replacements = self._needing_owners(all_engines())
        whole_states = {new: self.state.pop(old) for old, new in replacements.items() if old in self.state}
        self._adopt_shards(all_engines)
        self._assign_owners([p for p in replacements.values() if p not in self._owned and self._updates(p)])
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter in whole_states and parameter in self._owned and self._owned[parameter].is_here:
                    self.state[parameter] = placed_state(whole_states[parameter], local_tensor(parameter), group)

    def _adopt_shards(self, all_engines: Callable[[], list[Engine]]) -> None:
        """Follow the parameters, and shard the state of those without an owner."""
        super()._adopt(all_engines)

    def _assign_owners(self, parameters: list[torch.Tensor]) -> None:
        """The largest parameter that is left goes to the holder with the least work. All ranks must call it."""
        by_holders: dict[ParallelGroup, list[torch.Tensor]] = {}
        for parameter in parameters:
            if (holders := self._holders(parameter)) is not None:
                by_holders.setdefault(holders, []).append(parameter)
        for holders, members in by_holders.items():
            loads = [0] * holders.size
            for each in self._owned.values():
                if each.holders is holders:
                    loads[each.owner] += prod(each.shape)
            for parameter in sorted(members, key=lambda p: (not p.requires_grad, -prod(self._whole_shape(p)))):
                shape, owner = self._whole_shape(parameter), loads.index(min(loads))
                loads[owner] += prod(shape)
                boxes = [piece.box for piece in self._pieces(parameter, parameter)]
                self._owned[parameter] = Owned(parameter, shape, holders, owner, boxes)
            tell_owners([self._owned[parameter] for parameter in members], self._setting.device)

    def _update(self) -> None:
        if self._elementwise is None:
            super()._update()
            return
        with one_step(self.optim) as update:
            stepped = [[p for p in group["params"] if p.grad is not None] for group in self.param_groups]
            group_of = {parameter: number for number, group in enumerate(stepped) for parameter in group}
            alike: dict[object, list[Owned]] = {}
            for parameter, each in self._owned.items():
                if parameter in group_of:
                    kind = each.holders, parameter.dtype, local_tensor(parameter).device
                    alike.setdefault(kind, []).append(each)
            for members in alike.values():
                for batch in rounds(members):
                    self._update_round(batch, group_of, update)
            for number, parameters in enumerate(stepped):
                self._update_shards(number, parameters, update)

    def _update_round(self, batch: list[Owned], group_of: dict[torch.Tensor, int], update: Update) -> None:
        def weights(each: Owned) -> list[torch.Tensor]:
            return [piece.view for piece in self._pieces(each.parameter, each.parameter)]

        def gradients(each: Owned) -> list[torch.Tensor]:
            return [piece.view for piece in self._pieces(each.parameter, _gradient(each.parameter))]

        messages, first = Round(batch, self._setting.device), batch[0].parameter
        with torch.no_grad():
            wholes = messages.gather(weights, local_tensor(first))
            whole_gradients = messages.gather(gradients, local_tensor(_gradient(first)))
        for each, whole in zip(messages.ours, wholes, strict=True):
            state = self.state[each.parameter]
            update(group_of[each.parameter], [Slice(whole, whole_gradients.pop(0), state, each.parameter)])
        with torch.no_grad():
            messages.scatter(wholes, weights, local_tensor(first))

    def _update_shards(self, number: int, parameters: list[torch.Tensor], update: Update) -> None:
        """Step those of a group's parameters with gradients that need no owner."""
        slices = [Slice(p, _gradient(p), self.state[p], p) for p in parameters if p not in self._owned]
        if not slices and not any(self._owned[p].is_here for p in parameters) and self._members[number]:
            # Some optimizers count their steps in the group. A stand-in keeps that count the same on all ranks.
            like = max(self._members[number], key=lambda parameter: parameter.grad is not None)
            stand_in = local_tensor(like).new_ones([2] * len(self._whole_shape(like)))
            gradient: Any = None if like.grad is None else stand_in.clone()
            slices = [Slice(stand_in, gradient, dict(self._flags[number]), like)]
        with self._mixing_tensors():
            update(number, slices)

    @contextmanager
    def _layout(self) -> Iterator[OptimizerLayout]:
        yield WholeTensorLayout(self)


def _gradient(parameter: torch.Tensor) -> torch.Tensor:
    gradient: Any = parameter.grad
    return gradient  # type: ignore[no-any-return]


class WholeTensorLayout(OptimizerLayout):
    """An owner's state is that of one process, so it is stored and loaded whole."""

    def __init__(self, wrapper: WholeTensorOptimizer) -> None:
        super().__init__(wrapper.optim, wrapper._names())
        self._keys = dict(self.parameters)
        self._updates = wrapper._updates
        self._owned = {name: wrapper._owned[p] for name, p in self._keys.items() if p in wrapper._owned}
        for name, each in self._owned.items():
            self.parameters[name] = torch.empty(each.shape, dtype=each.parameter.dtype, device="meta")

    def key(self, name: str) -> torch.Tensor:
        return self._keys[name]

    def holds_state(self, name: str) -> bool:
        return self._updates(self.key(name)) and (name not in self._owned or self._owned[name].is_here)

    def shard_key(self, name: str) -> ShardKey | None:
        return None if name in self._owned else super().shard_key(name)

    def _is_elementwise(self, name: str, key: str, value: Any) -> bool:
        if name in self._owned:
            return is_elementwise(key, value, self.parameters[name])
        return super()._is_elementwise(name, key, value)

    def allocate(self, name: str, key: str, dtype: torch.dtype) -> Any:
        if name not in self._owned:
            return super().allocate(name, key, dtype)
        present = self.state(name).get(key)
        if present is not None and self._is_elementwise(name, key, present) and present.dtype == dtype:
            return present
        return torch.empty(self._owned[name].shape, dtype=dtype, device=self.device(name))
