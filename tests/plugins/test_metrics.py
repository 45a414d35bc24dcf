"""`reduce` and `gather_for_metrics` give what one process would compute."""

import math
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from booster import Booster
from booster.plugins.data.history import BatchInfo, LoopHistory
from tests.ranks import run
from tests.training import assert_same, rank

Pair = namedtuple("Pair", "left right")


def reductions():
    booster, number = Booster(plugin="ddp"), rank() + 1
    items = [
        ("int", number),
        ("flag", number > 1),
        ("half", torch.full((2,), 20000.0 * number, dtype=torch.float16)),
        ("counts", torch.tensor([[number, 2**40]])),
        ("double", torch.tensor(number + 1e-12, dtype=torch.float64, requires_grad=True)),
        ("starts_as_zero", 0 if number == 1 else torch.tensor(0.25)),
        ("nested", [Pair(np.float32(number), np.arange(2) * number), (2**70,)]),
    ]
    value = dict(items if rank() == 0 else reversed(items))
    return {
        "sum": booster.reduce(value, "sum"),
        "mean": booster.reduce({"loss": torch.tensor(float(number)), "count": number}),
        "weighted": booster.reduce([math.nan, 2.0, 6.0][rank()], weight=torch.tensor([0, 3, 1][rank()])),
        "of_nothing": math.isnan(booster.reduce(1.0, weight=0)),
        "unchanged": value["counts"].tolist() == [[number, 2**40]],
    }


def test_sums_means_and_weighted_means():
    for result in run(3, reductions):
        pair, huge = result["sum"].pop("nested")
        assert pair.left == 6.0 and pair.right.tolist() == [0, 6] and huge == (3 * 2**70,)
        assert type(result["sum"]["int"]) is int and not result["sum"]["double"].requires_grad
        sums = {
            "int": 6,
            "flag": 2,
            "half": torch.full((2,), 120000.0),
            "counts": torch.tensor([[6, 3 * 2**40]]),
            "double": torch.tensor(6 + 3e-12, dtype=torch.float64),
            "starts_as_zero": 0.5,
        }
        means = {"loss": torch.tensor(2.0), "count": 2.0}
        assert_same(result, {"sum": sums, "mean": means, "weighted": 3.0, "of_nothing": True, "unchanged": True}, 1e-14)


def mistakes():
    booster = Booster(plugin="ddp")
    reduce, gather = booster.reduce, booster.gather_for_metrics
    for culprit in (0, 1):
        wrong = rank() == culprit
        for words, call, value, options in (
            (r"only some replicas have value\['", reduce, {"ab"[wrong]: 1}, {}),
            (r"has the shape \[\d\], but \[\d\]", reduce, torch.ones(2 + wrong), {}),
            (rf"rank {culprit}: value\[0\] is a str", reduce, ["1" if wrong else 1], {}),
            (rf"rank {culprit}: value is a NoneType", reduce, None if wrong else 1, {}),
            ("not a dense tensor", reduce, torch.ones(1).to_sparse() if wrong else torch.ones(1), {}),
            ("0 or more", reduce, 1, {"weight": -1 if wrong else 1}),
            ("one finite number", reduce, 1, {"weight": torch.ones(1 + wrong)}),
            ("only some pass a weight", reduce, 1, {"weight": 1 if wrong else None}),
            ("differ in their reduction", reduce, 1, {"reduction": "sum" if wrong else "mean"}),
            ("'sum' or 'mean', not 'max'", reduce, 1, {"reduction": "max"}),
            ("weight is for a weighted mean", reduce, 1, {"reduction": "sum", "weight": 2}),
            (r"only some replicas have value\['", gather, {"ab"[wrong]: 1}, {}),
            (r"shapes \[2\] and \[3\].*padding_value", gather, torch.ones(1, 2 + wrong), {}),
            ("as NoneType and Tensor", gather, None if wrong else torch.ones(1), {}),
            (rf"rank {culprit}: .*pickle", gather, [(lambda: 1) if wrong else 1], {}),
        ):
            with pytest.raises(ValueError, match=words):
                call(value, **options)
    with pytest.raises(TypeError, match="prepare_dataloader"):
        gather(1, dataloader=DataLoader([1]))
    return reduce(1, "sum"), gather(rank())


def test_a_mistake_on_one_rank_raises_on_all_and_the_next_call_works():
    assert run(2, mistakes) == [(2, [0, 1])] * 2


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def loaders_and_orders(booster):
    prepare = booster.plugin.prepare_dataloader

    def adopt(*args, **options):
        return booster.boost(nn.Identity(), dataloader=DataLoader(*args, **options))[3]

    for count in (1, 2, 7, 11, 13):
        shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
        for batch_size in (1, 2, 4):
            yield prepare(range(count), batch_size, shuffle=True, seed=0), shuffled
            yield prepare(Stream(count), batch_size), list(range(count))
        yield adopt(range(count), 2, sampler=DistributedSampler(range(count))), shuffled
    yield prepare(Stream(41), 4, num_workers=1), list(range(41))
    yield prepare(range(11), 1, num_workers=1), list(range(11))
    yield prepare(range(11), 2, drop_last=True), list(range(11 - 11 % (2 * booster.plugin.dp_size)))
    yield adopt(range(9), batch_sampler=[[8, 1], [2], [3, 4, 5], [0, 7], [6]]), [8, 1, 2, 3, 4, 5, 0, 7, 6]


