"""The order of Accelerate's prepared loaders, which its own `save_state` loses."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.state import GradientState
from torch.utils.data import RandomSampler


class _Loaded(NamedTuple):
    """What a load has left for the loader's next loop."""

    loader: Any
    order: dict[str, Any]
    global_state: torch.Tensor


class _Replaying(RandomSampler):
    """A random sampler that remembers how its epoch began, and can begin that epoch again."""

    epoch_start: torch.Tensor | None = None
    """The state from which the latest order was drawn."""
    loaded: _Loaded | None = None

    def __iter__(self) -> Iterator[int]:
        loaded, self.loaded, running = self.loaded, None, _running_loader(self)
        is_copy = loaded is not None and running not in (None, loaded.loader)
        if loaded is not None and not loaded.order["within"] and is_copy and not len(running):
            # The script skips all of the epoch that had just ended, which must not use up the next one's order.
            _set_state(self.generator, loaded.order)
            torch.set_rng_state(loaded.global_state)
            return
        replays = loaded is not None and loaded.order["within"]
        generator = self.generator or torch.default_generator
        if loaded is not None and replays:
            _set_state(generator, loaded.order)
            loaded.loader.iteration += is_copy  # The copy counts the epoch for itself alone.
        self.epoch_start = generator.get_state()
        indices = super().__iter__()
        first = list(islice(indices, 1))  # This draws the order.
        if loaded is not None and replays:  # Beginning a loop has drawn from it, which the saved run did earlier.
            torch.set_rng_state(loaded.global_state)
        yield from first
        yield from indices


class _ReplayingSeedable(SeedableRandomSampler, _Replaying):
    pass


def _sampler_of(loader: Any) -> Any:
    """The sampler within the batch samplers that divide batches among the ranks, or skip some."""
    source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while (inner := getattr(source, "batch_sampler", getattr(source, "sampler", None))) is not None:
        source = inner
    return source


def watch(loader: Any) -> None:
    """Let a loader's order be saved. The order itself stays as it is."""
    sampler = _sampler_of(loader)
    if replaying := {RandomSampler: _Replaying, SeedableRandomSampler: _ReplayingSeedable}.get(type(sampler)):
        sampler.__class__ = replaying


def _running_loader(sampler: Any) -> Any:
    """The loader whose loop is drawing from a sampler, or None. It may be a copy that `skip_first_batches` has made."""
    loops = (each for each in GradientState().dataloader_references if each is not None)
    return next((each for each in loops if _sampler_of(each) is sampler), None)


def order_of(loader: Any) -> dict[str, Any]:
    """After an epoch's last batch, this is the order of the next epoch."""
    sampler = _sampler_of(loader)
    if isinstance(sampler, _Replaying) and sampler.loaded is not None:
        return sampler.loaded.order
    running = _running_loader(sampler)
    within = running is not None and not running.end_of_dataloader
    order = {"epoch": loader.iteration if running is None else running.iteration + (not within), "within": within}
    if isinstance(sampler, _Replaying):
        now = None if sampler.generator is None else sampler.generator.get_state()
        state = sampler.epoch_start if within else now
        order["generator"] = None if state is None else state.numpy().tobytes().hex()
    return order


def needs_position(loader: Any) -> bool:
    """A stateful loader that loads a finished epoch would draw an order for it, and so change the next one's."""
    return not isinstance(_sampler_of(loader), _Replaying) or bool(order_of(loader)["within"])


def restore_order(loader: Any, order: dict[str, Any]) -> None:
    """Call it after the global generator is restored."""
    loader.set_epoch(order["epoch"])
    sampler = _sampler_of(loader)
    if isinstance(sampler, _Replaying):
        sampler.loaded = _Loaded(loader, order, torch.get_rng_state())
        _set_state(sampler.generator, order)
    if loader.use_stateful_dataloader and not needs_position(loader):
        loader.load_state_dict({})  # This drops the iterator that `prepare` has made for the first epoch.


def _set_state(generator: torch.Generator | None, order: dict[str, Any]) -> None:
    if generator is not None and order.get("generator"):
        generator.set_state(torch.frombuffer(bytearray.fromhex(order["generator"]), dtype=torch.uint8))
