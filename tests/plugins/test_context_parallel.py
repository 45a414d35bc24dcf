"""Context parallelism, and logits that stay divided."""

import warnings
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from booster import Booster, plugins
from booster.plugins.hybrid import logits as split_logits
from tests.architectures import tiny
from tests.ranks import run
from tests.splitting import MODELS, POLICY, assert_each_matches_plain, assert_matches_plain, job, loss_of
from tests.training import assert_same, rank

CP = "hybrid:cp_size=2"
CASES = {
    "two": (
        2,
        [
            (CP, "llama", "sgd"),
            (f"{CP},zero_stage=3,activation_checkpointing", "mistral", "adamw"),
            (f"{CP},zero_stage=1,num_microbatches=2", "gpt2", "adamw"),
            ("moe:cp_size=2,ep_size=2", "qwen3_moe", "sgd"),
            ("hybrid:tp_size=2,loss_parallel", "llama", "adamw"),
        ],
    ),
    "four": (
        4,
        [
            ("hybrid:cp_size=4", "qwen3", "sgd"),  # More ranks than key-value heads.
            (f"{CP},zero_stage=2,shard_size=2", "qwen2", "adamw"),
            (f"{CP},pp_size=2", "llama", "adamw"),
            (f"{CP},tp_size=2,loss_parallel,zero_stage=3", "llama", "sgd"),
            (f"{CP},tp_size=2,enable_sequence_parallelism,activation_checkpointing", "gpt2", "sgd"),
            ("hybrid:tp_size=2,pp_size=2,loss_parallel", "bert", "sgd"),
        ],
    ),
}


@pytest.mark.slow_except("two")
@pytest.mark.parametrize("size", CASES)
def test_padded_batches_of_any_length_train_as_in_one_process(tmp_path, size):
    assert_each_matches_plain(tmp_path, *CASES[size])


def test_loss_parallel_follows_a_users_model_and_criterion(tmp_path):
    assert_matches_plain(tmp_path, 2, "hybrid:tp_size=2,loss_parallel", "own", options={"custom_policy": POLICY})


IDS = torch.randint(2, 33, (2, 11), generator=torch.Generator().manual_seed(0))
PACKED = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 1], [0, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8]])
INPUTS = {
    "plain": {},
    "packed": {"position_ids": PACKED, "use_cache": False},
    "left padding": {"attention_mask": (torch.arange(11) >= torch.tensor([[7], [0]])).long()},
    "own mask": {"attention_mask": (torch.rand(2, 1, 11, 11, generator=torch.Generator().manual_seed(0)) > 0.5).log()},
}


