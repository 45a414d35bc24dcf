"""Which states in memory belong to a run, when they are freed, and what happens without room for them."""

import errno
import gc
import logging
import os
import shutil
import subprocess
import sys
import threading
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from booster import Booster, CheckpointError, CheckpointManager, CheckpointMismatchError
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.memory import host_folder, share
from booster.checkpoint_io.memory.slot import read_share
from booster.checkpoint_io.storage import host_memory
from tests import faults
from tests.checkpoint_io.test_whole_run import Box
from tests.memory.jobs import Failure, held, use_memory_of
from tests.ranks import run
from tests.training import flip, rank, start

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "memory-a").mkdir()
    monkeypatch.setenv("BOOSTER_MEMORY_DIR", str(tmp_path / "memory-a"))
    return tmp_path / "run"


def manager_of(root, weight=None, **options):
    weight = torch.nn.Parameter(torch.zeros(4000)) if weight is None else weight
    return CheckpointManager(Booster("cpu"), root, {"weight": weight}, **{"memory_every": 1, **options})


def fail_at(root, last, *, nan_from=None, **options):
    """The weight is the number of its step. Returns the step that it resumed."""
    weight = torch.nn.Parameter(torch.zeros(4000))
    with suppress(Failure), manager_of(root, weight, **options) as manager:
        resumed = manager.resume()
        assert weight.eq(resumed).all()
        for step in range(resumed + 1, last + 1):
            weight.data.fill_(torch.nan if nan_from and step >= nan_from else step)
            manager.maybe_save(step)
            manager.wait()
        raise Failure
    return resumed


def resumed_step(root, **options):
    return fail_at(root, 0, **options)


def test_only_multiples_and_saves_are_kept_and_resuming_twice_finds_the_same(root):
    fail_at(root, 2, memory_every=3)
    assert not held(root.parent)
    assert fail_at(root, 7, memory_every=3, every_steps=5) == 0
    assert resumed_step(root) == resumed_step(root) == 6
    assert fail_at(root, 11, memory_every=3, every_steps=5) == 6
    assert resumed_step(root) == 10 and manager_of(root).steps() == [5, 10]


def remove_contents(root, pattern):
    for path in root.glob(pattern):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    ("every_steps", "change", "expected"),
    [
        (None, shutil.rmtree, 0),
        (None, lambda root: remove_contents(root, "[!.]*"), 0),
        (None, lambda root: root.rename(root.with_name("old")), 0),
        (3, lambda root: remove_contents(root, "step-*"), 0),
        (3, lambda root: remove_contents(root, "step-*6"), 3),
        (3, lambda root: fail_at(root, 9, every_steps=3, memory_every=None), 9),
        (None, lambda root: fail_at(root, 3, every_steps=2, memory_every=None), 2),
    ],
)
def test_a_stale_state_is_never_resumed(root, every_steps, change, expected):
    fail_at(root, 8, every_steps=every_steps)
    change(root)
    is_orphan = every_steps and expected < 6
    with pytest.warns(UserWarning, match="follows step 6, which has been removed") if is_orphan else nullcontext():
        assert fail_at(root, expected + 1) == expected
    assert resumed_step(root) == expected + 1
    assert len(list(root.parent.glob("memory-a/*"))) == 1


def test_removing_the_checkpoint_of_the_last_state_removes_the_state(root):
    fail_at(root, 3, every_steps=3)
    remove_contents(root, "step-*")
    with pytest.warns(UserWarning, match="follows step 3, which has been removed"):
        assert resumed_step(root) == 0


def test_a_run_that_ends_where_it_resumed_is_told_that_the_state_goes(root, caplog):
    fail_at(root, 3)
    with manager_of(root) as manager:
        manager.resume()
    assert "resumed step 3 from memory, and ends without" in caplog.text and not held(root.parent)


def test_a_copy_of_a_run_leaves_its_memory_alone(root):
    fail_at(root, 5, every_steps=3)
    shutil.copytree(root, copy := root.with_name("copy"))
    (link := root.with_name("link")).symlink_to(root)
    assert (resumed_step(copy), resumed_step(root), resumed_step(link)) == (3, 5, 5)


