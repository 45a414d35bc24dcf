"""Mixed precision, against torch's autocast and GradScaler in one process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from booster import Booster
from tests.ranks import run
from tests.training import DEEPSPEED, GEMINI, PARALLEL, assert_same, rank, start, values_of

LAYOUTS = [("single", 1), *((plugin, 2) for plugin in (*PARALLEL, GEMINI))]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def mixed(plugin, precision, poisoned_step=None):
    """Five clipped SGD steps. On the poisoned one, only the last rank's loss is infinite."""
    options = ["max_norm=0.5", "sync_batchnorm", *["initial_scale=256", "growth_interval=2"] * (precision == "fp16")]
    trained = start(plugin, "sgd", *options, booster={"mixed_precision": precision}, batchnorm=True)
    model, optimizer, scales, seen = trained.model, trained.optimizer, [], set()
    model.blocks[0].up.register_forward_hook(lambda module, args, output: seen.add(output.dtype))
    scaler = torch.amp.GradScaler("cpu", 256.0, growth_interval=2, enabled=precision == "fp16")
    for trained.step in range(5):
        inputs, targets = trained.batch()
        last = plugin is None or rank() == trained.booster.plugin.dp_size - 1
        factor = float("inf") if trained.step == poisoned_step and last else 1.0
        if plugin is None:
            with torch.autocast("cpu", DTYPES[precision]):
                outputs = model(inputs)
            scaler.scale(F.cross_entropy(outputs.float(), targets) * factor).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        else:
            outputs = model(inputs)
            assert outputs.dtype == torch.float32
            trained.booster.backward(F.cross_entropy(outputs, targets) * factor, optimizer)
            optimizer.step()
            assert optimizer.step_was_skipped == (trained.step == poisoned_step)
            scales.append(optimizer.loss_scale)
        optimizer.zero_grad()
    assert seen == {DTYPES[precision]}
    return dict(model.named_parameters()).keys(), values_of(model)["weights"], scales


def parameters_of(plugin, *args):
    names, weights, scales = mixed(plugin, *args)
    return {name: weights[name].float() for name in names}, scales


@pytest.mark.parametrize(("plugin", "ranks"), [*LAYOUTS, *((plugin, 2) for plugin in DEEPSPEED)])
def test_bf16(plugin, ranks):
    for result in run(ranks, parameters_of, plugin, "bf16"):
        assert_same(result, parameters_of(None, "bf16"), 3e-3)


@pytest.mark.parametrize(("plugin", "ranks"), LAYOUTS)
def test_fp16_skips_an_overflow_on_every_rank(plugin, ranks):
    expected = parameters_of(None, "fp16", 2)
    assert expected[1] == [256, 512, 256, 256, 512]
    for result in run(ranks, parameters_of, plugin, "fp16", 2):
        assert_same(result, expected, 5e-4)


def two_cadences(precision):
    """One loss feeds two optimizers, and one of them accumulates while the scale changes under it."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(8, 4)
    booster = Booster("cpu", precision, "single:initial_scale=4,growth_interval=1" if precision else None)
    optimizers = [booster.boost(model, torch.optim.SGD(layer.parameters(), lr=0.1))[1] for layer in model]
    wrapped = booster.boost(model)[0]
    for step in range(6):
        booster.backward(wrapped(x).square().mean(), optimizers[0])
        for optimizer in optimizers[: 2 if step % 3 == 2 else 1]:
            optimizer.step()
            optimizer.zero_grad()
    return values_of(model)


def test_optimizers_share_one_scale():
    assert_same(two_cadences("fp16"), two_cadences(None), 1e-3)


def test_an_unscaled_backward_is_refused():
    trained = start("single", booster={"mixed_precision": "fp16"})
    trained.model(trained.batch()[0]).sum().backward()
    with pytest.raises(RuntimeError, match=r"booster\.backward"):
        trained.optimizer.step()


def test_precision_settings_that_cannot_work():
    with pytest.raises(ValueError, match="conflicts"):
        Booster("cpu", "bf16", "single:precision=fp16")
    with pytest.raises(ValueError, match="'fp32', 'bf16' or 'fp16'"):
        Booster("cpu", "fp8")
    with pytest.raises(ValueError, match=r"model\.float"):
        Booster("cpu", torch.float16, "single:master_weights=false").boost(nn.Linear(2, 2).half())
    with pytest.warns(UserWarning, match="initial_scale has no effect"):
        Booster("cpu", "bf16", "single:initial_scale=8")


def clipped_by_torch(plugin):
    booster = {"mixed_precision": "fp16"}
    trained = start(plugin, "sgd", "initial_scale=256", booster=booster)
    return values_of(trained.train(3, micros=2, no_sync=True, clip=0.5).model)


def test_gradients_are_unscaled_when_backward_returns():
    for values in run(2, clipped_by_torch, "ddp"):
        assert_same(values, values_of(start(None, "sgd").train(3, clip=0.5).model), 5e-4)
