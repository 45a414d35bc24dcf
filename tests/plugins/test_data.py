"""Loaders: one global order, divided among ranks, and resumable anywhere in it."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)

from booster import Booster
from booster.checkpoint_io.formats.json_codec import decode, encode
from booster.plugins.data import DataShard, distribute
from booster.plugins.data.sharding import shard_indices
from tests.ranks import run

pytestmark = pytest.mark.filterwarnings("ignore:.*only part of an epoch")


def loaders(ranks, dataset, batch_size, seed=3, **options):
    plain = DataLoader(dataset, batch_size, **options)
    return [distribute(plain, DataShard(rank, ranks, seed)) for rank in range(ranks)]


def steps(ranks, limit=None):
    """The global batches that the ranks' loaders yield together."""
    return [
        sorted(torch.cat(batches).tolist()) for batches in zip(*(islice(each, limit) for each in ranks), strict=True)
    ]


def resumed(ranks, saved):
    for loader in ranks:
        loader.load_state_dict(decode(json.loads(json.dumps(encode(saved.state_dict(), "state")))))
    return ranks


@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 5), st.integers(1, 5), st.booleans())
def test_dealing(count, start, batch_size, ranks, drop_last):
    start = min(start, count)
    hands = [list(shard_indices(count, start, batch_size, rank, ranks, drop_last)) for rank in range(ranks)]
    assert len({tuple(position for _, position in hand) for hand in hands}) == 1
    assert all(0 < len(places) <= batch_size for hand in hands for places, _ in hand)
    seen = Counter(place for hand in hands for places, _ in hand for place in places)
    stop = count - (count - start) % (batch_size * ranks) if drop_last else count
    assert seen.keys() >= set(range(start, stop))
    if drop_last or (batch_size > 1 and count - start >= ranks):
        assert seen == Counter(range(start, stop))
    for step, (_, position) in enumerate(hands[0]):
        assert list(shard_indices(count, position, batch_size, 0, ranks, drop_last)) == hands[0][step + 1 :]


def test_the_order_depends_only_on_seed_and_epoch():
    one, three = loaders(1, range(50), 6, shuffle=True), loaders(3, range(50), 2, shuffle=True)
    state = torch.get_rng_state()
    first, second = steps(one), steps(one)
    assert torch.equal(torch.get_rng_state(), state)
    assert first != second and len(first) == len(one[0]) == len(three[0])
    assert steps(three)[:7] == first[:7] and steps(three)[:7] == second[:7]
    one[0].sampler.set_epoch(0)
    next(iter(one[0]))
    assert steps(one) == first != steps(loaders(1, range(50), 6, seed=9, shuffle=True))


def boosted_order(how):
    booster = Booster("cpu", plugin="ddp")
    if how == "prepared":
        loader = booster.plugin.prepare_dataloader(range(40), 4, shuffle=True)
    elif how == "plain":
        loader = DataLoader(range(40), 4, shuffle=True)
    elif how == "weighted":
        loader = DataLoader(range(40), 4, sampler=WeightedRandomSampler(range(1, 41), 40, replacement=False))
    elif how == "batch sampler":
        loader = DataLoader(range(40), batch_sampler=[list(range(at, at + 4)) for at in range(0, 40, 4)])
    elif how == "sampler class":
        own = type("Own", (DistributedSampler,), {})
        loader = booster.plugin.prepare_dataloader(range(40), 4, shuffle=True, distributed_sampler_cls=own)
    else:
        loader = DataLoader(range(40), 4, sampler=DistributedSampler(range(40)))
    loader = booster.boost(nn.Linear(1, 1), dataloader=loader)[3]
    assert isinstance(loader, DataLoader) and len(loader) == 5 and len(loader.dataset) == 40
    return [torch.cat(list(loader)).tolist() for _ in range(2)]


@pytest.mark.parametrize("how", ["prepared", "plain", "weighted", "batch sampler", "sampler class", "distributed"])
def test_ranks_with_different_seeds_split_each_epoch(how):
    first, second = run(2, boosted_order, how)
    for mine, yours in zip(first, second, strict=True):
        assert sorted(mine + yours) == list(range(40))
    assert (first[0] == first[1]) == (how == "batch sampler")


def test_an_epoch_set_on_the_users_own_sampler_counts():
    sampler = DistributedSampler(range(20), num_replicas=1, rank=0)
    (loader,) = loaders(1, range(20), 20, sampler=sampler)
    for epoch in (4, 2, 3):
        sampler.set_epoch(epoch)
        expected = list(sampler)
        assert next(iter(loader)).tolist() == expected


