"""Checkpoints of models that are split by tensor, pipeline and expert parallelism."""

import pytest
import torch

from tests.checkpoint_io.test_huggingface import open_strictly
from tests.ranks import run
from tests.splitting import job, stored_values
from tests.training import assert_same, values_of

RELAYS = {
    "gpt2": [
        ("single", 1),
        ("hybrid:tp_size=2,pp_size=2", 4),
        ("ddp", 2),
        ("hybrid:tp_size=4,loss_parallel", 4),
        ("zero1", 2),
        ("hybrid:tp_size=2,zero_stage=3", 4),
        ("deepspeed:stage=2", 4),
        ("hybrid:pp_size=3", 3),
        ("zero2:shard_size=2", 4),
        ("hybrid:cp_size=2,zero_stage=3,activation_checkpointing", 2),
        ("gemini:offload_disk_frac=0.5", 2),
        ("hybrid:tp_size=2,zero_stage=1", 4),
        ("deepspeed:stage=3", 2),
        ("moe:cp_size=2,pp_size=2", 4),
        ("zero3", 4),
    ],
    "mixtral": [
        ("moe:ep_size=2", 2),
        ("moe:ep_size=4", 4),
        ("zero3", 2),
        ("moe:ep_size=2,zero_stage=3", 4),
        ("moe:ep_size=2,pp_size=2", 4),
        ("hybrid:tp_size=2", 2),
    ],
}


def leg(plugin, name, folder, number):
    """What was loaded is saved again as it is, and then after a step."""
    trained = job(plugin, name, "adamw", seed=number)
    if number:
        trained.load(folder / str(number - 1)).save(folder / "again", use_async=True)
    trained.train(1)
    trained.save(folder / str(number))


@pytest.mark.slow_except("mixtral")
@pytest.mark.parametrize("name", RELAYS)
def test_a_relay_through_all_plugins_ends_at_the_reference(tmp_path, name):
    for number, (plugin, ranks) in enumerate(RELAYS[name]):
        run(ranks, leg, plugin, name, tmp_path, number)
        if number:
            assert_same(*(stored_values(tmp_path / each, name, "adamw") for each in ("again", str(number - 1))))
        opened = values_of(open_strictly(tmp_path / str(number) / "modeling"))["weights"]
        assert_same(opened, stored_values(tmp_path / str(number), name, "adamw")["weights"])
    reference = job(None, name, "adamw")
    reference.train(len(RELAYS[name]))
    assert_same(
        stored_values(tmp_path / str(number), name, "adamw"), values_of(reference.model, reference.optimizer), 1e-5
    )


def from_meta(plugin, name, folder):
    trained = job(plugin, name, meta=True)
    with pytest.raises(RuntimeError, match="no values yet"):
        trained.train(1)
    trained.booster.load_model(trained.model, folder / "published")
    trained.train(2)
    trained.save(folder / "trained")


@pytest.mark.slow_except("llama|mixtral")
@pytest.mark.parametrize(
    ("plugin", "name"),
    [
        ("hybrid:tp_size=2,pp_size=2", "llama"),
        ("hybrid:tp_size=2,zero_stage=3", "gpt2"),
        ("hybrid:pp_size=2,zero_stage=3", "bert"),
        ("moe:ep_size=2,pp_size=2", "mixtral"),  # save_pretrained writes each expert's w1, w2 and w3
    ],
)
def test_a_meta_model_is_filled_from_a_published_folder(tmp_path, plugin, name):
    reference = job(None, name)
    reference.model.save_pretrained(tmp_path / "published")
    run(4, from_meta, plugin, name, tmp_path)
    reference.train(2)
    assert_same(stored_values(tmp_path / "trained", name), values_of(reference.model, reference.optimizer), 1e-5)


def until(plugin, name, folder, seed, stop, config):
    trained = job(plugin, name, "adamw", seed=seed, **config)
    if folder.exists():
        trained.load(folder)
    trained.train(stop - trained.step)
    trained.save(folder, use_async=True)
    trained.booster.wait()
    return torch.rand(1)


@pytest.mark.slow_except("gpt2")
@pytest.mark.parametrize(
    ("plugin", "name", "config"),
    [
        (
            "hybrid:tp_size=2,pp_size=2,precision=fp16,growth_interval=1",
            "gpt2",
            {"resid_pdrop": 0.2, "attn_pdrop": 0.2},
        ),
        ("moe:ep_size=2,zero_stage=1,precision=bf16", "mixtral", {"attention_dropout": 0.2}),
    ],
)
def test_resuming_is_bitwise_identical_to_never_stopping(tmp_path, plugin, name, config):
    straight = run(4, until, plugin, name, tmp_path / "straight", 0, 3, config)
    for seed, stop in enumerate((2, 3)):
        resumed = run(4, until, plugin, name, tmp_path / "resumed", seed, stop, config)
    assert_same(resumed, straight)
    assert_same(*(stored_values(tmp_path / each, name, "adamw") for each in ("resumed", "straight")))
