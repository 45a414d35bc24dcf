"""Loads that change names, shapes or the learning rate on the way in."""

import math

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from booster import Booster, CheckpointError, CheckpointManager, CheckpointMismatchError
from tests.ranks import run
from tests.training import DEEPSPEED, GEMINI, assert_same, start, values_of

pytestmark = pytest.mark.filterwarnings("ignore:These have other shapes")


def build(rows=11, columns=6, first="embed", seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential()
    model.add_module(first, nn.Embedding(rows, columns))
    model.add_module("mix", nn.Linear(columns, 4))
    model.add_module("head", nn.Linear(4, 4))
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def trained(**options):
    model, optimizer = build(**options)
    model(torch.arange(8)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def grow(plugin, path, mode, with_code):
    booster, (model, optimizer) = Booster("cpu", plugin=plugin), build(16, 5, "tokens", seed=1)
    if with_code:
        model.register_load_state_dict_post_hook(lambda *_: None)
    model, optimizer, *_ = booster.boost(model, optimizer)

    def step():
        booster.execute_pipeline(iter([torch.arange(16)]), model, lambda y, _: y.square().mean(), optimizer)
        optimizer.step(), optimizer.zero_grad()

    step()  # Stale moments must not survive in the new rows.
    state = {"model": model, "optimizer": optimizer}
    booster.save_checkpoint(path.parent / "before", state)
    booster.load_checkpoint(path, state, key_mapping={r"^embed\.": "tokens."}, on_shape_mismatch=mode)
    booster.save_checkpoint(path.parent / "after", state)
    step()


def grown_values(path):
    model, optimizer = build(16, 5, "tokens")
    Booster("cpu").load_checkpoint(path, {"model": model, "optimizer": optimizer})
    return values_of(model, optimizer)


def overlay(old, new):
    common = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape, strict=True))
    new[common] = old[common]
    return new


@pytest.mark.slow_except("^(zero3|deepspeed:stage=3)-booster")
@pytest.mark.parametrize("source", ["booster", "torch"])
@pytest.mark.parametrize("plugin", ["ddp", "zero1", "zero3", GEMINI, *DEEPSPEED[1:], "hybrid:pp_size=2"])
def test_a_renamed_and_resized_embedding_keeps_its_rows_and_their_moments(tmp_path, plugin, source):
    state = trained()
    if source == "torch":
        torch.save({name: each.state_dict() for name, each in state.items()}, tmp_path / "old")
    else:
        Booster("cpu").save_checkpoint(tmp_path / "old", state)
    run(2, grow, plugin, tmp_path / "old", "partial", source == "torch")
    old, expected = values_of(**state), grown_values(tmp_path / "before")
    for name, weight in expected["weights"].items():
        overlay(old["weights"][former := name.replace("tokens", "embed")], weight)
        moments = old["state"][former].items()
        expected["state"][name] = {
            key: overlay(each, torch.zeros_like(weight)) if each.ndim else each for key, each in moments
        }
    assert_same(grown_values(tmp_path / "after"), expected)


def test_skipping_leaves_a_tensor_and_resets_its_moments(tmp_path):
    Booster("cpu").save_checkpoint(tmp_path / "old", state := trained())
    run(2, grow, "zero3", tmp_path / "old", "skip", False)
    before, after = grown_values(tmp_path / "before"), grown_values(tmp_path / "after")
    assert_same(after["weights"]["tokens.weight"], before["weights"]["tokens.weight"])
    assert_same(after["state"]["head.weight"], values_of(**state)["state"]["head.weight"])
    assert list(after["state"]) == ["mix.bias", "head.weight", "head.bias"]


def test_shapes_are_refused_by_default_and_named_otherwise(tmp_path):
    booster, model = Booster("cpu"), build(12)[0]
    booster.save_model(build()[0], path := tmp_path / "model.safetensors")
    with pytest.raises(CheckpointMismatchError, match="on_shape_mismatch"):
        booster.load_model(model, path)
    with pytest.warns(UserWarning, match=r"keep their present values: embed\.weight"):
        assert booster.load_model(model, path, on_shape_mismatch="skip").missing_keys == ["embed.weight"]
    model.embed.weight.data.fill_(math.nan)
    with pytest.raises(CheckpointMismatchError, match="has no values yet"):
        booster.load_model(model, path, on_shape_mismatch="partial")


