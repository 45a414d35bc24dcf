"""A kill, or an I/O error, at every file operation of a save in turn: all old or all new, and the next save works."""

import contextlib
import errno
import os
import shutil
import signal
import time
from itertools import count

import pytest
import torch.distributed as dist

from booster import Booster, CheckpointError, CheckpointManager, CheckpointMissingError
from tests import faults
from tests.checkpoint_io.test_huggingface import build, open_strictly
from tests.ranks import run
from tests.training import assert_same, rank, start, values_of


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def save_step(plugin, folder, step, victim=None, operation=None, action=die):
    """When a rank is killed, so is the job. The rank that is not the victim is slow."""
    trained = start(plugin).train(step)
    pids = [os.getpid()] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    struck = []

    def strike():
        struck.append(True)
        for pid in pids if action is die else ():
            if pid != os.getpid():
                os.kill(pid, signal.SIGKILL)
        action()

    slow = faults.before(["pwrite"], lambda *_: time.sleep(0.005))
    with faults.at_operation(operation, strike) if rank() == victim else slow, contextlib.suppress(CheckpointError):
        trained.booster.save_checkpoint(folder, trained.state, metadata={"step": step})
    return not struck


def step_held_by(folder):
    loaded = start("single", seed=9)
    try:
        step = loaded.booster.load_checkpoint(folder, loaded.state)["step"]
    except CheckpointMissingError:
        return None
    assert_same(loaded.values(), start(None).train(step).values(), 1e-5)
    assert_same(start("single", seed=8).load(folder).values(), loaded.values())  # part by part
    return step


@pytest.mark.parametrize(
    ("plugin", "ranks", "victim", "existing", "action"),
    [
        ("zero3", 2, 0, True, die),
        ("zero3", 2, 1, True, die),
        ("single", 1, 0, False, die),
        ("single", 1, 0, True, fail),
    ],
)
def test_a_whole_run(tmp_path, plugin, ranks, victim, existing, action):
    old, folder, outcomes = tmp_path / "old", tmp_path / "c", []
    run(ranks, save_step, plugin, old, 1)
    for operation in count():
        shutil.rmtree(folder, ignore_errors=True)
        if existing:
            shutil.copytree(old, folder)
        finished = run(ranks, save_step, plugin, folder, 2, victim, operation, action, may_die=True)[victim]
        outcomes.append(step_held_by(folder))
        trained = start("single").train(3)
        trained.booster.save_checkpoint(folder, trained.state, metadata={"step": 3})
        assert step_held_by(folder) == 3 and len(faults.files_in(folder)) == 9, "something was left behind"
        if finished:
            break
    before = outcomes.count(1 if existing else None)
    assert before > 10 and outcomes[before:] == [2] * (len(outcomes) - before) != []


def save_model(folder, options, operation):
    with faults.at_operation(operation, die):
        Booster("cpu").save_model(build("gpt2", 2), folder, **options)
    return True


SHARDED, SINGLE, TORCH = {"shard": True, "size_per_shard": 0.02}, {}, {"shard": True, "use_safetensors": False}


@pytest.mark.parametrize(("old", "new"), [(SHARDED, SHARDED), (SINGLE, SINGLE), (SINGLE, TORCH), (TORCH, SINGLE)])
def test_a_model_here_and_in_transformers(tmp_path, old, new):
    booster, loaded, outcomes = Booster("cpu"), build("gpt2"), []
    models = {seed: build("gpt2", seed) for seed in (1, 2)}
    booster.save_model(models[1], tmp_path, **old)
    clean = len(faults.files_in(tmp_path))
    for operation in count():
        (finished,) = run(1, save_model, tmp_path, new, operation, may_die=True)
        booster.load_model(loaded, tmp_path)
        outcomes.append(1 if loaded.lm_head.weight.equal(models[1].lm_head.weight) else 2)
        for reader in (loaded, open_strictly(tmp_path)):
            assert_same(values_of(reader), values_of(models[outcomes[-1]]))
        booster.save_model(models[1], tmp_path, **old)
        assert len(faults.files_in(tmp_path)) == clean
        if finished:
            break
    assert outcomes == sorted(outcomes) and outcomes[0] == 1 and outcomes[-1] == 2


def managed(root, step, operation=None):
    trained = start("single")
    with CheckpointManager(trained.booster, root, trained.state, keep_last=1) as manager:
        trained.step = resumed = manager.resume()
        assert_same(trained.values(), start(None).train(resumed).values())
        trained.train(step - resumed)
        with faults.at_operation(operation, die):
            manager.save(step)
            manager.wait()
    return resumed


def test_the_manager_while_it_saves_and_prunes(tmp_path):
    old, root, outcomes = tmp_path / "old", tmp_path / "run", []
    managed(old, 1)
    for operation in count():
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(old, root)
        (finished,) = run(1, managed, root, 2, operation, may_die=True)
        outcomes.append(managed(root, 3))
        assert {path.name for path in root.iterdir()} == {".booster-lock", "step-000000003"}
        if finished:
            break
    assert outcomes == sorted(outcomes) and outcomes.count(1) > 20 and outcomes.count(2) > 10
