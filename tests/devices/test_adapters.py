"""Other libraries' loops save and resume on devices through Booster's adapters."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from booster import dcp
from tests.checkpoint_io.test_unboosted import BATCH, Layers, loss_of, sharded
from tests.devices.jobs import on_devices
from tests.training import assert_same, values_of

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def own_device():
    return torch.device(torch.accelerator.current_accelerator().type, torch.accelerator.current_device_index())


def step(model, optimizer):
    loss_of(model(nn.functional.dropout(BATCH.to(own_device()), 0.2))).backward()
    optimizer.step()
    optimizer.zero_grad()


def with_dcp(folder, resume):
    model = sharded(Layers(resume), init_device_mesh(own_device().type, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if not resume:
        step(model, optimizer)
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    if resume:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    saving = None if resume else dcp.async_save(state, checkpoint_id=folder)
    torch.manual_seed(0)  # DCP stores no generators.
    step(model, optimizer)
    if saving:
        saving.result()
    return values_of(model, optimizer)


def with_accelerate(folder, resume):
    from booster.integrations.accelerate import Accelerator

    accelerator, model = Accelerator(use_async=True), Layers(resume)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    assert accelerator.device.type == own_device().type
    if resume:
        accelerator.load_state(folder)
    else:
        step(model, optimizer)
        accelerator.save_state(folder)
    step(model, optimizer)
    return values_of(accelerator.unwrap_model(model), optimizer)


def with_lightning(folder, resume):
    import lightning

    from booster.integrations.lightning import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Layers(resume)

        def training_step(self, batch):
            assert not batch.is_cpu
            return loss_of(self.model(nn.functional.dropout(batch, 0.2)))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    callback = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator=lightning_accelerator(),
        devices=dist.get_world_size(),
        strategy=DDPStrategy(),
        callbacks=[callback],
        max_epochs=2,
        **quiet,
    )
    trainer.fit(module := Module(), DataLoader(BATCH, 2), ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return values_of(module.model)


def with_fabric(folder, resume):
    import lightning

    from booster.integrations.fabric import DDPStrategy

    strategy = DDPStrategy(use_async=True)
    fabric = lightning.Fabric(accelerator=lightning_accelerator(), devices=dist.get_world_size(), strategy=strategy)
    fabric.launch()
    model = Layers(resume)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01))
    if resume:
        fabric.load(folder, {"model": model, "optimizer": optimizer})
    else:
        step(model, optimizer)
        fabric.save(folder, {"model": model, "optimizer": optimizer})
    step(model, optimizer)
    strategy.wait()
    return values_of(model.module, optimizer)


def with_trainer(folder, resume):
    from transformers import TrainingArguments

    from booster.integrations.transformers import Trainer
    from tests.integrations.test_transformers import DATA, llama

    os.environ["ACCELERATE_TORCH_DEVICE"] = str(own_device())
    arguments = TrainingArguments(str(folder), max_steps=3, save_steps=2, disable_tqdm=True, report_to=[])
    arguments.per_device_train_batch_size, arguments.learning_rate = 1, 0.01
    trainer = Trainer(llama(resume), arguments, train_dataset=DATA)
    trainer.train(str(folder / "checkpoint-2") if resume else None)
    assert trainer.model.device == own_device()
    return values_of(trainer.model, trainer.optimizer)


def lightning_accelerator():
    if torch.cuda.is_available():
        return "cuda"
    from tests.accelerator.for_lightning import Simulated

    return Simulated()


@pytest.mark.parametrize(
    ("loop", "library", "version"),
    [
        (with_dcp, "torch", None),
        (with_accelerate, "accelerate", "1.16"),
        (with_lightning, "lightning", "2.6"),
        (with_fabric, "lightning", "2.6"),
        (with_trainer, "transformers", "5.27"),
    ],
)
def test_a_loop_resumes_as_if_it_had_not_stopped(tmp_path, loop, library, version):
    pytest.importorskip(library, version)
    # Accelerate, on which the Trainer runs too, starts several ranks only on the kinds of device that it lists.
    alone = library in ("accelerate", "transformers") and not torch.cuda.is_available()
    cases = partial(loop, tmp_path, 0), partial(loop, tmp_path, 1)
    straight, resumed = on_devices(*cases, world_size=1 if alone else None)
    assert_same(resumed, straight, 1e-6)