def test_a_restored_backup_goes_on_from_its_own_checkpoints(root):
    fail_at(root, 4, every_steps=3)
    shutil.copytree(root, backup := root.with_name("backup"))
    fail_at(root, 8)
    shutil.rmtree(root)
    backup.rename(root)
    assert resumed_step(root) == resumed_step(root) == 3


def test_a_job_outlives_the_removal_of_its_memory(root):
    with manager_of(root) as manager:
        for step in (1, 2):
            manager.maybe_save(step)
        remove_contents(root.with_name("memory-a"), "*")
        with pytest.warns(UserWarning, match="RemoveIPC"):
            manager.maybe_save(3)
        manager.maybe_save(4)
        assert manager.resume() == 4
    assert not list(root.parent.glob("memory-a/*"))


def test_a_rollback_gives_up_later_states_even_those_out_of_reach(root):
    fail_at(root, 5, every_steps=3)
    shutil.copytree(memory := root.with_name("memory-a"), absent := root.with_name("absent"))
    with suppress(Failure), manager_of(root) as manager:
        assert manager.resume(step=3) == 3
        raise Failure
    shutil.rmtree(memory)
    absent.rename(memory)
    assert fail_at(root, 4) == 3 and resumed_step(root) == 4


def test_a_step_in_memory_can_be_chosen(root):
    fail_at(root, 5)
    with suppress(Failure), manager_of(root) as manager:
        assert manager.resume(step=4) == 4
        raise Failure
    assert resumed_step(root) == 4


def test_a_script_that_forgets_to_resume_is_warned(root):
    fail_at(root, 5)
    with manager_of(root) as manager, pytest.warns(UserWarning, match="up to step 5, and resume.. was not called"):
        manager.maybe_save(1)


def test_a_state_that_does_not_fit_raises_and_stays(root):
    fail_at(root, 2)
    with pytest.raises(CheckpointMismatchError, match="memory:"), manager_of(root, torch.zeros(3)) as manager:
        manager.resume()
    assert resumed_step(root) == 2


def slot_of(root, step):
    return next(path.parent for path in held(root.parent, "record") if read_share(path.parent).history.step == step)


@pytest.mark.parametrize(
    "damage", [flip, lambda path: flip(path, 100), lambda path: os.truncate(path, 5000), os.unlink]
)
def test_a_damaged_state_gives_way_to_the_one_before_and_then_to_the_disk(root, damage):
    fail_at(root, 5, every_steps=2)
    damage(slot_of(root, 5) / "0.safetensors")
    with pytest.warns(UserWarning, match="Skipping the checkpoint memory:.*step-000000005"):
        assert fail_at(root, 6) == 4
    for step in (5, 6):
        damage(slot_of(root, step) / "0.safetensors")
    with pytest.warns(UserWarning, match="Skipping the checkpoint memory:"):
        assert resumed_step(root) == 4


def test_a_damaged_record_or_one_of_another_release_is_passed_over(root):
    fail_at(root, 5)
    flip(slot_of(root, 5) / "record", -20)
    assert resumed_step(root) == 4
    with mock.patch.object(share, "_LAYOUT", "another"):
        assert resumed_step(root) == 0


def test_memory_serves_when_the_checkpoint_that_it_follows_is_damaged(root):
    fail_at(root, 5, every_steps=2)
    flip(root / "step-000000004/checkpoint.json", 100)
    with pytest.warns(UserWarning, match="Skipping the checkpoint .*step-000000004"):
        assert resumed_step(root) == 5


@pytest.mark.parametrize(("nan_from", "expected"), [(7, 6), (6, 4)])
def test_weights_that_are_not_finite_are_passed_over(root, nan_from, expected):
    fail_at(root, 7, every_steps=4, nan_from=nan_from)
    with pytest.warns(UserWarning, match="NaN or infinite"):
        assert resumed_step(root) == expected


