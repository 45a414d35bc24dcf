"""What a job that keeps its state in memory resumes from, after a failure at any moment."""

import os
import signal
import threading
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist

from booster import Booster, CheckpointManager, read_tensors
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.memory.copying import MappedFile
from booster.checkpoint_io.memory.slot import Slot
from tests import faults, splitting
from tests.memory.jobs import Failure, attempt, held, job, use_memory_of
from tests.ranks import run
from tests.training import DEEPSPEED, GEMINI, assert_same, rank, start

NOISY = {"dropout": 0.2, "batchnorm": True}


def store_of(manager):
    return list(manager._tiers)[-1]._store


def goes_on_bit_for_bit(folder, plugins):
    for number, plugin in enumerate(plugins):
        expected = job(folder / f"plain{number}", plugin, 7, net=NOISY, memory_every=None, fails=False).at_end
        for use_async in (False, True, "overlap"):
            place = folder / f"{number}-{use_async}"
            options = {"net": NOISY, "use_async": use_async, "every_steps": 3}
            failed = job(place, plugin, 5, **options)
            resumed = job(place, plugin, 7, seed=1, fails=False, **options)
            assert (resumed.resumed, failed.warnings, resumed.warnings) == (5, [], []), (
                plugin,
                use_async,
                failed.warnings,
            )
            assert_same(resumed.at_end, expected, where=f"{plugin}, {use_async}")
            # The disk's checkpoints were written from memory, and serve without it.
            from_disk = job(place, plugin, 7, seed=2, fails=False, net=NOISY, memory_every=None)
            assert from_disk.resumed == 6 and not held(place)
            assert_same(from_disk.at_end, expected, where=f"{plugin}, {use_async}, from the disk")


@pytest.mark.slow_except("plugins0")
@pytest.mark.parametrize("plugins", [["zero3"], ["ddp", "zero1", GEMINI], DEEPSPEED[1:]])
def test_a_failed_job_goes_on_bit_for_bit(tmp_path, plugins):
    run(2, goes_on_bit_for_bit, tmp_path, plugins)


def test_any_plugin_and_world_size_resumes_and_memory_does_not_pile_up(tmp_path):
    last = attempt(3, tmp_path, "zero3", 2)
    for world_size, plugin in [(1, "single"), (2, "zero1")]:
        before, last = last, attempt(world_size, tmp_path, plugin, last.resumed + 5, seed=world_size)
        assert_same(last.at_resume, before.at_end)
        assert len(held(tmp_path, "record")) == 2 * world_size


def test_tensors_of_many_chunks_and_of_odd_layouts(tmp_path, monkeypatch):
    monkeypatch.setenv("BOOSTER_MEMORY_DIR", str(tmp_path))

    def tensors():
        plain = [torch.randn(3_000_001), torch.randn(5), torch.empty(0), torch.randn(700_001).bfloat16()]
        return [*plain, torch.randn(1201, 1001).T, torch.randn(600_000)[::2], torch.rand(1_000_003) > 0.5]

    saved, loaded = tensors(), tensors()
    with (
        suppress(Failure),
        CheckpointManager(Booster("cpu"), tmp_path / "run", {"all": saved}, memory_every=1) as manager,
    ):
        manager.maybe_save(1)
        raise Failure
    with CheckpointManager(Booster("cpu"), tmp_path / "run", {"all": loaded}, memory_every=1) as manager:
        assert manager.resume() == 1
    assert_same(loaded, saved)


def split(folder, plugin, name, steps):
    use_memory_of(folder)
    trained = splitting.job(plugin, name, "adamw", seed=steps)
    with (
        suppress(Failure),
        CheckpointManager(trained.booster, folder / "run", trained.state, memory_every=1) as manager,
    ):
        trained.step = resumed = manager.resume()
        while trained.step < steps:
            trained.train(1)
            manager.maybe_save(trained.step)
        manager.save(trained.step, {"step": trained.step})
        manager.wait()
        assert not PROCESS.stager._slabs and not store_of(manager).stager._slabs, "It took a second copy."
        raise Failure
    return resumed


