"""Data resumes exactly however the loop is written, or the loader says that it cannot."""

import json
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from booster.checkpoint_io.formats.json_codec import decode, encode
from tests.plugins.test_data import loaders

pytestmark = pytest.mark.filterwarnings("error:.*(another order|part of an epoch)")


class Shuffled(IterableDataset):
    def __init__(self):
        self.shuffler = random.Random(1)

    def __iter__(self):
        return iter(self.shuffler.sample(range(12), 12))


def restored(loader, saved):
    loader.load_state_dict(decode(json.loads(json.dumps(encode(saved.state_dict(), "state")))))
    return loader


def zipped(loader):
    return [batch.tolist() for _, batch in zip(range(6), loader, strict=False)]


def shortened(loader):
    batches = []
    for _, batch in zip(range(3), loader, strict=False):
        batches += [batch.tolist()]
    return batches


def by_hand(loader):
    by_hand.iterator = iter(loader)
    return [next(by_hand.iterator).tolist() for _ in range(6)]


def broken_off(loader):
    batches = []
    for batch in loader:
        batches.append(batch.tolist())
        if len(batches) == 3:
            break
    return batches


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("epoch", [zipped, shortened, by_hand, broken_off, lambda loader: [b.tolist() for b in loader]])
def test_a_save_between_epochs_resumes_with_the_next(epoch, stream):
    def make():
        return loaders(1, Shuffled(), 2)[0] if stream else loaders(1, range(12), 2, shuffle=True)[0]

    straight, loader = make(), make()
    expected, seen = [epoch(straight) for _ in range(4)], []
    for number in range(4):
        seen.append(epoch(loader))
        if number or epoch not in (broken_off, shortened):  # The first such loop looks like an interruption.
            loader = restored(make(), loader)
    assert seen == expected


def test_a_loop_that_was_interrupted_goes_on():
    straight, loader, later = (loaders(1, range(12), 2, shuffle=True)[0] for _ in range(3))
    assert broken_off(loader) + zipped(restored(later, loader)) == zipped(straight)


def test_a_first_epoch_that_zip_has_cut_short_warns_unless_the_script_names_the_next():
    straight, loader, later = (loaders(1, range(12), 2, shuffle=True)[0] for _ in range(3))
    shortened(straight), shortened(loader)
    with pytest.warns(UserWarning, match=r"only part of an epoch.*set_epoch"):
        assert len(list(restored(later, loader))) == 3
    restored(later, loader).set_epoch(1)
    assert shortened(later) == shortened(straight)


class OwnRandom:
    def __init__(self, kind):
        self.source = {"python": random.Random(), "numpy": np.random.default_rng(), "torch": torch.Generator()}[kind]

    def __len__(self):
        return 12

    def __iter__(self):
        if isinstance(self.source, torch.Generator):
            return iter(torch.randperm(12, generator=self.source).tolist())
        self.source.shuffle(order := list(range(12)))
        return iter(order)


class Counter:
    """Each epoch begins one sample later."""

    calls = 0

    def __len__(self):
        return 12

    def __iter__(self):
        self.calls += 1
        return iter(np.roll(np.arange(12), self.calls).tolist())


class SavedCounter(Counter):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize("kind", ["python", "numpy", "torch", "state_dict"])
def test_a_sampler_with_state_of_its_own(kind, taken):
    def make():
        return loaders(1, range(12), 2, sampler=SavedCounter() if kind == "state_dict" else OwnRandom(kind))[0]

    loader = make()
    list(loader), list(loader)
    batches = iter(loader)
    list(islice(batches, taken))
    later = restored(make(), restored(make(), loader))
    assert torch.cat([*later, *later]).equal(torch.cat([*batches, *loader]))


def test_a_sampler_whose_state_is_hidden_warns():
    loader, later = (loaders(1, range(12), 2, sampler=Counter())[0] for _ in range(2))
    list(loader)
    batches = iter(loader)
    list(islice(batches, 2))
    with pytest.warns(UserWarning, match="Counter gives another order"):
        list(restored(later, loader))


def test_a_stream_with_a_generator_of_its_own_resumes_in_a_later_epoch():
    loader, later = (loaders(1, Shuffled(), 2)[0] for _ in range(2))
    list(loader)
    batches = iter(loader)
    list(islice(batches, 2))
    assert torch.cat([*restored(later, loader), *later]).equal(torch.cat([*batches, *loader]))


@pytest.mark.parametrize("stream", [False, True])
def test_skipping_batches(stream):
    def make():
        return loaders(2, Shuffled(), 1)[1] if stream else loaders(2, range(12), 1, shuffle=True)[1]

    straight, loader, seen = make(), make(), []
    expected = [int(batch) for _ in range(3) for batch in straight]
    for batch in loader:
        seen.append(int(batch))
        if len(seen) == 1:
            loader.skip(2)
    loader.skip(8)
    loader = restored(make(), loader)
    seen += [int(batch) for _ in range(2) for batch in loader]
    assert seen == expected[:1] + expected[3:6] + expected[14:]
    with pytest.raises(ValueError, match="0 or more"):
        loader.skip(-1)


def test_a_shuffled_stream_of_the_datasets_library_loses_nothing():
    import datasets

    def make():
        rows = datasets.Dataset.from_dict({"number": list(range(60))}).to_iterable_dataset(4)
        return loaders(1, rows.shuffle(seed=1, buffer_size=20), 2)[0]

    loader = make()
    batches = iter(loader)
    list(islice(batches, 5))
    assert [each["number"].tolist() for each in restored(make(), loader)] == [b["number"].tolist() for b in batches]
