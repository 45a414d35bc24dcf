"""What `boost` returns for an optimizer."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.core import heartbeat
from booster.checkpoint_io.core.torch_internals import is_dtensor
from booster.checkpoint_io.layouts.layout import Boosted, OptimizerLayout
from booster.plugins import control, devices, distributed, gradients, master_weights, shard_errors, weighting
from booster.plugins.data import epoch_end
from booster.plugins.data.history import LatestLoop
from booster.plugins.engine import ComputeConfig, Engine
from booster.plugins.inner_optimizers import has_one_state, share_state
from booster.plugins.torch_internals import after_engines, current_backward_id, map_tensors, mark_stepped


class OptimizerWrapper(Optimizer, Boosted):
    """Use it as you would the optimizer, whose groups and state it shares. Schedulers may be built on either.

    `step` also skips an fp16 step that overflowed, and clips to the plugin's `max_norm`.
    All ranks must call `backward`, `step`, `unscale_grad` and the clipping methods together.
    """

    _rescales_between_passes = True
    """Whether the gradients that later backward passes add to can be multiplied in place."""

    def __init__(self, optim: Optimizer, setting: ComputeConfig, max_norm: float, norm_type: float) -> None:
        # Optimizer.__init__ would make groups and state of its own. The base class is for schedulers' type checks.
        self.optim = optim
        self._setting, self._max_norm, self._norm_type = setting, max_norm, norm_type
        self._all_engines: Callable[[], list[Engine]] = list
        self._engines: list[Engine] = []
        """The engines of the models that this optimizer trains."""
        self._all_optimizers: Callable[[], list[OptimizerWrapper]] = list
        self._latest_loop = LatestLoop()
        self._accumulation: weighting.Accumulation | None = None
        self._known: set[torch.Tensor] = set()
        self._check_masters = setting.widens
        self._overflow = False
        self._last_norm: tuple[torch.Tensor, float] | None = None
        self._passes_at_last_step = 0
        self._in_own_backward, self._followed_backward = False, -1
        self.step_was_skipped = False
        """Whether the last `step` changed nothing because fp16 gradients overflowed."""
        if setting.scaler is not None:
            setting.scaler.optimizers.add(self)

    def __getattr__(self, name: str) -> Any:
        if name == "optim":
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self.optim, name, value)
        else:
            super().__setattr__(name, value)

    def unwrap(self) -> Optimizer:
        """The optimizer that was passed to `boost`."""
        return self.optim

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @property
    def loss_scale(self) -> float:
        """What the next loss will be multiplied by: 1 unless training in fp16."""
        return 1.0 if self._setting.scaler is None else float(self._setting.scaler.state_dict()["scale"])

    def state_dict(self) -> dict[str, Any]:
        """This rank's share. `Booster.save_optimizer` stores all of it."""
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        shared = has_one_state(self.optim)
        self.optim.load_state_dict(state_dict)
        if shared:  # Loading replaces the dict, in an inner optimizer too.
            share_state(self.optim)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)
        self._adopt(self._all_engines)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for engine in self._engines:
            engine.before_zero_grad(self.parameters, set_to_none)
        with nullcontext() if set_to_none else self._mixing_tensors():
            self.optim.zero_grad(set_to_none)
        weighting.end(self)
        for engine in self._engines:
            engine.after_zero_grad(self.parameters)

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self._setting.scaler is None else self._setting.scaler.scale_loss(loss)

    def backward(self, loss: torch.Tensor, inputs: Any = None, retain_graph: bool = False) -> None:
        """Outside `no_sync`, it leaves the true gradients in `.grad`, so that any code may read or clip them."""
        unfinished = self._engines_to_finish()
        with self._own_backward():
            self.scale_loss(loss).backward(inputs=inputs, retain_graph=retain_graph)
        self._overflow = False
        if not any(engine.deferred for engine in self._engines):
            self._average_gradients(unfinished)
            if self._setting.scaler is not None:
                self._setting.scaler.unscale()

    @contextmanager
    def _own_backward(self) -> Iterator[None]:
        heartbeat.beat()
        self._in_own_backward = True
        try:
            with shard_errors.explained():
                yield
        finally:
            self._in_own_backward = False

    def _follow_backward(self) -> None:
        """A backward pass has reached a model that this optimizer trains. Finish it as `backward` would."""
        if self._in_own_backward or self._followed_backward == current_backward_id():
            return
        self._followed_backward = current_backward_id()
        if not any(engine.deferred for engine in self._engines):
            after_engines(partial(self._average_gradients, self._engines_to_finish()))

    def _engines_to_finish(self) -> list[Engine]:
        return [engine for engine in self._engines if engine.syncing and engine.leaves_gradients_local()]

    def _average_gradients(self, engines: list[Engine]) -> None:
        """Finish a backward pass."""
        for engine in engines:
            engine.after_backward(self.parameters)
        self._average_loose_gradients()

    def backward_by_grad(
        self, tensor: torch.Tensor, grad: torch.Tensor, inputs: Any = None, retain_graph: bool = False
    ) -> None:
        """A backward pass from a tensor, given the loss's gradient with respect to it."""
        self.backward((tensor * grad.detach()).sum(), inputs, retain_graph)

    def unscale_grad(self) -> None:
        """Make `.grad` the true gradients of the global batch. Calling it again does no harm."""
        parameters, scaler = self.parameters, self._setting.scaler
        if any(engine.deferred for engine in self._engines):
            raise RuntimeError(
                "The last forward pass ran under no_sync(), so the ranks' gradients are not combined. Run the last "
                "micro-batch before a step outside no_sync()."
            )
        for engine in self._engines:
            engine.before_step(self.parameters)
        self._average_loose_gradients()
        if scaler is not None:
            if scaler.backward_passes == self._passes_at_last_step and gradients.local_values(parameters):
                raise RuntimeError(
                    "fp16 needs a scaled loss: call booster.backward(loss, optimizer), not loss.backward()."
                )
            scaler.unscale()
            # Remembered, because clipping by value would hide an infinity from the next check.
            self._overflow = self._overflow or not self._gradient_norm(math.inf).isfinite()

    def get_grad_norm(self, norm_type: float = 2.0) -> float | None:
        """The global norm before the last clipping, or None if nothing has clipped. It involves no other rank."""
        if self._last_norm is None:
            return None
        norm, measured = self._last_norm
        if float(norm_type) != measured:
            raise ValueError(f"The last clipping measured the {measured:g}-norm. Pass norm_type={measured:g}.")
        return float(norm)

    def clip_grad_by_norm(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """Clip by the norm over all ranks' shards, and return that norm."""
        self.unscale_grad()
        return self._clip(max_norm, float(norm_type), error_if_nonfinite)

    def clip_grad_by_value(self, clip_value: float) -> None:
        self.unscale_grad()
        with torch.no_grad():
            for value in self._gradient_values():
                value.clamp_(-clip_value, clip_value)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is not None and isinstance(self.optim, torch.optim.LBFGS):
            loss = self.optim.step(lambda: self._reevaluate(closure))
        else:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            self._finish_gradients()
            PROCESS.step_guard.before_step()
            if parting := control.parting():  # An aborted collective may have left anything in the gradients.
                raise RuntimeError(parting)
            self.step_was_skipped = self._overflow
            if self._overflow:
                mark_stepped(self.optim)
            else:
                self._update()
        if (scaler := self._setting.scaler) is not None:
            scaler.record_step(overflow=self._overflow)
            self._passes_at_last_step, self._overflow = scaler.backward_passes, False
        weighting.end(self)
        self._latest_loop.steps += 1
        heartbeat.note_update()
        for engine in self._engines:
            engine.after_step(self.parameters)
        epoch_end.meet(self._setting.device, trains=True)
        return loss

    def _update(self) -> None:
        with self._mixing_tensors():
            self.optim.step()

    def _mixing_tensors(self) -> AbstractContextManager[None]:
        """Lets the foreach kernels get DTensors and plain tensors in one list."""
        if len({is_dtensor(parameter) for parameter in self.parameters}) < 2:
            return nullcontext()
        from torch.distributed.tensor.experimental import implicit_replication

        return implicit_replication()

    def _finish_gradients(self) -> None:
        self.unscale_grad()
        weighting.warn_of_overlap(self)
        if self._check_masters:
            self._warn_of_missing_masters()
        if self._max_norm:
            self._clip(self._max_norm, self._norm_type, False)

    def _warn_of_missing_masters(self) -> None:
        half = next((p for p in self.parameters if p.dtype in master_weights.HALF and p.grad is not None), None)
        if half is not None:
            self._check_masters = False
            warnings.warn(
                f"'{self._names()[half]}' was frozen at boost(), so it has no fp32 master weight and loses small "
                "updates. Freeze it only after boost(), or call .float() on it before.",
                stacklevel=4,
            )

    def _has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters)

    def _gradient_arrivals(self) -> int:
        """A count that grows with each gradient, where one from outside a weighted pass would be scaled wrongly."""
        return 0

    def _gradient_values(self) -> list[torch.Tensor]:
        return gradients.local_values(self.parameters)

    def _gradient_norm(self, norm_type: float) -> torch.Tensor:
        return gradients.total_norm(self.parameters, norm_type, self._setting.device)

    def _clip(self, max_norm: float, norm_type: float, error_if_nonfinite: bool) -> torch.Tensor:
        norm = self._gradient_norm(norm_type)
        self._last_norm = (norm, norm_type)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"The gradients' norm is {float(norm)}, so they cannot be clipped.")
        gradients.multiply(self._gradient_values(), (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def _reevaluate(self, closure: Callable[[], Any]) -> torch.Tensor:
        """A line search decides by the loss, so every rank must see the same one."""
        loss = torch.as_tensor(closure()).detach().to(self._setting.device, copy=True)
        self._finish_gradients()
        if self._accumulation is not None and self._accumulation.total is not None:
            raise ValueError(
                "LBFGS searches along the loss that its closure returns, which weight= does not change. Scale the loss "
                "yourself, by the weight over booster.reduce(weight)."
            )
        if distributed.size() > 1:
            dist.all_reduce(loss)
        return loss / distributed.size()

    def _average_loose_gradients(self) -> None:
        """No engine averages parameters outside the model, those unfrozen after `boost`, or scalars under FSDP."""
        loose = [p for p in self.parameters if p.requires_grad and not any(p in e.reduced for e in self._engines)]
        gradients.average_where_any(loose, [parameter.grad is not None for parameter in loose], self._setting.device)

    def _adopt(self, all_engines: Callable[[], list[Engine]]) -> None:
        """Follow the parameters to where the Booster's engines have put them."""
        self._all_engines, engines = all_engines, all_engines()
        for group in self.param_groups:
            for position, old in enumerate(group["params"]):
                new = old
                for engine in engines:
                    new = engine.current(new)
                group["params"][position] = new
                if not any(new in engine.parameters for engine in engines):
                    self._place_outsider(new)
                if old in self.state:
                    self.state[new] = placed_state(self.state.pop(old), new, group)
        self._engines = [engine for engine in engines if not engine.parameters.isdisjoint(self.parameters)]
        fresh = [p for p in self.parameters if p not in self._known and not p.is_meta and not is_dtensor(p)]
        distributed.broadcast((p for p in fresh if not any(p in e.parameters for e in engines)), self._setting.device)
        self._known = set(self.parameters)

    def _place_outsider(self, parameter: torch.Tensor) -> None:
        """Do for a parameter outside the models, such as a loss's temperature, what an engine does for its own."""
        if not parameter.is_meta and not is_dtensor(parameter):
            devices.move_parameter(parameter, self._setting.device)
        if self._setting.widens:
            master_weights.widen([parameter])

    @contextmanager
    def _layout(self) -> Iterator[OptimizerLayout]:
        yield OptimizerLayout(self.optim, self._names())

    def _names(self) -> dict[torch.Tensor, str]:
        """As in the model's `state_dict`. Further models get a prefix, and parameters of none their position."""
        names: dict[torch.Tensor, str] = {}
        for number, engine in enumerate(self._engines):
            prefix = f"model{number + 1}:" if number else ""
            names = {parameter: prefix + name for parameter, name in engine.parameter_names().items()} | names
        others = [parameter for parameter in self.parameters if parameter not in names]
        return names | {parameter: f"other:{number}" for number, parameter in enumerate(others)}


def placed_state(state: dict[str, Any], parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
    """State that an optimizer had before `boost`, placed like its parameter."""
    placed = {key: map_tensors(partial(_placed_like, parameter), state[key]) for key in state if key != "step"}
    # As in torch, the step count stays on the host unless the kernel reads it.
    if isinstance(state.get("step"), torch.Tensor) and (group.get("fused") or group.get("capturable")):
        placed["step"] = state["step"].to(parameter.device)
    return state | placed


def _placed_like(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if is_dtensor(value):
        return value
    if value.is_meta:
        raise ValueError(
            "This optimizer creates its state at once, and that is on the meta device. Build it after boost()."
        )
    if value.dtype in master_weights.HALF and parameter.dtype == torch.float32:
        value = value.float()
    if is_dtensor(parameter) and value.shape == parameter.shape:
        from torch.distributed.tensor import distribute_tensor

        # The shard is cut on the mesh's device, which is not where an offloaded parameter is.
        value = distribute_tensor(value, parameter.device_mesh, parameter.placements)
    return value.to(parameter.device)
