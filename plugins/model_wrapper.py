"""What `boost` returns for a model."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any, cast

import torch
from torch import nn

from booster.checkpoint_io.core import heartbeat
from booster.checkpoint_io.core.torch_internals import uncompiled
from booster.checkpoint_io.layouts.layout import Boosted, ModelLayout
from booster.plugins import shard_errors
from booster.plugins.devices import move_to
from booster.plugins.engine import Engine
from booster.plugins.model_changes import add_advice
from booster.plugins.outputs import tensors_within, when_backward_reaches
from booster.plugins.torch_internals import map_tensors, tensors_in


class ModelWrapper(nn.Module, Boosted):
    """Call it as you would the model. Attributes and `state_dict()` keys are the model's own.

    Inputs move to the device. Under mixed precision `forward` and `generate` are autocast, and outputs are fp32.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.module = engine.module
        self.training = engine.module.training
        self._engine = engine

    def _layout(self) -> AbstractContextManager[ModelLayout]:
        return self._engine.layout()

    def unwrap(self, unwrap_peft: bool = False) -> nn.Module:
        """The model that was passed to `boost`, or with `unwrap_peft`, the one inside its LoRA wrapper."""
        module: Any = self.module
        return cast(nn.Module, module.get_base_model() if unwrap_peft and hasattr(module, "get_base_model") else module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compute(self._engine.forward, *args, **kwargs)

    def _compute(self, method: Callable[[Any, Any], Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            heartbeat.beat()
        self._engine.refuse_blank_weights()
        self._engine.refuse_changes()
        device = self._engine.setting.device
        # If some inputs are on the device already, the caller has placed them, and the others are meant to stay.
        if device.type != "cpu" and not any(tensor.device == device for tensor in tensors_in((args, kwargs))):
            args, kwargs = move_to((args, kwargs), device)
        with self._engine.outline.blaming_changes(), shard_errors.explained():
            outputs = self._in_precision(partial(method, args, kwargs))
        self._watch_for_backward(outputs)
        return outputs

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Any other method may compute, as `loss(batch)` does, or manage the model, as `merge_and_unload()` does."""
        call = partial(method, *args, **kwargs)
        try:
            with self._engine.method_call(), shard_errors.explained():
                needs_autocast = self._engine.has_half_weights and tensors_within(args, kwargs)
                outputs = self._in_precision(call) if needs_autocast else call()
        except (RuntimeError, ValueError, IndexError) as error:
            if why := self._engine.partial:
                add_advice(error, f"If {method.__name__}() needs whole weights, call it before boost(): {why}.")
            raise
        self._engine.refuse_changes()
        if self.module.training:  # In evaluation mode, one rank alone may ask for gradients, as for a saliency map.
            self._watch_for_backward(outputs)
        return outputs

    def _in_precision(self, compute: Callable[[], Any]) -> Any:
        device, dtype = self._engine.setting.device, self._engine.setting.dtype
        if dtype == torch.float32:
            return compute()
        with torch.autocast(device.type, dtype):
            outputs = compute()
        return map_tensors(lambda t: t.float() if t.dtype == dtype else t, outputs)

    def _watch_for_backward(self, outputs: Any) -> None:
        """Let a plain `loss.backward()` leave averaged gradients too."""
        engine = self._engine
        if engine.on_backward is not None and engine.syncing and torch.is_grad_enabled():
            engine.latest_outputs = list(map(weakref.ref, when_backward_reaches(outputs, engine.on_backward)))

    def no_sync(self) -> AbstractContextManager[None]:
        """Gradients of the forward passes within accumulate on this rank, until a pass outside has its backward."""
        return self._engine.no_sync()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            value = getattr(self.module, name)
        if name in ("save_pretrained", "push_to_hub") and self._engine.partial:
            return partial(_refuse_saving, name, self._engine.partial)
        if name == "generate":
            return partial(self._compute, self._engine.generate)
        return wraps(value)(partial(self._call_method, value)) if inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("module", "training", "forward") or name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A copy is a plain model."""
        return self._engine.copy_module(memo)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine.state_dict(*args, **kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        parameters: list[torch.Tensor] = list(self.parameters())
        self._engine.before_zero_grad(parameters, set_to_none)
        super().zero_grad(set_to_none)
        self._engine.zero_grad_calls += 1
        self._engine.after_zero_grad(parameters)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine.load_state_dict(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        for name, parameter in self.module.named_parameters(*args, **kwargs):
            yield name, cast(nn.Parameter, self._engine.current(parameter))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return self.module.named_buffers(*args, **kwargs)


def _refuse_saving(method: str, why: str, /, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        f"{method}() would write a broken model: {why}. Call booster.save_pretrained(model, folder) on every rank."
    )


def engine_of(model: nn.Module) -> Engine | None:
    """The engine of a wrapper, also of one that was passed to `torch.compile`."""
    inner = uncompiled(model)
    return inner._engine if isinstance(inner, ModelWrapper) else None
