"""save_checkpoint and load_checkpoint."""

import argparse
import copy
import dataclasses
import enum
import json
import math
import random
import time
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import booster as library
from booster import (
    Booster,
    CheckpointDamagedError,
    CheckpointError,
    CheckpointMismatchError,
    CheckpointMissingError,
    PerRank,
)
from tests import faults
from tests.checkpoint_io.test_faults import DAMAGE, on_first_rank
from tests.checkpoint_io.test_huggingface import build
from tests.ranks import run
from tests.training import DEEPSPEED, GEMINI, PARALLEL, Net, assert_same, rank, start, values_of, whole


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Noisy(Dataset):
    def __len__(self):
        return 58

    def __getitem__(self, index):
        return torch.tensor([(index + random.randrange(3)) % 33, (index + np.random.randint(3)) % 33])


def gathered(parameters):
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(parameters, modifier_rank=0)  # it leaves other engines' parameters alone


def full_run(plugin, folder, seed, stop, precision=None, workers=0, use_async=False):
    """Dropout, BatchNorm, augmentation, an EMA copy and a count on each rank. It resumes if there is a checkpoint."""
    options = ["max_norm=1", *["initial_scale=4", "growth_interval=2"] * (precision == "fp16")]
    trained = start(
        plugin, "adamw", *options, seed=seed, booster={"mixed_precision": precision}, dropout=0.3, batchnorm=True
    )
    booster, model, optimizer = trained.booster, trained.model, trained.optimizer
    random.seed(seed + rank()), np.random.seed(seed + rank())
    plain = DataLoader(Noisy(), 4, shuffle=True, drop_last=True, num_workers=workers)
    ema, _, _, loader, _ = booster.boost(Net(batchnorm=True).requires_grad_(False), dataloader=plain)
    losses = Box([])
    state = {
        **trained.state,
        "more": {"ema": ema, "data": [loader]},
        "losses": PerRank(losses),
        "loss": F.cross_entropy,
    }
    step = booster.load_checkpoint(folder, state)["step"] if folder.exists() else 0
    while step < stop:
        for batch in loader:
            loss = F.cross_entropy(model(batch[:, 0]), batch[:, 1])
            booster.backward(loss, optimizer)
            optimizer.step(), trained.scheduler.step(), optimizer.zero_grad()
            with torch.no_grad(), gathered([*ema.parameters(), *model.parameters()]):
                for average, parameter in zip(ema.parameters(), model.parameters(), strict=True):
                    average.lerp_(parameter.to(average.dtype), 0.1)
            losses.value.append(loss.item())
            if (step := step + 1) == stop:
                break
    booster.save_checkpoint(folder, state, metadata={"step": step}, use_async=use_async)
    booster.wait()
    draws = random.random(), np.random.rand(), torch.rand(1)
    return trained.values(), values_of(ema), losses.value, optimizer.loss_scale, draws


@pytest.mark.slow_except("options[01578]$")
@pytest.mark.parametrize(
    ("plugin", "ranks", "options"),
    [
        ("single", 1, {"precision": "fp16"}),
        *((plugin, 3, {}) for plugin in (*PARALLEL, DEEPSPEED[1])),
        ("zero1", 2, {"precision": "fp16", "use_async": True}),
        ("zero3", 2, {"precision": "fp16"}),
        (GEMINI, 2, {"precision": "fp16", "use_async": True}),
        *((plugin, 2, {"precision": "bf16", "use_async": True}) for plugin in DEEPSPEED[::2]),
        (f"{DEEPSPEED[1]},offload_optimizer", 2, {}),
        ("zero3", 2, {"precision": "bf16", "workers": 2, "use_async": True}),
    ],
)
def test_resuming_is_bitwise_identical_to_never_stopping(tmp_path, plugin, ranks, options):
    epoch = 58 // (4 * ranks)
    straight = run(ranks, full_run, plugin, tmp_path / "straight", 0, 2 * epoch + 2, **options)
    stops = (epoch + 1, epoch + 2, 2 * epoch, 2 * epoch + 2)
    for seed, stop in enumerate(stops if plugin in ("single", "ddp") or "workers" in options else stops[::3]):
        resumed = run(ranks, full_run, plugin, tmp_path / "resumed", seed, stop, **options)
    assert_same(resumed, straight)
    assert options.get("precision") != "fp16" or straight[0][3] > 4


