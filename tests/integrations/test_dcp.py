"""`booster.dcp` in place of `torch.distributed.checkpoint`."""

import io
from concurrent.futures import Future

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

from booster import CheckpointDamagedError, CheckpointError, CheckpointMismatchError, dcp, read_tensors
from booster.checkpoint_io import CheckpointIO
from tests.checkpoint_io.test_unboosted import LAYOUTS, Job, Layers, loaded_values, values_under
from tests.integrations.killing import die_while_writing
from tests.ranks import run
from tests.training import assert_same, flip, rank, values_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning:booster")


class AppState:
    """As in torch's tutorial."""

    def __init__(self, job):
        self.model, self.optimizer = job.model, job.optimizer

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])


def train(layout, folder, start, stop, library=None, dies=False):
    job, library = LAYOUTS[layout][1](start), torch_dcp if library == "torch" else dcp
    state = {"app": AppState(job), "step": 0}
    if start:
        dcp.load(state, checkpoint_id=folder / "latest")
    assert state["step"] == start
    for state["step"] in range(start + 1, stop + 1):
        job.train(1)
        if dies and state["step"] == stop:
            die_while_writing()
        library.async_save(state, checkpoint_id=folder / "latest").result()


def plain_values(steps):
    job = Job(Layers()).train(steps)
    return values_of(job.model, job.optimizer)


def test_a_run_that_is_killed_in_a_save_resumes_bit_for_bit(tmp_path):
    run(2, train, "fsdp", tmp_path / "straight", 0, 4)
    assert run(2, train, "fsdp", tmp_path, 0, 3, dies=True, may_die=True) == [None, None]
    run(2, train, "fsdp", tmp_path, 2, 4)
    expected = loaded_values(tmp_path / "straight/latest")
    assert_same(loaded_values(tmp_path / "latest"), expected)
    assert_same(expected, plain_values(4), 1e-4)
    assert_same(run(2, values_under, "zero3", tmp_path / "latest")[0], expected)
    assert_same(read_tensors(tmp_path / "latest"), expected["weights"])


@pytest.mark.slow_except("pipeline-fsdp")
@pytest.mark.parametrize("first, second", [("pipeline", "fsdp"), ("ddp", "fsdp_over_tp"), ("hsdp", "pipeline")])
def test_it_reshards(tmp_path, first, second):
    run(LAYOUTS[first][0], train, first, tmp_path, 0, 2)
    run(LAYOUTS[second][0], train, second, tmp_path, 2, 3)
    assert_same(loaded_values(tmp_path / "latest"), plain_values(3), 1e-4)


def test_a_folder_that_torch_has_saved_loads(tmp_path):
    run(2, train, "fsdp", tmp_path, 0, 2, "torch")
    run(3, train, "fsdp", tmp_path, 2, 3)
    assert not [*tmp_path.glob("latest/.metadata"), *tmp_path.glob("latest/*.distcp")]
    assert_same(loaded_values(tmp_path / "latest"), plain_values(3), 1e-4)


def bare_objects(folder):
    saved, job = (LAYOUTS["fsdp"][1](seed) for seed in (0, 1))
    dcp.save(saved.train(2).state | {f"rank{rank()}": [rank()]}, storage_writer=dcp.FileSystemWriter(folder))
    dcp.load(state := job.state | {f"rank{1 - rank()}": None}, storage_reader=dcp.FileSystemReader(folder))
    assert state[f"rank{1 - rank()}"] == [1 - rank()]
    assert_same(values_of(job.train(1).model, job.optimizer), values_of(saved.train(1).model, saved.optimizer))
    dcp.save({"own": torch.full((2, 2), rank())}, checkpoint_id=folder / str(rank()), no_dist=True)
    dcp.load(own := {"own": torch.empty(2, 2)}, checkpoint_id=folder / str(rank()), no_dist=True)
    assert own["own"].tolist() == [[rank()] * 2] * 2


def test_an_optimizer_without_state_gets_the_saved_one_and_ranks_keep_their_own_keys(tmp_path):
    run(2, bare_objects, tmp_path)


def fsdp1(folder):
    model = FullyShardedDataParallel(Layers(), device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder)
        for value in (state := {"model": model.state_dict()})["model"].values():
            value.local_shards()[0].tensor.zero_()
        dcp.load(state, checkpoint_id=folder)
        dcp.save(state, checkpoint_id=folder)


def test_the_sharded_state_dict_of_fsdp1(tmp_path):
    run(2, fsdp1, tmp_path)
    assert_same(read_tensors(tmp_path), dict(Layers().state_dict()))


