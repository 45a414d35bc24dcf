"""A few steps of a small copy of an optimizer: whole, or split in one of the ways of the plugins."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io.core.rng import fork_host_rng, seed_host
from booster.checkpoint_io.core.torch_internals import is_dtensor
from booster.plugins.groups import ParallelGroup
from booster.plugins.inner_optimizers import share_state
from booster.plugins.optimizer_trial.small_copy import Kind, choose, flags_of, small_copy, small_shape
from booster.plugins.sliced_step import Slice, is_elementwise, one_step
from booster.plugins.torch_internals import tensors_in

_GRADIENT_SCALES = (1.0, 0.01, 30.0, 1.0, 0.1, 3.0, 1.0, 0.3)
"""One for each step. They span the thresholds at which optimizers clip."""
_TOLERANCE = 1e-3
"""As a share of the distance that the weights move."""
_QUANTISED_TOLERANCE = 0.1
"""For an optimizer with 8-bit state, whose rounding differs as soon as its blocks have other bounds."""


class Split(Enum):
    NOTHING = auto()
    PARAMETERS = auto()
    """Each rank updates some of the parameters, whole."""
    SHARDS = auto()
    """Each rank updates some rows or columns of each, as plain tensors."""
    DTENSORS = auto()
    """The same as DTensors, whose operations communicate where they need more than the shard."""
    SLICES = auto()
    """Ranges of the flattened parameters are updated one after another."""
    OWNERS = auto()
    """Each rank updates some of the parameters, whole and one after another, through copies of them."""


Cut = Callable[[int, torch.Tensor], torch.Tensor | None]
"""A simulated rank's part of a tensor, given the number of its parameter. None if it has none."""


