"""What all of Booster's loaders share: epochs, and a position that counts only what training has received."""

import sys
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from numbers import Integral
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, get_worker_info

from booster.checkpoint_io.core import heartbeat
from booster.checkpoint_io.layouts.stateful import ValidatedStateful
from booster.plugins.data import epoch_end, loop_style
from booster.plugins.data.history import LatestLoop, LoopHistory
from booster.plugins.data.pace import Pace
from booster.plugins.data.read_ahead import ReadAhead
from booster.plugins.data.workers import start_worker
from booster.plugins.devices import move_to

_UNCLEAR = (
    "The checkpoint was saved after a loop that took only part of an epoch, and this loop goes on with the rest of it. "
    "If each loop is meant to be a new epoch, call loader.set_epoch(n) before it."
)


class DataShard(NamedTuple):
    rank: int
    size: int
    seed: int
    split: bool = True
    """False if the dataset or sampler already yields only this rank's samples."""


def worker_options(plain: DataLoader[Any]) -> dict[str, Any]:
    """The settings of a loader that do not affect which samples come when."""
    names = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
    return {name: getattr(plain, name) for name in names} | {
        "worker_init_fn": partial(start_worker, plain.worker_init_fn)
    }


def _script_frame() -> FrameType | None:
    """The frame that is driving a loader."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    return frame


class Loader(DataLoader[Any], ValidatedStateful):
    """Each `for` loop over it is one epoch, and a finished epoch leads to the next by itself.

    After a load, the next loop goes on at the first unseen sample. A loop that was left early counts as an epoch,
    unless it only peeked, which changes nothing for the next. A peek takes one batch, and no optimizer step follows it.
    """

    _is_exiting = staticmethod(sys.is_finalizing)
    """A loop that the script still holds is closed as Python exits, when this module's names may be gone."""

    def __init__(self, plain: DataLoader[Any], share: DataShard) -> None:
        # DataLoader.__init__ is not called: the work is done by inner loaders, and the base class is for type checks.
        vars(self).update({name: value for name, value in vars(plain).items() if not name.startswith("_")})
        self.share = share
        self.device = torch.device("cpu")
        """Where batches are moved to."""
        self.epoch = 0
        self._position: Any = None
        self._start: Any = None
        """Where the next loop begins, if it is in this epoch."""
        self._limit: int | None = None
        """How many batches all ranks have from `_start` on, if the checkpoint says so."""
        self._taken = 0
        self._steps_before = 0
        """The optimizers' count of steps when the last batch was taken."""
        self._was_look = False
        """Whether the latest loop was left after its first batch and before any step, as by `next(iter(loader))`."""
        self._loads = 0
        self._to_skip = 0
        self._next_epoch: str | None = None
        """When the script's next loop belongs to the next epoch: "always", or "at the end" of this one's batches.

        "unclear" is like the latter, but warns if batches are left.
        """
        self._resumed_next_epoch: str | None = None
        """The same for the run that was loaded, until this one's first loop."""
        self._left_after: int | None = None
        """After how many of its epoch's batches the loop before was left."""
        self._taken_before = 0
        """How many of the epoch's batches came before `_start`."""
        kind = f"{type(plain.dataset).__name__}/{plain.batch_size}"
        self._own_data = None if share.split else epoch_end.OwnData(kind, plain.num_workers > 0)
        self._loop: epoch_end.Loop | None = None
        """The loop that `_position` is from, if it is over this rank's own data."""
        self._history: LoopHistory | None = None
        """The batches of this loader's latest loop."""
        self._latest_loop = LatestLoop()
        self._pace = Pace()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's order. Naming the epoch that was just loaded keeps the loaded position."""
        if epoch != self.epoch:
            self.epoch, self._position, self._start = int(epoch), None, None
        elif self._epoch_is_used():
            self._position = self._start = None
        elif self._was_look:
            self._position, self._loop = self._start, None
        self._taken, self._was_look = 0, False
        self._next_epoch = self._resumed_next_epoch = None

    def skip(self, batches: int) -> None:
        """Pass over the next batches, as after going back to the step before a loss spike. All ranks must call it."""
        if not isinstance(batches, Integral) or batches < 0:
            raise ValueError(f"skip() takes a number of batches, 0 or more, not {batches!r}.")
        self.load_state_dict({**self.state_dict(), "skip": self._to_skip + int(batches)})

    def _epoch_is_used(self) -> bool:
        return self._taken > 1 or (self._taken == 1 and self._latest_loop.steps > self._steps_before)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        next_epoch = self._resumed_next_epoch
        self.set_epoch(self.epoch + (self._epoch_is_used() or next_epoch == "always"))
        self._taken_before *= self._start is not None
        self._skip_without_reading()
        epoch, loads, self._position, taken = self.epoch, self._loads, self._start, 0
        self._loop, pace = None, Pace()
        resumed = self.state_dict() if self._start is not None and next_epoch is None else None
        history = self._history = self._latest_loop.history = LoopHistory(interleaved=self._deals_single_samples())
        batches, loop = self._batches(epoch, self._start), None
        if self._own_data is not None and self.share.size > 1 and dist.is_initialized() and get_worker_info() is None:
            loop = epoch_end.Loop(batches, self._own_data, None if self._start is None else self._limit)
        try:
            for raw, info, position in loop or batches:
                heartbeat.beat()
                if self._to_skip:
                    self._position, self._loop, self._to_skip = position, loop, self._to_skip - 1
                    continue
                batch, taken = self._collate(raw), taken + 1
                if taken == 1 and next_epoch == "unclear":
                    warnings.warn(_UNCLEAR, stacklevel=2)
                self._next_epoch = "at the end" if loop_style.is_calling_next(_script_frame()) else None
                self.epoch, self._position, self._taken, self._loop = epoch, position, taken, loop
                self._steps_before, self._was_look = self._latest_loop.steps, False
                history.add(info)
                pace.add_batch(self._latest_loop.steps)
                self._pace = pace
                self._history = self._latest_loop.history = history
                yield move_to(batch, self.device)
                if self._loads != loads:  # a checkpoint was loaded in the middle of this loop
                    break
        except GeneratorExit:
            if self._history is history and self._loads == loads and not self._is_exiting():
                self._note_loop_left()
            raise
        finally:
            history.ended = True
            if self._history is history:
                self._was_look = self._taken == 1 and not self._epoch_is_used()
            if loop is not None:
                loop.close()
        if self._loads != loads:
            yield from self
        else:
            self.set_epoch(epoch + 1)
            self._left_after = None if taken else self._left_after
            if next_epoch in ("at the end", "unclear") and not taken:
                yield from self
            elif resumed is not None and not taken and loop_style.is_calling_next(_script_frame()):
                yield from self._peek_into_next_epoch(resumed)

    def _peek_into_next_epoch(self, resumed: dict[str, Any]) -> Iterator[Any]:
        """`next(iter(loader))` must give a batch even if the loaded epoch has none left, and must change nothing."""
        try:
            yield from self
        except GeneratorExit:
            if self._was_look:
                self.load_state_dict(resumed)
            raise

    def _note_loop_left(self) -> None:
        """A loop that is left early counts as interrupted, unless the epoch before was left at the same batch."""
        count = self._taken_before + self._taken
        if self._epoch_is_used():
            if count == self._left_after:
                self._next_epoch = "always"
            else:
                self._next_epoch = "unclear" if loop_style.is_advancing_a_for_loop(_script_frame()) else "at the end"
            self._left_after = count

    def _skip_without_reading(self) -> None:
        """Move `_start` past batches that are to be skipped, where that can be done without loading them."""

    @abstractmethod
    def _batches(self, epoch: int, start: Any) -> ReadAhead:
        """An epoch's batches from a position on (None is the beginning), each with the position after it."""

    def _collate(self, batch: Any) -> Any:
        """Finish what `_batches` gave, at the moment when the script asks for it."""
        return batch

    def _deals_single_samples(self) -> bool:
        """Whether consecutive samples go to different ranks."""
        return self.share.split

    def fingerprint(self) -> object:
        """Equal on all ranks, if they can divide or step through this loader together."""
        return None

    @abstractmethod
    def _outline(self) -> dict[str, Any]:
        """What must be the same for a saved position to mean the same samples."""

    def _warn_of_held_batches(self) -> None:
        history = self._history
        if history is None or history is not self._latest_loop.history:
            return
        if problem := self._pace.problem(self._latest_loop.steps, loop_ended=history.ended):
            self._pace = Pace()
            warnings.warn(
                f"The script seems to hold batches back: {problem}. A loader's position counts the batches that it has "
                "handed out, so a resumed run may miss or reorder some. Take each batch when it is trained on, and "
                "prefetch with num_workers.",
                stacklevel=1,
            )

    def state_dict(self) -> dict[str, Any]:
        self._warn_of_held_batches()
        epoch, position, loop = self.epoch, self._position, self._loop
        if self._was_look:  # Nothing can go on with that loop, so this is where the next one begins.
            epoch, position, loop = (epoch + 1, None, None) if self._epoch_is_used() else (epoch, self._start, None)
        state = {"epoch": epoch, "seed": self.share.seed, "position": position, "outline": self._outline()}
        if position is not None:
            state["taken"] = self._taken_before + self._taken * (not self._was_look)
            state["next_epoch"] = None if self._was_look else self._next_epoch or self._resumed_next_epoch
        state |= {"left_after": self._left_after, "skip": self._to_skip}
        remaining = self._limit if loop is None else loop.remaining()
        return state if remaining is None or position is None else {**state, "remaining": remaining}

    def check_state(self, state: Any) -> str | None:
        if not isinstance(state, dict) or not {"epoch", "seed", "position", "outline"} <= state.keys():
            return "it is not the state of a loader"
        if state["position"] is not None and state.get("next_epoch") != "always":
            for key, value in self._outline().items():
                if (saved := state["outline"].get(key)) != value:
                    return f"it is in the middle of an epoch with {key}={saved}, and here that is {value}"
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if problem := self.check_state(state):
            raise ValueError(f"The state does not fit this loader: {problem}.")
        self.set_epoch(state["epoch"])
        self.share = self.share._replace(seed=state["seed"])
        self._position = self._start = state["position"]
        self._limit, self._loop = state.get("remaining"), None
        self._resumed_next_epoch, self._left_after = state.get("next_epoch"), state.get("left_after")
        self._taken_before, self._to_skip = state.get("taken", 0), state.get("skip", 0)
        self._loads, self._pace = self._loads + 1, Pace()
