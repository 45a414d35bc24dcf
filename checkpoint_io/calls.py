"""The frame around every save and load: one at a time, on all ranks, within the plugin's layouts."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io import arguments
from booster.checkpoint_io.background import BACKGROUND
from booster.checkpoint_io.contents import Reader
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.layout import Layouts, ModelLayout, OptimizerLayout
from booster.checkpoint_io.load import Restore, run_load
from booster.checkpoint_io.pickles import trusting
from booster.checkpoint_io.save import Draft, Save
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.storage.local import PathLike
from booster.checkpoint_io.team import Team

T = TypeVar("T")


class Call(ExitStack):
    """One save or load, with the layouts that it has opened."""

    def __init__(self, layouts: Layouts, team: Team) -> None:
        super().__init__()
        self.layouts, self.team = layouts, team

    @property
    def reader(self) -> Reader:
        return Reader(self.team.rank, self.team.size, self.team.tick)

    def model(self, model: nn.Module) -> ModelLayout:
        arguments.check_type(model, nn.Module, "model")
        return self.enter_context(self.layouts.model_layout(model))

    def optimizer(self, optimizer: Optimizer) -> OptimizerLayout:
        arguments.check_type(optimizer, Optimizer, "optimizer")
        return self.enter_context(self.layouts.optimizer_layout(optimizer))


class Calls:
    def __init__(self, layouts: Layouts, timeout: float) -> None:
        self._layouts, self.timeout = layouts, timeout

    def _begin(self, purpose: str, subject: str = "") -> Call:
        BACKGROUND.wait()
        return Call(self._layouts, Team(purpose, self.timeout, subject=subject))

    def save(self, name: str, path: PathLike, describe: Callable[[Call, Draft], None], use_async: bool) -> None:
        with suppress(CheckpointError):  # a bad path is reported by `describe`, on every rank
            path = local.resolve(path)
        with self._begin(f"{name}({path}{', use_async=True' if use_async else ''})") as call:
            save = Save(call.team, partial(describe, call))
            if not use_async:
                return save.finish()
            save.snapshot(BACKGROUND.arena, self._layouts.surroundings().snapshot_folder)
        BACKGROUND.start(save.finish)

    def load(
        self,
        name: str,
        path: PathLike,
        prepare: Callable[[Call], Sequence[Restore]],
        num_threads: int | None = None,
        low_cpu_mem_mode: bool = True,
        *,
        verify_first: bool = False,
        trust_pickle: bool = False,
    ) -> None:
        # Ranks may read copies at different paths, as from each host's hub cache; the contents are compared instead.
        with self._begin(name, f"({path})") as call, trusting(trust_pickle):
            threads = call.team.run(lambda: arguments.choose_threads(num_threads, low_cpu_mem_mode))
            run_load(call.team, partial(prepare, call), threads=threads, verify_first=verify_first)

    def decide(self, purpose: str, step: Callable[[Callable[[], None]], T]) -> T:
        """Run a step on the coordinator and give every rank its result. The step gets a function to note progress."""
        with self._begin(purpose) as call:
            return call.team.decide(lambda: step(call.team.tick))
