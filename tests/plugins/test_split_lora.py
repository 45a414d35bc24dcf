"""LoRA under tensor parallelism."""

from functools import partial

import peft
import pytest
import torch

from booster import Booster
from tests.checkpoint_io.test_huggingface import open_strictly
from tests.ranks import run
from tests.sweep import batch_for, build, outcomes
from tests.training import assert_same

LLAMA, TP = "LlamaForCausalLM", "hybrid:tp_size=2"
EVERYWHERE = {"target_modules": r".*(_proj|embed_tokens|lm_head)"}


def adapted(model, **options):
    """Both factors are random, so that both have gradients from the first step."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, **options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randn_like(parameter) * 0.1 if parameter.requires_grad else parameter)
    return model


CASES = {
    "everywhere": (LLAMA, EVERYWHERE, {"vocab_size": 63}, [TP, f"{TP},enable_sequence_parallelism"]),
    "tied": (LLAMA, EVERYWHERE, {"tie_word_embeddings": True, "use_cache": False}, [f"{TP},activation_checkpointing"]),
    "saved head": (LLAMA, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "o_proj"]}, {}, [TP]),
    "fused, with biases": (
        "GPT2LMHeadModel",
        {"target_modules": "all-linear", "fan_in_fan_out": True, "lora_bias": True},
        {},
        [TP],
    ),
    "gathered": ("FalconForCausalLM", {"target_modules": "all-linear"}, {}, [TP]),
    "shared keys": ("Gemma3ForCausalLM", {"target_modules": "all-linear"}, {}, [TP]),
    "encoder and decoder": (
        "T5ForConditionalGeneration",
        {"target_modules": "all-linear"},
        {},
        [TP, "hybrid:pp_size=2"],
    ),
}


@pytest.mark.slow_except("everywhere")
@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_in_one_process(tmp_path, case):
    name, options, settings, plugins = CASES[case]
    found = run(2, outcomes, name, plugins, tmp_path, change=partial(adapted, **options), **settings)
    assert found == [["equal"] * len(plugins)] * 2


def start(plugin, **options):
    booster, model = Booster("cpu", plugin=plugin), adapted(build(LLAMA, use_cache=False), **EVERYWHERE, **options)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return booster, *booster.boost(model, torch.optim.AdamW(trainable, lr=1e-2, eps=1e-4))[:2]


def steps(booster, model, optimizer, numbers):
    losses = []
    for number in numbers:
        booster.backward(loss := model(**batch_for(LLAMA, number)).loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def logits_of(model):
    return model(input_ids=batch_for(LLAMA, 9)["input_ids"]).logits


def save_in_every_way(folder):
    booster, model, optimizer = start(TP)
    steps(booster, model, optimizer, [0, 1])
    booster.save_lora_as_pretrained(model, folder / "adapter")
    booster.save_pretrained(model, folder / "merged", merge_lora=True)
    booster.save_checkpoint(folder / "run", {"model": model, "optimizer": optimizer})
    saved, other = logits_of(model), start("zero3")
    other[0].load_checkpoint(folder / "run", {"model": other[1], "optimizer": other[2]})
    steps(*other, [2])
    other[0].save_checkpoint(folder / "back", {"model": other[1], "optimizer": other[2]})
    booster.load_checkpoint(folder / "back", {"model": model, "optimizer": optimizer})
    steps(booster, model, optimizer, [3])
    return saved, logits_of(model), logits_of(model.merge_and_unload())


def test_exports_and_checkpoints_are_whole_and_move_between_plugins(tmp_path):
    saved, resumed, unloaded = run(2, save_in_every_way, tmp_path)[1]
    plain = start("single")
    steps(*plain, [0, 1])
    assert_same(saved, logits_of(plain[1]), 1e-4)
    assert_same(logits_of(peft.PeftModel.from_pretrained(build(LLAMA), tmp_path / "adapter")), saved, 1e-5)
    assert_same(logits_of(open_strictly(tmp_path / "merged")), saved, 1e-5)
    steps(*plain, [2, 3])
    assert_same([resumed, unloaded], [logits_of(plain[1])] * 2, 1e-4)


def with_dropout():
    losses, kept = [], {}
    for plugin in (TP, f"{TP},activation_checkpointing"):
        booster, model, optimizer = start(plugin, lora_dropout=0.5)
        layer = model.unwrap().get_base_model().model.layers[0].self_attn
        for name in ("q_proj", "k_proj", "o_proj"):
            dropout = getattr(layer, name).lora_dropout["default"]
            dropout.register_forward_hook(lambda _, __, y, name=name: kept.update({name: y != 0}))
        torch.manual_seed(booster.plugin.tp_group.rank())
        losses.append(steps(booster, model, optimizer, [0, 1]))
    with pytest.raises(ValueError, match="no variant such as DoRA"):
        booster.boost(adapted(build(LLAMA), target_modules=["q_proj"], use_dora=True))
    return losses, kept


@pytest.mark.filterwarnings("ignore:A forward hook")
def test_peers_drop_out_a_shared_input_alike_and_their_own_inputs_apart():
    (losses, first), (others, second) = run(2, with_dropout)
    assert losses == others and losses[0] == pytest.approx(losses[1], abs=1e-6)
    assert torch.equal(first["q_proj"], second["q_proj"]) and torch.equal(first["k_proj"], second["k_proj"])
    assert not torch.equal(first["q_proj"], first["k_proj"]) and not torch.equal(first["o_proj"], second["o_proj"])
    assert all(0.4 < each.float().mean() < 0.6 for each in first.values())
