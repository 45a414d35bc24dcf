"""A run never destroys its last good state, and people can go back to it."""

import errno
import gc
import math
import os
import shutil
import signal
import time
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from booster import (
    Booster,
    CheckpointDamagedError,
    CheckpointError,
    CheckpointManager,
    CheckpointMissingError,
    CheckpointTimeoutError,
    read_tensors,
)
from booster.checkpoint_io.storage import posix
from tests import faults
from tests.booster.test_manager import folders, manager_of
from tests.checkpoint_io.test_interrupts import passing_threads
from tests.checkpoint_io.test_whole_run import Box
from tests.ranks import run
from tests.training import DEEPSPEED, assert_same, flip, from_all, rank, start, values_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return " ".join(str(each.message) for each in caught)


def diverge(plugin, root):
    trained = start(plugin, "sgd")

    def train_and_save():
        with CheckpointManager(trained.booster, root, trained.state, keep_last=2) as manager:
            for step in range(1, 6):
                trained.optimizer.param_groups[0]["lr"] = 0.1 if step < 3 else math.nan
                trained.train(1)
                manager.save(step)

    assert ("NaN or infinite values in trainable weights" in warnings_of(train_and_save)) == (rank() == 0)
    assert folders(root) == [2, 4, 5]
    trained = start(plugin, "sgd")
    with CheckpointManager(trained.booster, root, trained.state) as manager:
        with pytest.warns(UserWarning, match="Skipping the steps 4, 5, whose weights hold NaN"):
            assert manager.resume() == 2
        assert all(value.isfinite().all() for value in values_of(trained.model)["weights"].values())


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize("plugin", ["ddp", "zero3", DEEPSPEED[2]])
def test_the_newest_finite_checkpoint_stays_and_resumes(tmp_path, plugin):
    run(2, diverge, plugin, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
def test_one_bad_element_is_found_in_any_type(tmp_path, dtype, value):
    model = nn.ParameterDict({name: torch.zeros(2_500_001, dtype=dtype) for name in ("first", "second", "frozen")})
    model["first"].data[:2] = torch.tensor([1, -1], dtype=dtype) * torch.finfo(dtype).max
    model["frozen"].requires_grad_(False).data[0] = value
    model.register_buffer("mask", torch.tensor([value]))
    Booster("cpu").save_model(model, tmp_path / "model.safetensors")
    model["second"].data[-1] = value
    with pytest.warns(UserWarning, match=r"such as 'second'\."):
        Booster("cpu").save_model(model, tmp_path / "model.safetensors")


def test_a_run_with_no_finite_checkpoint_resumes_with_a_warning(tmp_path):
    model = nn.ParameterList([torch.tensor([-math.inf])])
    with CheckpointManager(Booster("cpu"), tmp_path, {"model": model}, use_async=False, keep_last=1) as manager:
        warnings_of(lambda: [manager.save(step) for step in (1, 2)])
        with pytest.warns(UserWarning, match="No finite checkpoint"):
            assert manager.resume() == 2
    assert folders(tmp_path) == [2]


def overwrite_with_nan(root, use_async):
    weight = nn.Parameter(torch.ones(3))
    with CheckpointManager(Booster("cpu", plugin="ddp"), root, {"weight": weight}, use_async=use_async) as manager:
        manager.save(1)
        weight.data[1] = math.nan
        with pytest.raises(CheckpointError, match="would replace the newest finite checkpoint"):
            manager.save(1)
            manager.wait()
        assert manager.resume() == 1 and weight.tolist() == [1, 1, 1]


@pytest.mark.parametrize("use_async", [False, True])
def test_nan_weights_do_not_replace_the_last_finite_checkpoint(tmp_path, use_async):
    run(2, overwrite_with_nan, tmp_path, use_async)


def test_a_step_that_was_rolled_back_is_not_the_best(tmp_path):
    with CheckpointManager(Booster("cpu"), tmp_path, {"model": nn.Linear(1, 1)}, best_metric="loss") as manager:
        for step in (1, 2):
            manager.save(step, metrics={"loss": 1 / step})
        manager.resume(step=1)
        assert manager.best_step() == 1


def drift(plugin, folder):
    trained = start(plugin).train(1)

    def save():
        trained.booster.save_checkpoint(folder, trained.state, use_async=True)
        trained.booster.wait()

    assert "drifted" not in warnings_of(save)
    trained.optimizer.param_groups[0]["lr"] *= 1 + rank()
    weights = from_all(values_of(trained.train(1).model)["weights"])
    assert ("differs between ranks 0 and 1, so the replicas have drifted" in warnings_of(save)) == (rank() == 0)
    saved = read_tensors(folder)
    assert_same({name: saved[name] for name in weights[0]}, dict(weights[0]))


@pytest.mark.parametrize("plugin", ["ddp", "hybrid"])
def test_replicas_that_have_drifted_are_not_mixed(tmp_path, plugin):
    run(2, drift, plugin, tmp_path)


def unmarked(folder):
    for size in (100, 10_000, 10_000_000):
        box = Box([torch.zeros(3)] * 100 + [torch.zeros(size)])
        assert warnings_of(lambda box=box: Booster("cpu", plugin="ddp").save_checkpoint(folder, {"box": box})) == ""
        box.value[-1][7] = rank()
        text = warnings_of(lambda box=box: Booster("cpu", plugin="ddp").save_checkpoint(folder, {"box": box}))
        assert ("state['box'] differs between ranks" in text) == (rank() == 0)


def test_an_unmarked_per_rank_object_warns_at_any_size(tmp_path):
    run(2, unmarked, tmp_path)


def saved_run(root, steps=(10, 20, 30), **options):
    with manager_of(root, box := Box(), **options) as manager:
        for box.value in steps:
            manager.save(box.value)


@pytest.mark.parametrize("mirrored", [False, True])
def test_going_back_lasts_without_another_save(tmp_path, mirrored):
    root, options = tmp_path / "run", {"mirror": tmp_path / "mirror"} if mirrored else {}
    saved_run(root, **options)
    with manager_of(root, box := Box(), **options) as manager:
        with pytest.raises(CheckpointMissingError, match=r"no step 15.*30, 20, 10"):
            manager.resume(step=15)
        assert (manager.resume(step=10), box.value) == (10, 10)
    if mirrored:
        shutil.rmtree(root)
    with manager_of(root, **options) as manager:
        assert (manager.resume(), manager.steps()) == (10, [10, 20, 30])
        manager.save(20)
    with manager_of(root, **options) as manager:
        assert manager.resume() == 20
        assert manager.resume(step=30) == manager.resume() == 30


def test_steps_that_were_rolled_back_are_pruned_first_and_never_resumed(tmp_path):
    saved_run(tmp_path)
    with manager_of(tmp_path, keep_last=3) as manager:
        manager.resume(step=10)
        manager.save(11)
        assert manager.steps() == [10, 11, 30]
        for step in (10, 11):
            (manager.path(step) / "box").write_text("{}")
        with pytest.warns(UserWarning), pytest.raises(CheckpointDamagedError, match="30 were rolled back"):
            manager.resume()
        for step in range(12, 16):
            manager.save(step)
    assert list(tmp_path.glob(".step*")) == []


def test_a_restart_that_forgets_to_resume_is_warned_before_any_pruning(tmp_path):
    saved_run(tmp_path)
    with manager_of(tmp_path, keep_last=1) as manager, pytest.raises(UserWarning, match="earlier run, up to step 30"):
        manager.save(1)
    assert folders(tmp_path) == [10, 20, 30]
    booster = Booster("cpu")
    with CheckpointManager(booster, tmp_path, {"box": Box()}) as manager:
        booster.load_checkpoint(manager.path(30), {"box": Box()})
        manager.save(31)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("step as root", "is itself one checkpoint"),
        ("parent as root", "run is the folder of a run"),
        ("renamed", "step-3 is a checkpoint, but is not named"),
        ("only tensors", "step-000000003 holds saved state, but no checkpoint.json"),
    ],
)
def test_resume_names_what_it_saw_before_it_starts_over(tmp_path, mistake, words):
    root, step = tmp_path / "run", tmp_path / "run/step-000000003"
    saved_run(root, [3])
    if mistake == "renamed":
        step.rename(root / "step-3")
    if mistake == "only tensors":
        for path in list(step.rglob("*.json")):
            path.unlink()
    root = {"step as root": step, "parent as root": tmp_path}.get(mistake, root)
    with manager_of(root) as manager, pytest.warns(UserWarning, match=f"starts over.*{words}"):
        assert manager.resume() == 0


