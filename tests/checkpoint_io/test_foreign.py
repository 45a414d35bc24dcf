"""Other libraries' checkpoints, written by the real libraries where they run here. ColossalAI has its own suite."""

import argparse
import os
import pickle
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from booster import Booster, CheckpointDamagedError, CheckpointError, CheckpointMismatchError, read_tensors
from tests.plugins.test_moe import Tutel
from tests.ranks import run
from tests.training import BATCH, GEMINI, VOCABULARY, Net, assert_same, make_optimizer, rank, start, values_of


def my_batch(step):
    tokens = torch.randint(VOCABULARY, (2, BATCH), generator=torch.Generator().manual_seed(step))
    return tokens[:, rank() :: dist.get_world_size()]


def plain_objects():
    torch.manual_seed(0)
    optimizer = make_optimizer("adamw", model := Net())
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def resume(plugin, path, by_parts=False):
    loaded = start(plugin, seed=7)
    if by_parts:
        loaded.booster.load_model(loaded.model, path)
        loaded.booster.load_optimizer(loaded.optimizer, path)
        loaded.booster.load_lr_scheduler(loaded.scheduler, path)
    metadata = {} if by_parts else loaded.booster.load_checkpoint(path, loaded.state)
    loaded.step = loaded.scheduler.last_epoch
    return values_of(loaded.train(2).model, loaded.optimizer), metadata


def assert_resumes(path, *layouts, metadata=None):
    """From three steps, to five."""
    reference = start(None).train(5)
    for number, (plugin, ranks) in enumerate(layouts):
        values, found = run(ranks, resume, plugin, path, by_parts=bool(number))[0]
        assert_same(values, values_of(reference.model, reference.optimizer), 1e-5)
        assert number or found.items() >= (metadata or {}).items()


def by_deepspeed(folder, zero, bf16=False):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model, optimizer, scheduler = plain_objects()
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "bf16": {"enabled": bf16}}
    config["zero_optimization"] = {"reduce_bucket_size": 1000, **zero}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
    for step in range(3):
        inputs, targets = my_batch(step)
        engine.backward(F.cross_entropy(engine(inputs), targets))
        engine.step()
    engine.save_checkpoint(folder, client_state={"epoch": 4})
    return values_of(model)["weights"]


@pytest.mark.slow_except("alignment|sub_group")
@pytest.mark.parametrize(
    ("zero", "ranks"),
    [
        ({"stage": 0}, 2),
        ({"stage": 1}, 2),
        ({"stage": 2, "parameter_alignment": True}, 3),
        ({"stage": 2, "round_robin_gradients": True}, 2),
        ({"stage": 3}, 2),
        ({"stage": 3, "sub_group_size": 20, "stage3_param_persistence_threshold": 0}, 3),
    ],
    ids=str,
)
def test_deepspeed(tmp_path, zero, ranks):
    run(ranks, by_deepspeed, tmp_path, zero)
    assert_resumes(tmp_path, ("zero3", 5 - ranks), ("deepspeed:stage=2", 2), metadata={"epoch": 4, "global_steps": 3})


def test_deepspeed_in_bf16_gives_its_masters_and_names_a_lost_file(tmp_path):
    weights = run(2, by_deepspeed, tmp_path, {"stage": 2}, bf16=True)[0]
    assert_same(read_tensors(tmp_path / "global_step3"), weights)
    next(tmp_path.glob("*/*rank_1*optim*")).unlink()
    with pytest.raises(CheckpointDamagedError, match="zero_pp_rank_1"):
        read_tensors(tmp_path)


