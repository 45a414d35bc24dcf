"""A ColossalAI script with its usual checkpoint helpers. Only `library` differs between the two libraries."""

import json
import os
from types import SimpleNamespace

import torch
import transformers


def library(name):
    if name == "booster":
        from booster import Booster, DistCoordinator
        from booster import plugins as plugin
    else:
        from colossalai.accelerator import CpuAccelerator, set_accelerator
        from colossalai.booster import Booster, plugin
        from colossalai.cluster import DistCoordinator

        class Host(CpuAccelerator):
            """ColossalAI's own raises in these."""

            def synchronize(self, device=None):
                pass

            def get_rng_state(self, device=None):
                return torch.get_rng_state()

            def set_rng_state(self, new_state, device=None):
                torch.set_rng_state(new_state)

            def manual_seed(self, seed):
                torch.manual_seed(seed)

        set_accelerator(Host())
    return SimpleNamespace(Booster=Booster, plugin=plugin, DistCoordinator=DistCoordinator)


def make_plugin(lib, name):
    if name == "ddp":
        return lib.plugin.TorchDDPPlugin(find_unused_parameters=True)
    return lib.plugin.HybridParallelPlugin(tp_size=2, pp_size=1, precision="fp32", parallel_output=False, zero_stage=0)


def make_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=128, use_cache=False))


def set_up(booster, seed):
    model = make_model(seed)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    model, optimizer, _, _, scheduler = booster.boost(model=model, optimizer=optimizer, lr_scheduler=scheduler)
    return model, optimizer, scheduler


def train(booster, model, optimizer, scheduler, steps, share=(0, 1)):
    for step in steps:
        tokens = torch.randint(128, (4, 6), generator=torch.Generator().manual_seed(step)).chunk(share[1])[share[0]]
        booster.backward(loss=model(input_ids=tokens, labels=tokens).loss, optimizer=optimizer)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def rates(scheduler, steps):
    found = []
    for _ in range(steps):
        found.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step(), scheduler.step()
    return found


def save(save_dir, booster, model, optimizer, lr_scheduler, epoch, step, coordinator):
    save_dir = os.path.join(save_dir, f"epoch-{epoch}_step-{step}")
    os.makedirs(os.path.join(save_dir, "modeling"), exist_ok=True)
    booster.save_model(model, os.path.join(save_dir, "modeling"), shard=True)
    booster.save_optimizer(optimizer, os.path.join(save_dir, "optimizer"), shard=True)
    booster.save_lr_scheduler(lr_scheduler, os.path.join(save_dir, "lr_scheduler"))
    if coordinator.is_master():
        with open(os.path.join(save_dir, "running_states.json"), "w") as file:
            json.dump({"epoch": epoch, "step": step, "sample_start_index": 4 * step}, file)
    coordinator.block_all()


def load(load_dir, booster, model, optimizer, lr_scheduler):
    booster.load_model(model=model, checkpoint=os.path.join(load_dir, "modeling"))
    booster.load_optimizer(optimizer=optimizer, checkpoint=os.path.join(load_dir, "optimizer"))
    booster.load_lr_scheduler(lr_scheduler=lr_scheduler, checkpoint=os.path.join(load_dir, "lr_scheduler"))
    with open(os.path.join(load_dir, "running_states.json")) as file:
        return json.load(file)["step"]