def test_a_new_head_starts_anew_in_the_optimizer_too(tmp_path):
    Booster("cpu").save_checkpoint(tmp_path, saved := trained())
    state = dict(zip(("model", "optimizer"), build(seed=1), strict=True))
    with pytest.warns(UserWarning, match=r"only one side has: head\.bias, head\.weight"):
        Booster("cpu").load_checkpoint(tmp_path, state, key_mapping={"^head": None}, strict=False)
    expected = {name: each for name, each in values_of(**saved)["state"].items() if not name.startswith("head")}
    assert_same(values_of(**state)["state"], expected)


def test_key_mappings(tmp_path):
    booster, saved, model = Booster("cpu"), build()[0], build(first="tokens", seed=1)[0]
    booster.save_model(saved, path := tmp_path / "model.safetensors")
    skipped = booster.load_model(model, path, strict=False, key_mapping={"embed": "tokens", "^head": None})
    assert skipped == (["head.weight", "head.bias"], []) and model.tokens.weight.equal(saved.embed.weight)
    booster.load_model(model, path, key_mapping=lambda name: name.replace("embed", "tokens"))
    assert model.head.weight.equal(saved.head.weight)
    with pytest.warns(UserWarning, match="'typo' matches no key"):
        booster.load_model(saved, path, key_mapping={"typo": "x"})
    for options, words in [
        ({"key_mapping": {"mix": "head"}}, "gives both"),
        ({"key_mapping": {"(": "x"}}, "regular expressions"),
        ({"key_mapping": "embed"}, "must be a dict"),
        ({"on_shape_mismatch": "ignore"}, "'skip' or 'partial'"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            booster.load_model(model, path, **options)


SCHEDULES = {
    "none": lambda optimizer, lr: None,
    "warmup": lambda optimizer, lr: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    "one_cycle": lambda optimizer, lr: lr_scheduler.OneCycleLR(optimizer, lr, total_steps=20),
    "sequential": lambda optimizer, lr: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [5]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_scripts_learning_rate_goes_on_from_the_saved_position(tmp_path, schedule):
    def begin(lr):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.AdamW(model.parameters(), lr)
        return {"model": model, "optimizer": optimizer, "scheduler": SCHEDULES[schedule](optimizer, lr)}

    def rates(state, steps):
        for _ in range(steps):
            yield state["optimizer"].param_groups[0]["lr"]
            state["optimizer"].step()
            if state["scheduler"]:
                state["scheduler"].step()

    with CheckpointManager(Booster("cpu"), tmp_path, old := begin(0.1)) as manager:
        list(rates(old, 3))
        manager.save(3)
    with CheckpointManager(Booster("cpu"), tmp_path, new := begin(0.02)) as manager:
        manager.resume(keep_lr=True)
    assert list(rates(new, 8)) == pytest.approx(list(rates(begin(0.02), 11))[3:])
    anew = begin(0.02)
    Booster("cpu").load_checkpoint(manager.path(3), anew | {"scheduler": None}, keep_lr=True)
    assert list(rates(anew, 8)) == list(rates(begin(0.02), 8))


def new_rate(plugin, folder):
    (saved := start(plugin).train(3)).booster.save_checkpoint(folder, saved.state)
    again = start(plugin, lambda groups: torch.optim.AdamW(groups, lr=0.5))
    again.booster.load_checkpoint(folder, again.state, keep_lr=True)
    return [again.train(steps).optimizer.param_groups[0]["lr"] for steps in (0, 1)]


@pytest.mark.slow_except("zero1")
@pytest.mark.parametrize("plugin", ["zero1", "zero3", DEEPSPEED[2], GEMINI])
def test_the_scripts_learning_rate_under_plugins(tmp_path, plugin):
    assert run(2, new_rate, plugin, tmp_path) == [pytest.approx([0.25, 0.125])] * 2
