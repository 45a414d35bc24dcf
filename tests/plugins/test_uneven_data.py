"""Ranks with data of their own, of which some have less than others."""

import contextlib
import threading
import warnings
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

from booster import Booster
from booster.checkpoint_io.core.torch_internals import default_store
from booster.plugins.data import roll_call
from tests.ranks import run
from tests.training import assert_same, rank, values_of


def samples(replica, count):
    return list(torch.randn(count, 4, generator=torch.Generator().manual_seed(replica)))


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        info = get_worker_info()  # Workers take turns with batches of 2.
        return (x for n, x in enumerate(self.items) if info is None or n // 2 % info.num_workers == info.id)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 1))


def boosted(plugin="ddp"):
    booster, model = Booster("cpu", plugin=plugin), mlp()
    return booster, *booster.boost(model, torch.optim.SGD(model.parameters(), 0.1))[:2]


def own_loader(booster, counts, kind=Stream, **options):
    replica = booster.plugin.dp_rank
    return booster.plugin.prepare_dataloader(kind(samples(replica, counts[replica])), 2, split=False, **options)


def loss_of(outputs, _):
    return outputs.square().mean()


def step(booster, model, optimizer, batches):
    for number, batch in enumerate(batches, 1):
        with booster.no_sync(model) if number < len(batches) else contextlib.nullcontext():
            booster.execute_pipeline(iter([batch]), model, loss_of, optimizer)
    optimizer.step()
    optimizer.zero_grad()


def reference(batches, passes):
    """Two epochs of plain PyTorch on both replicas' first batches."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    both = torch.cat([torch.stack(samples(replica, 20)).view(10, 2, 4)[:batches] for replica in (0, 1)], 1)
    for group in both.split(passes) * 2:
        for batch in group:
            loss_of(model(batch), None).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def train_unevenly(plugin, cases):
    for counts, kind, passes, options in cases:
        booster, model, optimizer = boosted(plugin)
        replica = booster.plugin.dp_rank
        dataset = kind(samples(replica, 20)[: counts[replica]])
        loader = booster.plugin.prepare_dataloader(dataset, 2, split=False, **options)
        if kind is Stream:
            loader = booster.boost(model, dataloader=loader)[3]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                epoch = iter(loader)
                while batches := list(islice(epoch, passes)):
                    step(booster, model, optimizer, batches)
        said = [str(each.message) for each in caught if "loader" in str(each.message)]
        assert len(said) == (counts[0] != counts[1]) and all("end the epoch with the shortest" in s for s in said)
        probe, expected = torch.ones(2, 4), reference(min(counts) // 2, passes)
        loss = booster.execute_pipeline(iter([probe]), model, loss_of)["loss"]
        assert_same(loss, loss_of(expected(probe), None).detach(), 1e-6, str((counts, kind, passes)))


def test_training_ends_with_the_shortest_rank():
    cases = [
        (counts, kind, passes, options)
        for counts, passes in (((8, 6), 1), ((2, 20), 1), ((6, 6), 1), ((14, 20), 3), ((16, 12), 2))
        for kind, options in ((Stream, {}), (list, {}), (Stream, {"num_workers": 2}))
    ]
    run(2, train_unevenly, "ddp", cases)


@pytest.mark.slow_except("zero3|pp_size")
@pytest.mark.parametrize(
    ("plugin", "ranks"),
    [("zero1", 2), ("zero3", 2), ("deepspeed:stage=3", 2), ("hybrid:tp_size=2", 4), ("hybrid:pp_size=2", 4)],
)
def test_every_plugin_ends_with_the_shortest_rank(plugin, ranks):
    run(ranks, train_unevenly, plugin, [((8, 6), Stream, 1, {}), ((10, 14), list, 2, {})])


def noisy(items):
    return torch.stack(items) + torch.randn(())


def resume_at_every_step(folder, counts, kind):
    def train(stop=None, resume=False):
        booster, model, optimizer = boosted()
        loader = own_loader(booster, counts, kind, collate_fn=noisy)
        state, steps = {"model": model, "optimizer": optimizer, "loader": loader}, 0
        if resume:
            booster.load_checkpoint(folder, state)
        while loader.epoch < 2:
            for batch in loader:
                step(booster, model, optimizer, [batch + torch.randn(())])
                steps += 1
                if steps == stop:
                    return booster.save_checkpoint(folder, state)
        return steps, values_of(model)["weights"]

    total, expected = train()
    assert total == 6
    for stop in range(1, 5):
        train(stop)
        steps, weights = train(resume=True)
        assert steps == total - stop
        assert_same(weights, expected)


@pytest.mark.parametrize(("counts", "kind"), [((6, 10), Stream), ((10, 6), list), ((5, 6), list)])
def test_a_run_resumes_exactly_also_after_the_last_common_batch(tmp_path, counts, kind):
    run(2, resume_at_every_step, tmp_path, counts, kind)


def loops_without_collectives():
    roll_call.ANSWER_SECONDS = 2
    booster, model, optimizer = boosted()
    for kind in (Stream, list):
        training = own_loader(booster, (6, 6), kind)
        for counts in ((10, 3), (0, 4)):
            validation = own_loader(booster, counts, kind)
            if rank() == 0:
                assert len(list(training)) == 3 and len(next(iter(training))) == 2
            for batch in training:
                step(booster, model, optimizer, [batch])
                own = list(validation)
                assert sum(map(len, own)) == counts[rank()]
                gathered = booster.gather_for_metrics(torch.cat(own).long() if own else torch.empty(0))
                assert gathered.shape == (sum(counts), 4) and gathered.dtype == torch.int64
                assert rank() == 1 or len(list(validation)) == len(own)

    examples = iter(own_loader(booster, (8, 8))) if rank() == 0 else iter(range(4))
    with pytest.warns(UserWarning, match="Only some ranks") if rank() == 0 else contextlib.nullcontext():
        assert len([step(booster, model, optimizer, [torch.ones(2, 4)]) for _ in examples]) == 4


def test_loops_that_need_no_other_rank_keep_all_their_samples():
    run(2, loops_without_collectives)


def other_ways_to_read():
    booster, model, optimizer = boosted()
    batches = iter(own_loader(booster, (6, 12)))
    with pytest.warns(UserWarning, match="different numbers of batches"):
        for _ in range(3):
            step(booster, model, optimizer, [torch.cat([next(batches) for _ in range(1 + rank())])])
    assert next(batches, None) is None

    batches, fetched = iter(own_loader(booster, (4, 8))), []
    thread = threading.Thread(target=lambda: fetched.append(next(batches)))
    thread.start()
    thread.join()
    step(booster, model, optimizer, fetched)
    assert len(list(batches)) == 1 + 2 * rank()

    loader = own_loader(booster, (8, 8))
    with pytest.warns(UserWarning, match="left with 1 batches read ahead"):
        for _ in range(2):
            for batch in islice(loader, 2):
                step(booster, model, optimizer, [batch])

    class Failing(IterableDataset):
        def __iter__(self):
            yield from samples(0, 2)
            raise OSError("unreadable")

    batches = iter(booster.plugin.prepare_dataloader(Failing(), 2, split=False))
    step(booster, model, optimizer, [next(batches)])
    with pytest.raises(OSError, match="unreadable"):
        next(batches)


def test_ranks_that_read_at_their_own_pace_are_left_alone():
    run(2, other_ways_to_read)


def evaluate_with_collectives():
    booster, model, _ = boosted("zero3")
    for kind in (Stream, list):
        for call, every in ((booster.gather_for_metrics, 1), (booster.gather_for_metrics, 2), (model, 1)):
            with torch.no_grad(), pytest.raises(RuntimeError, match="run out of data after 3 batches"):
                for number, batch in enumerate(own_loader(booster, (6, 10), kind), 1):
                    if number % every == 0:
                        call(batch)
        assert sum(len(booster.gather_for_metrics(batch)) for batch in own_loader(booster, (5, 6), kind)) == 11


def test_evaluation_that_needs_all_ranks_raises_on_all():
    run(2, evaluate_with_collectives)


def train_with_an_empty_rank(plugin):
    booster, model, optimizer = boosted(plugin)
    roll_call.ANSWER_SECONDS = roll_call.RETURN_SECONDS = 0.2
    batches = iter(own_loader(booster, (4, 0)))
    first = list(islice(batches, 1))
    dist.barrier()
    if first:
        with pytest.raises(RuntimeError, match="Rank 1 ran out of data after 0 batches"):
            booster.backward(model(first[0]).sum(), optimizer)
        default_store().set("raised", "")
    default_store().wait(["raised"])


@pytest.mark.parametrize("plugin", ["ddp", "zero3"])
def test_a_rank_without_data_is_named(plugin):
    run(2, train_with_an_empty_rank, plugin)