def fail_while_writing(root, last):
    """The save of step 3 never reaches the disk."""
    weight, gate = torch.nn.Parameter(torch.zeros(4000)), threading.Event()

    def hold_up(*_):
        gate.wait(60)
        raise OSError(errno.EIO, "The job dies")

    options = {"best_metric": "loss", "mirror": root.with_name("mirror"), "mirror_every": 9}
    with (
        pytest.warns(UserWarning, match="failed as well"),
        suppress(Failure),
        manager_of(root, weight, **options) as manager,
    ):
        manager.resume()
        with faults.before(["pwrite"], hold_up):
            for step in range(1, last + 1):
                weight.data.fill_(step)
                manager.save(3, {"at": 3}, {"loss": 0.5}, mirror=True) if step == 3 else manager.maybe_save(step)
            gate.set()
            PROCESS.saves.join()
        raise Failure
    assert manager.steps() == []
    return options


@pytest.mark.parametrize("last", [3, 4, 7])
def test_a_save_that_the_failure_cut_short_is_finished_by_resume(root, last):
    options = fail_while_writing(root, last)
    assert resumed_step(root, **options) == resumed_step(root, **options) == last
    assert manager_of(root, **options).best_step() == 3
    for place in (root, options["mirror"]):
        weight = torch.zeros(4000)
        assert Booster("cpu").load_checkpoint(place / "step-000000003", {"weight": weight}) == {"at": 3}
        assert weight.eq(3).all()


def test_if_that_save_is_gone_the_next_step_is_saved(root):
    options = fail_while_writing(root, 7)
    shutil.rmtree(slot_of(root, 3))
    with pytest.warns(UserWarning, match="save of step 3 was not finished"):
        assert fail_at(root, 9, **options) == 7
    assert manager_of(root).steps() == [8] and resumed_step(root, **options) == 9


def test_frequent_failures_do_not_put_off_a_save_by_the_clock(root):
    with suppress(Failure), manager_of(root, every_seconds=600) as manager:
        manager.resume()
        manager._saved_at -= 400
        assert not manager.maybe_save(1)
        raise Failure
    with manager_of(root, every_seconds=600) as manager:
        assert not manager.maybe_save(manager.resume() + 1)
        manager._saved_at -= 200
        assert manager.maybe_save(3)


def test_a_step_from_memory_is_saved_on_a_stop_and_all_is_then_freed(root):
    fail_at(root, 3)
    gc.collect()  # The failed manager stands for a process that is gone.
    with manager_of(root) as manager:
        step = manager.resume()
        manager.request_stop()
        assert manager.maybe_save(step) and manager.should_stop()
    assert not list(root.parent.glob("memory-a/*"))
    assert [path.name for path in root.glob("[!.]*")] == ["step-000000003"]
    assert str(root.with_name("memory-a")) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("error", "stays"), [(SystemExit(0), False), (SystemExit(1), True), (KeyboardInterrupt(), True)]
)
@pytest.mark.parametrize("closing", ["with", "finally"])
def test_memory_is_freed_only_by_a_good_end(root, closing, error, stays):
    manager = manager_of(root)
    with suppress(BaseException):
        try:
            if closing == "with":
                with manager:
                    manager.maybe_save(1)
                    raise error
            manager.maybe_save(1)
            raise error
        finally:
            manager.close()
    assert bool(held(root.parent)) == stays


@pytest.mark.slow
def test_a_manager_that_is_never_closed_keeps_memory_only_after_an_exception(root):
    script = (
        "import sys, torch, booster\n"
        "run = booster.CheckpointManager(booster.Booster('cpu'), sys.argv[1], {'w': torch.ones(9)}, memory_every=1)\n"
        "step = run.resume() + 1\n"
        "run.maybe_save(step)\n"
        "assert step == 2"
    )
    for status in (1, 0):
        assert subprocess.run([sys.executable, "-c", script, root], capture_output=True).returncode == status
        assert bool(held(root.parent)) == bool(status)


def test_what_a_removed_run_left_is_cleared_by_any_later_job(root, monkeypatch):
    fail_at(gone := root.with_name("gone"), 2)
    fail_at(waiting := root.with_name("waiting"), 2)
    with manager_of(live := root.with_name("live")) as manager:
        manager.maybe_save(1)
        for folder in (gone, live):
            remove_contents(folder, "in-memory*")
        assert resumed_step(root) == 0 and len(held(root.parent, "root")) == 3
        monkeypatch.setattr(host_folder, "_RESTART_SECONDS", 0)
        assert resumed_step(root) == 0
        assert {path.read_text() for path in held(root.parent, "root")} == {str(waiting), str(live)}


