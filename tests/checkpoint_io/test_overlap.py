"""use_async="overlap": the copy runs beside the next forward and backward pass."""

import contextlib
import errno
import multiprocessing
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from booster import Booster, CheckpointError, CheckpointManager, read_tensors
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.save import overlapped_staging
from booster.checkpoint_io.save.staging import Stager
from booster.plugins.gemini.tiers import OnFile
from tests import faults
from tests.ranks import run
from tests.training import DEEPSPEED, GEMINI, assert_same, rank, start


@contextlib.contextmanager
def copy_held_up():
    """Until the event is set. The tests' small tensors count as large."""
    gate, real = threading.Event(), Stager.stage

    def stage(*args):
        assert threading.current_thread().name != "booster-save" or gate.wait(60)
        return real(*args)

    with mock.patch.object(Stager, "stage", stage), mock.patch.object(overlapped_staging, "SMALL_BYTES", 0):
        try:
            yield gate
        finally:
            gate.set()


def warm_up(save, booster):
    booster.checkpoint_io.session._watch_history.clear()
    with mock.patch.object(overlapped_staging, "SMALL_BYTES", 0):
        save()
    booster.wait()


def passes_go_on_and_the_step_waits(plugin, folder, precision=None):
    trained = start(plugin, batchnorm=plugin != "hybrid:zero_stage=1", booster={"mixed_precision": precision}).train(1)
    warm_up(
        lambda: trained.booster.save_checkpoint(folder / "warm-up", trained.state, use_async="overlap"), trained.booster
    )
    for number in range(2):  # with a new plan, and with the known one
        if not number:
            trained.booster.checkpoint_io.session._plan_cache.clear()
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


@pytest.mark.slow_except("ddp|zero3|stage=2|gemini")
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
    warm_up(lambda: booster.save_model(model, tmp_path / "m", use_async="overlap"), booster)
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
    for edit in EDITS.values():
        warm_up(lambda: trained.booster.save_checkpoint(folder, trained.state, use_async="overlap"), trained.booster)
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


def test_an_edit_before_the_step_commits_nothing_and_the_next_save_copes_with_it(tmp_path):
    run(2, edited, tmp_path)


def test_what_every_forward_pass_changes_is_found_by_the_first_save_and_none_fails(tmp_path):
    booster, model = Booster("cpu"), torch.nn.Embedding(1000, 16, max_norm=1.0)
    for step in range(3):
        expected, gate = model.weight.detach().clone(), threading.Event()
        with faults.before(["mkdir"], lambda *_, gate=gate: gate.wait(60)):
            booster.save_model(model, tmp_path / str(step), shard=True, use_async="overlap")
            model(torch.tensor([step]))
            gate.set()
        booster.wait()
        assert read_tensors(tmp_path / str(step))["weight"].equal(expected) and not model.weight.equal(expected)


def one_rank_warming_up(folder):
    trained = start("zero3").train(1)
    warm_up(lambda: trained.booster.save_checkpoint(folder, trained.state, use_async="overlap"), trained.booster)
    expected = trained.train(1).values()
    if rank() == 1:
        trained.booster.checkpoint_io.session._watch_history.clear()
    with mock.patch.object(overlapped_staging, "SMALL_BYTES", 0):
        trained.booster.save_checkpoint(folder, trained.state, use_async="overlap")
    assert_same(trained.train(1).load(folder).values(), expected)


def test_one_rank_alone_may_need_a_warm_up(tmp_path):
    run(2, one_rank_warming_up, tmp_path)


@pytest.mark.parametrize("rows", [4, 1000])
def test_small_tensors_and_replaced_data_keep_the_values_of_the_call(tmp_path, rows):
    booster, model = Booster("cpu"), torch.nn.Embedding(rows, 16).requires_grad_(False)
    expected, small = model.weight.clone(), overlapped_staging.SMALL_BYTES
    warm_up(lambda: booster.save_model(model, tmp_path / "m", use_async="overlap"), booster)
    with copy_held_up(), mock.patch.object(overlapped_staging, "SMALL_BYTES", small):
        booster.save_model(model, tmp_path / "m", use_async="overlap")
        if rows == 4:
            model.weight.data[1, 1] = 7
        model.weight.data = model.weight.data * 2
    booster.wait()
    assert read_tensors(tmp_path / "m")["weight"].equal(expected)


@pytest.mark.parametrize("started", [False, True])
def test_an_interrupted_call_neither_holds_up_the_step_nor_commits(tmp_path, started):
    def interrupt(work):
        if started:
            real(work)
        raise KeyboardInterrupt

    trained, real = start("single").train(1), PROCESS.saves.start
    warm_up(lambda: trained.booster.save_checkpoint(tmp_path, trained.state, use_async="overlap"), trained.booster)
    before = faults.files_in(tmp_path)
    with copy_held_up(), mock.patch.object(PROCESS.saves, "start", interrupt):
        with pytest.raises(KeyboardInterrupt):
            trained.booster.save_checkpoint(tmp_path, trained.state, use_async="overlap")
        trained.train(1)
    with pytest.raises(CheckpointError, match="interrupted") if started else contextlib.nullcontext():
        trained.booster.wait()
    assert faults.files_in(tmp_path) == before


def full_disk_on_one_rank(folder):
    trained = start(GEMINI).train(1)
    full = mock.patch.object(OnFile, "_freeze", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full if rank() == 1 else contextlib.nullcontext(), pytest.raises(CheckpointError, match="No space left"):
        trained.booster.save_checkpoint(folder, trained.state, use_async="overlap")
    trained.train(1)


def test_a_full_offload_disk_is_an_error_on_every_rank(tmp_path):
    run(2, full_disk_on_one_rank, tmp_path)


def test_a_save_that_fails_before_its_copy_does_not_hold_up_the_step(tmp_path):
    trained = start("single").train(1)
    with mock.patch.object(Stager, "stage", side_effect=MemoryError("no room")):
        trained.booster.save_checkpoint(tmp_path, trained.state, use_async="overlap")
        trained.train(1)
        with pytest.raises(CheckpointError, match="no room"):
            trained.booster.wait()
    assert not PROCESS.step_guard.snapshots


def test_a_misspelt_mode_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'overlap', not 'overlapped'"):
        CheckpointManager(Booster("cpu"), tmp_path, {}, use_async="overlapped")


def test_wait_removes_the_hook_on_all_optimizers(tmp_path):
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    booster, model = Booster("cpu"), torch.nn.Linear(2, 2)
    booster.wait()
    before = len(hooks)
    for _ in range(2):
        booster.save_model(model, tmp_path / "m", use_async="overlap")
        assert len(hooks) == before + 1
    booster.wait()
    assert len(hooks) == before


def step_in_a_forked_child(folder):
    booster, model = Booster("cpu"), torch.nn.Linear(2, 2)
    warm_up(lambda: booster.save_model(model, folder / "m", use_async="overlap"), booster)
    with copy_held_up():
        booster.save_model(model, folder / "m", use_async="overlap")
        child = multiprocessing.Process(target=torch.optim.SGD(model.parameters()).step, daemon=True)
        child.start()
        child.join(20)
        status = child.exitcode
        child.kill()
    booster.wait()
    return status


def test_a_forked_child_does_not_wait_for_its_parents_copy(tmp_path):
    assert run(1, step_in_a_forked_child, tmp_path) == [0]
