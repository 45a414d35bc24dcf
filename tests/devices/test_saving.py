"""Every way to save takes the device's values as they are at the call, and a load is seen by the next kernel."""

from functools import partial

import pytest
import torch

from booster import Booster, CheckpointManager, read_tensors
from tests import accelerator
from tests.checkpoint_io.test_portability import Large
from tests.devices.jobs import FAMILIES, ON_DEVICE, every_family, on_devices
from tests.memory import jobs as memory_jobs
from tests.training import assert_same, start, values_of

pytestmark = pytest.mark.gpu
MODES = [False, True, "overlap"]


def keep_the_device_busy():
    """Work on the simulated device always counts as unfinished, until the host waits for it."""
    if not accelerator.is_simulated():
        torch.cuda._sleep(10**8)


def large_tensors(plugin, use_async, folder):
    """The last update is still queued when the save begins, and the weights change as soon as they may."""
    booster = Booster(plugin=plugin)
    model = booster.boost(Large())[0]
    expected = values_of(model)
    expected["weights"]["wide"] += 1
    if use_async == "overlap":  # The first such save is a warm-up, which does not overlap.
        booster.save_model(model, folder, shard=True, use_async=use_async)
        booster.wait()
    keep_the_device_busy()
    with torch.no_grad():
        model.wide.add_(1)
    booster.save_model(model, folder, shard=True, use_async=use_async)
    if use_async == "overlap":
        torch.optim.SGD(model.parameters()).step()
    keep_the_device_busy()
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.zero_()
    booster.load_model(model, folder)
    assert_same(values_of(model), expected)


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize("plugin", ["ddp", "zero3"])
def test_tensors_of_many_chunks(tmp_path, plugin):
    on_devices(*(partial(large_tensors, plugin, mode, tmp_path / str(mode)) for mode in MODES))


def managed(plugin, use_async, folder):
    """Dropout draws from the device's generator, so the resumed run is the same only if that is restored."""

    def train(seed, first_step):
        training = start(plugin, seed=seed, booster=ON_DEVICE, dropout=0.3)
        with CheckpointManager(training.booster, folder, training.state, use_async=use_async) as manager:
            training.step = manager.resume()
            assert training.step == first_step
            while training.step < 3:
                training.train(1)
                if training.step < 3:
                    manager.save(training.step)
        training.booster.save_checkpoint(folder.with_name(f"{folder.name}-end"), training.state)
        return [read_tensors(folder.with_name(f"{folder.name}-end"), part=part) for part in ("model", "optimizer")]

    straight = train(0, 0)
    assert_same(train(1, 2), straight, 0 if accelerator.is_simulated() else 1e-6)  # CUDA's atomic sums have no order.


@every_family
def test_a_managed_run_resumes_as_if_it_had_not_stopped(tmp_path, plugins):
    choices = [(plugin, mode) for plugin in plugins for mode in MODES[1:]]
    on_devices(*(partial(managed, *choice, tmp_path / str(number)) for number, choice in enumerate(choices)))


def from_memory(plugin, use_async, folder):
    options = {"net": {"dropout": 0.3, "booster": ON_DEVICE}, "use_async": use_async, "every_steps": 2}
    straight = memory_jobs.job(folder / "straight", plugin, 5, fails=False, **options)
    memory_jobs.job(folder, plugin, 3, **options)
    resumed = memory_jobs.job(folder, plugin, 5, seed=1, fails=False, **options)
    assert resumed.resumed == 3
    assert_same(resumed.at_end, straight.at_end, 0 if accelerator.is_simulated() else 1e-6)


def test_a_run_resumes_from_memory(tmp_path):
    choices = [(plugin, mode) for plugin in FAMILIES["common"] for mode in MODES[1:]]
    on_devices(*(partial(from_memory, *choice, tmp_path / str(number)) for number, choice in enumerate(choices)))


def single_files(plugin, suffix, folder):
    training, loaded = start(plugin, booster=ON_DEVICE).train(1), start(plugin, seed=1, booster=ON_DEVICE)
    training.booster.save_model(training.model, folder / f"model.{suffix}")
    training.booster.save_optimizer(training.optimizer, folder / f"optimizer.{suffix}")
    loaded.booster.load_model(loaded.model, folder / f"model.{suffix}")
    loaded.booster.load_optimizer(loaded.optimizer, folder / f"optimizer.{suffix}")
    loaded.booster.save_checkpoint(folder / "again", loaded.state)
    loaded.booster.save_model(loaded.model, folder / "half", shard=True, dtype=torch.bfloat16)


@every_family
def test_single_files_and_conversion(tmp_path, plugins):
    choices = [(plugin, suffix) for plugin in plugins for suffix in ("safetensors", "pt")]
    on_devices(*(partial(single_files, *choice, tmp_path / str(number)) for number, choice in enumerate(choices)))
    plain, stored = start(None).train(1), start("single")
    for number, choice in enumerate(choices):
        folder = tmp_path / str(number)
        stored.booster.load_checkpoint(folder / "again", stored.state)
        assert_same(
            values_of(stored.model, stored.optimizer), values_of(plain.model, plain.optimizer), 1e-4, str(choice)
        )
        weights = read_tensors(folder / "again", part="model")
        assert_same(read_tensors(folder / "half"), {name: weight.bfloat16() for name, weight in weights.items()})
