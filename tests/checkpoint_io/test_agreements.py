"""The communicator: what one rank meets reaches all, slow ranks are waited for, and saves need few round trips."""

import contextlib
import time
from unittest import mock

import pytest
import torch

from booster import Booster, CheckpointDamagedError, CheckpointError, CheckpointManager, CheckpointTimeoutError
from booster.checkpoint_io import CheckpointIO
from booster.checkpoint_io.distributed.group import CheckpointGroup
from tests.ranks import run
from tests.training import assert_same, rank, start


def connect(timeout=60.0):
    comm = CheckpointIO().session.connect("test")
    comm.timeout = timeout
    return comm


def relay():
    comm = connect()
    with comm.sharing_errors():
        values = comm.gather(comm.rank * 10)
        return comm.scatter([(values, number) for number in range(comm.size)])


@pytest.mark.parametrize("ranks", [5, 6])
def test_gathering_and_scattering_along_the_tree(ranks):
    assert run(ranks, relay) == [([10 * each for each in range(ranks)], number) for number in range(ranks)]


def failures():
    outcomes = []
    for culprit in range(4):
        for moment in range(3):
            comm, passed = connect(), 0
            with pytest.raises(CheckpointDamagedError) as caught, comm.sharing_errors():
                for call in (lambda: comm.gather(1), comm.barrier, comm.barrier):  # noqa: B023
                    if (comm.rank, passed) == (culprit, moment):
                        raise CheckpointDamagedError(f"moment {moment}")
                    call()
                    passed += 1
            outcomes.append(str(caught.value))
    return outcomes, relay()[1]


def test_a_failure_of_any_rank_at_any_moment_reaches_all_and_the_next_call_works():
    expected = [f"moment {moment} [on rank {culprit}]" for culprit in range(4) for moment in range(3)]
    assert run(4, failures) == [(expected, number) for number in range(4)]


def work(comm, seconds):
    for _ in range(int(seconds * 10)):
        time.sleep(0.1)
        comm.on_progress()


def slow_in_turn():
    comm = connect(timeout=1.5)
    with comm.sharing_errors():
        work(comm, 2 if comm.rank == 3 else 0)  # a leaf, two hops from the coordinator
        total = sum(comm.gather(comm.rank))
        work(comm, 2 if comm.is_coordinator else 0)  # while the others wait for its reply
        total = comm.broadcast(total)
    with pytest.raises(CheckpointTimeoutError), comm.sharing_errors():
        comm.gather(None)
        time.sleep(2.5 if comm.is_coordinator else 0)
        comm.barrier()
        comm.barrier()
    return total


def test_a_rank_is_waited_for_only_while_it_makes_progress():
    assert run(4, slow_in_turn) == [6] * 4


@contextlib.contextmanager
def counting_agreements(counts, name):
    """Each agreement is one gather, apart from the first, which is where the ranks meet."""
    with (
        mock.patch.object(CheckpointGroup, "gather", autospec=True, side_effect=CheckpointGroup.gather) as gather,
        mock.patch.object(CheckpointGroup, "connect", autospec=True, side_effect=CheckpointGroup.connect) as connect,
    ):
        yield
    counts[name] = gather.call_count + connect.call_count


def repeated_saves(plugin, folder):
    trained, counts = start(plugin).train(1), {}
    booster = trained.booster
    for mode in (False, True, "overlap"):
        with CheckpointManager(booster, folder / f"run-{mode}", trained.state, use_async=mode, keep_last=1) as manager:
            for step in range(2):
                trained.train(1)
                with counting_agreements(counts, ("plain", mode)):
                    booster.save_checkpoint(folder / str(step), trained.state, use_async=mode)
                    booster.wait()
                with counting_agreements(counts, ("managed", mode)):
                    manager.save(step)
                    manager.wait()
    return counts


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize("plugin", ["zero1", "zero3"])
def test_a_repeated_save_takes_five_agreements_or_six_in_the_background(tmp_path, plugin):
    expected = {(how, mode): 6 if mode else 5 for how in ("plain", "managed") for mode in (False, True, "overlap")}
    assert run(3, repeated_saves, plugin, tmp_path) == [expected] * 3


def frozen_base(folder):
    booster, counts = Booster("cpu", plugin="ddp"), {}
    model = booster.boost(torch.nn.Linear(200, 200).requires_grad_(False))[0]
    with CheckpointManager(booster, folder, {"model": model}) as manager:
        for step in range(2):
            with counting_agreements(counts, step):
                manager.save(step)
                report = manager.wait()
    return counts[1], report.reused_bytes > model.weight.nbytes


def test_linking_frozen_weights_takes_two_more(tmp_path):
    assert run(2, frozen_base, tmp_path) == [(8, True)] * 2


def step_counts_drift_apart(folder):
    """The ranks that must send their optimizer's content change from one save to the next."""
    trained = start("zero3").train(1)
    for odd_rank in (None, 2, 1, None):
        step = trained.optimizer.state[trained.model.embed.weight]["step"]
        expected = 7.0 if rank() == odd_rank else 1.0
        step.fill_(expected)
        trained.booster.save_optimizer(trained.optimizer, folder, shard=True)
        step.fill_(0)
        trained.booster.load_optimizer(trained.optimizer, folder)
        assert_same(trained.optimizer.state[trained.model.embed.weight]["step"].item(), expected)


def test_a_cached_plan_does_not_hide_a_rank_whose_state_now_differs(tmp_path):
    run(3, step_counts_drift_apart, tmp_path)


def different_calls(folder):
    io, trained = CheckpointIO(), start(None, seed=-100 * rank())
    with pytest.raises(CheckpointError, match=r"one called '(save|load)_model.*another called '(save|load)_model"):
        io.save_model(trained.model, folder / "m") if rank() else io.load_model(trained.model, folder / "m")
    io.save_model(trained.model, folder / "m")


def test_ranks_that_make_different_calls_are_told_so(tmp_path):
    run(3, different_calls, tmp_path)
