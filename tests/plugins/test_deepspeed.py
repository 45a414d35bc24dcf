"""What is particular to the DeepSpeed plugin. `values_of` reads its state through DeepSpeed's `safe_get_full_*`."""

import copy
import subprocess
import sys
from importlib import metadata

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from booster import Booster
from booster.plugins import DeepSpeedPlugin
from tests.checkpoint_io.test_huggingface import TOKENS, build, open_strictly
from tests.plugins.test_reference import assert_all_match, routed
from tests.ranks import run
from tests.training import DEEPSPEED, Block, Net, assert_same, rank, start, values_of

OFFLOADED = [
    *(f"{plugin},offload_optimizer" for plugin in DEEPSPEED),
    f"{DEEPSPEED[2]},offload_optimizer,offload_param",
]
SMALL = {"reduce_bucket_size": 50, "allgather_bucket_size": 50}
TUNED = [
    {"stage": 1, **SMALL, "contiguous_gradients": False},
    {"stage": 2, **SMALL, "round_robin_gradients": True, "overlap_comm": True},
    {"stage": 2, "parameter_alignment": True, "contiguous_gradients": False, "reduce_scatter": False},
    {"stage": 2, **SMALL, "round_robin_gradients": True, "offload_optimizer": {"device": "cpu"}},
    {
        "stage": 3,
        **SMALL,
        "sub_group_size": 20,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
    },
]


def accumulate_and_clip(plugin, folder):
    plugin = plugin if isinstance(plugin, str) else DeepSpeedPlugin(config={"zero_optimization": plugin}, max_norm=0.05)
    booster = {} if isinstance(plugin, str) else {"plugin": plugin}
    name = plugin if isinstance(plugin, str) else "deepspeed"
    trained = start(name, "sgd", "max_norm=0.05", booster=booster)
    trained.booster.backward(trained.model(trained.batch()[0]).sum(), trained.optimizer)
    trained.model.zero_grad()
    trained.train(2, micros=4, no_sync=True).save(folder)
    trained.train(1).load(folder).train(2, micros=2).save(folder)
    return start("ddp", "sgd").load(folder).values()


@pytest.mark.slow_except("offload_param|overlap_comm")
@pytest.mark.parametrize("plugin", [*OFFLOADED, *TUNED], ids=str)
def test_offloading_and_tuning_keep_the_maths(tmp_path, plugin):
    assert_all_match(run(3, accumulate_and_clip, plugin, tmp_path), start(None, "sgd").train(4, clip=0.05).values())


def in_bf16(plugin, folder, **config):
    booster = {"mixed_precision": "bf16", "plugin": DeepSpeedPlugin(int(plugin[-1]), config=config, max_norm=0.5)}
    trained = start(plugin, "sgd", booster=booster)
    assert trained.model.embed.weight.dtype == torch.bfloat16
    trained.booster.save_model(trained.model, folder / "first")
    trained.train(3, micros=2).booster.save_model(trained.model, folder / "later")
    return values_of(trained.model)["weights"]


@pytest.mark.parametrize(
    ("plugin", "config"),
    [
        *((plugin, {}) for plugin in DEEPSPEED),
        *((plugin, {"data_types": {"grad_accum_dtype": "fp32"}}) for plugin in DEEPSPEED[1:]),
    ],
)
def test_bf16_stores_the_fp32_weights_unrounded(tmp_path, plugin, config):
    masters = run(2, in_bf16, plugin, tmp_path, **config)[0]
    initial, later = start(None).model.state_dict(), load_file(tmp_path / "later")
    assert_same(load_file(tmp_path / "first"), {name: initial[name] for name in later})
    assert_same(later, {name: initial[name] if "frozen" in name else masters[name] for name in later})
    expected = start(None, "sgd").train(3, clip=0.5).model.state_dict()
    assert_same(later, {name: expected[name] for name in later}, 3e-3)


def language_model(plugin, folder):
    booster, model = Booster("cpu", "bf16", plugin), build("llama tied")
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
    booster.backward(model(TOKENS, labels=TOKENS).loss, optimizer)
    optimizer.step()
    booster.save_model(model, folder, shard=True)
    return model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape


@pytest.mark.parametrize("plugin", DEEPSPEED[1:])
def test_transformers_opens_the_masters_in_fp32(tmp_path, plugin):
    assert run(2, language_model, plugin, tmp_path) == [(2, 8)] * 2
    assert open_strictly(tmp_path).dtype == torch.float32


def sometimes_used(plugin, folder):
    """DeepSpeed alone would decay a parameter on the steps that skip it, and count those steps."""
    trained = start(plugin)
    for trained.step in range(4):
        inputs, targets = trained.batch()
        trained.model.blocks[1].up.requires_grad_(trained.step != 1)
        loss = F.cross_entropy(trained.model(inputs), targets)
        loss.backward() if plugin is None else trained.optimizer.backward(loss)
        if trained.step == 2:
            trained.model.gain.grad = None
        trained.optimizer.step()
        trained.optimizer.zero_grad()
        if plugin is not None:
            trained.booster.save_checkpoint(folder, trained.state)
            trained.booster.load_checkpoint(folder, trained.state)
    return trained.values()


