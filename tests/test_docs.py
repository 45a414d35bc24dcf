"""The docs' examples run as written, their links lead somewhere, and the reference matches the code."""

import argparse
import copy
import inspect
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import booster as package
from booster import Booster, CheckpointManager, read_tensors
from tests.ranks import run
from tests.training import rank

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def quick_start(folder):
    (code,) = examples("README.md")
    os.chdir(folder)
    exec(code, names := {})
    return names["step"], names["run"].steps()


def test_the_quick_start_runs_and_resumes_on_another_world_size(tmp_path):
    assert run(2, quick_start, tmp_path) == [(125, [100])] * 2
    assert run(1, quick_start, tmp_path) == [(150, [100])]


def script(plugin=None):
    """The names that an example takes for granted. With a plugin, they are boosted and have trained a step."""
    import peft  # noqa: F401
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    model, ema = (AutoModelForCausalLM.from_config(config) for _ in range(2))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = torch.utils.data.DataLoader([{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 4))], 8)
    booster = Booster(plugin=plugin or "ddp")
    if plugin:
        model, optimizer, _, loader, _ = booster.boost(model, optimizer, dataloader=loader)
        booster.backward(model(**next(iter(loader))).loss, optimizer)
        optimizer.step()
    state, step, args = {"model": model, "optimizer": optimizer}, 100, argparse.Namespace(lr=0.1)
    return locals() | {"torch": torch, "Booster": Booster, "CheckpointManager": CheckpointManager}


def done(code, names, **more):
    exec(code, names := names | more)
    return names


def checkpoints(whole, going_back, parts, changing, reports):
    old = script()
    Booster("cpu", plugin="ddp").save_checkpoint("runs/base", {key: old[key] for key in ("model", "optimizer")})
    old["model"].resize_token_embeddings(40, mean_resizing=False)
    grown = done(changing, old, optimizer=torch.optim.AdamW(old["model"].parameters(), 0.5))
    assert grown["optimizer"].param_groups[0]["lr"] == 0.5
    names = script("zero3")
    names |= {"state": {"dataloader": names["loader"]}}
    assert done(going_back, names)["step"] == 100
    assert done(whole, script("zero3"))["step"] == 100
    done(parts, script("zero3"))["AutoModelForCausalLM"].from_pretrained("out/modeling")
    assert done(reports, script("zero3"))["report"].path.endswith("runs/b/latest")


def cli(code):
    names = script("zero3")
    names["booster"].save_checkpoint("runs/a/step-000000100", names["state"])
    names = done(code, {})
    assert len(names["weights"]) == 10 and "lm_head.weight/exp_avg" in names["moments"]


def deepspeed(code):
    if rank() == 0:
        Path("ds_config.json").write_text('{"zero_optimization": {"stage": 1}}')
    dist.barrier()
    assert done(code, script())["booster"].plugin.stage == 1


def gemini(code):
    assert done(code.replace("/scratch", "scratch"), script())["booster"].plugin.placement_policy == "auto"


def hybrid(loop):
    assert 3 < done(loop, script())["loss"] < 4


def models(policy):
    names = done(policy, {})
    booster, model = names["booster"], names["model"]
    booster.save_model(model, "model")
    plain, tokens = names["Model"](), torch.arange(12).view(4, 3)
    Booster("cpu").load_model(plain, "model")
    result = booster.execute_pipeline(iter([tokens]), model, lambda outputs, _: outputs.square().mean())
    torch.testing.assert_close(result["loss"], plain(tokens).square().mean())


def integrations(trainer, accelerate, with_lightning, fabric, dcp, own):
    import lightning
    from transformers import TrainingArguments

    from tests.integrations.test_lightning import DATA, Module

    args = TrainingArguments("runs/trainer", use_cpu=True, report_to=[], num_train_epochs=1)
    done(trainer, names := script(), args=args, dataset=names["loader"].dataset, resume=None)
    assert Path("runs/trainer/checkpoint-1/checkpoint.json").exists()
    assert done(accelerate, script())["accelerator"].checkpoint_io.wait().operation == "load"
    names = done(with_lightning, {}, lightning=lightning, Module=Module, loader=torch.utils.data.DataLoader(DATA))
    assert names["module"].note == "saved"
    assert done(fabric, script(), lightning=lightning)["state"]["step"] == 100
    assert done(dcp, script())["state"]["step"] == 100
    assert done(own, script())["run"].steps() == [1]


