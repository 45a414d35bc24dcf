"""Strategies for Lightning's `Fabric` with Booster's checkpoints. Each checkpoint is then a folder."""

from collections.abc import Callable
from typing import Any

from lightning.fabric import strategies
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io import CheckpointError
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.core.monitor import CheckpointReport
from booster.checkpoint_io.errors import join_truncated
from booster.checkpoint_io.storage.resolve import PathLike, StorageOptions, resolve
from booster.integrations.engine import (
    check_strategy,
    is_ours,
    load_tree,
    parameters_by_position,
    require,
    save_tree,
    shared_session,
)

__all__ = ["CheckpointMixin", "DDPStrategy", "ModelParallelStrategy", "SingleDeviceStrategy"]

require("lightning", "2.6", "2.7")

_UNSUPPORTED = (
    strategies.FSDPStrategy,
    strategies.DeepSpeedStrategy,
    strategies.XLAStrategy,
    strategies.XLAFSDPStrategy,
)


class CheckpointMixin(strategies.Strategy):
    """It goes before the strategy among a class's bases. With `use_async`, `fabric.save` writes in the background."""

    def __init__(self, *args: Any, use_async: bool = False, **kwargs: Any) -> None:
        check_strategy(self, _UNSUPPORTED)
        super().__init__(*args, **kwargs)
        self.use_async = use_async

    def wait(self) -> CheckpointReport | None:
        """Block until the background save is durable, and raise its error."""
        PROCESS.wait_for_save()
        return shared_session().last_report

    def save_checkpoint(
        self,
        path: PathLike,
        state: dict[str, Any],
        storage_options: StorageOptions = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        self.wait()
        folder = resolve(self.broadcast(str(path)), storage_options)
        modules = [each for each in state.values() if isinstance(each, nn.Module)]
        save_tree(folder, self._convert_stateful_objects_in_state(state, filter or {}), modules, self.use_async)

    def load_checkpoint(
        self, path: PathLike, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> Any:
        """Returns the saved values that `state` does not name. With an optimizer, it restores the random state too."""
        self.wait()
        folder = resolve(self.broadcast(str(path)))
        if not is_ours(folder):
            return super().load_checkpoint(path, state, strict, weights_only)
        if isinstance(state, nn.Module | Optimizer):
            raise CheckpointError(f"{folder} holds a dict of objects, and no bare state_dict. Use fabric.load().")
        state = {} if state is None else state
        like = {name: self._template(each) for name, each in state.items()}
        is_resuming = any(isinstance(each, Optimizer) for each in state.values())
        saved = load_tree(shared_session(), folder, like, restore_rng=is_resuming)
        if strict and (missing := [name for name in state if name not in saved]):
            raise KeyError(f"{folder} lacks {join_truncated(missing)}. Leave those out of state, or pass strict=False.")
        for name in [name for name in state if name in saved]:
            if isinstance(state[name], nn.Module):
                self.load_module_state_dict(state[name], saved.pop(name), strict=strict)
            elif hasattr(state[name], "load_state_dict"):
                state[name].load_state_dict(saved.pop(name))
            else:
                state[name] = saved.pop(name)
        return saved

    def _template(self, value: Any) -> Any:
        """It shows which of the value's saved tensors are to be sharded, and how."""
        if isinstance(value, nn.Module):
            return self.get_module_state_dict(value)
        return parameters_by_position(value) if isinstance(value, Optimizer) else value


class SingleDeviceStrategy(CheckpointMixin, strategies.SingleDeviceStrategy):
    pass


class DDPStrategy(CheckpointMixin, strategies.DDPStrategy):
    pass


class ModelParallelStrategy(CheckpointMixin, strategies.ModelParallelStrategy):
    pass