def test_a_misnamed_step_beside_others_is_named(tmp_path):
    saved_run(tmp_path)
    (tmp_path / "step-000000030").rename(tmp_path / "step-30")
    with manager_of(tmp_path) as manager, pytest.warns(UserWarning, match="step-30 is not named"):
        assert manager.resume() == 20


@pytest.mark.parametrize("taken", [False, True])
def test_a_root_that_is_moved_in_mid_run_is_locked_again(tmp_path, taken):
    root = tmp_path / "run"
    with manager_of(root, use_async=False) as manager:
        manager.save(1)
        root.rename(tmp_path / "moved")
        if taken:
            with manager_of(root), pytest.raises(CheckpointError, match="Another live job"):
                manager.save(2)
            return
        with pytest.warns(UserWarning, match="removed or moved during the run"):
            manager.save(2)
        with pytest.raises(CheckpointError, match="Another live job"):
            manager_of(root).resume()


def test_a_read_only_root_resumes(tmp_path):
    saved_run(tmp_path)
    read_only = faults.failing("open", errno.EROFS, lambda path, flags, *_: flags & (os.O_RDWR | os.O_WRONLY))
    with read_only, pytest.warns(UserWarning, match="is read-only"), manager_of(tmp_path, use_async=False) as manager:
        assert manager.resume() == 30
        with pytest.raises(CheckpointError, match="Read-only file system"):
            manager.save(31)


