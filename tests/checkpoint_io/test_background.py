"""Background saves."""

import contextlib
import os
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from booster import Booster, CheckpointError, CheckpointManager
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.save import overlapped_staging
from booster.checkpoint_io.save.staging import Stager
from tests import faults
from tests.checkpoint_io.test_portability import Large
from tests.ranks import run
from tests.training import EVERY_ENGINE, GEMINI, assert_same, rank, start, values_of


def held_up(plugin, folder):
    trained, gate = start(plugin, batchnorm=True), threading.Event()
    for number in range(2):  # the second save is planned in the background
        expected, metadata = trained.train(1).values(), {"list": [number]}
        gate.clear()
        with faults.before(["mkdir"], lambda *_: gate.wait()):
            trained.booster.save_checkpoint(folder / str(number), trained.state, metadata=metadata, use_async=True)
            trained.train(2)
            metadata["list"].append("later")
            assert not (folder / str(number)).exists()
            dist.barrier()
            gate.set()
            loaded = start(plugin, seed=4, batchnorm=True)
            assert loaded.booster.load_checkpoint(folder / str(number), loaded.state) == {"list": [number]}
        assert_same(loaded.values(), expected)


@pytest.mark.slow_except("zero3|stage=2|gemini")
@pytest.mark.parametrize("plugin", EVERY_ENGINE)
def test_the_checkpoint_has_the_values_at_the_time_of_the_call(tmp_path, plugin):
    run(2, held_up, plugin, tmp_path)


def many(plugin, folder):
    trained, expected, buffers = start(plugin), [], set()
    for step in range(20):
        trained.booster.save_checkpoint(folder / str(step), trained.state, use_async=True)
        assert step == 0 or (folder / str(step - 1) / "checkpoint.json").exists()
        buffers.add(tuple(slab.address for slab in PROCESS.stager._slabs))
        expected.append(trained.values())
        trained.train(1)
    assert len(buffers) <= 2  # it grows once, when the optimizer gets state
    for step in range(20):
        trained.booster.load_checkpoint(folder / str(step), trained.state)
        assert_same(trained.values(), expected[step])


@pytest.mark.slow_except("ddp")
@pytest.mark.parametrize("plugin", ["ddp", "zero3", GEMINI])
def test_twenty_saves_amid_training_collectives(tmp_path, plugin):
    run(3, many, plugin, tmp_path)


def large(folder):
    booster = Booster("cpu", plugin="zero3")
    model = booster.boost(Large())[0]
    expected = values_of(model)
    booster.save_model(model, folder / "m.pt", use_async=True)
    for tensor in model.state_dict().values():
        tensor.zero_()
    booster.load_model(model, folder / "m.pt")
    assert_same(values_of(model), expected)


def test_large_tensors(tmp_path):
    run(2, large, tmp_path)


def failure_at_next_save(folder):
    trained = start("zero3").train(1)
    with faults.failing("pwrite") if rank() == 1 else contextlib.nullcontext():
        trained.booster.save_checkpoint(folder / "a", trained.state, use_async=True)
        with pytest.raises(CheckpointError, match=r"save_checkpoint\(.*/a, .*No space left"):
            trained.booster.save_checkpoint(folder / "b", trained.state, use_async=True)
    trained.booster.wait()
    trained.booster.save_checkpoint(folder / "b", trained.state)
    assert [path.name for path in folder.iterdir()] == ["b"]


def test_an_error_surfaces_once_on_all_ranks(tmp_path):
    run(2, failure_at_next_save, tmp_path)


SCRIPT = """
import os, sys, time, torch, booster
booster.launch_from_torch()
write = os.pwrite
def slow(*args):
    time.sleep(0.3)
    if sys.argv[2] == "fail" and os.environ["RANK"] == "1":
        raise OSError(28, "No space left on device")
    return write(*args)
os.pwrite = slow
engine = booster.Booster("cpu", plugin="zero3")
engine.save_model(engine.boost(torch.nn.Linear(4, 4))[0], sys.argv[1], shard=True, use_async=True)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow_except("fail")
@pytest.mark.parametrize("outcome", ["succeed", "fail"])
def test_exit_waits_for_the_write_and_reports_its_error(tmp_path, reserve_port, outcome):
    port = reserve_port()  # rank 0 hosts the store here, as it does without torchrun
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", SCRIPT, str(tmp_path / "m"), outcome]
    ranks = [
        subprocess.Popen(command, env={**os.environ, **shared, "RANK": str(number)}, stderr=subprocess.PIPE, text=True)
        for number in range(2)
    ]
    for process in ranks:
        errors = process.communicate(timeout=120)[1]
        assert process.returncode == (outcome == "fail"), errors
        assert ("No space left" in errors) == (outcome == "fail")
    if outcome == "succeed":
        assert Booster("cpu").load_model(torch.nn.Linear(4, 4), tmp_path / "m") == ([], [])


def interrupted_copy(folder):
    trained = start("zero3").train(1)
    for step, use_async in enumerate((True, "overlap")):
        with CheckpointManager(trained.booster, folder, trained.state, use_async=use_async) as manager:
            with (
                mock.patch.object(overlapped_staging, "SMALL_BYTES", 0),
                mock.patch.object(Stager, "stage", side_effect=KeyboardInterrupt),
                pytest.raises(KeyboardInterrupt),
            ):
                manager.save(step)
            assert manager.wait() is None and not manager.path(step).exists()
            expected = trained.train(1).values()
            manager.save(step)
            trained.train(1)
            assert manager.resume() == step
        assert_same(trained.values(), expected)


def test_ctrl_c_during_the_copy_writes_nothing_and_the_next_save_works(tmp_path):
    run(2, interrupted_copy, tmp_path)


def no_memory_on_one_rank(folder, use_async):
    trained = start("zero3").train(1)
    overlapped_staging.SMALL_BYTES = 0
    failing = mock.patch.object(Stager, "stage", side_effect=MemoryError("no room"))
    with failing if rank() == 1 else contextlib.nullcontext(), pytest.raises(CheckpointError, match="no room"):
        trained.booster.save_checkpoint(folder, trained.state, use_async=use_async)
    assert trained.booster.wait() is None and not folder.exists()


@pytest.mark.parametrize("use_async", [True, "overlap"])
def test_a_call_that_waits_for_the_copy_raises_its_error_on_every_rank(tmp_path, use_async):
    run(2, no_memory_on_one_rank, tmp_path / "new", use_async)