def migrating(code):
    old = script()
    if rank() == 0:
        os.mkdir("old")
        torch.save(
            {key: old[key].state_dict() for key in ("model", "optimizer", "scheduler")} | {"epoch": 3}, "old/run"
        )
    dist.barrier()
    assert done(code, script("zero3"))["metadata"] == {"epoch": 3}


def planning(code):
    assert done(code.replace("devices=8", "devices=2, plugins=['zero1']"), script())["booster"].plugin.stage == 1


def plugins(code):
    plugin = done(code, script())["booster"].plugin
    assert plugin.gradient_as_bucket_view and plugin.max_norm == 1


def data(metrics):
    names = done(metrics, script("zero3"))
    assert 3 < names["loss"] < 4 and len(names["predictions"]) == 2 * len(names["batch"]["labels"])


def training(muon, weighted, ema, lora, export, large):
    names = done(muon, script(), booster=Booster(plugin="zero3"))
    assert 6 <= len(names["muon"].state) <= 8 and len(names["adamw"].state) == 7  # Each owns some of 14 matrices.
    before = script("ddp")["model"].lm_head.weight
    assert not done(weighted, script("ddp"))["model"].lm_head.weight.equal(before)
    names = done(ema, script(), copy=copy)
    first, averaged, last = script()["model"].lm_head.weight, names["ema"].lm_head.weight, names["model"].lm_head.weight
    torch.testing.assert_close(averaged - first, 0.001 * (last - first), atol=1e-8, rtol=0.1)
    done(lora, script())
    assert all("lora_" in name for name in read_tensors("adapter/adapter_model.safetensors"))
    names = done(export, script("zero3"), tokenizer=None)
    assert names["AutoModelForCausalLM"].from_pretrained("export").dtype == torch.bfloat16
    names = script()
    names["booster"].save_model(names["model"], "folder", shard=True)
    loaded = done(large, names, folder="folder")["model"]
    assert loaded.lm_head.weight.full_tensor().equal(names["model"].lm_head.weight)


def run_page(name, folder):
    os.chdir(folder)
    globals()[name](*examples(f"docs/{name}.md"))


@pytest.mark.parametrize("name", [page.stem for page in PAGES[1:] if examples(page) and page.stem != "storage"])
def test_examples(tmp_path, name):
    run(4 if name in ("hybrid", "models") else 2, run_page, name, tmp_path)


def storage_page(folder, url, options):
    os.chdir(folder)
    for code in examples("docs/storage.md"):
        done(code.replace("s3://bucket", url), script("zero3"), options=options)


def test_storage_examples(tmp_path, bucket):
    run(2, storage_page, tmp_path, bucket.url, bucket.options)
    assert {"run/latest/checkpoint.json", "run/step-000000000/checkpoint.json"} <= bucket.files().keys()


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    return name + str(
        inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])
    )


def test_the_reference_has_every_public_name_with_its_present_arguments():
    text = (ROOT / "docs/api.md").read_text()
    modules = (package, package.plugins, package.checkpoint_io)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    assert not [name for name in public if not re.search(rf"\b{name}\b", text)]
    known = {signature(name, each) for name, each in public.items() if not name.endswith("Error")}
    methods = {
        owner: {
            signature(name, each) for name, each in vars(kind).items() if inspect.isfunction(each) and name[0] != "_"
        }
        for owner, kind in public.items()
        if inspect.isclass(kind)
    }
    stated = set(re.findall(r"`(\w+\([^`]*\))`", text)) - {"CheckpointManager(booster, root, state, ...)", "help()"}
    assert not stated - known.union(*methods.values())
    assert not (methods["Booster"] | methods["CheckpointManager"] | methods["DistCoordinator"]) - stated
