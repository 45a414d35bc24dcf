"""Loaders of datasets that are indexed."""

import warnings
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    get_worker_info,
)

from booster.checkpoint_io.core.rng import derive_seed, fork_host_rng, seed_host
from booster.checkpoint_io.formats.json_codec import encode
from booster.plugins.data.history import BatchInfo
from booster.plugins.data.loader import DataShard, Loader, worker_options
from booster.plugins.data.own_state import generator_states, sampler_state, set_generator_states, set_sampler_state
from booster.plugins.data.read_ahead import Item, ReadAhead
from booster.plugins.data.sharding import shard_indices

_COMPARED = 1000
"""Two orders are taken as equal if they begin with this many equal items."""


def _seed_worker(seed: int, indices: Any) -> Any:
    if get_worker_info() is not None:
        seed_host(seed)
    return indices


class _Seeded:
    """A batch's indices on their way to a worker, whose generators are seeded as it unpickles them.

    Random augmentation then depends on the batch, not on what that worker did before, and so survives a resume.
    """

    def __init__(self, seed: int, indices: Any) -> None:
        self._arguments = (seed, indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


class _Feed:
    """The inner loader's sampler, refilled for each epoch."""

    def __init__(self) -> None:
        self.requests: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.requests


class _SamplerFace:
    """What `loader.sampler` is, for scripts that call `set_epoch` or their own sampler's methods on it."""

    def __init__(self, loader: "IndexedLoader", sampler: Any) -> None:
        vars(self).update(_loader=loader, _sampler=sampler)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` asks for this, so a script's check of the sampler's class holds."""
        return self._sampler.__class__

    def __reduce__(self) -> tuple[Any, ...]:
        return _SamplerFace, (None, None), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._sampler, name, value)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        for indices, _ in self._loader._steps(self._loader._order(self._loader.epoch), 0):
            yield from indices if self._loader._collated else [indices]

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sampler"), name)


class IndexedLoader(Loader):
    """The position counts the samples that all ranks together have consumed, so it holds for any number of them."""

    def __init__(self, plain: DataLoader[Any], share: DataShard) -> None:
        batches: Any = plain.batch_sampler
        self._collated = batches is not None
        # A batch sampler of the user's own decides the batches: then those are dealt out, rather than samples.
        self._whole_batches = self._collated and type(batches) is not BatchSampler
        source: Any = batches if self._whole_batches else batches.sampler if self._collated else plain.sampler
        if not isinstance(source, Sized):
            raise TypeError(
                f"The sampler {type(source).__name__} has no length, so its epochs cannot be divided. Give it one."
            )
        self._source: Any = source
        self._samplers: list[Any] = [source, *([source.sampler] if hasattr(source, "sampler") else [])]
        if type(source) is DistributedSampler:
            share = share._replace(seed=source.seed)
        elif any(hasattr(sampler, "num_replicas") or hasattr(sampler, "rank") for sampler in self._samplers):
            share = share._replace(split=False)
        super().__init__(plain, share)
        per_sample = self._collated and not self._whole_batches
        self._batch_size: int = batches.batch_size if per_sample else 1
        self._drop_last = bool(
            batches.drop_last if per_sample else getattr(batches, "drop_last", False) and share.split
        )
        self._rank, self._ranks = (share.rank, share.size) if share.split else (0, 1)
        self.epoch = self._epoch_told = int(getattr(source, "epoch", 0))
        self._plain = plain
        self._drawn: dict[str, Any] | None = None
        """The last order from a sampler of the user's own: its epoch, a digest, and the samplers' state before it."""
        self._drawn_order: list[Any] = []
        self._saved_draw: dict[str, Any] | None = None
        """That of a checkpoint, until the next order is needed."""
        self._idle: list[tuple[_Feed, DataLoader[Any]]] = []
        vars(self)["sampler"] = _SamplerFace(self, source)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._epoch_told = self.epoch
        self._tell_samplers(self.epoch)

    def _tell_samplers(self, epoch: int) -> None:
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        told = getattr(self._source, "epoch", self._epoch_told)  # the script may have told its own sampler instead
        if told != self._epoch_told and hasattr(self._source, "set_epoch"):
            self.set_epoch(told)
        return super().__iter__()

    def __len__(self) -> int:
        return self._count_steps(self._count())

    def _count_steps(self, count: int) -> int:
        full = self._batch_size * self._ranks
        return count // full if self._drop_last else -(-count // full)

    def fingerprint(self) -> object:
        if not self.share.split:
            return len(self)
        standard = type(self._source) in (SequentialSampler, RandomSampler, DistributedSampler)
        return self._count(), self.share.seed, None if standard else repr(self._order(self.epoch)[:_COMPARED])

    def _count(self) -> int:
        if type(self._source) is not DistributedSampler:
            return len(self._source)
        count = len(self._source.dataset)  # type: ignore[arg-type]
        return count - count % self._ranks if self._source.drop_last else count

    def _order(self, epoch: int) -> Any:
        self._restore_sampler()
        source, seed = self._source, self.share.seed
        shuffled = type(source) is RandomSampler and not source.replacement and len(source) == len(source.data_source)
        if type(source) is SequentialSampler or (type(source) is DistributedSampler and not source.shuffle):
            return range(self._count())
        if shuffled or type(source) is DistributedSampler:
            size = len(source) if shuffled else len(source.dataset)
            generator = torch.Generator().manual_seed((seed + epoch) % 2**64)  # the order of DistributedSampler
            return torch.randperm(size, generator=generator, device="cpu")[: self._count()]
        if self._drawn is not None and self._drawn["epoch"] == epoch and any(self._drawn["before"]):
            return self._drawn_order  # Drawing again would advance the sampler's own state.
        return self._draw(epoch)

    def _draw(self, epoch: int) -> list[Any]:
        """An epoch's order from a sampler of the user's own."""
        seed = derive_seed(self.share.seed, epoch)
        # The loader's state is rank 0's, so it cannot hold that of samplers which divide the data themselves.
        before = [sampler_state(sampler) for sampler in self._samplers if self.share.split]
        with fork_host_rng():
            seed_host(seed)
            for sampler in self._samplers:
                if isinstance(getattr(sampler, "generator", None), torch.Generator):
                    sampler.generator.manual_seed(seed)
            order = list(self._source)
        self._drawn = {"epoch": epoch, "before": before, "digest": derive_seed(repr(order[:_COMPARED]))}
        self._drawn_order = order if any(before) else []
        return order

    def state_dict(self) -> dict[str, Any]:
        drawn = self._saved_draw or self._drawn
        own = {"sampler": drawn, "generators": generator_states(self._inner_dataset())}
        return super().state_dict() | {key: value for key, value in own.items() if value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._saved_draw = state.get("sampler")
        if generators := state.get("generators"):
            self._restore_dataset(generators, within_epoch=state["position"] is not None)

    def _inner_dataset(self) -> Any:
        dataset = self.dataset
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        return dataset

    def _restore_dataset(self, generators: dict[str, Any], *, within_epoch: bool) -> None:
        """Each rank and each worker advances its own copy of the dataset's generators, and only rank 0's is saved."""
        dataset = self._inner_dataset()
        if self.share.size == 1:
            set_generator_states(dataset, generators)
        differs = not self.share.rank and encode(generator_states(dataset), "") != encode(generators, "")
        if differs or (self.num_workers and (within_epoch or self._plain.persistent_workers)):
            warnings.warn(
                f"What the {type(dataset).__name__} draws from its own generator '{min(generators)}' will differ from "
                "the saved run. Draw from the global generators of torch, NumPy or random, which resume exactly.",
                stacklevel=1,
            )

    def _restore_sampler(self) -> None:
        """Draw the saved run's last order again. That leaves the sampler as it was, or shows that nothing can."""
        saved, self._saved_draw = self._saved_draw, None
        if saved is None or (not any(saved["before"]) and (self.share.rank or saved["epoch"] != self.epoch)):
            return
        self._tell_samplers(saved["epoch"])
        for sampler, before in zip(self._samplers, saved["before"], strict=False):
            set_sampler_state(sampler, before)
        if len(self._draw(saved["epoch"])) < len(self._source):  # Its state was a position, which is the loader's job.
            self._draw(saved["epoch"])
        self._tell_samplers(self.epoch)
        if self._drawn is not None and self._drawn["digest"] != saved["digest"]:
            warnings.warn(
                f"The {type(self._source).__name__} gives another order than in the saved run, so some samples may "
                "repeat and others be missed. Draw from the global generators, or give it state_dict() and "
                "load_state_dict().",
                stacklevel=1,
            )

    def _skip_without_reading(self) -> None:
        if self._to_skip and self.share.split:
            for _, position in islice(self._steps(self._order(self.epoch), self._start or 0), self._to_skip):
                self._start, self._to_skip = position, self._to_skip - 1

    def _steps(self, order: Any, start: int) -> Iterator[tuple[Any, int]]:
        for places, position in shard_indices(
            len(order), start, self._batch_size, self._rank, self._ranks, self._drop_last
        ):
            chosen = order[places.start : places.stop : places.step]
            indices = chosen.tolist() if isinstance(chosen, torch.Tensor) else list(chosen)
            yield (indices if self._collated and not self._whole_batches else indices[0]), position

    def _batches(self, epoch: int, start: int | None) -> ReadAhead:
        order = self._order(epoch)
        start = min(start or 0, len(order))  # With split=False, it is rank 0's, whose last batch may be larger.
        return ReadAhead(self._load(order, epoch, start), self._count_steps(len(order) - start))

    def _load(self, order: Any, epoch: int, start: int) -> Iterator[Item]:
        rank, _, seed, _ = self.share
        feed, inner = self._idle.pop() if self._idle else self._make_inner()
        feed.requests = (
            _Seeded(derive_seed(seed, epoch, position, rank), indices) if inner.num_workers else indices
            for indices, position in self._steps(order, start)
        )
        inner.generator.manual_seed(derive_seed(seed, epoch, rank))
        consumed = start
        try:
            for batch, (indices, position) in zip(inner, self._steps(order, consumed), strict=True):
                samples = len(indices) if self._collated and isinstance(indices, Sized) else 1
                yield batch, BatchInfo(samples, is_padding=consumed + self._rank >= position), position
                consumed = position
        finally:
            self._idle.append((feed, inner))  # with its persistent workers

    def _deals_single_samples(self) -> bool:
        return self.share.split and not self._whole_batches

    def _make_inner(self) -> tuple[_Feed, DataLoader[Any]]:
        feed, plain = _Feed(), self._plain
        sampling: dict[str, Any] = {"batch_sampler": feed} if self._collated else {"sampler": feed, "batch_size": None}
        inner = DataLoader(
            plain.dataset,
            collate_fn=self.collate_fn,
            persistent_workers=plain.persistent_workers,
            generator=torch.Generator(),  # else starting an epoch would draw from the training's stream
            **sampling,
            **worker_options(plain),
        )
        return feed, inner

    def _outline(self) -> dict[str, Any]:
        ordered = type(self._source) is SequentialSampler or not getattr(self._source, "shuffle", True)
        unit = "batches" if self._whole_batches else "samples"
        ranks = None if self.share.split else self.share.size  # a sampler's own division holds for one world size
        return {"ranks": ranks, **({unit: self._count()} if self.share.split else {}), "shuffle": not ordered}
