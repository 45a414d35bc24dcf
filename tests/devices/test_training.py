"""Every plugin trains on devices as one plain process does on the CPU."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from booster import Booster, read_tensors
from tests.devices.jobs import ON_DEVICE, every_family, on_devices
from tests.ranks import run
from tests.training import assert_same, start, values_of

pytestmark = pytest.mark.gpu


def build(plugin, batchnorm=False, **options):
    """BatchNorm cancels the bias before it, whose gradient is then noise that Adam would amplify. So it gets SGD."""
    kind_and_options = ("sgd", "sync_batchnorm") if batchnorm else ("adamw",)
    return start(plugin, *kind_and_options, batchnorm=batchnorm, **options)


def stored(folder, batchnorm=False):
    return build("single", batchnorm, seed=7).load(folder).values()


def train_and_save(plugin, batchnorm, folder):
    trained = build(plugin, batchnorm, booster=ON_DEVICE).train(3)
    assert trained.booster.device.type != "cpu"
    trained.save(folder, use_async=True)
    trained.booster.wait()


@every_family
def test_training_matches_one_process(tmp_path, plugins):
    choices = [(plugin, batchnorm) for plugin in plugins for batchnorm in (False, True)]
    on_devices(*(partial(train_and_save, *choice, tmp_path / str(number)) for number, choice in enumerate(choices)))
    for number, (plugin, batchnorm) in enumerate(choices):
        assert_same(stored(tmp_path / str(number), batchnorm), build(None, batchnorm).train(3).values(), 1e-4, plugin)


def pass_on(plugin, source, folder, booster):
    """Load another plugin's checkpoint, save it again, and take a step."""
    loaded = build(plugin, seed=5, booster=booster).load(source)
    loaded.save(folder / "loaded")
    loaded.train(1).save(folder / "trained")


@every_family
def test_checkpoints_pass_from_plugin_to_plugin_and_between_devices(tmp_path, plugins):
    """The run begins in one process on the CPU, takes a step under each plugin in turn, and ends on three CPU ranks."""
    folders = [tmp_path / str(number) for number in range(len(plugins) + 2)]
    sources = [folder / "trained" for folder in folders]
    build("single").train(1).save(sources[0])
    on_devices(*(partial(pass_on, *step, ON_DEVICE) for step in zip(plugins, sources, folders[1:], strict=False)))
    run(3, pass_on, "zero1", sources[-2], folders[-1], {})
    for source, folder in zip(sources, folders[1:], strict=False):
        assert_same(stored(folder / "loaded"), stored(source))
    assert_same(stored(sources[-1]), build(None).train(len(folders)).values(), 1e-4)


def mixed(plugin, precision, folder):
    options = ["max_norm=0.5", *["initial_scale=256"] * (precision == "fp16")]
    training = start(plugin, "sgd", *options, booster={**ON_DEVICE, "mixed_precision": precision})
    training.train(3, micros=2, no_sync=True)
    if precision == "fp16":  # This step overflows, and must change nothing.
        training.booster.backward(training.model(training.batch()[0]).square().sum() * 1e6, training.optimizer)
        training.optimizer.step()
        assert training.optimizer.step_was_skipped and training.optimizer.loss_scale == 128
    training.save(folder)


@every_family
def test_mixed_precision(tmp_path, plugins):
    choices = [(plugin, "bf16") for plugin in plugins] + [(each, "fp16") for each in plugins if "deepspeed" not in each]
    on_devices(*(partial(mixed, *choice, tmp_path / str(number)) for number, choice in enumerate(choices)))
    expected = values_of(start(None, "sgd").train(3, clip=0.5).model)
    for number, choice in enumerate(choices):
        assert_same(values_of(start("single", "sgd").load(tmp_path / str(number)).model), expected, 5e-3, str(choice))


def fine_tune(plugin, device, folder):
    """A bf16 model with master weights, weighted passes, an EMA and metrics."""
    torch.manual_seed(0)
    booster, model = Booster(device, "bf16", plugin), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    ema = booster.boost(copy.deepcopy(model.bfloat16()).float().requires_grad_(False))[0]
    model, optimizer = booster.boost(model, torch.optim.SGD(model.parameters(), 0.1))[:2]
    samples = torch.randn(19, 4, generator=torch.Generator().manual_seed(0))
    loader = booster.plugin.prepare_dataloader(samples, 8 // booster.plugin.dp_size)
    total, seen = 0, []
    for inputs in loader:
        loss = model(inputs).square().mean()
        booster.backward(loss, optimizer, weight=torch.tensor(len(inputs), device=booster.device))
        total += float(booster.reduce(loss, weight=len(inputs)))
        seen.append(booster.gather_for_metrics(inputs).cpu())
    optimizer.step()
    booster.update_ema(ema, model, 0.5)
    assert torch.cat(seen).equal(samples)
    booster.save_checkpoint(folder, {"model": model, "ema": ema})
    return torch.tensor(total), [read_tensors(folder, part=part) for part in ("model", "ema")]


@every_family
def test_weighted_fine_tuning_of_a_bf16_model(tmp_path, plugins):
    cases = [partial(fine_tune, plugin, None, tmp_path / str(number)) for number, plugin in enumerate(plugins)]
    expected = fine_tune("single", "cpu", tmp_path / "cpu")
    for plugin, actual in zip(plugins, on_devices(*cases), strict=True):
        assert_same(actual, expected, 5e-3, plugin)


def test_one_device_needs_no_plugin(tmp_path):
    cases = (
        partial(train_and_save, "single", True, tmp_path / "fp32"),
        partial(mixed, "single", "fp16", tmp_path / "fp16"),
    )
    on_devices(*cases, world_size=1, launch=False)
    assert_same(stored(tmp_path / "fp32", True), build(None, True).train(3).values(), 1e-4)