def losses_and_gradients(plugin, build):
    torch.manual_seed(0)
    model, booster, results = build(), Booster("cpu", plugin=plugin), {}
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters()))
    for name, inputs in INPUTS.items():
        kept = inputs["attention_mask"].bool().roll(1, 1) if name == "left padding" else IDS > 0
        loss = model(input_ids=IDS, labels=IDS.masked_fill(~kept, -100), **inputs).loss
        booster.backward(loss, optimizer)
        results[name] = loss.detach(), {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
        optimizer.zero_grad()
    return results


DECODERS = {
    "eager": lambda: MODELS["llama"](attn_implementation="eager"),
    "window": MODELS["mistral"],
    "Gemma2ForCausalLM": lambda: tiny("Gemma2ForCausalLM", sliding_window=3, attn_implementation="eager"),
    "DeepseekV3ForCausalLM": lambda: tiny("DeepseekV3ForCausalLM"),
    "GptOssForCausalLM": lambda: tiny("GptOssForCausalLM", sliding_window=3),
}


def every_mask(plugin):
    return {name: losses_and_gradients(plugin, build) for name, build in DECODERS.items()}


def test_packed_sequences_and_any_mask():
    expected = every_mask("single")
    assert not torch.allclose(expected["eager"]["plain"][0], expected["eager"]["packed"][0])
    for results in run(2, every_mask, CP):
        assert_same(results, expected, 1e-5)


def uses_of_logits(plugin):
    trained = job(plugin, "llama")
    model, booster, results = trained.model, trained.booster, {}
    gathers, whole = [], split_logits.Division.whole
    split_logits.Division.whole = lambda *args: gathers.append(1) or whole(*args)
    labels = IDS.masked_fill(IDS < 9, -100)
    logits = model(input_ids=IDS).logits
    shifted = (logits[..., :-1, :].contiguous() / 2).view(-1, logits.size(-1))
    results["losses"] = [
        F.cross_entropy(shifted, labels[:, 1:].flatten(), **options).detach()
        for options in ({}, {"reduction": "none"}, {"reduction": "sum", "label_smoothing": 0.1})
    ]
    assert logits.shape == (2, 11, 33) and not gathers
    results["others"] = logits.argmax(-1), logits[0, :, 3].detach(), booster.reduce(logits.detach())
    assert gathers or plugin == "single"
    results["bytes"] = safetensors.torch.load(safetensors.torch.save({"logits": logits.detach().contiguous()}))
    results["weighted"] = F.cross_entropy(logits.transpose(1, 2), labels, torch.arange(33.0)).detach()
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        F.cross_entropy(logits.flatten(0, 1), torch.full((22,), 33))
    with torch.no_grad():
        results["last"] = model(input_ids=IDS[:1], logits_to_keep=1).logits.softmax(-1)
        results["hidden"] = model.model(input_ids=IDS).last_hidden_state
    results["generated"] = model.generate(IDS, max_new_tokens=3, do_sample=False)
    booster.backward(logits.logsumexp(-1).mean(), trained.optimizer)
    results["gradient"] = model.model.norm.weight.grad
    if plugin != "single":
        with pytest.raises(RuntimeError, match="cannot change them in place"):
            logits[0] = 0
        for edit in (lambda x: x[..., 0].fill_(0), lambda x: x.data.div_(2), lambda x: x[0].float().T.zero_()):
            for mode in (torch.no_grad, torch.inference_mode):
                with mode(), pytest.raises(RuntimeError, match="cannot change them in place"):
                    edit(logits := model(input_ids=IDS).logits)
                    logits.argmax(-1)
    return results | {"past Python": gradients_past_python(trained)}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def log_probability(logits):
    return logits.log_softmax(-1)[..., 5].mean()


def gradients_past_python(trained):
    """These reach the logits without `__torch_function__`, or give them a history of their own."""

    def plain(logits):
        return F.cross_entropy(logits.flatten(0, 1), IDS.flatten())

    def with_a_constant(logits):
        with torch.no_grad():
            constant = logits.contiguous().clone()[:1]
        return plain(logits) * constant.square().mean()

    gradients = []
    for criterion in (
        lambda logits: plain(Doubled.apply(logits)),
        lambda logits: checkpoint(plain, logits, use_reentrant=True),
        lambda logits: torch.vmap(log_probability)(logits).mean(),
        lambda logits: torch.as_tensor(logits, dtype=torch.float64)[1, 7].square().sum().float(),
        torch.jit.trace(log_probability, torch.zeros(2, 11, 33)),
        torch.compile(plain, backend="eager"),
        with_a_constant,
    ):
        trained.optimizer.zero_grad()
        trained.booster.backward(criterion(trained.model(input_ids=IDS).logits), trained.optimizer)
        gradients.append(trained.model.model.norm.weight.grad)
    return gradients


@pytest.mark.parametrize("plugin", [CP, "hybrid:tp_size=2,loss_parallel"])
def test_divided_logits_stand_for_the_whole_and_a_cross_entropy_never_gathers(plugin):
    expected = run(1, uses_of_logits, "single")[0]
    for results in run(2, uses_of_logits, plugin):
        assert_same(results, expected, 1e-5)


def dropout():
    model = job(CP, "gpt2", resid_pdrop=0.5).model
    outputs = []
    model.transformer.h[0].mlp.register_forward_hook(lambda *call: outputs.append(call[-1] == 0))
    torch.manual_seed(0)
    model(input_ids=IDS[:, :10])
    return outputs[-1]


def test_ranks_that_are_seeded_alike_drop_out_different_elements():
    first, second = run(2, dropout)
    assert first.any() and first.shape == second.shape and not torch.equal(first, second)


class AddingBetween(torch.nn.ModuleList):
    """As a decoder does that adds an image's features to some tokens after each layer."""

    def __getitem__(self, index):
        def call(layer, *args, **kwargs):
            return layer(*args, **kwargs) + torch.ones(*IDS.shape, 1)

        found = list(self)[index]
        return [partial(call, layer) for layer in found] if isinstance(index, slice) else found


def warnings_of_what_would_differ():
    for plugin in (CP, "hybrid:pp_size=2", "ddp:activation_checkpointing"):
        trained, batch = job(plugin, "llama"), {"input_ids": IDS, "labels": IDS, "position_ids": PACKED}
        step = partial(trained.booster.execute_pipeline, model=trained.model, criterion=loss_of)
        with pytest.warns(UserWarning, match="packs several sequences"):
            step(iter([batch]), optimizer=trained.optimizer)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*packs several")
            step(iter([batch | {"use_cache": False}]), optimizer=trained.optimizer)
            step(iter([batch | {"position_ids": torch.arange(11).repeat(2, 1)}]), optimizer=trained.optimizer)

    model = job(CP, "llama").model
    model.model.layers[1].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="hook on 'model.layers.1' sees only"):
        model(input_ids=IDS)

    for is_boosted in (True, False):
        booster, model = Booster("cpu", plugin=CP), MODELS["qwen2"]()
        first, second = (torch.optim.SGD(part.parameters()) for part in (model.model, model.lm_head))
        model, first, *_ = booster.boost(model, first)
        second = booster.boost(model, second)[1] if is_boosted else second
        booster.backward(model(input_ids=IDS, labels=IDS).loss, first)
        first.step(), second.step()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model(input_ids=IDS)
        assert any("not boosted" in str(each.message) for each in caught) != is_boosted


