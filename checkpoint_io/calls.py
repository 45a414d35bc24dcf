"""The frame around every save and load: one at a time, on all ranks, within the plugin's layouts."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io import arguments
from booster.checkpoint_io.arguments import Async
from booster.checkpoint_io.background import BACKGROUND
from booster.checkpoint_io.contents import Reader
from booster.checkpoint_io.draft import Draft
from booster.checkpoint_io.errors import CheckpointError, CheckpointTimeoutError
from booster.checkpoint_io.layout import Layouts, ModelLayout, OptimizerLayout
from booster.checkpoint_io.load import Load, Restore
from booster.checkpoint_io.pickles import trusting
from booster.checkpoint_io.pooling import pool_disks
from booster.checkpoint_io.save import Save
from booster.checkpoint_io.storage.resolving import PathLike, StorageOptions, resolve
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.team import Team, current_link


class Call(ExitStack):
    """One save or load, with the layouts that it has opened."""

    def __init__(self, layouts: Layouts, team: Team) -> None:
        super().__init__()
        self.layouts, self.team = layouts, team
        self.given: Location | None = None
        """The path on this host, while a load reads the pooled disks of all."""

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
        self.storage_options: StorageOptions = None
        """For a URL that comes without any."""

    def locate(self, path: PathLike, options: StorageOptions) -> Location:
        return resolve(path, options, self.storage_options)

    def team(self, purpose: str, label: str | None = None) -> Team:
        BACKGROUND.wait()
        return Team(current_link(), purpose, self.timeout, label=label)

    def save(
        self,
        name: str,
        path: PathLike,
        describe: Callable[[Call, Location, Draft], None],
        use_async: Async,
        options: StorageOptions = None,
    ) -> None:
        overlap = arguments.overlaps(use_async)
        where, rest = _for_messages(path), f", use_async={use_async if overlap else True!r}" * bool(use_async)
        # Each node may keep the checkpoint in a folder of its own. `find_disks` compares the rest of the path.
        purpose = f"{name}({f'.../{where.name}' if isinstance(where, Path) else where}{rest})"
        folder = self._layouts.surroundings().snapshot_folder if use_async else None
        with ExitStack() as on_failure:
            with Call(self._layouts, self.team(purpose, f"{name}({where}{rest})")) as call:
                with _collector_paused():
                    save = Save(
                        call.team,
                        lambda draft: describe(call, self.locate(path, options), draft),
                        folder,
                        overlap=overlap,
                    )
                if not use_async:
                    return save.finish()
                on_failure.callback(save.abandon)
                rest_of_it = save.snapshot()
            BACKGROUND.start(rest_of_it)
            on_failure.pop_all()

    def load(
        self,
        name: str,
        path: PathLike,
        prepare: Callable[[Call, Location], Sequence[Restore]],
        num_threads: int | None = None,
        low_cpu_mem_mode: bool = True,
        *,
        verify_first: bool = False,
        trust_pickle: bool = False,
        options: StorageOptions = None,
    ) -> None:
        def settle() -> tuple[Location, int]:
            where = self.locate(path, options)
            return where, arguments.choose_threads(where, num_threads, low_cpu_mem_mode)

        # Ranks may read copies at different paths, as from each host's hub cache; the contents are compared instead.
        team = self.team(name, f"{name}({_for_messages(path)})")
        with Call(self._layouts, team) as call, trusting(trust_pickle):
            where, threads = team.run(settle)
            try:
                with _collector_paused():
                    load = Load(team, partial(prepare, call, where), verify_first=verify_first)
            except CheckpointTimeoutError:
                raise
            except CheckpointError:
                # Looking at every host's files is slow on a large shared folder, so it waits until there is a reason.
                if (view := pool_disks(team, where)) is None:
                    raise
            else:
                return load.run(threads)
            call.close()
            call.given = where
            call.enter_context(view.serving())
            Load(team, partial(prepare, call, view.path), verify_first=verify_first).run(threads)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Describing makes many small objects, which would set off collections that walk all of the program's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _for_messages(path: PathLike) -> Location | str:
    """Without credentials. A bad path is reported later, on every rank."""
    with suppress(CheckpointError):
        return resolve(path)
    return "..."