def draws_after(folder, saving, seed):
    trained = start("ddp", seed=seed)
    trained.booster.save_checkpoint(folder, trained.state) if saving else trained.booster.load_checkpoint(folder, {})
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_a_new_world_size_gets_distinct_reproducible_streams(tmp_path):
    before = run(2, draws_after, tmp_path / "a", True, 0)
    first, second = (run(3, draws_after, tmp_path / "a", False, seed) for seed in (1, 2))
    run(2, draws_after, tmp_path / "b", True, 5)
    other = run(3, draws_after, tmp_path / "b", False, 1)
    assert first == second
    assert len({draw for draws in (*before, *first, *other) for draw in draws}) == 3 * 8


def shared_objects(plugin, folder, saving):
    trained = start(plugin, seed=int(saving)).train(int(saving))
    shadow = Box({name: p.detach().clone() for name, p in trained.model.named_parameters()})  # DTensors under zero3
    criterion, count, generator = nn.CrossEntropyLoss(torch.rand(33)), torch.zeros(2), torch.Generator()
    state = {**trained.state, "a/b": [shadow, None, {7: criterion}], "..": count, "g": generator, "relu": nn.ReLU()}
    if saving:
        count += 3
        generator.manual_seed(9)
        trained.booster.save_checkpoint(folder, state)
    else:
        trained.booster.load_checkpoint(folder, state)
        assert all(type(shadow.value[name]) is type(p.data) for name, p in trained.model.named_parameters())
    values = {name: whole(value) for name, value in shadow.value.items()}
    return trained.values(), values, criterion.weight, count, generator.get_state()


def test_nested_objects_move_between_layouts(tmp_path):
    saved = run(2, shared_objects, "zero3", tmp_path / "c", True)[0]
    assert [path.name for path in tmp_path.iterdir()] == ["c"]
    for plugin, ranks in (("zero2", 3), ("single", 1)):
        for loaded in run(ranks, shared_objects, plugin, tmp_path / "c", False):
            assert_same(loaded, saved)


def own_states(folder, saving):
    booster, own = Booster("cpu", plugin="ddp"), Box()
    loader = StatefulDataLoader(range(rank() * 10, rank() * 10 + 5))
    state = {"own": PerRank(own), "loader": loader}
    if saving:
        own.value = torch.full((rank() + 1,), rank())
        next(iter(loader))
        return booster.save_checkpoint(folder, state)
    if torch.distributed.get_world_size() == 2:
        booster.load_checkpoint(folder, state)
        return own.value.tolist(), int(next(iter(loader)))
    with pytest.raises(CheckpointMismatchError, match=r"state\['own'\] is per rank, for 2 ranks, and there are 3"):
        booster.load_checkpoint(folder, state)
    with pytest.warns(UserWarning, match="Not loaded"):
        booster.load_checkpoint(folder, state, strict=False)
    return own.value


def test_per_rank_state(tmp_path):
    run(2, own_states, tmp_path, True)
    assert run(2, own_states, tmp_path, False) == [([0], 1), ([1, 1], 11)]
    assert run(3, own_states, tmp_path, False) == [None] * 3


def unmarked(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Booster("cpu", plugin="ddp").save_checkpoint(
            folder, {"own": Box(rank()), "noise": torch.rand(2)}, metadata={"rank": rank()}
        )
    return [str(warning.message) for warning in caught]


def test_rank_zero_speaks_for_what_is_not_marked(tmp_path):
    messages = run(2, unmarked, tmp_path)[0]
    assert [message.split(" differs between ranks")[0] for message in messages] == ["state['noise']", "state['own']"]
    loaded = Box()
    assert Booster("cpu").load_checkpoint(tmp_path, {"own": loaded}) == {"rank": 0} and loaded.value == 0


def test_the_layout_the_manifest_and_loading_parts(tmp_path):
    trained = start("single").train(2)
    trained.booster.save_checkpoint(tmp_path, trained.state)
    names = {"modeling", "optimizer", "lr_scheduler", "running_states.json", "checkpoint.json", "_rng"}
    assert {path.name for path in tmp_path.iterdir()} == names
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())["booster"]
    assert (manifest["format"], manifest["plugin"], manifest["world_size"]) == (1, "single", 1)
    assert manifest["parts"]["modeling"]["class"] == "tests.training.Net" and manifest["time"].startswith("20")
    assert manifest["versions"]["booster"] == library.__version__ and "torch" in manifest["versions"]
    assert_same(start("single", seed=1).load(tmp_path).values(), trained.values())

    subset, before = start("single", seed=1), torch.get_rng_state()
    subset.booster.load_checkpoint(tmp_path, {"model": subset.model}, restore_rng=False)
    assert_same(values_of(subset.model), values_of(trained.model))
    assert not subset.optimizer.state and torch.equal(torch.get_rng_state(), before)
    assert subset.booster.load_model(subset.model, tmp_path) == ([], [])


