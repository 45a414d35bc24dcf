"""`plan` and `booster plan`, as a user calls them."""

import json
import pickle
import re
import threading

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from booster import Booster, plan
from booster.checkpoint_io.core import rng
from booster.cli import main
from booster.planner.sizes import parse_memory
from tests.planner.peaks import Case, decoder, lora
from tests.ranks import run

LLAMA = decoder("llama", 32, 2, 64)
SMALL = {"devices": 2, "memory": "1GB", "plugins": ["ddp"]}


@pytest.mark.parametrize("text", ["80GB", "80 GB", "80g", " 80gb ", "0.08TB", "80000MB", 80e9, 80_000_000_000])
def test_sizes_as_people_type_them(text):
    assert parse_memory(text) == 80_000_000_000 and parse_memory("80GiB") == 80 << 30


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory": 80}, "Give a unit"),
        ({"memory": "-80GB"}, "Give a unit"),
        ({"devices": 0}, "devices must be"),
        ({"batch_size": 1.5}, "batch_size must be"),
        ({"devices": 12, "devices_per_host": 8}, "do not fill hosts of 8"),
        ({"headroom": 10}, "such as 0.1"),
        ({"precision": "int8"}, "not supported"),
        ({"optimizer": "lion"}, "nearest of adamw"),
        ({"plugins": ["zero4"]}, "Unknown plugin"),
        ({"plugins": ["hybrid:tp_size=4"]}, "multiple of 4 devices"),
        ({"plugins": ["hybrid:tp_size=8"], "devices": 8}, "does not divide num_key_value_heads"),
        ({"plugins": ["hybrid:pp_size=4"], "devices": 4}, "too few for 4 stages"),
        ({"plugins": ["gemini_auto"]}, "cannot follow the option placement_policy"),
        ({"model": nn.Linear(2, 2)}, "Pass an example as batch="),
        ({"model": nn.Linear(2, 2), "batch": torch.ones(1, 2), "batch_size": 2}, "has its own sizes"),
        ({"model": nn.Linear(2, 2), "batch": torch.ones(1, 3)}, "does not run on this batch"),
        ({"model": nn.ReLU(), "batch": torch.ones(1, 2)}, "no trainable weights"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(ValueError, match=words):
        plan(**{"model": LLAMA, **SMALL, **options})


def test_the_command_reads_only_a_config_and_prints_what_python_returns(tmp_path, capsys):
    LLAMA.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_text("not weights")
    options = ["--devices=2", "--memory=1 GB", "--sequence-length=8", "--plugin=zero3"]
    expected = plan(LLAMA, devices=2, memory="1GB", sequence_length=8, plugins=["zero3"])
    assert main(["plan", str(tmp_path), *options]) == 0
    assert capsys.readouterr().out == f"{expected}\n"
    assert 'Booster(plugin="zero3", mixed_precision="bf16")' in str(expected)
    assert main(["plan", str(tmp_path / "config.json"), *options, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["estimates"] == [vars(each) for each in expected.estimates]
    assert main(["plan", str(tmp_path), *options, "--memory=1MB", "--batch-size=64"]) == 1
    assert re.search(r"Nothing fits.*\n  - a smaller batch", capsys.readouterr().out)


def test_the_number_of_devices_that_it_suggests_is_the_least_that_fits():
    model = nn.Sequential(*(nn.Linear(4096, 4096, device="meta") for _ in range(16)))
    options = {"batch": torch.ones(1, 4096), "memory": "500MB", "plugins": ["zero3:activation_checkpointing"]}
    enough = int(re.search(r"On (\d+) devices", str(plan(model, devices=8, **options)))[1])
    assert plan(model, devices=enough, **options).plugin and not plan(model, devices=enough - 8, **options).plugin


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "has no config.json"),
        ("[bold]{", "Cannot read a transformers config"),
        ('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}', "--trust-remote-code"),
    ],
)
def test_a_folder_without_a_usable_config(tmp_path, capsys, content, words):
    (folder := tmp_path / "[red]model").mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    if content:
        (folder / "config.json").write_text(content)
    assert main(["plan", str(folder), "--devices=1", "--memory=1GB"]) == 2
    error = capsys.readouterr().err
    assert words in error and "[red]model" in error and not (tmp_path / "ran").exists()


def test_the_recommendation_is_the_simplest_that_fits():
    model, batch = nn.Sequential(*(nn.Linear(4096, 4096, device="meta") for _ in range(16))), torch.ones(1, 4096)
    chosen = [
        plan(model, batch=batch, devices=8, devices_per_host=1, memory=f"{size}MB").plugin
        for size in (9000, 4500, 1000, 500, 50)
    ]
    assert chosen[:3] == ["ddp", "zero1", "zero3"] and chosen[3].startswith("gemini") and chosen[4] is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_with_computed_attributes_is_planned_and_one_that_cannot_be_copied_is_refused():
    model, batch = nn.utils.weight_norm(nn.Linear(4, 4)), torch.ones(1, 4)
    assert plan(model, batch=batch, **SMALL).parameters == 24
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be copied"):
        plan(model, batch=batch, **SMALL)