def test_a_run_whose_json_got_other_line_ends_resumes(tmp_path):
    saved_run(tmp_path)
    for path in tmp_path.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    with manager_of(tmp_path) as manager:
        assert manager.resume() == 30


def test_dangling_links_are_named(tmp_path):
    (tmp_path / "latest").symlink_to(tmp_path / "unmounted")
    (tmp_path / "step-000000001").symlink_to(tmp_path / "unmounted")
    words = "is a link to .*unmounted, which does not exist"
    with pytest.raises(CheckpointMissingError, match=words):
        Booster("cpu").load_checkpoint(tmp_path / "latest", {})
    with pytest.raises(CheckpointError, match=words):
        manager_of(tmp_path / "latest").resume()
    with pytest.warns(UserWarning), pytest.raises(CheckpointDamagedError, match=words), manager_of(tmp_path) as manager:
        manager.resume()


@pytest.mark.parametrize("change", ["prune", "overwrite"])
@pytest.mark.parametrize("reader", ["load_checkpoint", "load_model", "read_tensors"])
def test_a_reader_beside_a_live_job_never_hears_of_damage(tmp_path, change, reader):
    """The job's change is replayed before each of the reader's file operations in turn."""
    model, booster, root = nn.Linear(2, 2), Booster("cpu"), tmp_path / "run"
    with CheckpointManager(booster, root, {"model": model}, keep_last=1, use_async=False) as manager:
        manager.save(1)
        nn.init.ones_(model.weight)
        with faults.photographing(root, tmp_path / "album"):
            manager.save(2 if change == "prune" else 1)
    path, states = root / "step-000000001", faults.photographs(tmp_path / "album")
    read = {
        "load_checkpoint": lambda: booster.load_checkpoint(path, {"model": model}, restore_rng=False),
        "load_model": lambda: booster.load_model(model, path / "modeling"),
        "read_tensors": lambda: read_tensors(path),
    }[reader]

    def show(state):
        wanted = faults.files_in(state)
        for name, data in faults.files_in(root).items():
            if wanted.get(name) != data:
                (root / name).unlink()
        for name, data in wanted.items():
            if not (root / name).exists():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(data)

    outcomes, pairs = set(), [(states[0], states[-1]), *zip(states[-12:], states[-11:], strict=False)]
    for first, second in pairs:
        for moment in range(0, 24, 1 if first is states[0] else 3):
            show(first)
            opened = iter(range(10**6))
            try:
                with faults.before(["open"], lambda *_, o=opened, m=moment, s=second: next(o) == m and show(s)):
                    read()
                outcomes.add("loaded")
            except CheckpointMissingError as error:
                outcomes.add("changed" if "removed or replaced" in str(error) else "gone")
    assert outcomes >= {"loaded", "changed"}