@pytest.mark.slow_except("tp_size")
@pytest.mark.parametrize(
    ("plugin", "name"),
    [("hybrid:tp_size=2", "llama"), ("hybrid:pp_size=2,zero_stage=1", "gpt2"), ("moe:ep_size=2", "mixtral")],
)
def test_a_save_to_the_disk_takes_no_second_copy_of_a_split_model(tmp_path, plugin, name):
    run(4, split, tmp_path, plugin, name, 2)
    saved = splitting.stored_values(tmp_path / "run/step-000000002", name, "adamw")
    for shard in tmp_path.glob("run/step-*/**/*.safetensors"):
        shard.unlink()
    assert run(1, split, tmp_path, "single", name, 2) == [2]
    assert_same(splitting.stored_values(tmp_path / "run/step-000000002", name, "adamw"), saved)


def killed_in(owner, method, step, manager):
    """From step 4 on, rank 1 dies just after its first call of the method. Rank 0 gets as far as it can."""

    def then_die(*args):
        real(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    if step == 4 and rank() == 1:
        real = getattr(owner, method)
        setattr(owner, method, then_die)


def survive(*args, **kwargs):
    with suppress(Exception):
        job(*args, **kwargs)


@pytest.mark.parametrize(
    ("owner", "method", "step"), [(Slot, "clear", 3), (MappedFile, "_fill", 3), (Slot, "publish", 4)]
)
def test_a_kill_in_mid_copy_leaves_the_state_before(tmp_path, owner, method, step):
    run(2, survive, tmp_path, "zero3", 9, before=partial(killed_in, owner, method), may_die=True)
    resumed = attempt(1, tmp_path, "single", step, seed=1)
    # Rank 0 has published step 4 in each case, and may have been slow to do so in the last.
    assert resumed.resumed in (3, step) and not resumed.warnings
    assert_same(resumed.at_resume, start(None).train(resumed.resumed).values(), 1e-5)


def beside_a_slow_disk(folder, has_room):
    use_memory_of(folder)
    trained, gate = start("zero3"), threading.Event()
    with (
        suppress(Failure),
        CheckpointManager(
            trained.booster, folder / "disk/run", trained.state, memory_every=1, every_steps=9
        ) as manager,
        faults.before(["pwrite"], lambda *_: gate.wait(60)),
    ):
        trained.step = 8
        expected = trained.train(1).values()["weights"]
        assert manager.maybe_save(9)
        store_of(manager).pool.has_room_for_spare = has_room
        assert not manager.maybe_save(trained.train(1).step)
        if has_room:
            for _ in range(4):
                manager.maybe_save(trained.train(1).step, {"step": trained.step})
            assert PROCESS.saves.is_running
            gate.set()
        else:
            threading.Timer(0.5, gate.set).start()
            with pytest.warns(UserWarning, match="no room for a third"):
                manager.maybe_save(trained.train(1).step, {"step": trained.step})
            assert gate.is_set()
        manager.wait()
        stored = read_tensors(manager.path(9), part="model")
        assert_same(stored, {name: expected[name] for name in stored})
        dist.barrier()
        at_end = trained.values()
        raise Failure
    return trained.step, at_end


@pytest.mark.parametrize("has_room", [True, False])
def test_states_go_on_beside_a_save_that_the_disk_holds_up(tmp_path, has_room):
    step, values = run(2, beside_a_slow_disk, tmp_path, has_room)[0]
    assert len(held(tmp_path, "record")) == 2 * (3 if has_room else 2)
    resumed = attempt(1, tmp_path, "single", step)
    assert resumed.resumed == step
    assert_same(resumed.at_resume, values)


def test_overlap_learns_what_a_forward_pass_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("BOOSTER_MEMORY_DIR", str(tmp_path))
    model = torch.nn.Embedding(1000, 16, max_norm=1.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"memory_every": 1, "use_async": "overlap"}
    with CheckpointManager(Booster("cpu"), tmp_path / "run", {"model": model}, **options) as manager:
        for step in range(1, 6):
            model(torch.tensor([step])).sum().backward()
            optimizer.step()
            expected = model.weight.detach().clone()
            manager.maybe_save(step)
        assert not manager._session._watch_history["modeling", "weight"]
        model(torch.tensor([9]))
        assert manager.resume() == 5 and model.weight.equal(expected)
