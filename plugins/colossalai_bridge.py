"""A real ColossalAI plugin as `Booster(plugin=...)`.

ColossalAI trains, and its own CheckpointIO gathers and scatters the tensors, through a temporary file. Booster stores
what that file holds in its own format, so that the transaction, checksums and portability are those of any plugin.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io import ModelLayout, OptimizerLayout, Piece
from booster.checkpoint_io.core import heartbeat
from booster.checkpoint_io.formats.optimizer_state_dict import settings_of
from booster.checkpoint_io.layouts.pieces import tensor_pieces
from booster.plugins import distributed
from booster.plugins.base import Plugin
from booster.plugins.data.history import LatestLoop
from booster.plugins.engine import ComputeConfig, Engine
from booster.plugins.model_changes import ModelOutline
from booster.plugins.model_wrapper import ModelWrapper
from booster.plugins.optimizer_wrapper import OptimizerWrapper

_PASSED_ON = """backward backward_by_grad zero_grad unscale_grad clip_grad_by_norm clip_grad_by_value
    get_grad_norm""".split()


def is_colossalai_plugin(value: object) -> bool:
    return any(kind.__module__.startswith("colossalai.booster.plugin") for kind in type(value).__mro__)


def _written(save: Callable[[str], None]) -> Any:
    """What ColossalAI's save gives rank 0, mapped from a file that is already gone."""
    with tempfile.TemporaryDirectory() as folder:
        save(path := str(Path(folder, "state.bin")))
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True) if distributed.rank() == 0 else None


def _read_by(load: Callable[[str], None], state: object) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, path := str(Path(folder, "state.bin")))
        load(path)


def _refuse_weight(weight: Any) -> None:
    if weight is not None:
        raise ValueError("weight= needs the gradients, which ColossalAI's plugins keep. Use a plugin of Booster's.")


