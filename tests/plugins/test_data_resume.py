"""Data resumes exactly however the loop is written, or the loader says that it cannot."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, pairwise

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset

from booster.checkpoint_io.formats.json_codec import decode, encode
from tests.plugins.test_data import loaders

pytestmark = pytest.mark.filterwarnings("error:.*(another order|part of an epoch|hold batches|own generator)")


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


@pytest.mark.parametrize("stream", [False, True])
def test_a_peek_after_an_epochs_last_batch_gives_one_and_changes_nothing(stream):
    saved, peeked, plain = (loaders(1, Shuffled() if stream else range(12), 2)[0] for _ in range(3))
    for number, _ in enumerate(saved):
        if number == 5:
            restored(peeked, saved), restored(plain, saved)
    assert len(next(iter(peeked))) == 2
    loops = [[[batch.tolist() for batch in loader] for _ in range(3)] for loader in (peeked, plain)]
    assert loops[0] == loops[1] and loops[0][0] == []


def from_a_thread(loader):
    with ThreadPoolExecutor(1) as pool:
        batches = iter(loader)
        while True:
            yield pool.submit(next, batches).result()


def train_and_save(loader, batches, steps, batches_per_step=1, steps_per_batch=1):
    for number, _ in enumerate(islice(batches, steps * batches_per_step), 1):
        if number % batches_per_step == 0:
            loader._latest_loop.steps += steps_per_batch
            loader.state_dict()


@pytest.mark.parametrize("wrap", [pairwise, list, cycle, from_a_thread])
def test_a_script_that_holds_batches_back_is_warned(wrap):
    loader = loaders(1, range(12), 2)[0]
    with pytest.warns(UserWarning, match="hold batches back"):
        train_and_save(loader, wrap(loader), 12 if wrap is cycle else 5)


@pytest.mark.parametrize("rhythm", [(1, 1), (4, 1), (1, 3), (5, 2)])
def test_accumulation_and_several_optimizers_are_no_reason_to_warn(rhythm, recwarn):
    loader = loaders(1, range(46), 2)[0]
    train_and_save(loader, (batch for _ in range(9) for batch in loader), 30, *rhythm)
    assert loader.epoch and not recwarn


class CountsEpochs(IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(range(12), 12)


class Noisy(Dataset):
    def __init__(self):
        self.noise = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + self.noise.random()


@pytest.mark.parametrize("dataset", [CountsEpochs, Noisy, lambda: Subset(Noisy(), range(12))])
@pytest.mark.parametrize("stop", [2, 6, 9, 12])
def test_a_dataset_with_a_counter_or_a_generator_of_its_own(dataset, stop):
    def endless(loader):
        while True:
            for batch in loader:
                yield batch.tolist()

    straight, first, second, third = (loaders(1, dataset(), 2)[0] for _ in range(4))
    seen = list(islice(running := endless(first), stop))
    seen += islice(running := endless(restored(second, first)), 1)
    seen += islice(endless(restored(third, second)), 19 - stop)
    assert running and seen == list(islice(endless(straight), 20))


def test_a_datasets_generator_that_each_rank_advances_is_named():
    first, second = (loaders(2, Noisy(), 2)[0] for _ in range(2))
    restored(second, first)
    zipped_once = list(first)
    with pytest.warns(UserWarning, match="own generator 'noise'"):
        assert zipped_once and restored(second, first).epoch == 1


def test_a_loop_that_is_still_open_when_python_exits_closes_quietly():
    script = """
import torch, booster.plugins.data as data
loader = data.distribute(torch.utils.data.DataLoader(range(9)), data.DataShard(0, 1, 0))
torch.held = loop = iter(loader)
next(loop), next(loop)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