class Trial:
    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device, self._kinds = optimizer, device, choose(optimizer)
        self._chosen = list(self._kinds)
        generator = torch.Generator().manual_seed(0)
        self._weights = [0.05 * _uneven_noise(small_shape(p), generator).to(device) for p in self._chosen]
        self._gradients = [
            [
                scale * 3.0 ** (number % 3) * _uneven_noise(list(weight.shape), generator).to(device)
                for number, weight in enumerate(self._weights)
            ]
            for scale in _GRADIENT_SCALES
        ]
        # Some optimizers act only on gradients that are orthogonal to the weights, as those before a norm layer are.
        self._gradients[0] = list(map(_orthogonal, self._gradients[0], self._weights))
        self._sparse = False
        self.quantises = False
        """Whether the optimizer keeps state in 8 bits. It is known after `run_whole`."""
        self._expected: list[torch.Tensor] | None = None

    def run_whole(self) -> str | None:
        """Find the right result. Returns why that is not possible, if it is not."""
        try:
            self._expected = self._run([_whole], merge_state=False)
        except Exception as error:
            if not self._runs_another_way():
                return f"{type(error).__name__}: {error}"
        if self._expected is not None and not self._is_expected(self._run([_whole], merge_state=False, seed=1)):
            return "its updates are random, or not finite"
        return None

    def _runs_another_way(self) -> bool:
        """Whether it needs a closure, which no plugin that splits passes on, or sparse gradients."""
        try:
            with self._isolated(0):
                optimizer, parameters = self._copy(_whole, merge_state=False)
                self._give_gradients(parameters, _whole, 0)
                _switch(optimizer, "train")
                optimizer.step(lambda: torch.ones(()))  # type: ignore[arg-type, return-value]
        except Exception:
            self._sparse = True
        else:
            return True
        try:
            self._expected = self._run([_whole], merge_state=False)
        except Exception:
            return False
        return True

    def agrees(self, split: Split) -> bool:
        """Call `run_whole` first. All ranks must call it for `DTENSORS`."""
        if self._expected is None or (self._sparse and split not in (Split.NOTHING, Split.PARAMETERS)):
            return False
        try:
            return self._is_expected(self._run(self._cuts(split), split), self._rounds_by_shard(split))
        except Exception:
            return False

    def elementwise_kinds(self) -> set[Kind]:
        """The kinds of parameters whose shards can be updated each by itself, while the others are updated whole."""
        found = set()
        for kind in dict.fromkeys(self._kinds.values()):
            members = {number for number, parameter in enumerate(self._chosen) if self._kinds[parameter] == kind}
            cuts = [partial(_only, members, cut) for cut in self._cuts(Split.SHARDS)]
            with suppress(Exception):
                if not self.quantises and self._is_expected(self._run(cuts, Split.SHARDS), only=members):
                    found.add(kind)
        return found

    def _rounds_by_shard(self, split: Split) -> bool:
        return self.quantises and split in (Split.SHARDS, Split.DTENSORS)

    def _cuts(self, split: Split) -> list[Cut]:
        if split is Split.NOTHING:
            return [_whole]
        if split is Split.DTENSORS:
            from torch.distributed.tensor import Shard, distribute_tensor

            mesh = ParallelGroup.everyone(self._device).mesh
            return [lambda _, t: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) if t.ndim else t]

        def half(rank: int) -> Cut:
            def cut(number: int, tensor: torch.Tensor) -> torch.Tensor | None:
                if split in (Split.PARAMETERS, Split.OWNERS):
                    return tensor if number % 2 == rank else None
                if split is Split.SLICES:
                    tensor = tensor.view(-1)
                if not tensor.ndim:
                    return None if rank else tensor
                part = tensor.tensor_split(2, number % 2 if tensor.ndim > 1 else 0)[rank]
                return part if part.numel() else None

            return cut

        return [half(0), half(1)]

    def _run(
        self, cuts: Sequence[Cut], split: Split = Split.NOTHING, *, merge_state: bool = True, seed: int = 0
    ) -> list[torch.Tensor]:
        """The weights after the steps, followed by those after the optimizer's `eval()`."""
        trained, evaluated = ([weight.clone() for weight in self._weights] for _ in range(2))
        in_slices = split in (Split.SLICES, Split.OWNERS)
        for cut in cuts:
            with self._isolated(seed):
                optimizer, parameters = self._copy(cut, merge_state=merge_state)
                _switch(optimizer, "train")
                for step in range(len(self._gradients)):
                    self._give_gradients(parameters, cut, step)
                    _step_slices(optimizer) if in_slices else _step(optimizer)
                self.quantises |= any(map(_is_quantised, tensors_in(list(optimizer.state.values()))))
                if split in (Split.SHARDS, Split.DTENSORS, Split.SLICES) and not self._rounds_by_shard(split):
                    _check_state_can_be_saved(optimizer, parameters)
                _write_back(parameters, cut, trained)
                if not in_slices:  # There, only `step` sees weights and state in the same shape.
                    _switch(optimizer, "eval")
                _write_back(parameters, cut, evaluated)
        return trained + evaluated

    @contextmanager
    def _isolated(self, seed: int) -> Iterator[None]:
        """Leave the script's random generators as they are, and show it no warnings."""
        devices = [] if self._device.type == "cpu" else [self._device]
        with (
            fork_host_rng(),
            torch.random.fork_rng(devices, device_type=self._device.type),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            seed_host(seed)
            if devices:
                torch.get_device_module(self._device).manual_seed(seed)
            yield

    def _copy(self, cut: Cut, *, merge_state: bool) -> tuple[Optimizer, dict[int, nn.Parameter]]:
        parts = {number: cut(number, weight) for number, weight in enumerate(self._weights)}
        parameters = {number: nn.Parameter(part.clone()) for number, part in parts.items() if part is not None}
        for number, parameter in parameters.items():
            vars(parameter).update(flags_of(vars(self._chosen[number])))
        optimizer = small_copy(self._optimizer, {self._chosen[number]: p for number, p in parameters.items()})
        if merge_state:
            share_state(optimizer)
        return optimizer, parameters

    def _give_gradients(self, parameters: dict[int, nn.Parameter], cut: Cut, step: int) -> None:
        for number, parameter in parameters.items():
            part: Any = cut(number, self._gradients[step][number])
            parameter.grad = part.to_sparse(1) if self._sparse else part.clone()

    def _is_expected(self, actual: list[torch.Tensor], coarsely: bool = False, only: set[int] | None = None) -> bool:
        tolerance = _QUANTISED_TOLERANCE if coarsely else _TOLERANCE
        results = zip(actual, self._expected or [], self._weights * 2, strict=True)
        return all(
            (got - expected).norm() <= tolerance * (expected - first).norm() + 1e-7 * expected.norm()
            for number, (got, expected, first) in enumerate(results)
            if only is None or number % len(self._weights) in only
        )


def _whole(_: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _only(numbers: set[int], cut: Cut, number: int, tensor: torch.Tensor) -> torch.Tensor | None:
    return cut(number, tensor) if number in numbers else None


def _is_quantised(state: torch.Tensor) -> bool:
    return state.element_size() == 1 and state.dtype != torch.bool and state.numel() > 1


def _uneven_noise(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """It grows along each dimension, so that no half has the statistics of the whole."""
    noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") + 0.3
    for dim, size in enumerate(shape):
        noise = (noise.movedim(dim, -1) * torch.linspace(0.3, 1.7, size, device="cpu").float()).movedim(-1, dim)
    return noise.contiguous()


def _orthogonal(gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if weight.ndim < 2 or weight[0].numel() == 1:
        return gradient
    dims = list(range(1, weight.ndim))
    return gradient - weight * (gradient * weight).sum(dims, keepdim=True) / weight.square().sum(dims, keepdim=True)


def _switch(optimizer: Optimizer, mode: str) -> None:
    if callable(method := getattr(optimizer, mode, None)):
        method()


def _step(optimizer: Optimizer) -> None:
    from torch.distributed.tensor.experimental import implicit_replication

    with implicit_replication():
        optimizer.step()


def _step_slices(optimizer: Optimizer) -> None:
    with one_step(optimizer) as update:
        for number, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                update(number, [Slice(parameter.detach(), parameter.grad, optimizer.state[parameter], parameter)])


def _check_state_can_be_saved(optimizer: Optimizer, parameters: dict[int, nn.Parameter]) -> None:
    """To resume under another plugin, state must be a DTensor, a scalar, or have a value for each element."""
    for parameter in parameters.values():
        for key, value in optimizer.state[parameter].items():
            if is_dtensor(value):
                joins = not any(placement.is_partial() for placement in value.placements)
            else:
                joins = is_elementwise(key, value, parameter) or all(t.numel() == 1 for t in tensors_in(value))
            if not joins:
                raise ValueError(f"The shards of the state '{key}' cannot be joined.")


def _write_back(parameters: dict[int, nn.Parameter], cut: Cut, weights: list[torch.Tensor]) -> None:
    for number, parameter in parameters.items():
        values: Any = parameter.detach()
        if is_dtensor(values):
            weights[number].copy_(values.full_tensor())
        elif (part := cut(number, weights[number])) is not None:
            part.copy_(values)
