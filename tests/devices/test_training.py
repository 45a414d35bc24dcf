"""The device path: NCCL, pinned staging and streams. With one GPU, each job has one rank."""

import copy

import pytest
import torch

from booster import Booster, read_tensors
from tests import accelerator
from tests.checkpoint_io.test_portability import Large
from tests.plugins.test_weighting import mlp
from tests.ranks import run
from tests.splitting import job, stored_values
from tests.splitting import train_and_save as train_and_save_split
from tests.training import DEEPSPEED, EVERY_ENGINE, assert_same, start, values_of

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
FOUND = {"device": None}
OFFLOADING = [
    f"{DEEPSPEED[1]},offload_optimizer",
    f"{DEEPSPEED[2]},offload_optimizer,offload_param",
    "gemini:offload_optim_frac=1,offload_param_frac=0.5,pin_memory",
    "gemini_auto",
    "gemini_auto:memory_budget=1MB",
]


def ranks():
    return min(2, accelerator.device_count())


def build(plugin, batchnorm, **options):
    """BatchNorm cancels the bias before it, whose gradient is then noise that Adam would amplify. So it gets SGD."""
    kind_and_options = ("sgd", "sync_batchnorm") if batchnorm else ("adamw",)
    return start(plugin, *kind_and_options, batchnorm=batchnorm, **options)


def train_and_save(plugin, batchnorm, folder):
    trained = build(plugin, batchnorm, booster=FOUND).train(3)
    assert trained.booster.device.type != "cpu"
    trained.save(folder, use_async=True)
    trained.booster.wait()
    return trained.values()


def load(plugin, batchnorm, folder, booster):
    loaded = build(plugin, batchnorm, seed=5, booster=booster).load(folder)
    return loaded.values(), loaded.train(2).values()


@pytest.mark.parametrize("plugin", [*EVERY_ENGINE, *OFFLOADING])
@pytest.mark.parametrize("batchnorm", [False, True])
def test_training_and_checkpoints_move_between_devices(tmp_path, plugin, batchnorm):
    saved = run(ranks(), train_and_save, plugin, batchnorm, tmp_path, gpu=True)[0]
    assert_same(saved, build(None, batchnorm).train(3).values(), 1e-4)
    for loaded, later in (
        run(ranks(), load, "zero3", batchnorm, tmp_path, FOUND, gpu=True)[0],
        run(3, load, "zero1", batchnorm, tmp_path, {})[0],
    ):
        assert_same(loaded, saved)
        assert_same(later, build(None, batchnorm).train(5).values(), 1e-4)


@pytest.mark.parametrize(
    ("plugin", "name", "needed"),
    [
        ("hybrid:zero_stage=3,num_microbatches=2", "llama", 1),
        ("hybrid:tp_size=2,enable_sequence_parallelism", "gpt2", 2),
        ("hybrid:pp_size=2,pp_style=interleaved", "llama", 2),
        ("moe:ep_size=2", "mixtral", 2),
    ],
)
def test_split_models(tmp_path, plugin, name, needed):
    if accelerator.device_count() < needed:
        pytest.skip(f"needs {needed} devices")
    run(needed, train_and_save_split, plugin, name, "adamw", tmp_path, 1, device=None, gpu=True)
    reference = job(None, name, "adamw")
    reference.train(3)
    assert_same(stored_values(tmp_path, name, "adamw"), values_of(reference.model, reference.optimizer), 1e-4)


def mixed(plugin, precision):
    booster = {**FOUND, "mixed_precision": precision}
    options = ["max_norm=0.5", *["initial_scale=256"] * (precision == "fp16")]
    return values_of(start(plugin, "sgd", *options, booster=booster).train(3, micros=2, no_sync=True).model)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("plugin", ["zero1", "zero3"])
def test_mixed_precision(plugin, precision):
    expected = values_of(start(None, "sgd").train(3, clip=0.5).model)
    assert_same(run(ranks(), mixed, plugin, precision, gpu=True)[0], expected, 5e-3)


def staging(plugin, folder, use_async):
    booster = Booster(plugin=plugin)
    model = booster.boost(Large())[0]
    booster.save_model(model, folder, shard=True, use_async=use_async)  # the first overlapping save is a warm-up
    booster.wait()
    with torch.no_grad():
        model.wide.add_(1)
    booster.save_model(model, folder, shard=True, use_async=use_async)
    expected = values_of(model)
    if use_async == "overlap":
        torch.optim.SGD(model.parameters()).step()
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.zero_()
    booster.load_model(model, folder)
    assert_same(values_of(model), expected)


@pytest.mark.parametrize("use_async", [False, True, "overlap"])
@pytest.mark.parametrize("plugin", ["ddp", "zero3"])
def test_staging_of_large_tensors(tmp_path, plugin, use_async):
    run(ranks(), staging, plugin, tmp_path, use_async, gpu=True)


def fine_tune(plugin, device, folder):
    """A bf16 model with master weights, weighted passes, an EMA and metrics."""
    booster, model = Booster(device, "bf16", plugin), mlp().bfloat16()
    ema = booster.boost(copy.deepcopy(model).float().requires_grad_(False))[0]
    model, optimizer = booster.boost(model, torch.optim.SGD(model.parameters(), 0.1))[:2]
    samples = torch.randn(19, 4, generator=torch.Generator().manual_seed(0))
    loader = booster.plugin.prepare_dataloader(samples, 8 // booster.plugin.dp_size)
    total, seen = 0, []
    for inputs in loader:
        loss = model(inputs).square().mean()
        booster.backward(loss, optimizer, weight=torch.tensor(len(inputs), device=booster.device))
        total += float(booster.reduce(loss, weight=len(inputs)))
        seen.append(booster.gather_for_metrics(inputs.to(booster.device)).cpu())
    optimizer.step()
    booster.update_ema(ema, model, 0.5)
    assert torch.cat(seen).equal(samples)
    booster.save_checkpoint(folder, {"model": model, "ema": ema})
    return torch.tensor(total), [read_tensors(folder, part=part) for part in ("model", "ema")]


@pytest.mark.parametrize("plugin", ["ddp", "zero3", "gemini", *DEEPSPEED[1:]])
def test_weighted_fine_tuning_of_a_bf16_model(tmp_path, plugin):
    actual = run(ranks(), fine_tune, plugin, None, tmp_path / "device", gpu=True)[0]
    assert_same(actual, fine_tune("single", "cpu", tmp_path / "cpu"), 5e-3)
