"""`update_ema` gives the average that one process computes, under every plugin."""

import copy

import pytest
import torch
from torch import nn

from booster import Booster, read_tensors
from tests.ranks import run
from tests.training import EVERY_ENGINE, assert_same

DECAY = 0.75


def llama(dtype):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes)).to(dtype)
    model.model.layers[0].mlp.requires_grad_(False)
    return model


def loss_of(booster, model, optimizer=None):
    ids = torch.randint(32, (4, 6), generator=torch.Generator().manual_seed(booster.plugin.dp_rank))
    batches = iter([{"input_ids": ids, "labels": ids}])
    return booster.execute_pipeline(batches, model, lambda outputs, _: outputs.loss, optimizer)["loss"]


def train_with_average(plugin, precision, folder):
    """The steps are far below bf16's resolution, so only an average of the master weights follows them."""
    booster, model = Booster("cpu", precision, plugin), llama(torch.bfloat16 if precision else torch.float32)
    ema = booster.boost(copy.deepcopy(model).float().requires_grad_(False))[0]
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters(), 1e-5 if precision else 1e-2))

    def saved(module):
        booster.save_model(module, folder / "weights.safetensors")
        return {name: value.float() for name, value in read_tensors(folder / "weights.safetensors").items()}

    first = expected = saved(model)
    for step in range(3):
        loss_of(booster, model, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        booster.update_ema(ema, model, DECAY)
        expected = {name: DECAY * expected[name] + (1 - DECAY) * value for name, value in saved(model).items()}
        if step:  # An evaluation leaves gathered weights behind, which the next one must not use.
            loss = loss_of(booster, ema)
    assert_same(saved(ema), expected, 3e-7)
    assert (expected["model.norm.weight"] - first["model.norm.weight"]).abs().max() > 5e-6
    fresh = booster.boost(llama(torch.float32).requires_grad_(False))[0]
    booster.load_model(fresh, folder / "weights.safetensors")
    assert_same(loss, loss_of(booster, fresh))


PLUGINS = [
    *EVERY_ENGINE,
    "deepspeed:stage=3,offload_optimizer",
    "hybrid:tp_size=2",
    "hybrid:pp_size=2,num_microbatches=2",
    "hybrid:zero_stage=3",
]


@pytest.mark.slow_except("(zero3|deepspeed:stage=[23])-bf16")
@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("plugin", PLUGINS)
def test_the_average_is_that_of_the_saved_weights(tmp_path, plugin, precision):
    run(2, train_with_average, plugin, precision, tmp_path)


def test_buffers_are_copied_and_mistakes_name_the_recipe():
    booster, plain = Booster("cpu"), nn.BatchNorm1d(2)
    ema, half, other, model = (
        booster.boost(each)[0] for each in (copy.deepcopy(plain), nn.BatchNorm1d(2).bfloat16(), nn.Linear(2, 2), plain)
    )
    model(torch.randn(4, 2))
    booster.update_ema(ema, model)
    assert_same(ema.state_dict(), model.state_dict())
    with pytest.warns(UserWarning, match=r"half precision.*\.float\(\)"):
        booster.update_ema(half, model)
    for wrong in (model, other, nn.BatchNorm1d(2)):
        with pytest.raises(ValueError, match=r"copy\.deepcopy"):
            booster.update_ema(wrong, model)
    with pytest.raises(ValueError, match="decay must be a number from 0 to 1"):
        booster.update_ema(ema, model, 999)
