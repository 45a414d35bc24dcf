"""Models that come in half precision, as `from_pretrained` gives them."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn

from booster import Booster, read_tensors
from tests.ranks import run
from tests.training import DEEPSPEED, EVERY_ENGINE, GEMINI, PARALLEL, assert_same, values_of

HYBRID = ["hybrid:tp_size=2", "hybrid:pp_size=2", "hybrid:zero_stage=3"]
ADAMW = partial(torch.optim.AdamW, lr=5e-4, weight_decay=0)


def network(dtype):
    """The first weight is 0.5, where bf16 rounds an update of 5e-4 away. All values are exact in either half type."""
    torch.manual_seed(0)
    frozen = nn.Linear(8, 8).requires_grad_(False), nn.LayerNorm(8).requires_grad_(False)
    model = nn.Sequential(
        nn.Embedding(4, 8), frozen[1], frozen[0], nn.Linear(8, 64), nn.LayerNorm(64), nn.Linear(64, 2)
    )
    for parameter in model.parameters():
        parameter.data = (parameter.data * 32).round() / 32
    nn.init.constant_(model[5].weight, 0.5)
    return model.to(dtype)


def loss_of(outputs, _=None):
    return (outputs.float() - 9).square().mean()


def build(plugin, dtype, precision, make_optimizer=ADAMW, device="cpu"):
    booster = Booster("cpu", precision, plugin)
    with torch.device(device):
        model = network(dtype)
    model, optimizer = booster.boost(model, make_optimizer(model.parameters()))[:2]
    return booster, {"model": model, "optimizer": optimizer}


def train(booster, state, steps):
    for _ in range(steps):
        booster.execute_pipeline(iter([torch.arange(4)]), state["model"], loss_of, state["optimizer"])
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def plain(dtype, steps, make_optimizer=ADAMW):
    model = network(dtype)
    optimizer = make_optimizer(model.parameters())
    for _ in range(steps):
        loss_of(model(torch.arange(4))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def with_masters(plugin, folder):
    cases = [(torch.bfloat16, "bf16"), (torch.float16, "bf16"), (torch.float16, "fp16")]
    for dtype, precision in cases[:2] if "deepspeed" in plugin else cases:
        name = plugin + (",:"[":" not in plugin] + "initial_scale=16") * (precision == "fp16")
        booster, state = build(name, dtype, precision)
        train(booster, state, 5)
        booster.save_checkpoint(folder / "half way", state)
        train(booster, state, 5)
        booster.save_checkpoint(folder / "straight", state)
        booster, state = build(name, dtype, precision, device="meta")
        booster.load_checkpoint(folder / "half way", state)
        train(booster, state, 5)
        booster.save_checkpoint(folder / "resumed", state)

        weights, moments = (read_tensors(folder / "straight", part=part) for part in ("model", "optimizer"))
        assert_same(read_tensors(folder / "resumed", part="model"), weights)
        assert {name for name, value in weights.items() if value.dtype == dtype} == {
            f"{layer}.{name}" for layer in (1, 2) for name in ("weight", "bias")
        }
        assert {value.dtype for value in moments.values()} == {torch.float32}
        expected = plain(torch.float32, 10)["5.weight"]
        assert (weights["5.weight"] - expected).abs().mean() < 0.1 * (expected - 0.5).abs().mean()


@pytest.mark.slow_except(r"^(ddp|zero3|deepspeed:stage=2|hybrid:pp_size=2)$")
@pytest.mark.parametrize("plugin", [*EVERY_ENGINE, *HYBRID])
def test_half_weights_get_masters_that_checkpoints_hold(tmp_path, plugin):
    run(2, with_masters, plugin, tmp_path)


def from_half_moments(plugin, folder):
    booster, state = build("ddp:master_weights=false", torch.bfloat16, "bf16")
    train(booster, state, 3)
    saved = values_of(**state)
    assert saved["state"]["5.weight"]["exp_avg"].dtype == saved["weights"]["5.weight"].dtype == torch.bfloat16
    booster.save_checkpoint(folder / "old", state)

    booster, state = build(plugin, torch.bfloat16, "bf16")
    booster.load_checkpoint(folder / "old", state)
    assert_same(values_of(**state)["state"]["5.weight"]["exp_avg"], saved["state"]["5.weight"]["exp_avg"].float())
    train(booster, state, 1)

    # Adagrad makes its state before `boost`.
    booster, state = build(plugin, torch.bfloat16, "bf16", torch.optim.Adagrad)
    train(booster, state, 1)
    assert values_of(**state)["state"]["5.weight"]["sum"].dtype == torch.float32


@pytest.mark.parametrize("plugin", ["zero1", "zero3", GEMINI, DEEPSPEED[1]])
def test_half_precision_state_is_widened(tmp_path, plugin):
    run(2, from_half_moments, plugin, tmp_path)


def without_mixed_precision(plugin, folder):
    cases = [(torch.bfloat16, "mixed_precision='bf16'"), (torch.float16, "NaN.*mixed_precision='fp16'")]
    for dtype, words in cases[:1] if "deepspeed" in plugin else cases:
        with pytest.warns(UserWarning, match=words) as caught:
            booster, state = build(plugin, dtype, None, torch.optim.SGD)
            train(booster, state, 3)
        assert [each.filename for each in caught if "master" in str(each.message)] == [__file__]
        booster.save_checkpoint(folder, state)
        assert_same(read_tensors(folder, part="model"), dict(plain(dtype, 3, torch.optim.SGD)))


@pytest.mark.slow_except("ddp|zero3|stage=2")
@pytest.mark.parametrize("plugin", ["ddp", "zero3", *DEEPSPEED])
def test_half_weights_alone_train_as_in_torch_with_one_warning(tmp_path, plugin):
    run(2, without_mixed_precision, plugin, tmp_path)


def resume_in_plain_bf16(first, second, folder):
    warnings.filterwarnings("ignore", "This optimizer trains bfloat16")
    make_optimizer = partial(torch.optim.AdamW, lr=0.01)
    booster, state = build(first, torch.bfloat16, None, make_optimizer)
    train(booster, state, 2)
    booster.save_checkpoint(folder, state)
    assert read_tensors(folder, part="model")["5.weight"].dtype == torch.bfloat16
    booster, state = build(second, torch.bfloat16, None, make_optimizer, device="meta")
    booster.load_checkpoint(folder, state)
    train(booster, state, 2)
    booster.save_checkpoint(folder, state)
    moments = read_tensors(folder, part="optimizer")
    assert {value.dtype for name, value in moments.items() if "exp_avg" in name} == {torch.bfloat16}
    assert_same(read_tensors(folder, part="model"), dict(plain(torch.bfloat16, 4, make_optimizer)))


@pytest.mark.slow_except("stage=3-ddp")
@pytest.mark.parametrize(("first", "second"), [(DEEPSPEED[2], "ddp"), ("zero3", DEEPSPEED[2]), DEEPSPEED[:2]])
def test_plain_bf16_resumes_between_deepspeed_and_others(tmp_path, first, second):
    run(2, resume_in_plain_bf16, first, second, tmp_path)


def train_only_biases(plugin):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.BatchNorm1d(4), nn.Linear(4, 2)).bfloat16()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("bias" in name)
    booster = Booster("cpu", "bf16", plugin)
    model, optimizer = booster.boost(model, torch.optim.SGD(model.parameters(), 0.01))[:2]
    booster.backward(loss_of(model(torch.randn(8, 4))), optimizer)
    optimizer.step()
    return values_of(model)["weights"]


@pytest.mark.slow_except("ddp")
@pytest.mark.parametrize("plugin", ["ddp", "zero3", *DEEPSPEED[1:]])
def test_norms_that_train_only_their_bias(plugin):
    weights = run(2, train_only_biases, plugin)[0]
    assert weights["1.weight"].dtype == torch.bfloat16
    assert weights["1.bias"].dtype == weights["2.running_mean"].dtype == torch.float32
    assert weights["2.bias"].abs().min() > 0


def test_master_weights_off():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        build("single:master_weights=false", torch.bfloat16, None)
    with pytest.warns(UserWarning, match="master_weights=False has no effect"):
        build("single:master_weights=false", torch.float32, "bf16")


def test_batchnorm_and_parameters_outside_the_model():
    model = nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.Linear(2, 2), nn.BatchNorm1d(2)).bfloat16()
    booster, gain = Booster("cpu", "bf16"), nn.Parameter(torch.ones(1).bfloat16())
    model, optimizer = booster.boost(model, ADAMW([*model.parameters(), gain]))[:2]
    booster.backward(loss_of(model(torch.randn(4, 2)) * gain), optimizer)
    optimizer.step()
    assert gain.dtype == model.module[2].running_mean.dtype == torch.float32 and 0 < abs(gain.item() - 1) < 1e-3


def test_a_weight_that_is_unfrozen_later_is_named():
    booster, state = build("single", torch.bfloat16, "bf16")
    state["model"].module[2].requires_grad_(True)
    with pytest.warns(UserWarning, match=r"'2\.weight' was frozen at boost") as caught:
        train(booster, state, 2)
    assert [each.filename for each in caught] == [__file__]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tower, self.head = nn.Linear(8, 8).bfloat16(), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.tower(x.bfloat16()).float())


def mixed_types(plugin, folder):
    warnings.filterwarnings("ignore", "This optimizer trains bfloat16")
    reference, model, booster = Mixed(), Mixed(), Booster("cpu", plugin=plugin)
    inputs = torch.randn(4, 8)
    model, optimizer = booster.boost(model, torch.optim.SGD(model.parameters(), 0.05))[:2]
    booster.backward(loss_of(model(inputs.chunk(2)[booster.plugin.dp_rank])), optimizer)
    optimizer.clip_grad_by_norm(1.0)
    optimizer.step()
    booster.save_checkpoint(folder, {"model": model, "optimizer": optimizer})
    loss_of(reference(inputs)).backward()
    nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
    torch.optim.SGD(reference.parameters(), 0.05).step()
    assert_same(read_tensors(folder, part="model"), dict(reference.state_dict()), 2e-3)


@pytest.mark.parametrize("plugin", [*PARALLEL[2:], GEMINI, HYBRID[2]])
def test_trained_weights_of_two_types_in_one_block(tmp_path, plugin):
    run(2, mixed_types, plugin, tmp_path)
