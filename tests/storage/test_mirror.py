"""Two tiers: a fast folder, and a mirror of some of its checkpoints."""

import shutil
import threading
import warnings

import pytest
import torch

from booster import Booster, CheckpointDamagedError, CheckpointError, CheckpointManager
from booster.checkpoint_io.run import copy
from tests import faults
from tests.checkpoint_io.test_crashes import assert_old_then_new, reference, step_held_by
from tests.storage.test_s3 import large
from tests.training import assert_same, flip, start, values_of


def steps_in(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("step-*/checkpoint.json"))


def train(root, mirror, steps, **options):
    trained = start("single")
    with CheckpointManager(trained.booster, root, trained.state, mirror=mirror, **options) as manager:
        trained.step = resumed = manager.resume()
        assert_same(trained.values(), reference(resumed))
        for step in steps:
            manager.save(step, {"step": step}, {"loss": step}) if trained.train(step - trained.step) else None
    return resumed, manager


def test_every_nth_goes_to_the_bucket_also_across_restarts(bucket, tmp_path):
    options = {"mirror_every": 2, "keep_last": 1, "mirror_keep_last": 2, "storage_options": bucket.options}
    train(tmp_path / "fast", bucket.url, [1, 2, 3], **options)
    resumed, manager = train(tmp_path / "fast", bucket.url, [4, 5, 6, 7], **options)
    copy = bucket.download("", tmp_path / "copy")
    assert (resumed, steps_in(tmp_path / "fast"), steps_in(copy), manager.steps()) == (3, [7], [4, 6], [4, 6, 7])
    assert step_held_by(copy / "step-000000006") == step_held_by(manager.path(6)) == 6
    assert manager.path(7) == tmp_path / "fast/step-000000007" and len(bucket.files()) == 18


def test_resume_takes_the_newest_intact_one_from_either(tmp_path):
    fast, slow = tmp_path / "fast", tmp_path / "slow"
    train(fast, slow, [1, 2, 3], mirror_every=2)
    assert train(fast, slow, [])[0] == 3
    for step in (3, 2):
        flip(next(fast.glob(f"step-00000000{step}/modeling/*.safetensors")))
    with pytest.warns(UserWarning, match="Skipping"):
        assert train(fast, slow, [])[0] == 2
    flip(slow / "step-000000002/lr_scheduler")
    with pytest.warns(UserWarning, match="Skipping"):
        assert train(fast, slow, [])[0] == 1
    shutil.rmtree(fast)
    with pytest.warns(UserWarning), pytest.raises(CheckpointDamagedError, match=r"fast and .*slow"):
        train(fast, slow, [])


def test_a_new_checkpoint_on_a_wiped_disk_is_newer_than_the_mirrors(tmp_path):
    train(tmp_path / "fast", tmp_path / "slow", [1, 2, 3], mirror_every=3)
    assert train(tmp_path / "new", tmp_path / "slow", [4], mirror_every=3)[0] == 3
    assert train(tmp_path / "new", tmp_path / "slow", [])[0] == 4


@pytest.fixture
def gate(monkeypatch):
    """Holds up copying until it is set."""
    opened, real = threading.Event(), copy._copy_shard
    monkeypatch.setattr(copy, "_copy_shard", lambda *args: opened.wait(60) and real(*args))
    yield opened
    opened.set()


def test_saves_go_on_during_a_copy_and_nothing_is_pruned_under_it(tmp_path, gate):
    trained, fast, slow = start("single"), tmp_path / "fast", tmp_path / "slow"
    options = {"mirror": slow, "mirror_every": 5, "keep_last": 1}
    with CheckpointManager(trained.booster, fast, trained.state, **options) as manager:
        for step in (1, 2, 3):
            manager.save(trained.train(1).step, {"step": step}, mirror=step == 1)
        assert (manager.steps(), steps_in(slow)) == ([1, 3], [])
        gate.set()
    assert steps_in(fast) == [3] and step_held_by(slow / "step-000000001") == 1


