"""use_async="overlap": the copy runs beside the next forward and backward pass."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from booster import Booster, CheckpointError, CheckpointManager, read_tensors
from booster.checkpoint_io import overlap
from booster.checkpoint_io.snapshot import Arena
from tests import faults
from tests.ranks import run
from tests.training import DEEPSPEED, GEMINI, assert_same, rank, start


@contextlib.contextmanager
def copy_held_up():
    """Until the event is set."""
    gate, real = threading.Event(), Arena.snapshot
    with mock.patch.object(Arena, "snapshot", lambda *args: gate.wait(60) and real(*args)):
        try:
            yield gate
        finally:
            gate.set()


def passes_go_on_and_the_step_waits(plugin, folder, precision=None):
    trained = start(plugin, batchnorm=plugin != "hybrid:zero_stage=1", booster={"mixed_precision": precision}).train(1)
    for number in range(2):  # with a new plan, and with the known one
        expected = trained.values()
        with copy_held_up() as gate:
            trained.booster.save_checkpoint(folder / str(number), trained.state, use_async="overlap")
            inputs, targets = trained.batch()
            trained.booster.backward(F.cross_entropy(trained.model(inputs), targets), trained.optimizer)
            threading.Timer(0.2, gate.set).start()
            trained.optimizer.step()
            assert gate.is_set()
        trained.optimizer.zero_grad()
        trained.booster.load_checkpoint(folder / str(number), trained.train(1).state)
        assert_same(trained.values(), expected)


@pytest.mark.parametrize(
    ("plugin", "precision"),
    [
        *((each, None) for each in ("ddp", "zero1", "zero2", *DEEPSPEED[1:], GEMINI, "hybrid:zero_stage=1")),
        ("zero3", "bf16"),
    ],
)
def test_the_checkpoint_has_the_values_at_the_time_of_the_call(tmp_path, plugin, precision):
    run(2, passes_go_on_and_the_step_waits, plugin, tmp_path, precision)


def test_an_optimizer_that_was_never_boosted_waits_too(tmp_path):
    booster, model = Booster("cpu"), torch.nn.Linear(2, 2)
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=1), model.weight.detach().clone()
    with copy_held_up() as gate:
        booster.save_model(model, tmp_path / "m", use_async="overlap")
        model(torch.ones(2)).sum().backward()
        threading.Timer(0.2, gate.set).start()
        optimizer.step()
    booster.wait()
    assert read_tensors(tmp_path / "m")["weight"].equal(expected) and not model.weight.equal(expected)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


EDITS = {
    "one element": lambda trained: local(trained.model.embed.weight)[1, 2].add_(1),
    "through the DTensor": lambda trained: trained.model.embed.weight.clamp_(max=1e9),
    "through .data": lambda trained: local(trained.model.embed.weight).data.mul_(0.9),
    "a moment": lambda trained: trained.optimizer.state[trained.model.embed.weight]["exp_avg"].mul_(1),
}


def edited(folder):
    trained = start("zero3").train(1)
    trained.booster.save_checkpoint(folder, trained.state)
    for edit in EDITS.values():
        overlap._unruly.clear()
        for fails in (True, False):
            before, expected = faults.files_in(folder), trained.values()
            with copy_held_up(), torch.no_grad():
                trained.booster.save_checkpoint(folder, trained.state, use_async="overlap")
                if rank() == 1:
                    edit(trained)
            with (
                pytest.raises(CheckpointError, match=r"embed\.weight.*changed between")
                if fails
                else contextlib.nullcontext()
            ):
                trained.booster.wait()
            torch.distributed.barrier()
            assert not fails or faults.files_in(folder) == before
        assert_same(trained.load(folder).values(), expected)


def test_an_edit_in_the_window_commits_nothing_and_the_next_save_copes_with_it(tmp_path):
    run(2, edited, tmp_path)


def test_a_save_that_fails_before_its_copy_does_not_hold_up_the_step(tmp_path):
    trained = start("single").train(1)
    with mock.patch.object(Arena, "snapshot", side_effect=MemoryError("no room")):
        trained.booster.save_checkpoint(tmp_path, trained.state, use_async="overlap")
        trained.train(1)
        with pytest.raises(CheckpointError, match="no room"):
            trained.booster.wait()
    assert not overlap._open


def test_a_misspelt_mode_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'overlap', not 'overlapped'"):
        CheckpointManager(Booster("cpu"), tmp_path, {}, use_async="overlapped")
