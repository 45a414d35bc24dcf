"""Policies that are derived from a model's structure, and the check that stands between them and training."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from booster import Booster
from booster.plugins import HybridParallelPlugin, Policy
from booster.plugins.hybrid import derive
from booster.plugins.hybrid.derive import check_policy, find_policy
from tests.architectures import contents
from tests.ranks import run
from tests.sweep import build, outcomes, transformers
from tests.training import assert_same


def without(policy, *words):
    return replace(policy, tensor={n: s for n, s in policy.tensor.items() if not any(word in n for word in words)})


def restyled(policy, old, new):
    return replace(policy, tensor={name: new if style == old else style for name, style in policy.tensor.items()})


def cut_as_one(policy):
    return replace(policy, shard={name: 1 if cut == (1, 2) else cut for name, cut in policy.shard.items()})


MISTAKES = {
    "fused matrices cut as one": ("GPT2LMHeadModel", lambda p: restyled(p, "packed_colwise:3", "colwise"), "differs"),
    "the head count left whole": ("OPTForCausalLM", lambda p: replace(p, divide=()), "raises|shape"),
    "a gradient not summed": ("Qwen3ForCausalLM", lambda p: without(p, "k_norm"), "gradient of .*k_norm"),
    "a gradient summed twice": (
        "DeepseekV3ForCausalLM",
        lambda p: restyled(p, "colwise_shared_input", "colwise"),
        "gradient",
    ),
    "shared keys taken for whole": ("Gemma3ForCausalLM", lambda p: without(p, "k_proj"), "gradient that reaches"),
    "fused experts cut as one": ("MixtralForCausalLM", cut_as_one, "do not add up"),
    "a bias for each head left whole": ("T5ForConditionalGeneration", lambda p: replace(p, shard={}), "raises"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_check_finds(mistake):
    name, spoil, words = MISTAKES[mistake]
    model = build(name)
    with pytest.raises(ValueError, match=f"would not compute what it does unsplit: .*({words})"):
        check_policy(model, spoil(find_policy(model, pipeline=False)), 2)


def boost_with_a_wrong_policy():
    derive_tensor = derive.derive_tensor
    derive.derive_tensor = lambda *arguments: without(derive_tensor(*arguments), "q_norm")
    model = build("Qwen3ForCausalLM")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="would not compute") as refusal:
        Booster("cpu", plugin="hybrid:tp_size=2").boost(model)
    assert_same(dict(model.state_dict()), dict(before))
    halves = Policy(tensor={"model.layers.*.mlp.up_proj": "colwise"})
    with pytest.raises(ValueError, match="would not compute"):
        Booster("cpu", plugin=HybridParallelPlugin(tp_size=2, custom_policy=halves)).boost(model)
    return str(refusal.value)


def test_all_ranks_refuse_a_wrong_policy_before_the_model_is_changed():
    first, second = run(2, boost_with_a_wrong_policy)
    assert first == second and "q_norm" in first


def test_dropout_of_a_tensor_that_all_heads_share_keeps_attention_whole():
    styles = [
        find_policy(build("DebertaV2ForMaskedLM", hidden_dropout_prob=rate)).tensor[
            "deberta.encoder.layer.2.attention.self.query_proj"
        ]
        for rate in (0.0, 0.1)
    ]
    assert styles == ["colwise", "colwise_gather_output"]


def test_deriving_leaves_the_script_alone():
    model, calls = build("LlamaForCausalLM", attention_dropout=0.5), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append("hook"))
    model.model.layers[1].mlp.forward = lambda x: calls.append("patch")
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    before, config, state = copy.deepcopy(tensors), model.config.to_dict(), torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu"):
        assert find_policy(model).tensor["model.layers.2.self_attn.o_proj"] == "rowwise"
    assert_same((tensors, torch.get_rng_state()), (before, state))
    assert not calls and model.config.to_dict() == config and all(each.training for each in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_70b_model_needs_no_weights_and_runs_only_two_layers(monkeypatch):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=80, **sizes))
    kind, ran = type(model.model.layers[0].self_attn), set()
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, *a, **k: ran.add(self.layer_idx) or forward(self, *a, **k))
    with FakeTensorMode():
        policy = find_policy(model, 8)
    assert (
        ran == {0, 1} and len(policy.tensor) == 80 * 7 + 2 and policy.tensor["model.layers.79.mlp.up_proj"] == "colwise"
    )
    assert (policy.layers, policy.first, policy.last) == (
        "model.layers",
        ["model.embed_tokens"],
        ["model.norm", "lm_head"],
    )


def test_a_weight_that_the_model_uses_directly_stays_whole_and_on_every_stage():
    class Direct(transformers.LlamaForCausalLM):
        def forward(self, input_ids):
            return self.model(input_ids).last_hidden_state @ self.model.embed_tokens.weight.T

    policy = find_policy(Direct(build("LlamaForCausalLM").config))
    assert "model.embed_tokens" not in (*policy.tensor, *policy.first) and "model.layers.0.mlp.up_proj" in policy.tensor


def test_weights_that_go_to_a_fused_kernel_in_training_stay_whole():
    assert not [name for name in find_policy(build("MambaForCausalLM")).tensor if name.endswith(("x_proj", "out_proj"))]


def test_a_model_that_cannot_be_traced_keeps_its_own_plans_or_is_refused(monkeypatch):
    llama, opt = build("LlamaForCausalLM"), build("OPTForCausalLM")
    for kind in (type(llama.model.layers[0].mlp), type(opt.model.decoder.layers[0])):
        monkeypatch.setattr(kind, "forward", lambda *_, **__: torch.ones(1).to("needs a GPU"))
    assert find_policy(llama).tensor["model.layers.*.mlp.up_proj"] == "colwise"
    with pytest.raises(ValueError, match=r"does not run on them.*custom_policy"):
        find_policy(opt)


def test_a_pipeline_refuses_layers_that_are_skipped_mix_samples_or_share_state(monkeypatch):
    with pytest.raises(ValueError, match="skips layers at random"):
        find_policy(build("OPTForCausalLM", layerdrop=0.1), 1)
    with pytest.raises(ValueError, match="statistics from a microbatch"):
        find_policy(build("ResNetForImageClassification", hidden_sizes=[8, 16], depths=[1, 1]), 1)
    model, shared = build("LlamaForCausalLM"), []
    kind = type(model.model.layers[0].mlp)
    monkeypatch.setattr(
        kind, "forward", lambda self, x: shared.append(self.up_proj(x)) or self.down_proj(sum(shared[-2:]))
    )
    with pytest.raises(ValueError, match=r"layers\.1' needs more from 'model\.layers\.0'"):
        find_policy(model, 1)


@pytest.mark.parametrize("name", ["BartForConditionalGeneration", "BloomForCausalLM", "MambaForCausalLM"])
def test_sequences_are_not_divided_where_layers_need_them_whole(name):
    with pytest.raises(ValueError, match="Sequence parallelism does not work"):
        find_policy(build(name), pipeline=False, sequences=True)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        x = start = self.embed(x)
        for block in self.blocks:
            x = block(x).tanh()
        return x + start


def with_a_skip_connection(**policy):
    torch.manual_seed(0)
    model, x = Skipping(), torch.randn(4, 4)
    plugin = policy and HybridParallelPlugin(pp_size=2, pp_style="interleaved", custom_policy=Policy(**policy))
    booster = Booster("cpu", plugin=plugin or "single")
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), lr=0.5))
    for _ in range(3):
        loss = booster.execute_pipeline(iter([x]), model, lambda y, _: y.square().mean(), optimizer)["loss"]
        optimizer.step()
    return loss


def refused_and_carried():
    with pytest.raises(RuntimeError, match=r"Stage 3 cannot run this batch.*placeholder.*carried"):
        with_a_skip_connection(layers="blocks", first="embed")
    return with_a_skip_connection(layers="blocks", first="embed", carried="embed")


def test_a_connection_around_the_layers_is_refused_until_it_is_carried():
    assert_same(run(2, refused_and_carried), [with_a_skip_connection()] * 2, 1e-6)


def test_an_encoder_decoder_trains_as_in_one_process(tmp_path):
    plugins = ["hybrid:tp_size=2", "hybrid:pp_size=2,pp_style=interleaved"]
    assert run(2, outcomes, "T5ForConditionalGeneration", plugins, tmp_path) == [["equal"] * 2] * 2


def generated(name, plugin):
    model = build(name).eval()
    model = Booster("cpu", plugin=plugin).boost(model)[0] if plugin else model
    return model.generate(torch.tensor([[3, 4, 5]]), min_new_tokens=5, max_new_tokens=5, do_sample=False)


def generated_by_all(plugin):
    names = ("Gemma3ForCausalLM", "DeepseekV3ForCausalLM", "T5ForConditionalGeneration")
    return [generated(name, plugin) for name in names]


@pytest.mark.slow
def test_derived_policies_suit_a_cache_too():
    assert_same(run(2, generated_by_all, "hybrid:tp_size=2"), [generated_by_all(None)] * 2)


def through_published_folders(folder):
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.AutoConfig.from_pretrained(folder / "in"))
    booster = Booster("cpu", plugin="hybrid:tp_size=2")
    model = booster.boost(model)[0]
    booster.load_model(model, folder / "in")
    booster.save_pretrained(model, folder / "out")
    return model.model.layers[0].mlp.experts.gate_up_proj.shape


def test_split_experts_load_from_and_export_to_a_file_for_each_matrix(tmp_path):
    build("MixtralForCausalLM").save_pretrained(tmp_path / "in")
    assert run(2, through_published_folders, tmp_path) == [(4, 48, 32)] * 2
    assert_same(contents(tmp_path / "out")["weights"], contents(tmp_path / "in")["weights"])