def gather_every_way():
    booster = Booster(plugin="ddp")
    gather = booster.gather_for_metrics
    for loader, order in loaders_and_orders(booster):
        own, numbers, names, tokens, totals = [], [], [], [], []
        for batch in loader:
            own.append(batch)
            result = gather({"numbers": batch.numpy(), "names": [f"n{each}" for each in batch], "absent": None})
            numbers += result["numbers"].tolist()
            names += result["names"]
            tokens += gather(batch.repeat_interleave(5)).tolist()
            totals += gather(batch.sum()).tolist()
        assert numbers == order and names == [f"n{each}" for each in order]
        assert sorted(tokens) == sorted(order * 5) and sum(totals) == sum(order)
        assert gather(torch.cat(own)).tolist() == order

        loader.set_epoch(0)
        batches = iter(loader)  # This loop never reaches the iterator's end.
        assert gather(torch.cat([next(batches) for _ in own])).tolist() == order

        loader.set_epoch(0)
        waiting, numbers = [], []
        for batch in loader:
            waiting.append(batch)
            if len(waiting) == 2:
                numbers += gather(torch.cat(waiting)).tolist()
                waiting = []
        assert numbers + (gather(torch.cat(waiting)).tolist() if waiting else []) == order


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_sample_comes_once_and_in_order(ranks):
    run(ranks, gather_every_way)


def gather_in_other_loops():
    booster = Booster(plugin="ddp")
    gather, prepare = booster.gather_for_metrics, booster.plugin.prepare_dataloader
    assert gather(torch.full((1 + rank(),), rank())).tolist() == [0, 1, 1]  # There is no loader yet.

    training = prepare(range(12), 2)
    for step, batch in enumerate(training):
        if step == 2:
            assert gather(batch).tolist() == [8, 9, 10, 11]
            assert gather(torch.cat(list(prepare(range(3), 1)))).tolist() == [0, 1, 2]
            assert gather(batch, dataloader=training).tolist() == [8, 9, 10, 11]

    resumed = prepare(range(11), 1)
    resumed.load_state_dict({**resumed.state_dict(), "position": 4})
    own = torch.cat(list(resumed))
    assert gather(own).tolist() == list(range(4, 11))
    with pytest.warns(UserWarning, match="repeated to fill the last step") as caught:
        gather(own.sum())
    assert caught[0].filename == __file__

    batch = next(iter(prepare([(torch.ones(2) * n, f"n{n}") for n in range(4)], 2, collate_fn=default_collate)))
    assert_same(gather(batch), [torch.arange(4.0)[:, None].repeat(1, 2), ["n0", "n1", "n2", "n3"]])
    ragged = gather((torch.ones(2, 1 + rank()).long(), np.ones((2, 2 - rank()))), padding_value=-100)
    assert ragged[0].tolist() == [[1, -100], [1, 1]] * 2 and ragged[1].tolist() == [[1, 1], [1, -100]] * 2

    sequences = [torch.full((4 + n,), n) for n in range(9)]
    own, gathered = [], []
    for batch in prepare(range(9), 3):
        own.append(batch)
        gathered += gather([sequences[n] for n in batch])
        assert_same(gather([batch, 2.0 * batch]), [gather(batch), 2.0 * gather(batch)])
    assert_same(gathered, sequences)
    assert_same(gather([sequences[n] for n in torch.cat(own)]), sequences)
    with pytest.raises(ValueError, match=r"join them with torch\.cat"):
        gather(own)

    own_share = prepare(range(4 * rank(), 4 * rank() + 4), 2, split=False)
    assert [gather(batch).tolist() for batch in own_share] == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_nested_resumed_and_ragged_loops():
    run(2, gather_in_other_loops)


def classifier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 3))
    return model, [(torch.randn(4), number % 3) for number in range(11)]


def evaluate(plugin, batch_size):
    model, samples = classifier()
    booster = Booster(plugin=plugin)
    model = booster.boost(model)[0]
    logits, total = [], 0.0
    for batch in booster.plugin.prepare_dataloader(samples, batch_size):
        result = booster.execute_pipeline(
            iter([batch]), model, lambda out, part: F.cross_entropy(out, part[1]), return_outputs=True
        )
        logits.append(booster.gather_for_metrics(result["outputs"]))
        losses, sizes = booster.gather_for_metrics((result["loss"], torch.tensor(len(batch[1]))))
        total += float(losses @ sizes.float())
    replicas = booster.reduce(None if result["outputs"] is None else 1, "sum")
    return torch.cat(logits), total / len(samples), replicas


@pytest.mark.parametrize(
    ("plugin", "ranks", "replicas"),
    [
        ("single", 1, 1),
        ("zero3", 2, 2),
        ("deepspeed:stage=3", 2, 2),
        ("hybrid:tp_size=2", 4, 2),
        ("hybrid:pp_size=2", 4, 2),
    ],
)
def test_evaluation_equals_one_process_on_every_rank(plugin, ranks, replicas):
    model, samples = classifier()
    inputs, labels = default_collate(samples)
    expected = model(inputs).detach()
    for logits, loss, counted in run(ranks, evaluate, plugin, 1 if ranks == 2 else 2):
        assert_same(logits, expected, 1e-6)
        assert loss == pytest.approx(float(F.cross_entropy(expected, labels)), abs=1e-6) and counted == replicas


def test_one_process_needs_no_process_group():
    booster = Booster("cpu")
    assert booster.reduce({"loss": 2.0}, weight=3) == {"loss": 2.0}
    assert booster.gather_for_metrics(["a", "b"]) == ["a", "b"]


def test_the_history_of_an_endless_loop_does_not_grow():
    history = LoopHistory(interleaved=True)
    for _ in range(1000):
        history.add(BatchInfo(4))
    history.ended = True
    assert history.start_gather() == [[(BatchInfo(4), 1000)]]
