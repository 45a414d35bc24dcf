"""Tensor and pipeline parallelism train as one plain PyTorch process does."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from booster import Booster
from booster.plugins import Policy, get_plugin
from booster.plugins.hybrid.microbatches import divide, rows_of
from booster.plugins.hybrid.stages import balance
from tests.ranks import run
from tests.splitting import MODELS, POLICY, assert_matches_plain, job, loss_of, stored_values
from tests.training import assert_same, rank, values_of

TP, PP, SP = "tp_size=2", "pp_size=2", "enable_sequence_parallelism"
INTERLEAVED = f"{PP},pp_style=interleaved"


@pytest.mark.slow_except("2-2-adamw")
@pytest.mark.parametrize("kind", ["sgd", "adamw"])
@pytest.mark.parametrize(("options", "ranks"), [(TP, 2), (PP, 2), (TP, 4), (PP, 4), (f"{TP},{PP}", 8)])
def test_every_mix_of_dimensions(tmp_path, options, ranks, kind):
    assert_matches_plain(tmp_path, ranks, f"hybrid:{options}", "llama", kind, options={"max_norm": 0.1})


@pytest.mark.slow_except("gpt2|classifier")
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "mistral", "gpt2", "bert", "bert classifier"])
def test_models_need_no_user_code(tmp_path, name):
    assert_matches_plain(tmp_path, 4, f"hybrid:{TP},{PP}", name)


@pytest.mark.slow_except(
    "^microbatch|tp_size=2,zero_stage=1|num_microbatches=5|qwen3$|^pp_size=2,zero_stage=1|2-4-sequential"
)
@pytest.mark.parametrize(
    ("options", "ranks", "name"),
    [
        ("", 1, "llama"),
        ("microbatch_size=2", 2, "llama"),
        ("tp_size=4", 4, "gpt2"),
        (f"{TP},zero_stage=1", 4, "gpt2"),
        (f"{TP},zero_stage=3,activation_checkpointing", 4, "gpt2"),
        (f"{PP},zero_stage=1,num_microbatches=4", 4, "llama"),
        (f"{PP},zero_stage=2,num_microbatches=3", 4, "bert"),
        (f"{INTERLEAVED},zero_stage=3,num_microbatches=4", 4, "llama"),
        (f"{INTERLEAVED},num_microbatches=5", 2, "qwen2"),
        (f"{INTERLEAVED},num_microbatches=1", 2, "qwen2"),
        ("pp_size=3,num_microbatches=2", 3, "llama"),
        (f"{PP},num_layers_per_stage=[1,3],num_microbatches=20,activation_checkpointing", 2, "llama"),
        (f"{TP},{SP}", 2, "qwen3"),
        (f"{TP},{SP},activation_checkpointing", 2, "bert"),
        (f"{TP},{PP},{SP}", 4, "gpt2"),
        (f"{TP},{PP},{SP},zero_stage=3", 8, "llama"),
        (f"{TP},{PP}", 4, "sequential"),
        ("pp_size=3,pp_style=interleaved", 3, "sequential"),
    ],
)
def test_options_keep_the_maths_with_accumulation_and_clipping(tmp_path, options, ranks, name):
    assert_matches_plain(tmp_path, ranks, f"hybrid:{options}", name, batches=2, options={"max_norm": 0.1})


@pytest.mark.parametrize(
    ("options", "kind"), [(f"{TP},{PP},{SP},activation_checkpointing", "adagrad"), (f"{PP},zero_stage=3", "sgd")]
)
def test_a_users_policy(tmp_path, options, kind):
    assert_matches_plain(tmp_path, 4, f"hybrid:{options}", "own", kind, options={"custom_policy": POLICY}, atol=5e-5)


def evaluate(plugin):
    trained = job(plugin, "llama")
    trained.train(1)
    batch = {**trained.batch(), "names": list("abcdefghijkl")}
    if plugin is None:
        outputs = trained.model(**batch)
        return outputs.loss.detach(), outputs.logits.detach()
    result = trained.booster.execute_pipeline(iter([batch]), trained.model, loss_of, return_outputs=True)
    assert all(parameter.grad is None for parameter in trained.model.parameters())
    trained.train(1)
    return result["loss"], result["outputs"] and result["outputs"].logits


@pytest.mark.parametrize("options", [f"{PP},num_microbatches=5", INTERLEAVED])
def test_evaluation_gives_all_the_loss_and_the_last_stage_the_outputs(options):
    (first, last), expected = run(2, evaluate, f"hybrid:{options}"), evaluate(None)
    assert_same(first, (expected[0], None), 1e-5)
    assert_same(last, expected, 1e-5)


def ordinary_calls(plugin):
    trained = job(plugin, "llama")
    loss = trained.plain_loss(trained.batch())
    loss.backward()
    trained.optimizer.step()
    return trained.model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4, do_sample=False)


def test_tensor_parallelism_takes_a_plain_loop_and_generate():
    assert_same(run(2, ordinary_calls, f"hybrid:{TP},{SP}"), [ordinary_calls(None)] * 2)


def with_dropout(options, folder):
    trained = job(f"hybrid:{options}", "gpt2", resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3)
    losses = trained.train(2)
    trained.save(folder)
    return losses


@pytest.mark.parametrize("options", [TP, f"{TP},{SP}"])
def test_dropout_agrees_between_tensor_peers_and_when_recomputed(tmp_path, options):
    first, second = run(2, with_dropout, options, tmp_path / "a")
    assert first == second != pytest.approx(job(None, "gpt2").train(2), abs=1e-4)
    run(2, with_dropout, f"{options},activation_checkpointing", tmp_path / "b")
    assert_same(stored_values(tmp_path / "b", "gpt2"), stored_values(tmp_path / "a", "gpt2"), 1e-6)


@pytest.mark.slow_except("fp16")
@pytest.mark.parametrize(
    ("options", "precision"), [(f"{TP},{PP}", "bf16"), (f"{TP},{PP}", "fp16"), (f"{PP},zero_stage=3", "bf16")]
)
def test_mixed_precision(tmp_path, options, precision):
    more = {"precision": precision, "max_norm": 0.1, **({"initial_scale": 256} if precision == "fp16" else {})}
    assert_matches_plain(tmp_path, 4, f"hybrid:{options}", "gpt2", batches=2, options=more, atol=3e-3)


def overflow():
    trained = job(f"hybrid:{PP},precision=fp16,initial_scale=256", "gpt2")
    if rank() == 0:  # in the first stage alone
        trained.model.transformer.wpe.weight.register_hook(lambda grad: grad * float("inf"))
    trained.train(1)
    return trained.optimizer.step_was_skipped, trained.optimizer.loss_scale


def test_an_overflow_in_one_stage_skips_the_step_in_all():
    assert run(2, overflow) == [(True, 128)] * 2


def with_batchnorm(plugin, folder):
    """The statistics see each batch once. The loss has a parameter of its own."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    scale, x = nn.Parameter(torch.ones(())), torch.randn(8, 4)
    booster = Booster("cpu", plugin=plugin)
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD([*model.parameters(), scale], lr=0.1))
    for _ in range(2):
        batch = x.chunk(booster.plugin.dp_size)[booster.plugin.dp_rank]
        booster.execute_pipeline(iter([batch]), model, lambda y, x: (y * scale - x).square().mean(), optimizer)
        optimizer.step()
    booster.save_model(model, folder)
    return scale.detach()


