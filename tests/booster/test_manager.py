import contextlib
import math
import multiprocessing
import os
import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist

from booster import (
    Booster,
    CheckpointDamagedError,
    CheckpointError,
    CheckpointManager,
    CheckpointMismatchError,
    CheckpointTimeoutError,
)
from booster.checkpoint_io import CheckpointIO
from tests import faults
from tests.checkpoint_io.test_faults import on_first_rank
from tests.checkpoint_io.test_whole_run import Box
from tests.ranks import FORKSERVER, run
from tests.training import assert_same, flip, rank, start, values_of


def manager_of(root, box=None, **options):
    return CheckpointManager(Booster("cpu"), root, {"box": box or Box(0)}, **options)


def folders(root):
    return sorted(int(path.name[5:]) for path in root.glob("step-?????????"))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [2, 4, 6, 8, 10, 12]),
        ({"best_metric": "loss"}, [2, 4, 6, 8, 10, 12]),
        ({"keep_last": 2}, [10, 12]),
        ({"keep_every": 8}, [8, 12]),
        ({"keep_last": 1, "best_metric": "loss"}, [4, 12]),
        ({"keep_best": 2, "best_metric": "loss", "best_mode": "max", "use_async": False}, [8, 10, 12]),
    ],
)
def test_what_is_saved_and_kept(tmp_path, options, kept):
    losses = {2: math.nan, 4: 1.0, 6: 1.0, 8: 9.0, 10: torch.tensor([5.0]), 12: 3.0}
    for steps in (range(7), range(7, 14)):  # the best is remembered across a restart
        with manager_of(tmp_path, every_steps=2, **options) as manager:
            manager.resume()
            saved = [step for step in steps if manager.maybe_save(step, {"step": step}, {"loss": losses.get(step)})]
    assert saved == [8, 10, 12] and manager.steps() == folders(tmp_path) == kept
    assert manager.best_step() == (None if "best_metric" not in options else 8 if "best_mode" in options else 4)
    assert manager.path(12) == tmp_path / "step-000000012" and manager.metadata == {"step": 12}


def test_commit_order_beats_step_numbers_and_times(tmp_path):
    with manager_of(tmp_path, keep_last=3) as manager:
        for step in (500, 600, 700, 100):
            manager.save(step, {"step": step})
    os.utime(manager.path(100) / "checkpoint.json", (0, 0))
    with manager_of(tmp_path, keep_last=3) as manager:
        assert (manager.resume(), manager.metadata, manager.steps()) == (100, {"step": 100}, [100, 600, 700])


def test_only_its_own_files_are_pruned(tmp_path):
    Booster("cpu").save_checkpoint(tmp_path / "step-000000001", {"box": Box(1)})
    (tmp_path / "step-000000002").mkdir()
    (tmp_path / "step-000000002/notes").touch()
    with manager_of(tmp_path, keep_last=1) as manager:
        assert manager.resume() == 1
        manager.save(3)
        manager.wait()
        for name in ("best", "step-000000009"):
            shutil.copytree(manager.path(3), tmp_path / name)
        (manager.path(3) / "samples.txt").touch()
        manager.save(4)
        assert manager.steps() == [1, 4, 9] and manager.resume() == 4
    assert (tmp_path / "step-000000002/notes").exists() and (tmp_path / "best/checkpoint.json").exists()
    assert [path.name for path in manager.path(3).iterdir()] == ["samples.txt"]


def failing_save(root, use_async):
    trained = start("zero3").train(1)
    with CheckpointManager(trained.booster, root, trained.state, keep_last=1, use_async=use_async) as manager:
        manager.save(1)
        manager.wait()
        with faults.failing("pwrite") if rank() else contextlib.nullcontext(), pytest.raises(CheckpointError):
            manager.save(2)
            manager.wait()
        assert manager.steps() == [1] and manager.resume() == 1
        manager.save(3)
    dist.barrier()
    assert {path.name for path in root.iterdir()} == {".booster-lock", "step-000000003"}


@pytest.mark.parametrize("use_async", [False, True])
def test_keep_one_and_the_next_save_fails(tmp_path, use_async):
    run(2, failing_save, tmp_path, use_async)


