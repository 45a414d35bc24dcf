"""Booster's strategies for Lightning's Trainer and for Fabric. Lightning's own are the reference."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from booster import CheckpointError
from booster.integrations import fabric as fabric_adapter
from booster.integrations import lightning as adapter
from tests.checkpoint_io.test_unboosted import BATCH, Layers, loaded_values, loss_of, sharded, values_under
from tests.integrations.killing import die_while_writing
from tests.ranks import run
from tests.training import assert_same, flip, values_of

DATA = torch.randn(12, 6, generator=torch.Generator().manual_seed(0))


class Module(lightning.LightningModule):
    def __init__(self, dropout=0.2, activation=torch.tanh):
        super().__init__()
        self.save_hyperparameters()
        self.model, self.note = Layers(), "fresh"

    def configure_model(self):
        if self._trainer is not None and self.device_mesh is not None:
            sharded(self.model, self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return loss_of(self.model(nn.functional.dropout(batch, self.hparams.dropout)))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = "saved"

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]

    def on_train_end(self):
        self.values = values_of(self.model, self.optimizers(use_pl_optimizer=False))


def strategy_of(library, name, **options):
    sizes = {"data_parallel_size": torch.distributed.get_world_size(), "tensor_parallel_size": 1}
    return getattr(library, name)(**options | (sizes if name == "ModelParallelStrategy" else {}))


def fit(folder, name, epochs=4, resume=None, dies_at=None, stock=False, save_last="link"):
    strategy = strategy_of(lightning.pytorch.strategies if stock else adapter, name)
    callback = ModelCheckpoint(folder, "{epoch}", save_last=save_last, enable_version_counter=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    devices = torch.distributed.get_world_size()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=devices, strategy=strategy, callbacks=[callback], max_epochs=epochs, **quiet
    )
    if dies_at:
        die_while_writing(f"epoch={dies_at}")
    trainer.fit(module := Module(), DataLoader(DATA, 2, shuffle=True), ckpt_path=resume, weights_only=False)
    assert module.note == ("saved" if resume else "fresh")
    return module.values


def names_in(folder):
    return sorted(path.name for path in folder.glob("*.ckpt"))


@pytest.mark.slow_except("ModelParallel")
@pytest.mark.parametrize("name", ["DDPStrategy", "ModelParallelStrategy"])
def test_a_fit_that_is_killed_in_a_save_resumes_bit_for_bit(tmp_path, name):
    expected = run(2, fit, tmp_path / "stock", name, stock=True)[0]
    assert run(2, fit, tmp_path, name, dies_at=2, may_die=True) == [None, None]
    assert names_in(tmp_path) == ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]
    assert_same(run(2, fit, tmp_path, name, resume="last")[0], expected)
    assert "epoch=2.ckpt" not in names_in(tmp_path)
    assert_same(run(2, values_under, "zero3", tmp_path / "last.ckpt")[0], expected)
    with pytest.warns(UserWarning, match=r"lacks the hyperparameters \['activation'\]"):
        opened = adapter.load_from_checkpoint(Module, tmp_path / "last.ckpt")
    assert_same(values_of(opened.model)["weights"], expected["weights"])
    other = "DDPStrategy" if name != "DDPStrategy" else "ModelParallelStrategy"
    on_three_ranks = run(3, fit, tmp_path, other, 5, "last")[0]
    assert {int(state["step"]) for state in on_three_ranks["state"].values()} == {4 * 3 + 2}


def test_a_stock_file_loads_and_is_replaced_and_damage_falls_back(tmp_path):
    run(1, fit, tmp_path, "SingleDeviceStrategy", 2, stock=True, save_last=True)
    run(1, fit, tmp_path, "SingleDeviceStrategy", 3, "last", save_last=True)
    assert (tmp_path / "last.ckpt").is_dir() and names_in(tmp_path) == ["epoch=2.ckpt", "last.ckpt"]
    expected = loaded_values(tmp_path / "last.ckpt")
    flip(next(tmp_path.glob("last.ckpt/state/*.safetensors")))
    after = run(1, fit, tmp_path, "SingleDeviceStrategy", 4, "last", save_last=True)[0]
    assert [int(each["state"]["layers.0.0.bias"]["step"]) for each in (expected, after)] == [18, 24]


def fit_with_a_monitor(folder, epochs, resume, mode):
    class Scored(Module):
        def on_train_epoch_end(self):
            self.log("score", float(min(self.current_epoch, 1)))

    callback = ModelCheckpoint(folder, monitor=mode and "score", mode=mode or "min", save_last="link")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        strategy=adapter.SingleDeviceStrategy(), callbacks=[callback], max_epochs=epochs, **quiet
    )
    trainer.fit(Scored(), DataLoader(DATA, 6), ckpt_path=resume)
    return callback.best_model_path


@pytest.mark.parametrize("mode", [None, "max"])
def test_links_never_cost_a_checkpoint_or_dangle(tmp_path, mode):
    for epochs, resume in ((1, None), (3, "last"), (5, "last")):
        (best,) = run(1, fit_with_a_monitor, tmp_path, epochs, resume, mode)
        assert all((tmp_path / name / "checkpoint.json").exists() for name in (best, "last.ckpt", *names_in(tmp_path)))


@pytest.mark.parametrize("library, strategies", [(adapter, lightning.pytorch), (fabric_adapter, lightning.fabric)])
def test_fsdp1_and_a_mixin_that_comes_too_late_are_refused(library, strategies):
    class Flattened(library.CheckpointMixin, strategies.strategies.FSDPStrategy):
        pass

    with pytest.raises(CheckpointError, match="FSDP1"):
        Flattened()

    class Reversed(strategies.strategies.ModelParallelStrategy, library.CheckpointMixin):
        pass

    with pytest.raises(TypeError, match="first among the bases"):
        Reversed(**{"parallelize_fn": None} if library is fabric_adapter else {})


def with_fabric(path, name, stop, resume=False, dies=False, stock=False):
    library = lightning.fabric.strategies if stock else fabric_adapter
    options = {"parallelize_fn": lambda model, mesh: sharded(model, mesh["data_parallel"])} if "Model" in name else {}
    strategy = strategy_of(library, name, **options, **{} if stock else {"use_async": True})
    fabric = lightning.Fabric(accelerator="cpu", devices=torch.distributed.get_world_size(), strategy=strategy)
    fabric.launch()
    model = fabric.setup_module(Layers())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.01))
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if resume:
        assert fabric.load(path, state) == {"note": "extra"} and state["step"]
    while state["step"] < stop:
        fabric.backward(loss_of(model(nn.functional.dropout(BATCH, 0.2))))
        optimizer.step(), optimizer.zero_grad()
        state["step"] += 1
        if dies and state["step"] == stop:
            strategy.wait()
            die_while_writing()
        fabric.save(path, state | {"note": "extra"})
    if not stock:
        strategy.wait()
    return values_of(model.module, optimizer)


@pytest.mark.slow_except("ModelParallel")
@pytest.mark.parametrize("name", ["DDPStrategy", "ModelParallelStrategy"])
def test_a_fabric_run_that_is_killed_in_a_save_resumes_bit_for_bit(tmp_path, name):
    expected = run(2, with_fabric, tmp_path / "stock", name, 5, stock=True)[0]
    assert_same(run(2, with_fabric, tmp_path / "stock", name, 5, resume=True)[0], expected)
    assert run(2, with_fabric, tmp_path / "run", name, 3, dies=True, may_die=True) == [None, None]
    assert_same(run(2, with_fabric, tmp_path / "run", name, 5, resume=True)[0], expected)
    assert_same(run(3, with_fabric, tmp_path / "run", name, 5, resume=True)[0], expected)
    assert_same(run(2, values_under, "zero1", tmp_path / "run")[0], expected)
