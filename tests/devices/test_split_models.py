"""Tensor, sequence, pipeline and expert parallelism on devices, and exports for transformers."""

from functools import partial

import pytest
import torch

from booster import Booster, read_tensors
from tests import accelerator
from tests.devices.jobs import needs_counters, needs_two, on_devices
from tests.splitting import MODELS, Job, job, loss_of, stored_values, transformers
from tests.training import assert_same, values_of

pytestmark = pytest.mark.gpu
SPLITS = {
    "unsplit": (1, [("hybrid:zero_stage=3,num_microbatches=2", "llama"), ("moe", "mixtral"), ("zero3", "gpt2")]),
    "common": (2, [("hybrid:tp_size=2", "llama"), ("hybrid:pp_size=2", "gpt2"), ("moe:ep_size=2", "mixtral")]),
    "others": (
        2,
        [
            ("hybrid:tp_size=2,enable_sequence_parallelism", "gpt2"),
            ("hybrid:pp_size=2,pp_style=interleaved,activation_checkpointing", "llama"),
            ("moe:ep_size=2,zero_stage=1", "qwen2_moe"),
            ("hybrid:cp_size=2,zero_stage=3,activation_checkpointing", "llama"),
            ("hybrid:tp_size=2,loss_parallel", "llama"),
        ],
    ),
    "combined": (
        4,
        [
            ("hybrid:tp_size=2,pp_size=2", "llama"),
            ("hybrid:pp_size=2,zero_stage=3", "llama"),
            ("zero3:shard_size=2", "llama"),
        ],
    ),
}


def train_and_export(plugin, name, folder):
    trained = job(plugin, name, "adamw", device=None)
    trained.train(2)
    trained.save(folder / "run", use_async=True)
    resumed = job(plugin, name, "adamw", device=None, meta=True)
    trained.booster.wait()
    resumed.load(folder / "run").train(1)
    resumed.save(folder / "run")
    resumed.booster.save_pretrained(resumed.model, folder / "export")


@pytest.mark.slow_except("common")
@pytest.mark.parametrize("split", SPLITS)
def test_split_models_train_resume_and_export(tmp_path, split):
    needed, choices = SPLITS[split]
    if accelerator.device_count() < needed:
        pytest.skip(f"needs {needed} devices")
    cases = [partial(train_and_export, *choice, tmp_path / str(number)) for number, choice in enumerate(choices)]
    on_devices(*cases, world_size=needed)
    for number, (plugin, name) in enumerate(choices):
        reference, folder = job(None, name, "adamw"), tmp_path / str(number)
        reference.train(3)
        saved = stored_values(folder / "run", name, "adamw")
        assert_same(saved, values_of(reference.model, reference.optimizer), 1e-4, plugin)
        exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
        assert_same(values_of(exported)["weights"], saved["weights"])


def steady_step(plugin, name):
    training = job(plugin, name, "adamw", device=None)
    batch = {key: value.to(training.booster.device) for key, value in training.batch().items()}
    for _ in range(4):
        with accelerator.counting() as counts:
            training.booster.execute_pipeline(iter([batch]), training.model, loss_of, training.optimizer)
            training.optimizer.step()
            training.optimizer.zero_grad()
    return counts


@needs_counters
@needs_two
def test_boosters_synchronisations_in_a_step_of_execute_pipeline():
    """It counts each microbatch's labels, weighs the replicas, and learns how many tokens each layer's experts get."""
    budgets = {
        ("hybrid:tp_size=2,enable_sequence_parallelism", "llama"): 0,
        ("hybrid:pp_size=2", "llama"): 2,
        ("ddp", "llama"): 2,
        ("moe:ep_size=2", "mixtral"): 4,
    }
    for choice, counts in zip(budgets, on_devices(*(partial(steady_step, *each) for each in budgets)), strict=True):
        ours = [report for report in counts.of("sync") if report.line.startswith("booster.")]
        assert len(ours) <= budgets[choice] and not counts.streams, f"{choice}:\n{counts}"


def with_owners(plugin, folder):
    torch.manual_seed(0)
    model, booster = MODELS["llama"](), Booster(plugin=plugin)
    trained = Job("llama", booster, *booster.boost(model, torch.optim.Adafactor(model.parameters()))[:2])
    trained.train(1)
    trained.save(folder, use_async=True)
    trained.load(folder).train(1)
    trained.save(folder)


@needs_two
@pytest.mark.slow
def test_owners_update_whole_matrices_on_the_device_or_the_host(tmp_path):
    plugins = ["zero3", "zero3:cpu_offload", "hybrid:tp_size=2"]
    on_devices(*(partial(with_owners, each, tmp_path / str(n)) for n, each in enumerate(plugins)), world_size=2)
    torch.manual_seed(0)
    model = MODELS["llama"]()
    Job("llama", None, model, torch.optim.Adafactor(model.parameters())).train(2)
    for number in range(len(plugins)):
        stored = read_tensors(tmp_path / str(number), part="model")
        assert_same({key: stored[key] for key, _ in model.named_parameters()}, dict(model.named_parameters()), 1e-4)
