"""Booster's Accelerator in place of Accelerate's own, which is the reference."""

import accelerate
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader

from booster import CheckpointDamagedError, read_tensors
from booster.integrations.accelerate import Accelerator
from tests.checkpoint_io.test_unboosted import Layers, loss_of, values_under
from tests.integrations.killing import die_while_writing
from tests.ranks import run
from tests.training import assert_same, flip, values_of

DATA = torch.randn(16, 6, generator=torch.Generator().manual_seed(0))


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def train(folder, stop=10, resume=False, dies_at=None, stock=False, loading=None, **options):
    """The loop of Accelerate's examples, with dropout and shuffling. It saves after each step."""
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=2)
    kind, loading = accelerate.Accelerator if stock else Accelerator, DataLoaderConfiguration(**loading or {})
    accelerator = kind(cpu=True, project_config=project, dataloader_config=loading, **options)
    model, progress = Layers(), Progress()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, DataLoader(DATA, 2, True))
    accelerator.register_for_checkpointing(progress)
    if resume:
        accelerator.load_state()
    if dies_at:
        die_while_writing(f"checkpoint_{dies_at - 1}")
    while progress.step < stop:
        epoch, seen = divmod(progress.step, len(loader))
        loader.set_epoch(epoch)
        skips = seen and not loading.use_stateful_dataloader
        for batch in accelerator.skip_first_batches(loader, seen) if skips else loader:
            accelerator.backward(loss_of(model(nn.functional.dropout(batch, 0.2))))
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            progress.step += 1
            accelerator.save_state()
            if progress.step == stop:
                break
    values = values_of(accelerator.unwrap_model(model), optimizer)
    accelerator.end_training()
    return values


def saved_in(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.slow_except("^None-7")
@pytest.mark.parametrize("dies_at", [5, 7])
@pytest.mark.parametrize("loading", [None, "use_seedable_sampler", "use_stateful_dataloader"])
def test_a_run_that_is_killed_in_a_save_resumes_bit_for_bit(tmp_path, loading, dies_at):
    options = {"loading": loading and {loading: True}}
    expected = run(2, train, tmp_path / "stock", stock=True, **options)[0]
    assert run(2, train, tmp_path, dies_at=dies_at, use_async=True, may_die=True, **options) == [None, None]
    assert saved_in(tmp_path) == [f"checkpoint_{dies_at - back}" for back in (3, 2, 1)]
    assert_same(run(2, train, tmp_path, resume=True, use_async=True, **options)[0], expected)
    assert saved_in(tmp_path) == ["checkpoint_8", "checkpoint_9"]
    under_plugin = run(2, values_under, "zero3", tmp_path / "checkpoints/checkpoint_9")[0]
    assert_same(under_plugin, expected)
    assert_same(run(3, train, tmp_path, resume=True, **options)[0], expected)


def test_one_process_resumes_within_an_epoch_and_passes_over_damage(tmp_path):
    expected = run(1, train, tmp_path / "stock", stock=True)[0]
    run(1, train, tmp_path, stop=4)
    flip(next(tmp_path.glob("checkpoints/checkpoint_3/modeling/*.safetensors")))
    assert_same(run(1, train, tmp_path, resume=True)[0], expected)


def test_a_stock_checkpoint_loads(tmp_path):
    expected = run(2, train, tmp_path, stop=3, stock=True)[0]
    assert_same(run(2, train, tmp_path, stop=3, resume=True)[0], expected)


def with_hooks(folder):
    accelerator, calls = Accelerator(cpu=True), []
    model = accelerator.prepare(nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)))

    def save_own(models, weights, output_dir):
        if accelerator.is_main_process:
            torch.save(weights.pop(), f"{output_dir}/own.bin")

    accelerator.register_save_state_pre_hook(save_own)
    accelerator.register_load_state_pre_hook(lambda models, input_dir: calls.append((models.pop(), input_dir)))
    expected = values_of(model)
    assert accelerator.save_state(folder) == folder
    model.module[1].weight.data.zero_()
    accelerator.load_state(folder)
    assert_same(values_of(model), expected)
    assert calls == [(model.module, str(folder))] and (folder / "own.bin").exists()
    assert list(read_tensors(folder)) == ["1.weight", "1.bias"]
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        flip(next(folder.glob("modeling/*.safetensors")))
    accelerator.wait_for_everyone()
    with pytest.raises(CheckpointDamagedError):
        accelerator.load_state(folder)


def test_hooks_run_and_a_model_that_one_takes_is_saved_without_its_frozen_weights(tmp_path):
    run(2, with_hooks, tmp_path)


def epochs_of_an_example(folder, seedable):
    """The loop of Accelerate's checkpointing example, which never calls set_epoch, with a learned temperature."""

    def orders(at, resume):
        torch.manual_seed(0)
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=seedable))
        temperature = nn.Parameter(torch.tensor(float(resume)))
        _, loader = accelerator.prepare(torch.optim.AdamW([temperature]), DataLoader(range(16), 2, shuffle=True))
        if resume:
            accelerator.load_state(folder)
        seen = []
        for epoch in range(resume, 4):
            skipped = at if resume and epoch == 1 else 0
            for number, batch in enumerate(
                accelerator.skip_first_batches(loader, at) if skipped else loader, skipped + 1
            ):
                seen.append((batch.tolist(), torch.rand(()).item(), temperature.item()))
                if not resume and (epoch, number) == (1, at):
                    accelerator.save_state(folder)
                    seen.clear()
        return seen

    for at in (2, 16 // 2 // torch.distributed.get_world_size()):
        assert orders(at, False) == orders(at, True)


@pytest.mark.parametrize("seedable", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_later_epochs_have_the_order_of_the_straight_run(tmp_path, ranks, seedable):
    run(ranks, epochs_of_an_example, tmp_path, seedable)