def test_a_step_that_is_saved_again_replaces_its_copy_in_one_transaction(tmp_path):
    trained, slow = start("single").train(1), tmp_path / "slow"
    with CheckpointManager(trained.booster, tmp_path / "a", trained.state, mirror=slow) as manager:
        manager.save(1, {"step": 1})
    with (
        CheckpointManager(
            trained.booster, tmp_path / "b", trained.train(1).state, mirror=slow, mirror_every=9
        ) as manager,
        faults.photographing(slow / "step-000000001", tmp_path / "album"),
    ):
        manager.save(1, {"step": 2})  # its shards have the names of those in the mirror
        manager.wait()
    assert_old_then_new([step_held_by(each) for each in faults.photographs(tmp_path / "album")], 1, 2)


def test_damage_is_not_copied(tmp_path, gate):
    trained = start("single")
    with CheckpointManager(trained.booster, tmp_path / "fast", trained.state, mirror=tmp_path / "slow") as manager:
        manager.save(1)
        flip(next(manager.path(manager.steps()[0]).glob("modeling/*.safetensors")))
        with pytest.warns(UserWarning), pytest.raises(CheckpointDamagedError, match=r"was not mirrored.*checksum"):
            gate.set()
            manager.wait()
    assert not list(tmp_path.glob("slow/step*"))


def test_an_outage_warns_and_the_next_checkpoint_is_copied_but_a_lasting_one_raises(bucket, tmp_path):
    def refuse_steps(*steps):
        names = [f"step-{step:09d}/" for step in steps]
        bucket.rule = lambda request: (403, "AccessDenied") if request.key.startswith(tuple(names)) else None

    options = {"mirror": bucket.url, "mirror_every": 2, "use_async": False, "storage_options": bucket.options}
    with (
        warnings.catch_warnings(record=True) as caught,
        CheckpointManager(Booster("cpu"), tmp_path, {}, **options) as manager,
    ):
        warnings.simplefilter("always")
        refuse_steps(2, 5, 6, 7)
        for step in range(1, 8):
            manager.save(step)
            manager._tiers.join()
        with pytest.raises(CheckpointError, match="step-000000007 is saved, but was not mirrored"):
            manager.save(8)
        manager.save(9)
    assert sum("not mirrored" in str(each.message) for each in caught) == 4 and steps_in(tmp_path) == [*range(1, 10)]
    assert steps_in(bucket.download("", tmp_path / "copy")) == [3, 9]


@pytest.mark.parametrize("saved", [False, True])
def test_the_checkpoint_of_a_stop_is_mirrored(tmp_path, saved):
    with CheckpointManager(Booster("cpu"), tmp_path / "fast", {}, mirror=tmp_path / "slow", mirror_every=9) as manager:
        if saved:
            manager.save(1)
        manager.request_stop()
        manager.maybe_save(1)
        assert manager.should_stop() and steps_in(tmp_path / "slow") == [1]


@pytest.mark.parametrize("kind", ["bucket", "memory"])
def test_large_files(bucket, tmp_path, kind):
    url, options = (bucket.url, bucket.options) if kind == "bucket" else (f"memory://{tmp_path.name}", None)
    booster, loaded = Booster("cpu", storage_options=options), large(2)
    with CheckpointManager(booster, tmp_path, {"model": large(1)}, mirror=url) as manager:
        manager.save(1)
    booster.load_checkpoint(f"{url}/step-000000001", {"model": loaded})
    assert_same(values_of(loaded), values_of(large(1)))


def test_arguments(tmp_path):
    booster, state = Booster("cpu"), {"model": torch.nn.Linear(2, 2)}
    for options, words in [
        ({"mirror_every": 2}, "need mirror"),
        ({"mirror": tmp_path}, "both"),
        ({"mirror": "memory://a", "mirror_every": 0}, "positive"),
    ]:
        with pytest.raises(ValueError, match=words):
            CheckpointManager(booster, tmp_path, state, **options)
    with pytest.raises(ValueError, match="needs CheckpointManager"):
        CheckpointManager(booster, tmp_path, state).save(1, mirror=True)
