"""The options `activation_checkpointing` and `compile`, under every plugin."""

import copy

import pytest
import torch
from torch import nn

from benchmarks.activations import saved_bytes
from booster import Booster
from booster.plugins import get_plugin
from tests.ranks import run
from tests.splitting import MODELS, assert_each_matches_plain, job, stored_values, train_and_save
from tests.training import DEEPSPEED, assert_same, rank, values_of


@pytest.mark.slow_except("ddp")
@pytest.mark.parametrize("plugins", [("ddp", "zero3"), ("zero1", "zero2", "gemini", *DEEPSPEED)], ids="-".join)
def test_activation_checkpointing_keeps_the_maths(tmp_path, plugins):
    strings = [f"{each}{',' if ':' in each else ':'}activation_checkpointing" for each in plugins]
    assert_each_matches_plain(tmp_path, 2, [(each, name, "sgd") for each in strings for name in ("llama", "own")])


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "own"])
def test_it_saves_memory_also_in_evaluation_mode(name):
    ids = torch.zeros(4, 32, dtype=torch.int64)
    plain, recomputed = (job(plugin, name).model.eval() for plugin in ("single", "single:activation_checkpointing"))
    assert saved_bytes(recomputed, input_ids=ids) < 0.35 * saved_bytes(plain, input_ids=ids)


def with_state_and_noise(plugin):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 6)), nn.BatchNorm1d(6), nn.Dropout()) for _ in "ab"]
    model = nn.Sequential(*(nn.Sequential(block) for block in blocks))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, *_ = Booster("cpu", plugin=plugin).boost(model, optimizer)
    for _ in range(2):
        model(torch.randn(8, 6)).square().mean().backward()
        optimizer.step()
    return values_of(model)


def test_buffers_and_dropout_are_those_of_a_single_pass():
    assert_same(with_state_and_noise("single:activation_checkpointing"), with_state_and_noise("single"))


def lora_under_deepspeed(plugin):
    import peft

    torch.manual_seed(0)
    booster = Booster("cpu", plugin=plugin)
    model = booster.enable_lora(MODELS["llama"](), lora_config=peft.LoraConfig(r=2, init_lora_weights=False))
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), lr=0.5))
    ids, losses = torch.arange(12).view(2, 6), []
    for _ in range(3):
        losses.append(model(input_ids=ids, labels=ids).loss)
        booster.backward(losses[-1], optimizer)
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


@pytest.mark.slow
def test_frozen_weights_under_deepspeeds_stage_3():
    losses = run(2, lora_under_deepspeed, "deepspeed:stage=3,activation_checkpointing")[0]
    assert_same(losses, lora_under_deepspeed("single"), 1e-5)


def compiled(plugin, folder):
    """With `fullgraph`, a graph break is an error. All four layers must share their graphs."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    options = {"compile": {"backend": backend, "fullgraph": True}}
    train_and_save(plugin, "llama", "sgd", folder, 1, options=options)
    return len(graphs)


@pytest.mark.slow_except("^zero3")
@pytest.mark.parametrize(
    "plugin",
    [
        "zero3:activation_checkpointing",
        "ddp",
        "deepspeed:stage=2",
        "hybrid:pp_size=2",
        "hybrid:cp_size=2,zero_stage=3",
        "hybrid:tp_size=2,loss_parallel",
        "hybrid:tp_size=2,enable_sequence_parallelism,activation_checkpointing",
    ],
)
def test_blocks_compile_without_a_break_and_keep_the_maths(tmp_path, plugin):
    # Three lengths give a static graph and a dynamic one. A pipeline's trial passes, without gradients, double that.
    assert all(1 <= count <= (4 if "pp_size" in plugin else 2) for count in run(2, compiled, plugin, tmp_path))
    reference = job(None, "llama")
    reference.train(3)
    assert_same(stored_values(tmp_path, "llama"), values_of(reference.model, reference.optimizer), 1e-5)


def compiled_with_breaks(options):
    """Peers that compute the same must drop out the same elements, or their outputs differ."""
    experts = job("moe:ep_size=2", "mixtral", options=options).train(1)
    noisy = job("hybrid:tp_size=2", "gpt2", options=options, n_layer=1, resid_pdrop=0.3, attn_pdrop=0.3)
    torch.manual_seed(rank())
    return experts, noisy.model(input_ids=torch.arange(8).view(2, 4)).logits.detach()


@pytest.mark.slow
def test_experts_and_dropout_give_the_same_when_compiled():
    first, second = run(2, compiled_with_breaks, {"compile": {"backend": "eager"}})
    assert_same(first, run(2, compiled_with_breaks, {})[0], 1e-6)
    assert_same(first[1], second[1])


def copies():
    model = job("single:activation_checkpointing", "own", options={"compile": {"backend": "eager"}}).model
    ids = torch.arange(6).view(1, 6)
    before, twin = model(ids), copy.deepcopy(model)
    nn.init.zeros_(model.blocks[0].mlp[2].weight)
    assert torch.equal(twin(ids), before) and not torch.equal(model(ids), before)


def test_a_copy_computes_with_its_own_weights():
    run(1, copies)


def test_options_that_cannot_work_say_so():
    with pytest.warns(UserWarning, match="no effect on this Linear, which has no list of blocks"):
        Booster("cpu", plugin="single:activation_checkpointing").boost(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="block_classes has no effect"):
        get_plugin("ddp:block_classes=Block")
    with pytest.warns(UserWarning, match="compile has no effect under DeepSpeed's stage 3"):
        get_plugin("deepspeed:stage=3,compile")
    with pytest.raises(ValueError, match="compile must be True, False or a dict"):
        get_plugin("ddp:compile=fast")
    model = job("single:activation_checkpointing", "llama").model
    with torch.no_grad():
        cache = next(value for value in model(input_ids=torch.tensor([[3, 4]])).values() if hasattr(value, "layers"))
    with pytest.warns(UserWarning, match="no effect in a pass with a key-value cache"):
        model(input_ids=torch.tensor([[5]]), cache=cache).logits.sum().backward()
    assert cache.get_seq_length() == 3