def test_a_cache_a_hook_or_a_forgotten_optimizer_that_would_change_the_training_warns():
    run(2, warnings_of_what_would_differ)


def refusals():
    def first_pass(model, **inputs):
        Booster("cpu", plugin=CP).boost(model)[0](**{"input_ids": IDS, **inputs})

    def mixing(module, args, output):
        return output + 1e-9 * output.roll(1, 1)

    mixed = MODELS["llama"]()
    mixed.model.layers[2].mlp.register_forward_hook(mixing)
    adding_between_layers = MODELS["llama"]()
    adding_between_layers.model.layers = AddingBetween(adding_between_layers.model.layers)
    counting = tiny("Llama4ForCausalLM", no_rope_layers=[0, 0], intermediate_size_mlp=24, num_experts_per_tok=1)
    for words, model, inputs in (
        ("not a decoder from transformers", MODELS["own"](), {}),
        ("not a decoder from transformers", tiny("T5ForConditionalGeneration"), {}),
        ("does not divide the model's 1 attention", MODELS["llama"](num_attention_heads=1, num_key_value_heads=1), {}),
        ("in 'model.layers.2', tokens affect each other", mixed, {}),
        ("tokens affect each other", tiny("Lfm2ForCausalLM", layer_types=["conv", "full_attention"]), {}),
        ("numbers the tokens itself", counting, {}),
        ("cannot divide the sequences of a BloomForCausalLM", tiny("BloomForCausalLM"), {}),
        ("output_router_logits does not work", MODELS["mixtral"](), {"output_router_logits": True}),
        ("not a decoder of tokens", tiny("ViTMAEForPreTraining"), {}),
        ("between the layers fails", adding_between_layers, {}),
        ("different batches", MODELS["llama"](), {"input_ids": IDS + rank() - 1}),
        ("different batches", MODELS["llama"](), {"input_ids": IDS[:, rank() :]}),
        ("too short", MODELS["llama"](), {"input_ids": IDS[:, :1]}),
    ):
        with pytest.raises(ValueError, match=words):
            first_pass(model, **inputs)
    plugin = plugins.HybridParallelPlugin(
        1, 1, sp_size=2, enable_sequence_parallelism=True, sequence_parallelism_mode="all_to_all"
    )
    return rank(), plugin.cp_size, plugin.dp_size, plugin.dp_rank


def test_what_would_be_wrong_is_refused_and_colossalais_mode_is_this_one():
    assert run(2, refusals) == [(0, 2, 1, 0), (1, 2, 1, 0)]


def lora_in_mixed_precision(plugin, precision, folder):
    """The frozen embedding leaves the first layer's input no gradient."""
    import peft

    scaling = {"initial_scale": 256} if precision == "fp16" else {}
    booster = Booster("cpu", plugin=plugins.get_plugin(plugin, **scaling), mixed_precision=precision)
    torch.manual_seed(0)
    model = MODELS["llama"](pad_token_id=None)  # The norm of a padding token's zeros has a gradient beyond fp16.
    model = booster.enable_lora(model, lora_config=peft.LoraConfig(r=2, init_lora_weights=False))
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), lr=2))
    inputs = {"input_ids": IDS, "labels": IDS, "attention_mask": (torch.arange(11) < torch.tensor([[9], [11]])).long()}
    losses = []
    for _ in range(4):
        losses.append(model(**inputs).loss)
        booster.backward(losses[-1], optimizer)
        optimizer.step()
        optimizer.zero_grad()
    booster.save_pretrained(model, folder, merge_lora=True)
    return torch.stack(losses).detach(), (folder / "config.json").read_text()


@pytest.mark.slow_except("bf16")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_lora_mixed_precision_and_export(tmp_path, precision):
    expected, config = lora_in_mixed_precision("single", precision, tmp_path / "a")
    assert expected[0] - expected[-1] > 0.01
    plugin = f"{CP},zero_stage=3,activation_checkpointing"
    assert_same(run(2, lora_in_mixed_precision, plugin, precision, tmp_path / "b")[1], (expected, config), 2e-3)