def test_buffers_and_a_parameter_outside_the_model(tmp_path):
    scales = run(4, with_batchnorm, f"hybrid:{PP},num_microbatches=1,sync_batchnorm", tmp_path / "a.pt")
    assert_same(scales, [with_batchnorm("single", tmp_path / "b.pt")] * 4, 1e-6)
    assert_same(torch.load(tmp_path / "a.pt"), torch.load(tmp_path / "b.pt"), 1e-5)


def uneven_batches(plugin):
    trained = job(f"hybrid:{plugin},num_microbatches=3", "llama", rows=5)
    return trained.train(2)


def test_an_epochs_last_batch_may_differ_between_replicas():
    assert_same(*(torch.tensor(run(4, uneven_batches, f"{PP},zero_stage={stage}")) for stage in (3, 0)), 1e-5)


def refusals():
    def refused(words, plugin, name="llama", **arguments):
        with pytest.raises(ValueError, match=words):
            job(f"hybrid:{plugin}", name, **arguments)

    refused("does not divide the 4 ranks.*one of 1, 2, 4", "tp_size=3")
    refused("num_key_value_heads, which is 2.*tp_size of 1, 2\\.", "tp_size=4")
    mlp = Policy(tensor={"model.layers.*.mlp.gate_proj": "colwise"})
    refused("gate_proj', which is 33.*tp_size of 1\\.", TP, intermediate_size=33, options={"custom_policy": mlp})
    refused("3 layers, too few for 4 stages", "pp_size=4", "gpt2")
    refused(r"add up to the model's 4 layers, such as \[2, 2\]", f"{PP},num_layers_per_stage=[1,1]")
    refused(r"custom_policy=Policy\(tensor", TP, "own")
    refused(r"custom_policy=Policy\(layers", PP, "own")
    refused("names 'blocks.*.up'", TP, "own", options={"custom_policy": Policy(tensor={"blocks.*.up": "colwise"})})
    refused("a LayerNorm", TP, "own", options={"custom_policy": Policy(tensor={"blocks.*.norm": "colwise"})})
    twice = replace(POLICY, tensor={"embed": "embedding_rowwise", "head": "rowwise_split_input"})
    refused("in two ways", TP, "own", options={"custom_policy": twice})

    trained = job(f"hybrid:{PP}", "llama")
    booster, model = trained.booster, trained.model
    with pytest.raises(RuntimeError, match="execute_pipeline"):
        model(**trained.batch())
    with pytest.raises(ValueError, match="not by the global rank"):
        booster.execute_pipeline(iter([torch.zeros(2, 3 + (rank() == 3), dtype=torch.long)]), model, loss_of)
    with pytest.raises(RuntimeError, match=r"Stage 0 cannot run this batch\. IndexError"):
        booster.execute_pipeline(iter([torch.full((2, 3), 99)]), model, loss_of)
    with pytest.warns(UserWarning, match="only a part of the model"):
        model.state_dict()
    booster.execute_pipeline(iter([trained.batch()]), model, loss_of, trained.optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.warns(UserWarning, match="clip_grad_by_norm"):
        trained.optimizer.step()


def test_what_cannot_work_is_refused_with_what_would():
    run(4, refusals)


def test_options_are_checked():
    for option in (
        "tp_size=0",
        "pp_style=zbv",
        "zero_stage=4",
        "num_model_chunks=2",
        "microbatch_size=1,num_microbatches=2",
    ):
        with pytest.raises(ValueError, match=f"{option.partition('=')[0]} must be"):
            get_plugin(f"hybrid:{option}")
    with pytest.warns(UserWarning, match="no effect with tp_size=1"):
        get_plugin(f"hybrid:{SP}")


def held(plugin):
    return sum(parameter.numel() for parameter in job(plugin, "qwen2").model.parameters())


def test_each_rank_holds_a_quarter():
    assert max(run(4, held, f"hybrid:{TP},{PP}")) < 0.27 * held(None)


@given(st.lists(st.integers(1, 100), min_size=1, max_size=12), st.data())
def test_every_stage_gets_layers(weights, data):
    stages = data.draw(st.integers(1, len(weights)))
    sizes = balance(weights, stages)
    assert len(sizes) == stages and sum(sizes) == len(weights) and min(sizes) >= 1
    even = balance([7] * len(weights), stages)
    assert max(even) - min(even) <= 1


def frozen_trunk(plugin, folder):
    trained = job(plugin, "qwen2")
    trained.model.model.requires_grad_(False)
    trained.train(2)
    trained.save(folder) if plugin else None
    return None if plugin else values_of(trained.model, trained.optimizer)


def test_a_stage_with_nothing_to_train(tmp_path):
    run(2, frozen_trunk, f"hybrid:{PP}", tmp_path)
    assert_same(stored_values(tmp_path, "qwen2"), frozen_trunk(None, None), 1e-5)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = MODELS["llama"]()

    def forward(self, tokens):
        return self.inner(tokens).logits - self.inner(tokens.flip(1)).logits


def half_results(folder):
    booster, tokens = Booster("cpu", plugin=f"hybrid:{PP}"), torch.arange(8).view(2, 4)
    with pytest.raises(RuntimeError, match="more than once in a pass"):
        booster.execute_pipeline(iter([tokens]), booster.boost(Twice())[0], lambda outputs, _: outputs.mean())
    model = booster.boost(MODELS["llama"]())[0]
    with pytest.raises(RuntimeError, match="output_hidden_states does not work"):
        booster.execute_pipeline(iter([{"input_ids": tokens, "output_hidden_states": True}]), model, loss_of)
    with pytest.raises(RuntimeError, match="would write a broken model"):
        model.save_pretrained(folder)


def test_what_would_give_half_a_result_is_refused(tmp_path):
    run(2, half_results, tmp_path)


def sampled():
    model = job(f"hybrid:{TP}", "llama").model
    small = Booster("cpu", plugin=f"hybrid:{TP}").boost(nn.Sequential(nn.Linear(2, 64)))[0]
    assert_same(torch.compile(small, backend="eager")(torch.ones(2)), small(torch.ones(2)))
    return model.generate(torch.tensor([[3]]), min_new_tokens=20, max_new_tokens=20, do_sample=True)


def test_tensor_peers_sample_alike_and_anew_for_each_token():
    first, second = run(2, sampled)
    assert torch.equal(first, second) and len(first.unique()) > 8


def around_forward(plugin):
    trained = job(plugin, "llama")
    model = trained.model if plugin is None else trained.model.unwrap()
    model.model(trained.batch()["input_ids"]).last_hidden_state[..., 0].mean().backward()
    trained.optimizer.step()
    return values_of(model)


def test_a_loss_from_a_submodule_is_averaged():
    assert_same(run(2, around_forward, "hybrid"), [around_forward(None)] * 2, 1e-5)


def initialised(options, seed):
    trained = job(f"hybrid:{options}", "qwen2", meta=True, vocab_size=34, pad_token_id=None)
    torch.manual_seed(seed * rank())
    trained.model.init_weights()
    with pytest.raises(RuntimeError, match="differently") if seed else pytest.warns(UserWarning, match="same random"):
        trained.train(1)


@pytest.mark.parametrize(("options", "seed"), [(TP, 0), ("", 1)])
def test_initialising_after_boost_with_the_wrong_seeds_is_noticed(options, seed):
    run(2, initialised, options, seed)


def test_ignored_labels_in_a_tuple_and_positions_for_all_rows():
    labels = torch.tensor([[1, -100], [2, 3]])
    assert [part.weight for part in divide((labels, labels), 2, nn.Identity(), by_tokens=True)] == [1 / 3, 2 / 3]
    assert rows_of({"position_ids": torch.zeros(1, 2), "x": labels}) == 2