def test_real_damage_beside_a_live_job_is_still_damage(tmp_path):
    Booster("cpu").save_checkpoint(tmp_path, {"model": nn.Linear(2, 2)})
    flip(next(tmp_path.glob("modeling/*.safetensors")), -1)
    with pytest.raises(CheckpointDamagedError):
        read_tensors(tmp_path)


def test_a_save_does_not_look_at_each_old_step(tmp_path, monkeypatch):
    counts, real = [], posix.fresh_stat
    monkeypatch.setattr(posix, "fresh_stat", lambda path: counts.append(counts.pop() + 1) or real(path))
    with manager_of(tmp_path, use_async=False, keep_every=1) as manager:
        for step in range(1, 21):
            counts.append(0)
            manager.save(step)
        assert counts[-1] == counts[4] > 0
        assert len(manager._directories[0].listing.checkpoints) <= 3
        manager.save(5)
        assert manager.steps() == list(range(1, 21))
        assert manager.resume() == 5


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_managers_give_the_signals_back_in_any_order(tmp_path, order):
    before = signal.getsignal(signal.SIGTERM)
    managers = [manager_of(tmp_path / name).__enter__() for name in "ab"]
    managers[order[0]].close()
    signal.raise_signal(signal.SIGTERM)
    assert managers[order[1]].should_stop()
    managers[order[1]].close()
    assert signal.getsignal(signal.SIGTERM) == before


def stall(root, trains):
    with CheckpointManager(Booster("cpu", plugin="ddp", checkpoint_timeout=1.5), root, {}, every_steps=1) as manager:
        outcomes = []
        for step in range(1, 6):
            if trains:
                dist.barrier()
            if step == 2 and rank() == 1:
                time.sleep(2.2)
            try:
                outcomes.append(manager.maybe_save(step))
            except CheckpointTimeoutError:
                outcomes.append(None)
        return outcomes, manager.steps()


@pytest.mark.parametrize("trains", [True, False])
def test_maybe_save_works_again_after_a_rank_has_stalled(tmp_path, trains):
    assert run(2, stall, tmp_path, trains) == [([True, None, True, True, True], [1, 3, 4, 5])] * 2


def sweep(plugin):
    models, counts = [], []
    for _ in range(4):
        models.append(weakref.ref(start(plugin).train(1).model.module))
        gc.collect()
        counts.append((len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))))
    assert [model() for model in models[:-1]] == [None] * 3
    assert counts[-1] <= counts[1] and not passing_threads()


@pytest.mark.slow_except("hybrid|stage=3")
@pytest.mark.parametrize("plugin", ["ddp", "zero1", "zero3", "gemini", "hybrid:zero_stage=1", *DEEPSPEED])
def test_nothing_grows_in_a_sweep(plugin):
    run(2, sweep, plugin)