def skipping(root):
    trained, expected = start("zero3"), {}
    with CheckpointManager(trained.booster, root, trained.state) as manager:
        for step in range(5):  # the optimizer has no state at step 0
            manager.save(step)
            expected[step] = (trained.values(), torch.get_rng_state())
            trained.train(1), torch.rand(1)
    for step, damage, name in [
        (4, flip, "optimizer/optimizer-00002-of-00002.safetensors"),
        (3, os.unlink, "_rng/state-00002-of-00002.safetensors"),
        (2, os.unlink, "checkpoint.json"),
        (1, flip, "checkpoint.json"),
    ]:
        on_first_rank(damage, manager.path(step) / name)
        fresh = start("zero3", seed=step)
        with CheckpointManager(fresh.booster, root, fresh.state) as manager, pytest.warns(UserWarning) as caught:
            assert manager.resume() == step - 1
        assert len(caught) == 5 - step and any(f"{manager.path(step) / name}" in str(w.message) for w in caught)
        assert_same((fresh.values(), torch.get_rng_state()), expected[step - 1])

    on_first_rank(flip, manager.path(0) / "modeling/model-00002-of-00002.safetensors")
    fresh = start("zero3", seed=9)
    before = (fresh.values(), torch.get_rng_state())
    with CheckpointManager(fresh.booster, root, fresh.state) as manager, pytest.warns(UserWarning):  # noqa: SIM117
        with pytest.raises(CheckpointDamagedError, match="None of the checkpoints"):
            manager.resume()
    assert_same((fresh.values(), torch.get_rng_state()), before)


def test_resume_skips_damage_and_leaves_no_trace_of_it(tmp_path):
    run(2, skipping, tmp_path)
    assert folders(tmp_path) == [0, 1, 2, 3, 4]


def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path):
    with manager_of(tmp_path, keep_last=2) as manager:
        manager.save(1), manager.save(3)
    flip(manager.path(3) / "box")
    with manager_of(tmp_path, keep_last=2) as manager, pytest.warns(UserWarning, match="Skipping"):
        manager.save(manager.resume() + 1)
    assert manager.steps() == [1, 2]


def test_a_checkpoint_that_does_not_fit_is_not_skipped(tmp_path):
    with manager_of(tmp_path) as manager:
        manager.save(1)
    with (
        CheckpointManager(Booster("cpu"), tmp_path, {"other": Box()}) as manager,
        pytest.raises(CheckpointMismatchError),
    ):
        manager.resume()
    with (
        CheckpointManager(Booster("cpu"), tmp_path, {"other": Box()}) as manager,
        pytest.warns(UserWarning, match="Not"),
    ):
        assert manager.resume(strict=False) == 1


def hold(root, ready):
    with manager_of(root):
        ready.set()
        time.sleep(100)


def second_job(root):
    with pytest.raises(CheckpointError, match="Another live job"), manager_of(root):
        pass


def test_two_live_jobs_on_one_folder(tmp_path):
    ready = FORKSERVER.Event()
    job = FORKSERVER.Process(target=hold, args=(tmp_path, ready))
    job.start()
    try:
        assert ready.wait(100)
        run(2, second_job, tmp_path)
        assert manager_of(tmp_path).steps() == []
    finally:
        job.kill()
        job.join()
    forgotten = manager_of(tmp_path)
    forgotten.save(1)
    with manager_of(tmp_path) as manager:
        assert manager.resume() == 1


def preempted(root, how):
    trained, handler = start("ddp"), signal.getsignal(signal.SIGTERM)
    loader = trained.booster.plugin.prepare_dataloader(range(200), 1, num_workers=1, collate_fn=lambda _: os.getpid())
    with CheckpointManager(trained.booster, root, {**trained.state, "data": loader}, every_steps=2) as manager:
        for step, worker in enumerate(loader, 1):
            trained.train(1)
            if step == 2 and how != "request":  # as a launcher does, signal the workers too
                os.spawnlp(os.P_WAIT, "sh", "sh", "-c", f"kill -{int(how)} {worker}")
            if step == 7 and rank() == 1:
                # Unlike os.kill, raise_signal cannot be delivered to another thread, and so a step late.
                manager.request_stop() if how == "request" else signal.raise_signal(how)
            manager.maybe_save(step)
            if manager.should_stop():
                assert (manager.path(step) / "checkpoint.json").exists()
                break
    assert signal.getsignal(signal.SIGTERM) == handler
    return step, manager.steps()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGUSR1, "request"])
def test_a_stop_on_one_rank_saves_the_same_step_on_all(tmp_path, how):
    """It is the next step if a rank had gone on before it heard."""
    assert run(3, preempted, tmp_path, how) in ([(step, [2, 4, 6, step])] * 3 for step in (7, 8))


def slow_rank_is_signalled_in_the_last_step(root):
    trained = start("ddp")
    with CheckpointManager(trained.booster, root, trained.state) as manager:
        for step in range(1, 7):
            if (step, rank()) == (6, 1):
                signal.raise_signal(signal.SIGTERM)
                time.sleep(0.3)
            trained.train(1)
            time.sleep(0.3 * ((step, rank()) == (6, 1)))
            manager.maybe_save(step)
        return manager.should_stop(), manager.steps()


def test_a_signal_within_a_step_is_heard_at_its_end_however_slow_that_rank_is(tmp_path):
    assert run(3, slow_rank_is_signalled_in_the_last_step, tmp_path) == [(True, [6])] * 3


def own_loop(root):
    with CheckpointManager(Booster("cpu", plugin="ddp"), root, {}) as manager:
        for step in range(9):
            if (step, rank()) == (4, 1):
                manager.request_stop()
            if manager.should_stop():
                return step