def planned_within_a_job():
    def generators():
        state = rng.host_state()
        return pickle.dumps([state["python"], state["numpy"], state["torch"].tolist()])

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).eval()
    batch, group = torch.randn(3, 4), dist.group.WORLD
    before = generators(), pickle.dumps(model), batch.tolist()
    usual = plan(model, batch=batch, devices=64, memory="1GB")
    with torch.inference_mode(), torch.autocast("cpu"):
        assert plan(model, batch=batch, devices=64, memory="1GB") == usual
    assert (generators(), pickle.dumps(model), batch.tolist()) == before and dist.group.WORLD is group
    with pytest.raises(ValueError, match="already distributed"):
        plan(Booster(plugin="ddp").boost(model)[0], batch=batch, **SMALL)


def test_the_calling_process_is_not_disturbed():
    run(1, planned_within_a_job)


def saved_bytes(folder):
    model, batch = lora()
    planned = plan(model, batch=batch, **SMALL)
    booster = Booster(None, "bf16", "zero3")
    model, optimizer = booster.boost(model, torch.optim.AdamW(model.parameters()))[:2]
    booster.backward(model(**batch).loss, optimizer)
    optimizer.step()
    booster.save_checkpoint(folder, {"model": model, "optimizer": optimizer})
    return planned.checkpoint, sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


def test_the_checkpoint_has_the_planned_size(tmp_path):
    planned, saved = run(1, saved_bytes, tmp_path / "checkpoint")[0]
    assert planned == pytest.approx(saved, 0.02)  # The files also have headers.


def train_under_each(config, plugins):
    losses = []
    for plugin in plugins:
        booster, (model, batch) = Booster(plugin=plugin), Case(config, plugin, 2, 8).build()
        model, optimizer = booster.boost(model, torch.optim.AdamW(model.parameters()))[:2]
        losses.append(booster.execute_pipeline(iter([batch]), model, lambda out, _: out.loss, optimizer)["loss"].item())
        optimizer.step()
    return losses


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "devices", "expected"),
    [
        pytest.param(LLAMA, 2, ["zero2", "gemini", "tp_size=2", "pp_size=2", "cp_size=2", "sequence_par"], id="llama"),
        pytest.param(
            decoder("mixtral", 32, 2, 64, num_local_experts=2, num_key_value_heads=2),
            4,
            ["ep_size=2", "tp_size=2,cp_size=2", "tp_size=2,pp_size=2"],
            id="few experts, layers and heads",
        ),
    ],
)
def test_every_plugin_that_is_printed_trains_the_model(config, devices, expected):
    """With no room, each row shows its variant with the most options."""
    result = plan(config, devices=devices, memory="1MB", headroom=0.999, batch_size=4, sequence_length=64)
    plugins = [each.plugin for each in result.estimates]
    assert all(any(words in plugin for plugin in plugins) for words in expected), plugins
    if devices > 2:  # Only the rows that the smaller job does not have.
        plugins = [plugin for plugin in plugins if any(words in plugin for words in expected)]
    losses = run(devices, train_under_each, config, plugins)[0]
    assert losses == pytest.approx([losses[0]] * len(plugins), 1e-4)


@pytest.mark.slow
def test_tensor_parallelism_stays_within_a_host():
    result = plan(LLAMA, devices=4, devices_per_host=2, memory="1GB", sequence_length=8)
    assert set(re.findall(r"(?:tp|shard)_size=(\d+)", str(result))) == {"2"}


LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.mark.parametrize(
    ("kind", "options", "model", "batch"),
    [
        ("bert", LAYERS, "BertForMaskedLM", {"input_ids": [2, 512], "labels": [2, 512]}),
        ("bert", {**LAYERS, "architectures": ["BertModel"]}, "BertModel", {"input_ids": [2, 512]}),
        (
            "t5",
            {"num_layers": 1, "max_position_embeddings": 8},
            "T5ForConditionalGeneration",
            {name: [2, 8] for name in ("input_ids", "decoder_input_ids", "labels")},
        ),
        ("vit", LAYERS, "ViTForImageClassification", {"pixel_values": [2, 3, 224, 224], "labels": [2]}),
    ],
)
def test_the_model_and_the_batch_follow_from_a_config(kind, options, model, batch):
    result = plan(transformers.AutoConfig.for_model(kind, **options), batch_size=2, **SMALL)
    assert (result.model, result.batch) == (model, batch)