class Augmented(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("persistent", [False, True])
def test_resuming_with_workers_repeats_samples_and_augmentation(persistent):
    def make(seed):
        return loaders(1, Augmented(), 4, seed, shuffle=True, num_workers=2, persistent_workers=persistent)[0]

    straight = make(1)
    expected = [batch for _ in range(3) for batch in straight]
    loader = make(1)
    seen = list(loader)
    for count in (2, 3, 1):  # twice within the second epoch, and at its very end
        batches = iter(loader)
        seen += islice(batches, count)
        (loader,) = resumed([make(count + 50)], loader)
    assert loader.epoch == 1 and list(loader) == []
    seen += loader
    assert torch.equal(torch.cat(seen), torch.cat(expected))
    assert len(torch.cat(seen)[:, 1:].unique()) == 3 * 3 * 22


class Counting(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        assert info is None or info.dataset is self
        numbers = list(range(96))
        random.shuffle(numbers) if info is None else None
        return iter(numbers if info is None else numbers[info.id :: info.num_workers])


class Remembering(Counting):
    """It must not be read again from the start."""

    done = 0

    def __iter__(self):
        info = get_worker_info()
        for number in range(96)[slice(None) if info is None else slice(info.id, None, info.num_workers)][self.done :]:
            self.done += 1
            yield number
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.slow_except("-0$|Remembering")
@pytest.mark.parametrize(
    ("kind", "workers"), [(None, 0), (Counting, 0), (Counting, 2), (Remembering, 0), (Remembering, 2)]
)
def test_resuming_on_more_then_fewer_ranks_sees_each_sample_once(kind, workers):
    def job(ranks, seed):
        if kind is None:
            return loaders(ranks, range(96), 4, seed, shuffle=True)
        return [loaders(ranks, kind(), 4, seed, num_workers=workers)[rank] for rank in range(ranks)]

    first = job(2, 1)
    seen = steps(first, 3)
    second = resumed(job(3, 2), first[0])
    seen += steps(second, 2)
    third = resumed(job(1, 3), second[0])
    seen += steps(third)
    assert sorted(sample for step in seen for sample in step) == list(range(96))
    assert third[0].epoch == 1 and sum(map(len, steps(third))) == 96


def test_a_stream_ends_together_on_all_ranks():
    assert [len(step) for step in steps(loaders(5, Counting(), 9))] == [45, 45, 6]
    assert [len(step) for step in steps(loaders(5, Counting(), 9, drop_last=True))] == [45, 45]


def test_loading_in_the_middle_of_a_loop_rolls_back():
    (loader,), seen, state = loaders(1, range(4), 1), [], None
    for batch in loader:
        seen.append(int(batch))
        state = state or loader.state_dict()
        if seen == [0, 1, 2]:
            loader.load_state_dict(state)
    assert seen == [0, 1, 2, 1, 2, 3] and loader.epoch == 1


def test_a_position_in_another_dataset_is_refused():
    saved = loaders(1, range(10), 2)
    steps(saved, 2)
    with pytest.raises(ValueError, match="samples=10, and here that is 12"):
        resumed(loaders(1, range(12), 2), saved[0])


def test_loops_that_do_not_run_to_the_end_still_advance():
    (loader,), (reference,) = loaders(1, range(12), 3, shuffle=True), loaders(1, range(12), 3, shuffle=True)
    for length in (4, 2, 4):
        assert steps([loader], length) == steps([reference])[:length]


def test_a_peek_keeps_the_loaded_position():
    saved = loaders(1, range(8), 2)
    steps(saved, 2)
    ranks = resumed(loaders(1, range(8), 2), saved[0])
    assert steps(ranks, 1) == [[4, 5]]
    assert steps(resumed(loaders(1, range(8), 2), ranks[0])) == steps(ranks) == [[4, 5], [6, 7]]


def looks(folder, stream):
    def start():
        booster, model = Booster("cpu", plugin="ddp"), nn.Linear(1, 1)
        loader = booster.plugin.prepare_dataloader(Counting() if stream else range(96), 4, shuffle=not stream)
        return booster, booster.boost(model, torch.optim.SGD(model.parameters()))[1], loader

    def look_and_step(count):
        for _ in range(count):
            batch = next(iter(loader))
            assert torch.equal(next(iter(loader)), batch)
            optimizer.step()
            yield tuple(batch.tolist())

    booster, optimizer, loader = start()
    expected = list(look_and_step(20))
    assert len(set(expected)) == 20

    booster, optimizer, loader = start()
    seen = []
    for count, peek in ((0, True), (1, False), (7, True), (12, False)):
        seen += look_and_step(count)
        assert not peek or len(next(iter(loader))) == 4
        booster.save_checkpoint(folder, {"loader": loader})
        booster, optimizer, loader = start()
        booster.load_checkpoint(folder, {"loader": loader})
    assert seen == expected

    for _ in loader:  # A run that stops after an epoch's first step goes on with that epoch.
        optimizer.step()
        break
    booster.save_checkpoint(folder, {"loader": loader})
    booster.load_checkpoint(folder, {"loader": loader})
    assert loader.epoch == 20 and len(list(loader)) == 11


@pytest.mark.parametrize("stream", [False, True])
def test_a_look_that_a_step_follows_is_no_peek(tmp_path, stream):
    run(2, looks, tmp_path, stream)


def already_divided():
    booster, model = Booster("cpu", plugin="ddp"), nn.Linear(1, 1)
    own = list(range(booster.plugin.dp_rank, 9, 2))
    with pytest.raises(ValueError, match="split=False"):
        booster.boost(model, dataloader=DataLoader(range(9), sampler=own[:4]))
    with pytest.raises(ValueError, match="more batches on some ranks"):
        booster.boost(model, dataloader=booster.plugin.prepare_dataloader(own, 1, split=False))
    with pytest.warns(UserWarning, match="split=False"):
        booster.boost(model, dataloader=DataLoader(Counting()))
    first, second = (booster.boost(model, dataloader=DataLoader(range(40), 20, shuffle=True))[3] for _ in range(2))
    assert steps([first]) != steps([second])
    return steps([booster.boost(model, dataloader=booster.plugin.prepare_dataloader(own, 5, split=False))[3]])


def test_data_that_is_already_divided():
    assert run(2, already_divided) == [[[0, 2, 4, 6, 8]], [[1, 3, 5, 7]]]


def test_a_loader_whose_order_depends_on_timing_is_refused():
    with pytest.raises(ValueError, match="in_order=False"):
        loaders(1, range(8), 2, num_workers=1, in_order=False)