def test_stopping_without_maybe_save(tmp_path):
    assert run(2, own_loop, tmp_path) == [4, 4]


def by_the_clock(root):
    now, real = [0.0], time.monotonic
    time.monotonic = lambda: real() + now[0]
    with CheckpointManager(Booster("cpu", plugin="ddp"), root, {}, every_seconds=3500) as manager:
        saved = []
        for step in range(1, 10):
            now[0] += 1000 * rank()  # only rank 1's clock runs
            saved += [step] * manager.maybe_save(step)
            manager.wait()
    return saved


def test_ranks_agree_on_the_time(tmp_path):
    assert run(2, by_the_clock, tmp_path) == [[4, 8], [4, 8]]


def out_of_step(root):
    with CheckpointManager(Booster("cpu", plugin="ddp", checkpoint_timeout=3), root, {}, every_steps=1) as manager:
        with pytest.raises(CheckpointError, match="different steps, from 1 to 2"):
            manager.maybe_save(1 + rank())
        with pytest.raises(CheckpointError, match=r"metrics\['loss'\] must be a number"):
            manager.save(1, metrics={"loss": "low" if rank() else 1})
        if rank() == 0:
            with pytest.raises(CheckpointTimeoutError, match="did not call maybe_save"):
                manager.maybe_save(3)
        dist.barrier()


def test_ranks_out_of_step(tmp_path):
    run(2, out_of_step, tmp_path)


@pytest.mark.parametrize("options", [{"keep_last": 0}, {"every_steps": 0.5}, {"keep_best": 1}, {"best_mode": "low"}])
def test_bad_options(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        manager_of(tmp_path, **options)


def test_a_step_saved_again_keeps_its_metrics(tmp_path):
    with manager_of(tmp_path, keep_last=1, best_metric="loss", every_steps=5) as manager:
        manager.save(2, metrics={"loss": 1})
        manager.save(2)
        manager.save(3, metrics={"loss": 4})
        with pytest.warns(UserWarning, match="not due are dropped"):
            manager.maybe_save(4, metrics={"loss": 0})
    assert (manager.steps(), manager.best_step()) == ([2, 3], 2)


def repaired(root):
    with CheckpointManager(Booster("cpu", plugin="ddp"), root, {"box": Box()}, use_async=False) as manager:
        manager.save(1), manager.save(2)
        on_first_rank(flip, manager.path(2) / "box")
        with pytest.warns(UserWarning, match="Skipping"):
            manager.save(manager.resume() + 1)
        return manager.steps()


def test_a_damaged_step_that_is_saved_again_counts_on_all_ranks(tmp_path):
    assert run(2, repaired, tmp_path) == [[1, 2], [1, 2]]


def test_running_out_of_memory_is_not_damage(tmp_path, monkeypatch):
    def exhausted(*args, **kwargs):
        raise torch.OutOfMemoryError("out of memory")

    trained, fresh = start("single"), start("single")
    with CheckpointManager(trained.booster, tmp_path, trained.state) as manager:
        manager.save(0)
        manager.save(trained.train(1).step)
    monkeypatch.setattr(torch, "empty_like", exhausted)
    with CheckpointManager(fresh.booster, tmp_path, fresh.state) as manager:  # noqa: SIM117
        with pytest.raises(CheckpointError, match=r"failed\. OutOfMemoryError"):
            manager.resume()


def forked_child(root):
    with manager_of(root):
        child = multiprocessing.Process(target=time.sleep, args=(60,))
        child.start()
        time.sleep(0.3)
        child.terminate()
        child.join()
    return child.exitcode


def test_forked_children_can_still_be_terminated(tmp_path):
    assert run(1, forked_child, tmp_path) == [-signal.SIGTERM]


def without_a_booster(folder):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        return {"model": model, "optimizer": torch.optim.AdamW(model.module.named_parameters())}

    state = build(0)
    with CheckpointManager(CheckpointIO(), folder, state, every_steps=2, keep_last=1) as manager:
        for step in range(1, 5):
            state["model"](torch.ones(4)).sum().backward()
            state["optimizer"].step()
            manager.maybe_save(step)
    with CheckpointManager(CheckpointIO(), folder, loaded := build(1)) as manager:
        assert (manager.resume(), manager.steps()) == (4, [4])
    assert_same(values_of(**loaded), values_of(**state))


def test_the_manager_takes_a_bare_checkpoint_io(tmp_path):
    run(2, without_a_booster, tmp_path)
    with pytest.raises(TypeError, match=r"or a CheckpointIO\(\) first, not Linear"):
        CheckpointManager(torch.nn.Linear(1, 1), tmp_path, {})
    with pytest.raises(CheckpointError, match=r"build it from model.named_parameters"):
        CheckpointManager(
            CheckpointIO(), tmp_path, {"optimizer": torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())}
        )
