"""Users' existing DeepSpeed configs."""

import json

import pytest
import torch
from torch.utils.data import DataLoader

from booster import Booster
from booster.plugins import DeepSpeedPlugin, get_plugin
from tests.plugins.test_reference import assert_all_match
from tests.ranks import run
from tests.training import Net, start

AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "SGD", "params": {"lr": "auto", "betas": "auto", "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 0.05,
    "steps_per_print": 2000,
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "wall_clock_breakdown": False,
}


def from_file(path):
    with pytest.warns(UserWarning, match="'scheduler'.*has no effect"):
        trained = start("deepspeed", "sgd", f"config={path}")
    engine = trained.model._engine.zero.engine
    assert (engine.zero_optimization_stage(), engine.steps_per_print()) == (3, 2000) and engine.zero_offload_optimizer()
    return trained.train(3, micros=2).values()


def test_a_config_with_auto_values(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(AUTO))
    assert_all_match(run(2, from_file, tmp_path / "ds.json"), start(None, "sgd").train(3, clip=0.05).values())


TEXT = '{\n  "gradient_clipping": 0.5,\n  "zero_optimization": {"stage": 3}\n}'
SPELLINGS = [
    *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
    TEXT.replace("\n", " // why\r\n").encode(),
    TEXT.replace("3}", "3,},").encode(),
    TEXT.replace("0.5", '"5e-1", "_comment": "caf\xe9"').replace("3", '"3"').encode("latin-1"),
]


@pytest.mark.parametrize("data", SPELLINGS)
def test_spellings_of_the_file(tmp_path, data):
    (tmp_path / "ds.json").write_bytes(data)
    plugin = DeepSpeedPlugin(config=tmp_path / "ds.json")
    assert (plugin.stage, plugin.max_norm) == (3, 0.5)


def zero(**values):
    return {"config": {"zero_optimization": values}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stage": 2, **zero(stage=3)}, r"stage=2 conflicts with zero_optimization\.stage=3"),
        ({"max_norm": 2, "config": {"gradient_clipping": 1.5}}, r"max_norm=2 conflicts with gradient_clipping=1\.5"),
        (
            {"offload_optimizer": False, **zero(cpu_offload=True)},
            "offload_optimizer=False conflicts with .*cpu_offload",
        ),
        ({"offload_param": True}, "below stage 3"),
        (zero(stage=0), "plugin 'ddp'"),
        (zero(offload_optimizer={"device": "nvme"}), "plugin 'gemini'"),
        (zero(zero_quantized_weights=True), "could not save"),
        (zero(zero_hpz_partition_size=2), "could not save"),
        ({"config": {"tensor_parallel": {"autotp_size": 2}}}, "only DeepSpeed's ZeRO"),
        ({"config": {"gradient_cliping": 1}}, "Did you mean 'gradient_clipping'"),
        ({"config": {"gradient_clipping": "yes"}}, "must be a number"),
        ({"config": {"zero_optimization": 3}}, "must be an object"),
        ({"config": {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}}, r"WarmupLR\(optimizer"),
        ({"config": "nowhere.json"}, r"nowhere\.json: No such file"),
        ({"config": '{"a": 1, "a": 2}'}, "'a' twice"),
        ({"config": '{"a": '}, "must be a JSON object"),
    ],
)
def test_conflicts_and_unsupported_modes_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        get_plugin("deepspeed", **options)


def conflicts():
    def boost(config, precision=None, batch_size=4):
        model, booster = Net(), Booster("cpu", precision, DeepSpeedPlugin(config=config))
        return booster.boost(model, torch.optim.AdamW(model.parameters(), 0.01), None, DataLoader(range(9), batch_size))

    for config, precision, words in [
        ({"bf16": {"enabled": False}}, "bf16", r"mixed_precision='bf16' conflicts with bf16\.enabled=false"),
        ({"bf16": {"enabled": True}}, "fp32", r"mixed_precision='fp32' conflicts with bf16\.enabled=true"),
        ({"fp16": {"enabled": True}}, None, "does not train in fp16"),
        ({"train_micro_batch_size_per_gpu": 8}, None, "batch_size=4 conflicts with train_micro_batch_size_per_gpu=8"),
        ({"train_batch_size": 12}, None, "train_batch_size=12.*2 ranks, a batch size of 4"),
        ({"optimizer": {"type": "Lamb"}}, None, r'AdamW conflicts with optimizer\.type="Lamb"'),
        (
            {"optimizer": {"type": "Adam", "params": {"lr": 0.1}}},
            None,
            r"lr=0\.01 conflicts with optimizer\.params\.lr",
        ),
        ({"zero_optimization": {"no_such_key": 1}}, None, "DeepSpeed rejects the config"),
    ]:
        with pytest.raises(ValueError, match=words):
            boost(config, precision)
    described = {"type": "AdamW", "params": {"lr": 1e-2, "betas": [0.9, 0.999]}}
    model, optimizer, *_ = boost({"bfloat16": {"enabled": True}, "train_batch_size": 16, "optimizer": described})
    assert model.embed.weight.dtype == torch.bfloat16
    optimizer.backward(model(torch.arange(4)).sum())
    with pytest.raises(ValueError, match=r"after 1 backward passes.*needs 2.*train_batch_size=16"):
        optimizer.step()
    optimizer.backward(model(torch.arange(4)).sum())
    optimizer.step()


def test_conflicts_that_show_at_boost():
    run(2, conflicts)