@pytest.mark.slow_except("stage=[23]$")
@pytest.mark.parametrize("plugin", [*DEEPSPEED, OFFLOADED[1]])
def test_parameters_without_a_gradient_are_left_alone(tmp_path, plugin):
    expected = sometimes_used(None, None)
    assert expected["state"]["gain"]["step"] == 3
    assert_all_match(run(2, sometimes_used, plugin, tmp_path), expected)


def diverge(plugin):
    with pytest.raises(RuntimeError, match=r"different paths.*stage=1"):
        routed(plugin)


@pytest.mark.parametrize("plugin", DEEPSPEED[1:])
def test_ranks_that_use_different_parameters_get_an_error(plugin):
    run(2, diverge, plugin)


def adversaries(plugin):
    """Each loss passes through both models, and `zero_grad` of the module drops what is not wanted."""
    torch.manual_seed(0)
    models, x = [Block(0.0), Block(0.0)], torch.randn(8, 10)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    if plugin is not None:
        booster, x = Booster("cpu", plugin=plugin), x[rank() :: 2]
        models, optimizers = zip(
            *(booster.boost(*pair)[:2] for pair in zip(models, optimizers, strict=True)), strict=True
        )
    for turn in (0, 1, 0, 1):
        (nn.ModuleList(models) if plugin != DEEPSPEED[0] else models[turn]).zero_grad()
        loss = models[1](models[0](x)).square().mean() * (1 - 2 * turn)
        loss.backward() if plugin is None else booster.backward(loss, optimizers[turn])
        optimizers[turn].step()
    return [values_of(model) for model in models]


@pytest.mark.parametrize("plugin", DEEPSPEED)
def test_two_models(plugin):
    assert_all_match(run(2, adversaries, plugin), adversaries(None))


def hazards(plugin, expected):
    trained = start(plugin)
    booster, model, optimizer = trained.booster, trained.model, trained.optimizer
    before = trained.values()
    booster.backward(model(trained.batch()[0]).sum() * float("nan" if rank() else 1), optimizer)
    with pytest.raises(RuntimeError, match="clip_grad_by_norm"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.warns(UserWarning, match="skipped a step"):
        optimizer.step()
    assert optimizer.step_was_skipped
    assert_same(trained.values(), before)
    assert_same(trained.train(2).values(), expected, 1e-5)
    with pytest.raises(TypeError, match="before boost"):
        copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="Add the group before"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(ValueError, match="has already started"):
        booster.boost(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="from outside the model"):
        booster.boost(Net(), torch.optim.SGD(Net().parameters()))
    with pytest.raises(ValueError, match=r"is float16.*model\.float"):
        booster.boost(half := Net().half(), torch.optim.SGD(half.parameters()))
    if plugin.endswith("3"):
        with pytest.warns(UserWarning, match="parameters are empty"):
            model.state_dict()
        nn.init.zeros_(model.embed.weight)
        with pytest.raises(RuntimeError, match=r"'embed\.weight' was changed in place"):
            optimizer.step()
    model.frozen.requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"'frozen\.weight' was frozen at boost"):
        optimizer.step()


@pytest.mark.parametrize("plugin", DEEPSPEED)
def test_what_would_go_wrong_in_silence_is_reported(plugin):
    run(2, hazards, plugin, start(None).train(2).values())


def test_a_missing_or_unknown_version_names_the_extra(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "0.21.0")
    with pytest.raises(ImportError, match=r"0\.21\.0 is installed.*booster-train\[deepspeed\]"):
        DeepSpeedPlugin()
    monkeypatch.setattr(metadata, "version", lambda name: metadata.distribution("no-such-package"))
    with pytest.raises(ImportError, match="not installed"):
        DeepSpeedPlugin()


SCRIPT = """
import sys, torch, booster
assert "deepspeed" not in sys.modules
model = torch.nn.Linear(2, 2)
model, optimizer, *_ = booster.Booster("cpu", plugin="deepspeed").boost(model, torch.optim.AdamW(model.parameters()))
optimizer.backward(model(torch.ones(2)).sum())
optimizer.step()
"""


@pytest.mark.slow
def test_plain_python_needs_no_launcher_and_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
    assert not list(tmp_path.iterdir())


def adversarial_inputs(plugin):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh()).to(memory_format=torch.channels_last)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(1, 2, 3, 3, requires_grad=True)
    if plugin is not None:
        model, optimizer, *_ = Booster("cpu", plugin=plugin).boost(model, optimizer)
    for _ in range(2):
        loss = model(x + 0.1 * torch.autograd.grad(model(x).sum(), x)[0].sign()).square().mean()
        loss.backward() if plugin is None else optimizer.backward(loss)
    optimizer.step()
    return values_of(model)


def test_gradients_of_inputs_between_micro_batches():
    assert_all_match(run(2, adversarial_inputs, "deepspeed"), adversarial_inputs(None))


def plain_load(state, folder):
    trained = start("deepspeed", booster={"mixed_precision": "bf16"})
    trained.model.load_state_dict(state)
    trained.booster.save_model(trained.model, folder / "model")


def test_load_state_dict_keeps_all_bits_under_bf16(tmp_path):
    state = dict(start(None, seed=3).model.state_dict())
    run(2, plain_load, state, tmp_path)
    assert_same(load_file(tmp_path / "model"), {name: state[name] for name in state if name != "head.weight"})
