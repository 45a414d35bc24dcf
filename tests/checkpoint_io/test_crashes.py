"""A kill, or an I/O error, at every file operation of a save in turn: all old or all new, and the next save works."""

import contextlib
import errno
import os
import shutil
from functools import cache
from itertools import count

import pytest

from booster import Booster, CheckpointError, CheckpointManager, CheckpointMissingError
from tests import faults
from tests.checkpoint_io.test_huggingface import build, open_strictly
from tests.ranks import run
from tests.training import assert_same, rank, start, values_of

FILE_SYSTEMS = {"disk": contextlib.nullcontext, "mounted bucket": faults.mounted_bucket}


@cache
def reference(step):
    return start(None, seed=-100 * rank()).train(step).values()


@cache
def trained_alone(step):
    return start("single").train(step)


def save_step(plugin, folder, step, album=None, system="disk"):
    trained = trained_alone(step) if plugin == "single" else start(plugin).train(step)
    with FILE_SYSTEMS[system](), faults.photographing(folder, album) if album else contextlib.nullcontext():
        trained.booster.save_checkpoint(folder, trained.state, metadata={"step": step})


def step_held_by(folder):
    loaded = start("single", seed=9)
    try:
        step = loaded.booster.load_checkpoint(folder, loaded.state)["step"]
    except CheckpointMissingError:
        return None
    assert_same(loaded.values(), reference(step), 1e-5)
    assert_same(start("single", seed=8).load(folder).values(), loaded.values())  # part by part
    return step


def step_after_a_crash(folder, system="disk"):
    step = step_held_by(folder)
    save_step("single", folder, 3, system=system)
    assert step_held_by(folder) == 3 and len(faults.files_in(folder)) == 9, "something was left behind"
    return step


def assert_old_then_new(outcomes, old, new, at_least=5):
    before = outcomes.count(old)
    assert before >= at_least and outcomes[before:] == [new] * (len(outcomes) - before) != []


@pytest.mark.slow_except("single-1-False-disk")
@pytest.mark.parametrize(
    ("plugin", "ranks", "existing", "system"),
    [
        ("zero3", 2, True, "disk"),
        ("single", 1, False, "disk"),
        ("single", 1, True, "mounted bucket"),
        ("single", 1, False, "mounted bucket"),
    ],
)
def test_a_whole_run(tmp_path, plugin, ranks, existing, system):
    folder, album = tmp_path / "c", tmp_path / "album"
    if existing:
        run(ranks, save_step, plugin, folder, 1)
    run(ranks, save_step, plugin, folder, 2, album, system)
    outcomes = [step_after_a_crash(each, system) for each in (*faults.photographs(album), folder)]
    assert_old_then_new(outcomes, 1 if existing else None, 2, at_least=10)


@pytest.mark.slow
def test_an_error_at_each_operation(tmp_path):
    def fail():
        struck.append(True)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    old, folder, outcomes = tmp_path / "old", tmp_path / "c", []
    save_step("single", old, 1)
    for operation in count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(old, folder)
        struck = []
        with faults.at_operation(operation, fail), contextlib.suppress(CheckpointError):
            save_step("single", folder, 2)
        outcomes.append(step_after_a_crash(folder))
        if not struck:
            break
    assert_old_then_new(outcomes, 1, 2, at_least=10)


SHARDED, SINGLE, TORCH = {"shard": True, "size_per_shard": 0.02}, {}, {"shard": True, "use_safetensors": False}


@pytest.mark.slow_except("old[014]")
@pytest.mark.parametrize(
    ("old", "new", "system"),
    [
        *((*pair, "disk") for pair in [(SHARDED, SHARDED), (SINGLE, SINGLE), (SINGLE, TORCH), (TORCH, SINGLE)]),
        *((*pair, "mounted bucket") for pair in [(SINGLE, SINGLE), (SHARDED, SHARDED)]),
    ],
)
def test_a_model_here_and_in_transformers(tmp_path, old, new, system):
    booster, loaded, outcomes, folder = Booster("cpu"), build("gpt2"), [], tmp_path / "c"
    models = {seed: build("gpt2", seed) for seed in (1, 2)}
    folder.mkdir()
    booster.save_model(models[1], folder, **old)
    clean = len(faults.files_in(folder))
    with FILE_SYSTEMS[system](), faults.photographing(folder, tmp_path / "album"):
        booster.save_model(models[2], folder, **new)
    for each in (*faults.photographs(tmp_path / "album"), folder):
        booster.load_model(loaded, each)
        outcomes.append(1 if loaded.lm_head.weight.equal(models[1].lm_head.weight) else 2)
        # Without renaming, a file is absent or partial for a moment, and only Booster knows where to look then.
        for reader in (loaded, *([open_strictly(each)] if system == "disk" else [])):
            assert_same(values_of(reader), values_of(models[outcomes[-1]]))
        with FILE_SYSTEMS[system]():
            booster.save_model(models[1], each, **old)
        assert len(faults.files_in(each)) == clean
    assert_old_then_new(outcomes, 1, 2)


def managed(root, step, system, album=None):
    trained = start("single")
    with FILE_SYSTEMS[system](), CheckpointManager(trained.booster, root, trained.state, keep_last=1) as manager:
        trained.step = resumed = manager.resume()
        assert_same(trained.values(), reference(resumed))
        trained.train(step - resumed)
        with faults.photographing(root, album) if album else contextlib.nullcontext():
            manager.save(step)
            manager.wait()
    return resumed


@pytest.mark.slow
@pytest.mark.parametrize("system", FILE_SYSTEMS)
def test_the_manager_while_it_saves_and_prunes(tmp_path, system):
    root, album, outcomes = tmp_path / "run", tmp_path / "album", []
    managed(root, 1, system)
    managed(root, 2, system, album)
    for each in faults.photographs(album):
        outcomes.append(managed(each, 3, system))
        assert {path.name for path in each.iterdir()} == {".booster-lock", "step-000000003"}
    assert outcomes == sorted(outcomes) and outcomes.count(1) > 20 and outcomes.count(2) > 10


def test_the_manager_while_it_saves_a_step_again_on_a_mounted_bucket(tmp_path):
    root, album = tmp_path / "run", tmp_path / "album"
    managed(root, 1, "mounted bucket")
    managed(root, 1, "mounted bucket", album)
    committing = [each for each in faults.photographs(album) if list(each.glob("*/.*.commit.*"))]
    assert len(committing) > 3 and {managed(each, 2, "mounted bucket") for each in committing} == {1}
