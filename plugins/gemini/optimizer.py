"""The user's optimizer, with its state placed over the device, host memory and a disk."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from booster.checkpoint_io import CheckpointError, OptimizerLayout, Piece
from booster.checkpoint_io.core.torch_internals import local_tensor
from booster.checkpoint_io.errors import name_ranks
from booster.checkpoint_io.layouts.pieces import tensor_pieces
from booster.checkpoint_io.storage.direct_io import align
from booster.checkpoint_io.storage.io_workers import run_jobs
from booster.plugins import distributed
from booster.plugins.engine import ComputeConfig, Engine
from booster.plugins.gemini.placement import Chunk, PlacementPolicy, make_chunks
from booster.plugins.gemini.stream import Mover, State, Stream
from booster.plugins.gemini.tiers import Disk, InMemory, Tier
from booster.plugins.optimizer_wrapper import OptimizerWrapper
from booster.plugins.sliced_step import is_elementwise, one_step, state_types

_TORN = "A step failed halfway, so the optimizer's state is a mix of two steps. Load a checkpoint."


class Offloading(NamedTuple):
    policy: PlacementPolicy
    folder: Path
    chunk_elements: int
    prefetch: int
    pin_memory: bool


class TieredOptimizer(OptimizerWrapper):
    """`state` has plain tensors in the shape of this rank's shards. Those on the disk are mapped into memory."""

    def __init__(
        self, optim: Optimizer, setting: ComputeConfig, max_norm: float, norm_type: float, offloading: Offloading
    ) -> None:
        super().__init__(optim, setting, max_norm, norm_type)
        self._offloading = offloading
        self._chunks: list[Chunk] = []
        self._tiers: dict[torch.Tensor, Tier] = {}
        self._homes: dict[torch.Tensor, dict[str, InMemory]] = defaultdict(dict)
        self._disk = Disk(offloading.folder, 0)
        self._movers = Mover("booster-fetch", "second"), Mover("booster-offload", "main")
        self._measured = self._torn = False
        self._any_disk = False
        """Whether any rank keeps state on a disk, which could fail in a step."""

    @property
    def placement(self) -> dict[str, int]:
        """The bytes of state that this rank keeps on the "device", in "host" memory and on "disk"."""
        sizes = dict.fromkeys(Tier, 0)
        for parameter, homes in self._homes.items():
            sizes[self._tier(parameter)] += sum(home.view.nbytes for home in homes.values())
        return {tier.name.lower(): size for tier, size in sizes.items()}

    def _tier(self, parameter: torch.Tensor) -> Tier:
        return self._tiers.get(parameter, Tier.HOST)  # a frozen parameter has no chunk

    def _adopt(self, all_engines: Callable[[], list[Engine]]) -> None:
        settled = {parameter: self.state.pop(parameter) for parameter in self._homes if parameter in self.state}
        super()._adopt(all_engines)
        self.state.update(settled)
        if self._trained() != self._tiers.keys() and not any(parameter.is_meta for parameter in self.parameters):
            self._place(warm=self._measured)

    def _trained(self) -> set[torch.Tensor]:
        return {parameter for parameter in self.parameters if parameter.requires_grad or parameter in self._tiers}

    def _place(self, *, warm: bool) -> None:
        """Choose the tiers, and reserve the disk before any step depends on it. All ranks must call it."""
        offloading, trained = self._offloading, self._trained()
        groups = [[parameter for parameter in group["params"] if parameter in trained] for group in self.param_groups]
        chunks = list(make_chunks(groups, offloading.chunk_elements))

        @cache
        def itemsizes(group: int, dtype: torch.dtype, device: torch.device) -> list[int]:
            types = state_types(self.optim, group, torch.empty(0, dtype=dtype, device=device))
            return [each.itemsize for each in types.values()]

        sizes, width = {}, 0
        for group, parameters in chunks:
            for parameter in parameters:
                values = local_tensor(parameter)
                each = itemsizes(group, values.dtype, values.device)
                sizes[parameter], width = [values.numel() * itemsize for itemsize in each], max(width, sum(each))
        # The windows in flight, and as many again for new state and the optimizer's temporaries.
        staging = (offloading.prefetch + 4) * offloading.chunk_elements * width
        totals = [sum(sum(sizes[parameter]) for parameter in chunk.parameters) for chunk in chunks]
        chosen = offloading.policy.tiers(totals, staging, self, warm=warm)
        tiers = {p: tier for chunk, tier in zip(chunks, chosen, strict=True) for p in chunk.parameters}
        moving = [p for p, tier in tiers.items() if tier is not self._tier(p) or not self._homes.get(p)]
        self._disk = Disk(offloading.folder, 0)
        with self._on_all_ranks(
            "Nothing has been changed. Free some space, choose another offload_dir, or offload less"
        ):
            reserve = sum(align(size) for p in moving if tiers[p] is Tier.DISK for size in sizes[p])
            self._disk = Disk(offloading.folder, reserve)
        self._chunks, self._tiers = chunks, tiers
        self._any_disk = bool(distributed.all_reduce_max([Tier.DISK in tiers.values()])[0])
        for parameter in moving:
            self._homes.pop(parameter, None)
        with self._on_all_ranks("Nothing is lost. Repair the disk, or choose another offload_dir"):
            for parameter in self.parameters:
                self._settle(parameter)

    @contextmanager
    def _on_all_ranks(self, fix: str) -> Iterator[None]:
        failure = None
        try:
            yield
        except OSError as error:
            failure = error
        if distributed.all_reduce_max([failure is not None])[0]:
            reports = distributed.all_gather_object(failure and (failure.errno, failure.strerror or str(failure)))
            number, text = next(filter(None, reports))
            ranks = name_ranks(rank for rank, report in enumerate(reports) if report)
            message = f"The offload folder {self._offloading.folder} failed on {ranks}: {text}. {fix}."
            raise OSError(number, message) from failure

    def _home_for(self, parameter: torch.Tensor, key: str, dtype: torch.dtype) -> InMemory:
        home = self._homes[parameter].get(key)
        if home is None or home.view.dtype != dtype:
            values, tier = local_tensor(parameter), self._tier(parameter)
            if tier is Tier.DISK:
                home = self._disk.allocate(dtype, tuple(values.shape))
            else:
                device = values.device if tier is Tier.DEVICE else torch.device("cpu")
                pinned = self._offloading.pin_memory and device != values.device
                home = InMemory(torch.empty(values.shape, dtype=dtype, device=device, pin_memory=pinned), pinned=pinned)
            self._homes[parameter][key] = home
        return home

    def _settle(self, parameter: torch.Tensor) -> State:
        """Move a parameter's state to its tier, wherever it came from."""
        state, settled = self.state.get(parameter, {}), State({}, {})
        for key, value in state.items():
            value = local_tensor(value)
            if not is_elementwise(key, value, local_tensor(parameter)):
                settled.others[key] = value
                continue
            home = settled.homes[key] = self._home_for(parameter, key, value.dtype)
            if value is not home.view:
                run_jobs([list(home.writes(0, value.detach().reshape(-1)))], [value], lambda: None)
                home.rewritten()
                state[key] = home.view
        self._homes[parameter] = dict(settled.homes)
        return settled

    def _update(self) -> None:
        offloading = self._offloading
        if self._torn:
            raise RuntimeError(_TORN)
        if self._trained() != self._tiers.keys() or (offloading.policy.measures and not self._measured):
            self._place(warm=True)
        self._measured = True
        fix = "The step is incomplete. Resume from a checkpoint"
        with self._on_all_ranks(fix) if self._any_disk else nullcontext(), one_step(self.optim) as update:
            before = {p: self._settle(p) for p in self._tiers if p.grad is not None}
            stream = Stream(before, self._home_for, update, *self._movers)
            self._torn = True
            for parameter, state in stream.run(self._chunks, offloading.chunk_elements, offloading.prefetch).items():
                self.state[parameter] = state.others | {key: home.view for key, home in state.homes.items()}
        self._torn = False

    @contextmanager
    def _layout(self) -> Iterator[OptimizerLayout]:
        yield _TieredLayout(self)


class _TieredLayout(OptimizerLayout):
    def __init__(self, wrapper: TieredOptimizer) -> None:
        super().__init__(wrapper.optim, wrapper._names())
        self._wrapper = wrapper

    def before_save(self) -> None:
        if self._wrapper._torn:
            raise CheckpointError(_TORN)

    def elementwise_pieces(self, name: str, key: str, value: Any, stored_name: str) -> list[Piece] | None:
        parameter = self.parameters[name]
        if not is_elementwise(key, value, local_tensor(parameter)):
            return super().elementwise_pieces(name, key, value, stored_name)
        home = self._wrapper._homes[parameter].get(key)
        place = home.place if home is not None and home.view is value else None
        return [replace(piece, view=value, on_disk=place) for piece in tensor_pieces(stored_name, parameter)]

    def allocate(self, name: str, key: str, dtype: torch.dtype) -> Any:
        return self._wrapper._home_for(self.parameters[name], key, dtype).view

    def install(self, states: dict[str, dict[Any, Any]]) -> None:
        super().install(states)
        self._wrapper._torn = False