def by_dcp(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    trained = start("zero3").train(3)
    model, optimizer = get_state_dict(trained.model.unwrap(), trained.optimizer.unwrap())
    dcp.save({"app": {"model": model, "optim": optimizer}, "sched": trained.scheduler, "step": 3}, checkpoint_id=folder)


def test_dcp(tmp_path):
    run(3, by_dcp, tmp_path)
    assert_resumes(tmp_path, ("zero1", 2), (GEMINI, 2), metadata={"step": 3})
    os.truncate(tmp_path / "__1_0.distcp", 100)
    with pytest.raises(CheckpointDamagedError, match="__1_0"):
        read_tensors(tmp_path)


class Counter:
    def __init__(self, count=0):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def by_accelerate(folder, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=False)
    model, optimizer, scheduler = accelerator.prepare(*plain_objects())
    accelerator.register_for_checkpointing(Counter(9))
    for step in range(3):
        inputs, targets = my_batch(step)
        accelerator.backward(F.cross_entropy(model(inputs), targets))
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    accelerator.save_state(str(folder), **options)


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("safe", [True, False])
def test_accelerate(tmp_path, safe):
    run(2, by_accelerate, tmp_path, safe_serialization=safe)
    assert_resumes(tmp_path, ("zero3", 3), ("zero1", 2))
    Booster("cpu").load_checkpoint(tmp_path, {"custom_checkpoint_0": (counter := Counter())})
    assert counter.count == 9


EXTRAS = {
    "args": argparse.Namespace(rate=np.float32(0.5), out=Path("runs"), sizes=np.arange(2)),
    "history": defaultdict(list),
    "epoch": 2,
}
ONE_FILE = {
    "plain": lambda m, o, s: {"net": m, "opt": o, "sched": s},
    "ddp and compile": lambda m, o, s: {
        "model": OrderedDict((f"module._orig_mod.{key}", value) for key, value in m.items()),
        "optimizer": o,
        "lr_scheduler": s,
    },
    "lightning": lambda m, o, s: {
        "state_dict": m,
        "optimizer_states": [o],
        "lr_schedulers": [s],
        "pytorch-lightning_version": "2.5.0",
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(1.0)}},
    },
    "catalyst": lambda m, o, s: {
        "model_state_dict": m,
        "criterion_state_dict": OrderedDict(),
        "optimizer_state_dict": o,
        "scheduler_state_dict": s,
    },
    "determined": lambda m, o, s: {
        "models_state_dict": [m],
        "optimizers_state_dict": [o],
        "lr_schedulers_state_dict": [s],
        "rng_state": {"cpu_rng_state": torch.get_rng_state(), "np_rng_state": np.random.get_state()},
    },
}


@pytest.mark.slow_except("plain|lightning")
@pytest.mark.parametrize("form", ONE_FILE)
def test_one_file(tmp_path, form):
    states = (each.state_dict() for each in start(None).train(3).state.values())
    path = tmp_path / ("state_dict.pth" if form == "determined" else "last.ckpt")
    torch.save(ONE_FILE[form](*states) | EXTRAS, path, _use_new_zipfile_serialization=form != "plain")
    (tmp_path / "metadata.json").write_text("{}")
    metadata = {"epoch": 2, "args": {"rate": 0.5, "out": "runs", "sizes": [0, 1]}}
    assert_resumes(tmp_path if form == "determined" else path, ("zero3", 2), ("single", 1), metadata=metadata)


def test_several_models_are_matched_by_name_or_not_at_all(tmp_path):
    saved, booster = {name: nn.Linear(2, 2) for name in ("gen", "disc")}, Booster("cpu")
    torch.save({f"model_{name}_state_dict": model.state_dict() for name, model in saved.items()}, tmp_path / "c")
    state = {"models": {name: nn.Linear(2, 2) for name in saved}}
    booster.load_checkpoint(tmp_path / "c", state)
    booster.load_model(alone := nn.Linear(2, 2), tmp_path / "c", prefix="disc")
    assert_same(
        [values_of(m) for m in (*state["models"].values(), alone)], [values_of(saved[n]) for n in (*saved, "disc")]
    )
    with pytest.raises(CheckpointMismatchError, match=r"(?s)matches nothing.*model_gen_state_dict \(model\)"):
        booster.load_checkpoint(tmp_path / "c", {"model": alone})
    with pytest.raises(CheckpointMismatchError, match="Choose one with prefix="):
        booster.load_model(alone, tmp_path / "c")


def test_positions_that_could_mean_either_group_are_refused(tmp_path):
    def build(order):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        return model, torch.optim.AdamW([{"params": model[n].parameters(), "weight_decay": n / 10} for n in order])

    torch.save(build([0, 1])[1].state_dict(), tmp_path / "o")
    booster = Booster("cpu")
    with pytest.raises(CheckpointMismatchError, match="ambiguous: groups 0 and 1"):
        booster.load_optimizer(booster.boost(*build([1, 0]))[1], tmp_path / "o")


def test_colossalais_background_format(tmp_path):
    """Writing it takes tensornvme, so this builds the files: flat keys, with pickled integer step counts."""
    trained = start(None).train(3)
    saved = trained.optimizer.state_dict()
    flat = {f"state.{n}.{key}": value for n, state in saved["state"].items() for key, value in state.items()}
    others = {key: int(value) for key, value in flat.items() if key.endswith("step")} | {
        "param_groups": saved["param_groups"]
    }
    flat |= {key: torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8) for key, value in others.items()}
    save_file(flat, tmp_path / "optimizer.safetensors", {"non_tensor_keys": repr(list(others)).replace("'", '"')})
    torch.save(trained.model.state_dict(), tmp_path / "pytorch_model.bin")
    torch.save(trained.scheduler.state_dict(), tmp_path / "lr_scheduler")
    assert_resumes(tmp_path, ("single", 1), ("zero3", 2))


def swin_rank(number):
    torch.manual_seed(0)
    model = Tutel(2)
    optimizer = torch.optim.AdamW(model.parameters())
    model.experts.data += number
    model.dense.weight.grad, model.experts.grad = torch.ones(3, 3), torch.full((2, 3, 3), number + 1.0)
    optimizer.step()
    return model, optimizer