def test_callbacks_logs_and_reports(root, caplog):
    booster, calls, reports = Booster("cpu"), [], []

    def note(event):
        return lambda path, metadata: (calls.append((event, path)), metadata.setdefault("added", event))

    events = {event: note(event) for event in ("before_save", "after_commit", "after_load")}
    booster.add_checkpoint_callbacks(**events, on_report=reports.append)
    caplog.set_level(logging.INFO, "booster")
    with CheckpointManager(booster, root, {"box": Box(0)}, memory_every=2) as manager:
        assert [manager.maybe_save(step) for step in (1, 2, 2)] == [False] * 3
        assert not caplog.records and manager.wait() is None and manager.steps() == []
        assert (manager.resume(), manager.metadata) == (2, {"added": "before_save"})
    assert calls == [("before_save", manager.path(2)), ("after_load", manager.path(2))]
    assert [report.operation for report in reports] == ["memory", "load"] and reports[0].bytes > 0
    assert reports[1].path == f"memory:{manager.path(2)}"


def with_room(nbytes):
    return mock.patch.object(shutil, "disk_usage", lambda path: SimpleNamespace(free=nbytes))


def test_too_little_room_is_an_error_at_the_start(root):
    fail_at(other := root.with_name("other"), 2)
    model = torch.nn.Linear(500, 500)
    optimizer = torch.optim.AdamW(model.parameters())
    manager = CheckpointManager(Booster("cpu"), root, {"model": model, "optimizer": optimizer}, memory_every=1000)
    with with_room(10**6), pytest.raises(CheckpointError, match=rf"needs over 2.0 MB .* has 1.0 MB.*shm-size.*{other}"):
        manager.resume()
    with (
        mock.patch.object(host_memory, "free_bytes", lambda: {"job": 10**6}),
        pytest.raises(CheckpointError, match="cgroup"),
    ):
        manager.resume()
    # The optimizer has no state before its first step.
    with with_room(5 * 10**6), pytest.raises(CheckpointError, match=r"needs 6\.\d MB"), manager:
        assert manager.resume() == 0
        model(torch.ones(500)).sum().backward()
        optimizer.step()
        manager.maybe_save(1)
    assert len(held(root.parent, "root")) == 1


def memory_fills_on_one_rank(folder):
    use_memory_of(folder)
    trained = start("zero3").train(1)
    with CheckpointManager(trained.booster, folder / "run", trained.state, memory_every=1) as manager:
        manager.maybe_save(1)
        with faults.failing("fallocate", errno.ENOSPC, lambda *_: rank() == 1):
            with pytest.raises(CheckpointError, match=r"No space left.*on rank 1"):
                manager.maybe_save(2)
            assert manager.resume() == 1
        manager.maybe_save(2)
        assert manager.resume() == 2


def test_memory_that_fills_later_raises_on_all_ranks_and_loses_nothing(tmp_path):
    run(2, memory_fills_on_one_rank, tmp_path)


@pytest.mark.parametrize(
    "options",
    [{"memory_every": 0}, {"memory_every": 1.5}, {"memory_replicas": -1}, {"memory_every": None, "memory_replicas": 1}],
)
def test_bad_options(root, options):
    with pytest.raises(ValueError, match="memory_"):
        manager_of(root, **options)


def test_a_missing_folder_is_named_and_replicas_on_one_host_warn(root, monkeypatch):
    with pytest.warns(UserWarning, match="memory_replicas=1 has no effect"):
        assert resumed_step(root, memory_replicas=1) == 0
    monkeypatch.setenv("BOOSTER_MEMORY_DIR", str(root / "nowhere"))
    with pytest.raises(CheckpointError, match=r"nowhere is no folder.*BOOSTER_MEMORY_DIR"):
        resumed_step(root)


def test_a_run_in_a_bucket_with_a_mirror(root, bucket):
    options = {"every_steps": 2, "mirror": root, "storage_options": bucket.options}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        assert fail_at(f"{bucket.url}/run", 3, **options) == 0
        assert resumed_step(f"{bucket.url}/run", **options) == 3