def test_mismatches_change_nothing(tmp_path):
    trained = start("single").train(2)
    trained.booster.save_checkpoint(tmp_path, {**trained.state, "head": nn.Linear(2, 2)})
    other = start("single", seed=1)
    before = other.values()
    with pytest.raises(CheckpointMismatchError, match=r"(?s)state\['ema'\] is not in.*It holds: head, lr_scheduler"):
        other.booster.load_checkpoint(tmp_path, {**other.state, "ema": Net()})
    with pytest.raises(CheckpointMismatchError, match="wrong shape"):
        other.booster.load_checkpoint(tmp_path, {**other.state, "head": nn.Linear(2, 3)})
    with pytest.raises(CheckpointMismatchError, match=r"state\['optimizer'\] matches nothing"):
        other.booster.load_checkpoint(tmp_path / "modeling", other.state)
    with pytest.raises(CheckpointMissingError, match="does not exist"):
        other.booster.load_checkpoint(tmp_path / "elsewhere", other.state)
    assert_same(other.values(), before)


@dataclasses.dataclass
class Config:
    betas: tuple = (0.9, 0.95)
    out: Path = Path("runs/a")
    mode: enum.Enum = enum.Enum("Mode", {"FAST": "fast"}).FAST


def test_metadata(tmp_path):
    metadata = {
        "step": np.int64(5),
        "loss": torch.tensor(0.5, requires_grad=True),
        "best": math.inf,
        "by_class": {np.int32(3): np.float32(0.25)},
        "config": Config(),
        "args": argparse.Namespace(name="é", dtype=torch.bfloat16, curve=np.arange(2)),
    }
    booster = Booster("cpu")
    booster.save_checkpoint(tmp_path, {}, metadata=metadata)
    assert booster.load_checkpoint(tmp_path, {}) == {
        "step": 5,
        "loss": 0.5,
        "best": math.inf,
        "by_class": {3: 0.25},
        "config": {"betas": (0.9, 0.95), "out": "runs/a", "mode": "fast"},
        "args": {"name": "é", "dtype": "torch.bfloat16", "curve": [0, 1]},
    }
    text = (tmp_path / "running_states.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail)["step"] == 5


def refusals(folder, use_async):
    booster = Booster("cpu", plugin="ddp")
    for state, metadata, words in [
        ({}, {"config": {"hook": [print if rank() else 1]}}, r"metadata\['config'\]\['hook'\]\[0\] is a builtin"),
        ({"box": Box(object())}, None, r"state\['box'\].state_dict\(\)\['value'\] is a object"),
        ({"box": Box({torch.ones(1): 1})}, None, "tensors as keys"),
        ({"step": 5}, None, "pass plain values as metadata"),
        ({"data": DataLoader([1])}, None, "plain DataLoader"),
        ({"model": Net(), "modeling": Net()}, None, "would share the path"),
        ({"checkpoint.json": Box()}, None, "would share the path"),
        (Net(), None, "must be a dict"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            booster.save_checkpoint(folder, state, metadata=metadata, use_async=use_async)
    assert not folder.exists()


@pytest.mark.parametrize("use_async", [False, True])
def test_what_cannot_be_stored_is_named_before_anything_is_written(tmp_path, use_async):
    run(2, refusals, tmp_path / "c", use_async)


def damage_each_file(folder):
    trained = start("zero3").train(1)
    state = {**trained.state, "teacher": build("gpt2"), "box": Box(torch.ones(3)), "own": PerRank(Box(1))}
    trained.booster.save_checkpoint(folder, state)
    for name, data in sorted(faults.files_in(folder).items()):
        for kind in ("flipped data", "truncated", "missing"):
            on_first_rank(DAMAGE[kind], folder / name)
            wanted = (
                CheckpointMissingError if (name, kind) == ("checkpoint.json", "missing") else CheckpointDamagedError
            )
            with pytest.raises(wanted, match=name):
                trained.booster.load_checkpoint(folder, state)
            on_first_rank((folder / name).write_bytes, data)
    trained.booster.load_checkpoint(folder, state)


def test_damage_to_any_file_is_named_on_every_rank(tmp_path):
    run(2, damage_each_file, tmp_path)


def test_overwriting_removes_old_parts_and_nothing_else(tmp_path):
    trained = start("single").train(1)
    trained.booster.save_checkpoint(tmp_path, {**trained.state, "more": {"ema": Net()}})
    (tmp_path / "modeling/tokenizer.json").write_text("mine")
    trained.booster.save_checkpoint(tmp_path, {"model": trained.model})
    assert {path.name for path in tmp_path.iterdir()} == {"modeling", "running_states.json", "checkpoint.json", "_rng"}
    assert len(list((tmp_path / "modeling").iterdir())) == 3 and (tmp_path / "modeling/tokenizer.json").exists()

    (tmp_path / "checkpoint.json").write_text('{"tool": "another"}')
    with pytest.raises(CheckpointError, match="not Booster's"):
        trained.booster.save_checkpoint(tmp_path, {})


@pytest.mark.parametrize("use_async", [False, True])
def test_callbacks(tmp_path, use_async):
    booster, log, folder = Booster("cpu"), [], tmp_path / "c"

    def note(event):
        return lambda path, metadata: log.append((event, (path / "checkpoint.json").exists(), copy.copy(metadata)))

    booster.add_checkpoint_callbacks(before_save=lambda path, metadata: metadata.update(added=1))
    remove = booster.add_checkpoint_callbacks(
        before_save=note("save"), after_commit=note("commit"), after_load=note("load")
    )
    booster.save_checkpoint(folder, {}, use_async=use_async)
    booster.load_checkpoint(folder, {})
    assert log == [("save", False, {"added": 1}), ("commit", True, {"added": 1}), ("load", True, {"added": 1})]
    remove()
    booster.add_checkpoint_callbacks(after_commit=lambda *_: 1 / 0)
    with pytest.raises(CheckpointError, match=r"ZeroDivisionError.*The checkpoint is saved"):
        booster.save_checkpoint(folder, {}, metadata={"new": 2}, use_async=use_async)
        booster.wait()
    assert booster.load_checkpoint(folder, {})["new"] == 2 and len(log) == 3


def slow_upload(folder):
    booster = Booster("cpu", plugin="ddp", checkpoint_timeout=1.5)
    booster.add_checkpoint_callbacks(after_commit=lambda *_: time.sleep(2.5 * (rank() == 0)))
    booster.save_checkpoint(folder, {}, metadata={"step": 1})
    return booster.load_checkpoint(folder, {})


def test_a_callback_may_outlast_the_timeout(tmp_path):
    assert run(2, slow_upload, tmp_path) == [{"step": 1}] * 2


def test_sources_leave_out_secrets_data_and_checkpoints(tmp_path):
    kept = {
        "train.py": "token = os.environ['HF_TOKEN']\npassword = args.password\neos_token = '<|endoftext|>'",
        "pkg/tokenizer.py": "",
        "conf/run.yaml": "api_key: ${oc.env:KEY}\nlr: 3e-4",
    }
    others = {
        ".env": "X=1",
        "secrets.yaml": "a: b",
        "hub.py": f"login('hf_{'a' * 34}')",
        "conf/wandb.yaml": "wandb_api_key: 0123456789abcdef",
        "db.toml": "url = 'postgres://me:hunter2@db/x'",
        "job.sh": "export AWS_SECRET_ACCESS_KEY='not/a/real/key'",
        "data/train.jsonl": "{}",
        "data/big.py": "#" * 2**21,
        "env/pyvenv.cfg": "",
        "env/lib/x.py": "",
        "runs/old/checkpoint.json": "{}",
        "runs/old/modeling/modeling_mine.py": "",
    }
    for name, text in {**kept, **others}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "link.py").symlink_to(tmp_path / ".env")
    with pytest.warns(UserWarning, match=r"hub\.py \(may hold a secret\)"):
        Booster("cpu").save_checkpoint(tmp_path / "runs/new", {}, source=tmp_path)
    with zipfile.ZipFile(tmp_path / "runs/new/source.zip") as archive:
        assert {name: archive.read(name).decode() for name in archive.namelist()} == kept
