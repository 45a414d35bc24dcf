"""Each rank takes one device of its own, however it was started, and leaves the others alone."""

import os
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import booster
from booster import Booster, CheckpointManager
from booster.checkpoint_io import CheckpointIO
from tests.devices.jobs import ON_DEVICE, needs_deepspeed, needs_two, on_devices
from tests.ranks import run
from tests.training import DEEPSPEED, assert_same, start, values_of

pytestmark = pytest.mark.gpu


def trained(plugin):
    return values_of(start(plugin, booster=ON_DEVICE).train(3).model)


def sharing():
    with pytest.raises(ValueError, match=r"Ranks 0 and 1 both use the device .* CUDA_VISIBLE_DEVICES"):
        Booster(plugin="ddp")
    return values_of(start("ddp").train(3).model)


def test_two_ranks_on_one_device_are_refused_and_may_use_the_cpu():
    assert_same(run(2, sharing, gpu=[[0], [0]])[0], values_of(start(None).train(3).model), 1e-4)


def sharing_over_gloo():
    booster.launch_from_torch("gloo", verbose=False)
    return trained("ddp")


def test_two_ranks_may_share_a_device_over_gloo():
    actual = run(2, sharing_over_gloo, gpu=[[0], [0]], launch=False)[0]
    assert_same(actual, values_of(start(None).train(3).model), 1e-4)


def under_mpirun(plugin):
    rank = os.environ["RANK"]
    os.environ.update(OMPI_COMM_WORLD_RANK=rank, OMPI_COMM_WORLD_LOCAL_RANK=rank, OMPI_COMM_WORLD_SIZE="2")
    booster.launch_from_openmpi(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), verbose=False)
    values = trained(plugin)
    assert os.environ["LOCAL_RANK"] == os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] == rank
    return values


@needs_two
@pytest.mark.parametrize("plugin", ["zero3", pytest.param(DEEPSPEED[2], marks=needs_deepspeed)])
def test_each_rank_may_see_only_its_own_device(plugin):
    (actual,) = on_devices(partial(under_mpirun, plugin), world_size=2, gpu=[[0], [1]], launch=False)
    assert_same(actual, values_of(start(None).train(3).model), 1e-4)


def on_the_other_device(plugin):
    device = torch.device(torch.accelerator.current_accelerator().type, 1 - int(os.environ["RANK"]))
    return values_of(start(plugin, booster={"device": device}).train(3).model)


@needs_two
@pytest.mark.parametrize("plugin", ["zero3", pytest.param(DEEPSPEED[2], marks=needs_deepspeed)])
def test_a_device_that_the_script_names_is_the_only_one_used(plugin):
    (actual,) = on_devices(partial(on_the_other_device, plugin), world_size=2, launch=False)
    assert_same(actual, values_of(start(None).train(3).model), 1e-4)


def after_the_scripts_own_group(folder):
    """Like one for "nccl", the group takes no host tensors."""
    kind = torch.accelerator.current_accelerator().type
    dist.init_process_group(f"{kind}:{dist.get_default_backend_for_device(kind)}")
    booster.launch_from_torch(verbose=False)
    assert torch.ones(1, device=booster.get_current_device()).device.index == dist.get_rank()
    results = []
    for plugin in ("ddp", "zero1", "zero3", "gemini_auto", "hybrid"):
        training = start(plugin, booster=ON_DEVICE).train(2)
        training.booster.save_checkpoint(folder, training.state, use_async=True)
        training.booster.load_checkpoint(folder, training.state)
        assert training.booster.reduce(1, "sum") == 2
        results.append(values_of(training.train(1).model))
    return results


@needs_two
def test_a_launcher_chooses_the_device_if_the_script_has_made_the_group(tmp_path):
    (actual,) = on_devices(partial(after_the_scripts_own_group, tmp_path), world_size=2, launch=False)
    assert_same(actual, [values_of(start(None).train(3).model)] * 5, 1e-4)


def in_a_thread(function):
    """A new thread's current device is 0."""
    errors = []

    def target():
        try:
            function()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=target)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


def checkpoints(plugin, folder):
    training = start(plugin, booster=ON_DEVICE).train(1)
    for use_async in (False, True, "overlap", "overlap"):
        in_a_thread(partial(training.booster.save_checkpoint, folder / "run", training.state, use_async=use_async))
        training.train(1)
        in_a_thread(training.booster.wait)
    in_a_thread(partial(training.booster.load_checkpoint, folder / "run", training.state))
    manager = CheckpointManager(training.booster, folder / "managed", training.state, mirror=folder / "mirror")
    manager.save(1)
    manager.wait()
    in_a_thread(manager.resume)


def checkpoints_without_a_booster(folder):
    model = nn.Linear(2, 2, device=torch.accelerator.current_accelerator())
    dist.broadcast(model.weight.data, 0), dist.broadcast(model.bias.data, 0)
    io = CheckpointIO()
    in_a_thread(partial(io.save_checkpoint, folder, {"model": model}, use_async=True))
    in_a_thread(partial(io.load_checkpoint, folder, {"model": model}))


def pinning_loader(dataset):
    plugin = Booster(plugin="ddp").plugin
    for workers in (0, 1):
        assert not any(
            batch.is_cpu for batch in plugin.prepare_dataloader(dataset, 2, pin_memory=True, num_workers=workers)
        )


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(32))


@needs_two
def test_no_thread_opens_a_context_on_device_0(tmp_path):
    on_devices(
        partial(checkpoints, "zero3", tmp_path / "zero3"),
        partial(checkpoints, "gemini:offload_optim_frac=1,pin_memory", tmp_path / "gemini"),
        partial(checkpoints_without_a_booster, tmp_path / "plain"),
        partial(pinning_loader, range(32)),
    )


@needs_two
def test_the_loader_of_a_stream_opens_no_context_on_device_0():
    pytest.importorskip("torchdata")
    on_devices(partial(pinning_loader, Numbers()))