class _Engine(Engine):
    def __init__(self, module: nn.Module, setting: ComputeConfig, booster: Any, optimizer: Optimizer | None) -> None:
        # Not the base's set-up: ColossalAI places the model, whose parameters may be its lazy tensors until then.
        self.module, self.setting, self.booster, self.blank, self.deferred = module, setting, booster, set(), False
        if (plain := ModelLayout(module)).extra:
            raise ValueError(
                f"'{next(iter(plain.extra))}' cannot be saved through ColossalAI. Use a plugin of Booster's."
            )
        self.entries = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in plain.tensors.items()}
        self.aliases, names = plain.aliases, self.parameter_names()
        self.groups = [[names[p] for p in group["params"]] for group in (optimizer.param_groups if optimizer else ())]
        self.model, self.optimizer, *_ = booster.boost(module, optimizer)
        self.module = self.model.unwrap()
        self.parameters = self.reduced = set()
        self.outline = ModelOutline(nn.Module(), self.current)  # ColossalAI changes the parameters as it runs.

    def exact_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        raise ValueError("update_ema() needs the weights, which ColossalAI's plugins keep. Use a plugin of Booster's.")

    def forward(self, args: Any, kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self.booster.no_sync(self.model, self.optimizer)
        return context

    def layout(self) -> AbstractContextManager[ModelLayout]:  # type: ignore[override]
        return nullcontext(_ModelLayout(self))


class _ModelLayout(ModelLayout):
    allows_loading_code = False  # ColossalAI loads the model.

    def __init__(self, engine: _Engine) -> None:
        self._engine, self.module, self.extra, self.float_dtype = engine, engine.module, {}, None
        self.tensors, self.aliases = dict(engine.entries), engine.aliases
        self._saving = False

    def before_save(self) -> None:
        state = _written(partial(self._engine.booster.save_model, self._engine.model))
        self.tensors, self._saving = {name: state[name] for name in self.tensors} if state else {}, True

    def pieces_of(self, name: str, tensor: torch.Tensor) -> list[Piece]:
        if not self._saving:
            tensor = self.tensors[name] = torch.empty_like(tensor, device="cpu")
        return tensor_pieces(name, tensor)

    def after_load(self, names: set[str], extra: dict[str, Any] | None) -> None:
        state = {name: self.tensors[name] for name in names}
        state |= {alias: state[original] for alias, original in self.aliases.items() if original in names}
        _read_by(
            partial(self._engine.booster.load_model, self._engine.model, strict=len(names) == len(self.tensors)), state
        )


class _Optimizer(OptimizerWrapper):
    def __init__(self, engine: _Engine, latest_loop: LatestLoop) -> None:
        super().__init__(engine.optimizer.unwrap(), engine.setting, 0.0, 2.0)
        self._engine, self._engines, self._latest_loop = engine, [engine], latest_loop
        for name in _PASSED_ON:
            setattr(self, name, getattr(engine.optimizer, name))

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._latest_loop.steps += 1
        heartbeat.note_update()
        return self._engine.optimizer.step(*args, **kwargs)

    @contextmanager
    def _layout(self) -> Iterator[OptimizerLayout]:
        yield _OptimizerLayout(self._engine)


class _OptimizerLayout(OptimizerLayout):
    """ColossalAI numbers the parameters as torch does."""

    def __init__(self, engine: _Engine) -> None:
        self._engine, self.optimizer, self.groups = engine, engine.optimizer.unwrap(), engine.groups
        self.parameters = {name: engine.entries[name] for names in self.groups for name in names}
        self._numbers = {name: number for number, name in enumerate(self.parameters)}
        self._states: dict[int, dict[str, Any]] = {}

    def before_save(self) -> None:
        state = _written(partial(self._engine.booster.save_optimizer, self._engine.optimizer))
        self._states = state["state"] if state else {}

    def state(self, name: str) -> Mapping[Any, Any]:
        return self._states.get(self._numbers[name], {})

    def allocate(self, name: str, key: str, dtype: torch.dtype) -> Any:
        return torch.empty_like(self.parameters[name], dtype=dtype, device="cpu")

    def device(self, name: str) -> torch.device:
        return torch.device("cpu")

    def install(self, states: dict[str, dict[Any, Any]]) -> None:
        groups = [
            {**settings_of(group), "params": [self._numbers[name] for name in names]}
            for group, names in zip(self.optimizer.param_groups, self.groups, strict=True)
        ]
        state = {"state": {self._numbers[name]: each for name, each in states.items() if each}, "param_groups": groups}
        _read_by(partial(self._engine.booster.load_optimizer, self._engine.optimizer), state)


@dataclass(eq=False)
class ColossalAIBridge(Plugin):
    theirs: Any

    def __getattr__(self, name: str) -> Any:
        if name == "theirs" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.theirs, name)

    def label(self) -> str:
        return f"colossalai.{type(self.theirs).__name__}"

    @property
    def stage_manager(self) -> Any:
        return getattr(self.theirs, "stage_manager", None)

    @property
    def dp_group(self) -> dist.ProcessGroup | None:
        group: dist.ProcessGroup | None = getattr(self.theirs, "dp_group", dist.group.WORLD)
        return group

    @property
    def dp_rank(self) -> int:
        return dist.get_rank(self.dp_group)

    @property
    def dp_size(self) -> int:
        return dist.get_world_size(self.dp_group)

    def bind(self, device: torch.device, mixed_precision: str | torch.dtype | None) -> None:
        from colossalai.booster import Booster

        if mixed_precision is not None and (self.theirs.control_precision() or mixed_precision != "fp16"):
            raise ValueError(
                f"ColossalAI would ignore mixed_precision={mixed_precision!r}. Set its plugin's precision instead."
            )
        self._booster = Booster(None if self.theirs.control_device() else device.type, mixed_precision, self.theirs)
        self.setting = ComputeConfig(device, torch.float32, None)

    def boost(self, model: nn.Module, optimizer: Optimizer | None) -> tuple[ModelWrapper, OptimizerWrapper | None]:
        engine = _Engine(model, self.setting, self._booster, optimizer)
        self._models.append(weakref.ref(engine))
        return ModelWrapper(engine), None if optimizer is None else _Optimizer(engine, self._latest_loop)

    def _backward(self, loss: torch.Tensor, optimizer: OptimizerWrapper, weight: Any) -> None:
        _refuse_weight(weight)
        optimizer.backward(loss)

    def execute_pipeline(
        self,
        data_iter: Iterator[Any],
        model: Any,
        criterion: Any,
        optimizer: Any,
        return_outputs: bool = True,
        weight: Any = None,
    ) -> tuple[Any, Any]:
        _refuse_weight(weight)
        if self.stage_manager is None:
            return super().execute_pipeline(data_iter, model, criterion, optimizer)
        theirs = optimizer and optimizer._engine.optimizer
        result = self._booster.execute_pipeline(data_iter, model._engine.model, criterion, theirs, True, return_outputs)
        return result["loss"], result["outputs"]
