"""Loaders of iterable datasets, resumed through torchdata's StatefulDataLoader.

Unless the dataset divides itself, every rank reads the whole stream and keeps its share. The stream's state is then the
same on all ranks, and resumes on any number of them.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from booster.checkpoint_io.core import rng
from booster.plugins.data.history import BatchInfo
from booster.plugins.data.loader import DataShard, Loader, worker_options
from booster.plugins.data.own_state import counters, generator_states, set_generator_states
from booster.plugins.data.read_ahead import Item, ReadAhead

_Step = tuple[list[Any], BatchInfo]
_MAX_REREAD_SAMPLES = 100_000


class _Steps(Iterator[_Step]):
    """This rank's samples for each step. The dataset draws from generators of its own, which agree on all ranks."""

    def __init__(self, stream: "_Stream") -> None:
        self._stream, self._dataset = stream, stream.dataset
        info = get_worker_info()
        self._worker = None if info is None else info.id
        share = stream.share
        self._seed = rng.derive_seed(share.seed, stream.epoch, self._worker, None if share.split else share.rank)
        self._generators = generator_states(self._dataset)
        """The dataset's own, as they were when the epoch began."""
        self._restart()

    def _restart(self) -> None:
        self._taken = 0
        with rng.fork_host_rng():
            rng.seed_host(self._seed)
            self._samples = iter(self._dataset)
            self._rng = rng.host_state()

    def _drawing(self, action: Callable[[], Any]) -> Any:
        with rng.fork_host_rng():
            rng.set_host_state(self._rng)
            result = action()
            self._rng = rng.host_state()
        return result

    def __next__(self) -> _Step:
        share, full = self._stream.share, self._stream.batch_size
        rank, ranks = (share.rank, share.size) if share.split else (0, 1)
        samples: list[Any] = self._drawing(lambda: list(islice(self._samples, full * ranks)))
        self._taken += len(samples)
        if not samples or (self._stream.drop_last and len(samples) < full * ranks):
            raise StopIteration
        if self._worker is not None:
            rng.seed_host(rng.derive_seed(self._seed, self._taken, share.rank))  # for the collate function
        own = samples[rank::ranks] or [samples[rank % len(samples)]]
        return own, BatchInfo(len(own), is_padding=rank >= len(samples))

    def state_dict(self) -> dict[str, Any]:
        holders = {"dataset": self._dataset, "iterator": self._samples}
        own = {name: copy.deepcopy(each.state_dict()) for name, each in holders.items() if hasattr(each, "state_dict")}
        # In lists, since torchdata flattens nested dicts and loses the empty ones.
        return {
            "taken": self._taken,
            "own": [own],
            "rng": [self._rng if own else None],
            "generators": [self._generators],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = state["own"][0]
        if own and _forgets_buffered_samples(self._dataset):
            if state["taken"] <= _MAX_REREAD_SAMPLES:
                own = {}
            else:
                warnings.warn(
                    "This shuffled stream does not save its buffer, so the samples that were in it are left out of "
                    f"this epoch. Only the first {_MAX_REREAD_SAMPLES} samples of an epoch are read again instead.",
                    stacklevel=1,
                )
        if generators := state.get("generators", [{}])[0]:
            self._generators = generators
            if not own:
                set_generator_states(self._dataset, generators)
                self._restart()
        if "dataset" in own:
            self._dataset.load_state_dict(own["dataset"])
            self._restart()
        if "iterator" in own:
            self._samples.load_state_dict(own["iterator"])
        if own:
            self._rng = state["rng"][0]
        else:  # it keeps no state, so it is read again up to the position
            self._drawing(lambda: sum(1 for _ in islice(self._samples, state["taken"])))
        self._taken = state["taken"]


def _forgets_buffered_samples(dataset: Any) -> bool:
    """The `state_dict` of a stream from the library `datasets` leaves out what its `shuffle` has read ahead."""
    stages = [getattr(dataset, "_ex_iterable", None)]
    while stages and not hasattr(stages[-1], "buffer_size"):
        stage = stages.pop()
        stages += [] if stage is None else [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return bool(stages)


class _Stream(IterableDataset[_Step]):
    def __init__(self, dataset: Any, share: DataShard, epoch: int, batch_size: int, drop_last: bool) -> None:
        self.dataset, self.share, self.epoch = dataset, share, epoch
        self.batch_size, self.drop_last = batch_size, drop_last

    def __iter__(self) -> _Steps:
        return _Steps(self)


def _collate(collate_fn: Callable[[Any], Any], batched: bool, step: _Step) -> tuple[Any, BatchInfo]:
    samples, info = step
    return collate_fn(samples if batched else samples[0]), info


def _unchanged(step: _Step) -> _Step:
    return step


def _unwrap_in_worker(initialise: Callable[[int], None], number: int) -> None:
    """Show the user's own dataset to code that asks `get_worker_info()`."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    initialise(number)


class StreamLoader(Loader):
    def __init__(self, plain: DataLoader[Any], share: DataShard) -> None:
        if getattr(plain.dataset, "_distributed", None) is not None:  # from datasets' split_dataset_by_node
            share = share._replace(split=False)
        if plain.persistent_workers:
            warnings.warn("persistent_workers has no effect for an iterable dataset.", stacklevel=4)
        super().__init__(plain, share)
        self._options = worker_options(plain)
        self._options["worker_init_fn"] = partial(_unwrap_in_worker, self._options["worker_init_fn"])
        # Such a stream may be read ahead, but a collate function must draw its random numbers in the loop's own time.
        self._collates_late = not share.split and not plain.num_workers
        self._options["pin_memory"] &= not self._collates_late
        self._first_counters = self._epoch_counters = counters(self.dataset)
        """The dataset's counters when the loader was made, and when the epoch began."""
        self._loaded_counters: dict[str, int] = {}

    @property
    def per_rank(self) -> bool:
        return not self.share.split

    def __len__(self) -> int:
        count = len(self.dataset)  # type: ignore[arg-type]
        full = (self.batch_size or 1) * (self.share.size if self.share.split else 1)
        return count // full if self.drop_last else -(-count // full)

    def _batches(self, epoch: int, start: Any) -> ReadAhead:
        return ReadAhead(self._load(epoch, start))

    def _collate(self, batch: Any) -> Any:
        if not self._collates_late:
            return batch
        collate = self.collate_fn
        samples: Any = [batch if self.batch_size else batch[0]]
        pinning = DataLoader(samples, None, collate_fn=collate, pin_memory=self.pin_memory, generator=torch.Generator())
        return next(iter(pinning))

    def _load(self, epoch: int, start: Any) -> Iterator[Item]:
        from torchdata.stateful_dataloader import StatefulDataLoader

        if self._loaded_counters and start is not None:  # A peek may have advanced them since the load.
            vars(self.dataset).update(self._loaded_counters)
        self._epoch_counters = counters(self.dataset)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        inner = StatefulDataLoader(
            _Stream(self.dataset, self.share, epoch, self.batch_size or 1, self.drop_last),
            batch_size=None,
            collate_fn=_unchanged if self._collates_late else partial(_collate, self.collate_fn, bool(self.batch_size)),
            generator=torch.Generator().manual_seed(rng.derive_seed(self.share.seed, epoch)),
            **self._options,
        )
        if start is not None:
            inner.load_state_dict(copy.deepcopy(start))
        for batch, info in inner:
            yield batch, info, inner.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Between epochs there is no position, but the dataset's own generators and counters have moved on."""
        state, now = super().state_dict() | {"generators": generator_states(self.dataset)}, counters(self.dataset)
        if state["position"] is None or not hasattr(self.dataset, "state_dict"):
            # Within an epoch, the dataset is read again from that epoch's beginning.
            values = now if state["position"] is None else self._epoch_counters
            changed = (name for name, first in self._first_counters.items() if now.get(name) != first)
            state["counters"] = {name: values[name] for name in {*changed, *self._loaded_counters} & values.keys()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        set_generator_states(self.dataset, state.get("generators", {}))
        self._loaded_counters = state.get("counters", {})
        if self._loaded_counters:
            vars(self.dataset).update(self._loaded_counters)
        self._epoch_counters = counters(self.dataset)

    def _outline(self) -> dict[str, Any]:
        return {"iterable": True, "num_workers": self.num_workers}