def load_swin(path, experts, keys):
    model, booster = Tutel(experts), Booster("cpu", plugin="moe")
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
    booster.load_checkpoint(path, dict(list({"model": model, "optimizer": optimizer}.items())[:keys]))
    return model.experts.detach(), model.uses, optimizer.state[model.experts].get("exp_avg", torch.empty(0))


def test_swin_moe(tmp_path):
    saved = [swin_rank(number) for number in range(2)]
    for number, (model, optimizer) in enumerate(saved):
        state = model.state_dict()
        torch.save({"model": state, "optimizer": optimizer.state_dict(), "epoch": 1}, tmp_path / f"a.pth.rank{number}")
        torch.save({"model": {key: state.pop(key) for key in ("experts", "uses")}}, tmp_path / f"b.pth.rank{number}")
    torch.save({"model": state}, tmp_path / "b.pth.master")
    torch.save({"model": saved[0][0].state_dict()}, tmp_path / "c.pth.global")
    expected = [
        torch.cat(each)
        for each in zip(*((m.experts.detach(), m.uses, o.state[m.experts]["exp_avg"]) for m, o in saved), strict=True)
    ]
    for name, ranks, keys in (("a.pth", 4, 2), ("a.pth.rank1", 1, 2), ("b.pth.master", 2, 1)):
        loaded = [
            torch.cat(each) for each in zip(*run(ranks, load_swin, tmp_path / name, 4 // ranks, keys), strict=True)
        ]
        assert_same(loaded[: keys + 1], expected[: keys + 1])
    assert_same(read_tensors(tmp_path / "c.pth"), dict(saved[0][0].state_dict()))


class Noisy:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_other_objects_need_the_opt_in(tmp_path):
    booster, model = Booster("cpu"), nn.Linear(2, 2)
    torch.save({"model": model.state_dict(), "hook": Noisy(tmp_path / "ran"), **EXTRAS}, tmp_path / "c")
    with pytest.raises(CheckpointError, match=r"mkdir.*trust_pickle=True"):
        booster.load_checkpoint(tmp_path / "c", {"model": model})
    assert not (tmp_path / "ran").exists()
    assert booster.load_checkpoint(tmp_path / "c", {"model": model}, trust_pickle=True)["epoch"] == 2
    assert (tmp_path / "ran").exists()


def test_an_interrupted_checkpoint_of_ours_is_not_taken_for_a_folder_of_parts(tmp_path):
    trained = start("single").train(1)
    trained.booster.save_checkpoint(tmp_path, trained.state)
    (tmp_path / "checkpoint.json").unlink()
    with pytest.raises(CheckpointError, match=r"holds no whole-run checkpoint"):
        trained.booster.load_checkpoint(tmp_path, trained.state)


def test_dcp_of_plain_state_dicts_gets_its_integer_keys_back(tmp_path):
    import torch.distributed.checkpoint as dcp

    trained, loaded = start(None).train(2), start("single", seed=7)
    for each in (trained, loaded):
        each.scheduler = torch.optim.lr_scheduler.MultiStepLR(each.optimizer, [1 + (each is loaded), 2])
    dcp.save(
        {"app": {**{key: each.state_dict() for key, each in trained.state.items()}, "step": 2}}, checkpoint_id=tmp_path
    )
    assert loaded.booster.load_checkpoint(tmp_path, loaded.state) == {"step": 2}
    assert_same(loaded.values(), trained.values())


def test_look_alikes_are_not_taken_for_what_is_asked(tmp_path):
    trained, loaded = start(None).train(2), start("single", seed=7)
    booster, weights = loaded.booster, trained.model.state_dict()
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(trained.optimizer, 5).state_dict()
    others = {"last_epoch": 9, "best": {"accuracy": torch.tensor(0.5)}, "torch": torch.__version__, "epochs": range(2)}
    torch.save({"model_amp": weights, "ema": Net().state_dict(), "scheduler": cosine, **others}, tmp_path / "a")
    with pytest.raises(CheckpointMismatchError, match="model_amp, ema"):
        booster.load_model(loaded.model, tmp_path / "a")
    with pytest.raises(CheckpointMismatchError, match="another class than StepLR"):
        booster.load_lr_scheduler(loaded.scheduler, tmp_path / "a")
    torch.save({"state_dict": {f"model.{key}": value for key, value in weights.items()}, **others}, tmp_path / "b")
    with pytest.raises(CheckpointMismatchError, match="matches nothing"):
        booster.load_checkpoint(tmp_path / "b", {"ema": loaded.model})
    assert booster.load_checkpoint(tmp_path / "b", {"model": loaded.model})["best"] == {"accuracy": 0.5}
    assert_same(values_of(loaded.model), values_of(trained.model))
