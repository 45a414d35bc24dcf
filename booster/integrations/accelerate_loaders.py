"""The order of Accelerate's prepared loaders, which its own `save_state` loses."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.state import GradientState
from torch.utils.data import RandomSampler


class _Replaying(RandomSampler):
    """A random sampler that remembers how its epoch began, and can begin that epoch again."""

    epoch_start: torch.Tensor | None = None
    """The state from which the latest order was drawn."""
    replay: tuple[torch.Tensor, torch.Tensor] | None = None
    """After a load in the middle of an epoch: that epoch's start, and the loaded state of the global generator."""

    def __iter__(self) -> Iterator[int]:
        generator, replay, self.replay = self.generator or torch.default_generator, self.replay, None
        if replay is not None:
            generator.set_state(replay[0])
        self.epoch_start = generator.get_state()
        indices = super().__iter__()
        first = list(islice(indices, 1))  # This draws the order.
        if replay is not None:  # Beginning a loop has drawn from it, which the saved run did earlier.
            torch.set_rng_state(replay[1])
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


def order_of(loader: Any) -> dict[str, Any]:
    """After an epoch's last batch, this is the order of the next epoch."""
    sampler = _sampler_of(loader)
    # The loop may be over the copy that `skip_first_batches` makes.
    loops = (each for each in GradientState().dataloader_references if each is not None)
    running = next((each for each in loops if _sampler_of(each) is sampler), None)
    within = running is not None and not running.end_of_dataloader
    order = {"epoch": loader.iteration if running is None else running.iteration + (not within), "within": within}
    if isinstance(sampler, _Replaying):
        now = None if sampler.generator is None else sampler.generator.get_state()
        state = sampler.epoch_start if within else now
        if sampler.replay is not None:
            state, order["within"] = sampler.replay[0], True
        order["generator"] = None if state is None else state.numpy().tobytes().hex()
    return order


def needs_position(loader: Any) -> bool:
    """A stateful loader that loads a finished epoch would draw an order for it, and so change the next one's."""
    return not isinstance(_sampler_of(loader), _Replaying) or bool(order_of(loader)["within"])


def restore_order(loader: Any, order: dict[str, Any]) -> None:
    """Call it after the global generator is restored."""
    loader.set_epoch(order["epoch"])
    sampler = _sampler_of(loader)
    if isinstance(sampler, _Replaying) and order.get("generator"):
        state = torch.frombuffer(bytearray.fromhex(order["generator"]), dtype=torch.uint8)
        sampler.replay = (state, torch.get_rng_state()) if order["within"] else None
        if sampler.generator is not None:
            sampler.generator.set_state(state)
    if loader.use_stateful_dataloader and not needs_position(loader):
        loader.load_state_dict({})  # This drops the iterator that `prepare` has made for the first epoch.