def conflicts(folder):
    if rank() == 0:
        with pytest.warns(UserWarning) as caught:
            dcp.save({"w": torch.full((64, 64), 0.0), "n": 0}, checkpoint_id=folder)
        assert ["other values on rank 1" in str(caught[0].message), "['n'] differs" in str(caught[1].message)] == [
            True
        ] * 2
    else:
        dcp.save({"w": torch.full((64, 64), 1.0), "n": 1}, checkpoint_id=folder)
    dcp.load(state := {"w": torch.ones(64, 64), "n": None}, checkpoint_id=folder)
    assert not state["w"].any() and state["n"] == 0
    with pytest.raises(CheckpointError, match="one of them would be lost"):
        dcp.save({"w": torch.full((2, 2), float(rank())), f"head{rank()}": torch.ones(1)}, checkpoint_id=folder)


def test_values_that_differ_under_one_key_are_named(tmp_path):
    run(2, conflicts, tmp_path)


def test_values_come_back_as_they_were(tmp_path):
    def state(number):
        return {
            "array": np.full(10_000, number),
            "file": io.BytesIO(bytes([number])),
            "nested": {3: [torch.full((2,), number), {"pair": (number, torch.tensor(number))}], "none": None},
        }

    dcp.save(state(1), checkpoint_id=tmp_path)
    dcp.load(loaded := state(0), checkpoint_id=tmp_path)
    assert_same(loaded["nested"], state(1)["nested"])
    assert loaded["file"].read() == b"\1" and loaded["array"].tolist() == [1] * 10_000


def test_a_checkpoint_of_live_objects_loads_into_state_dicts(tmp_path):
    saved, job = Job(Layers()).train(2), Job(Layers(1))
    CheckpointIO().save_checkpoint(
        tmp_path, {"app": {"model": saved.model, "optim": saved.optimizer}}, metadata={"step": 2}
    )
    dcp.load(state := {"app": AppState(job), "step": 0}, checkpoint_id=tmp_path)
    assert_same(values_of(job.model, job.optimizer), plain_values(2))
    assert state["step"] == 2
    CheckpointIO().save_checkpoint(tmp_path, saved.state)
    dcp.load({"model": (model := Layers(2))}, checkpoint_id=tmp_path)
    assert_same(values_of(model), values_of(saved.model))


def test_mismatches_and_damage(tmp_path):
    dcp.save({"model": nn.Linear(2, 2)}, checkpoint_id=tmp_path)
    with pytest.raises(
        CheckpointMismatchError, match=r"(?s)'model\.weight' is \[2, 2\].*missing from the checkpoint: step"
    ):
        dcp.load({"model": nn.Linear(3, 2), "step": 0}, checkpoint_id=tmp_path)
    dcp.load(state := {"step": 7}, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert state == {"step": 7}
    flip(next(tmp_path.glob("state/*.safetensors")))
    with pytest.raises(CheckpointDamagedError):
        dcp.load({"model": nn.Linear(2, 2)}, checkpoint_id=tmp_path)


def test_options_work_or_say_that_they_do_not(tmp_path):
    class Planner(dcp.DefaultSavePlanner):
        pass

    with pytest.raises(CheckpointError, match="cannot use a Planner"):
        dcp.save({}, checkpoint_id=tmp_path, planner=Planner())
    with pytest.warns(UserWarning, match="async_stager has no effect"):
        response = dcp.async_save(
            {}, checkpoint_id=tmp_path, async_stager=DefaultStager(StagingOptions(False, False, True, False))
        )
    assert response.staging_completion.done() and response.upload_completion.result() is None
    with pytest.raises(CheckpointError, match="overwrite=False"):
        dcp.save({}, storage_writer=dcp.FileSystemWriter(tmp_path, overwrite=False))


def test_the_future_has_the_error_and_the_next_save_works(tmp_path):
    (tmp_path / "file").touch()
    future = dcp.async_save({"step": 1}, checkpoint_id=tmp_path / "file/checkpoint")
    assert isinstance(future, Future) and isinstance(future.exception(), CheckpointError)
    dcp.async_save({"step": 1}, checkpoint_id=tmp_path / "file/checkpoint")
    with pytest.raises(CheckpointError, match="file"):  # Nobody has asked this future, so the next call raises.
        dcp.save({"step": 1}, checkpoint_id=tmp_path / "checkpoint")
    assert dcp.save({"step": 1}, checkpoint_id=tmp_path / "checkpoint").bytes
