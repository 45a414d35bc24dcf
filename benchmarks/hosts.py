"""How long a checkpoint blocks each host's training loop: with Booster's adapter, and as the host comes."""

import gc
import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import accelerate
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torch_dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.parallel import DistributedDataParallel

from benchmarks import harness
from booster import dcp
from booster.checkpoint_io.api.process import PROCESS
from booster.integrations import fabric as fabric_adapter
from booster.integrations import lightning as lightning_adapter
from booster.integrations.accelerate import Accelerator
from booster.integrations.transformers import Trainer

TOKENS = torch.arange(8).view(2, 4)
ON_CPU = not torch.accelerator.is_available()


class Timer:
    """Times a host's saves. Each starts on an idle disk, as it would after many steps of training."""

    def __init__(self, folder: Path, saves: int) -> None:
        self.folder, self.saves = folder, saves
        self.seconds: list[float] = []

    def time(self, save: Callable[[], Any]) -> None:
        harness.synchronise()
        start = time.perf_counter()
        result = save()
        self.seconds += harness.highest(time.perf_counter() - start)
        if hasattr(result, "result"):
            result.result()
        PROCESS.wait_for_save()
        os.sync()


def loss_of(model: Any) -> torch.Tensor:
    tokens = TOKENS.to(next(model.parameters()).device)
    return model(input_ids=tokens, labels=tokens).loss


def with_trainer(model: Any, timer: Timer, ours: bool) -> None:
    class Timed(Trainer if ours else transformers.Trainer):
        use_async = True

        def _save_checkpoint(self, *args: Any) -> None:
            timer.time(lambda: super(Timed, self)._save_checkpoint(*args))

    options = {"max_steps": timer.saves, "save_steps": 1, "save_total_limit": 1, "per_device_train_batch_size": 1}
    args = transformers.TrainingArguments(str(timer.folder), use_cpu=ON_CPU, report_to=[], disable_tqdm=True, **options)
    Timed(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS] * 64).train()


def with_accelerate(model: Any, timer: Timer, ours: bool) -> None:
    accelerator = Accelerator(cpu=ON_CPU, use_async=True) if ours else accelerate.Accelerator(cpu=ON_CPU)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.backward(loss_of(model))
    optimizer.step()
    for _ in range(timer.saves):
        timer.time(lambda: accelerator.save_state(timer.folder))


def with_lightning(model: Any, timer: Timer, ours: bool) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> torch.Tensor:
            return loss_of(self.model)

        def on_train_batch_end(self, *_: Any) -> None:
            timer.time(lambda: self.trainer.save_checkpoint(timer.folder / "model.ckpt"))

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    strategy = (lightning_adapter if ours else lightning.pytorch.strategies).DDPStrategy()
    trainer = lightning.Trainer(strategy=strategy, devices=dist.get_world_size(), max_steps=timer.saves, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(range(1000)))


def with_fabric(model: Any, timer: Timer, ours: bool) -> None:
    strategy = fabric_adapter.DDPStrategy(use_async=True) if ours else lightning.fabric.strategies.DDPStrategy()
    fabric = lightning.Fabric(strategy=strategy, devices=dist.get_world_size())
    fabric.launch()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    fabric.backward(loss_of(model))
    optimizer.step()
    for _ in range(timer.saves):
        timer.time(lambda: fabric.save(timer.folder / "run.ckpt", {"model": model, "optimizer": optimizer}))


def with_dcp(model: Any, timer: Timer, ours: bool) -> None:
    model = DistributedDataParallel(model.to(torch.accelerator.current_accelerator() or "cpu"))
    optimizer, group = torch.optim.AdamW(model.parameters()), dist.new_group(backend="gloo")
    loss_of(model).backward()
    optimizer.step()

    def save() -> Any:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        return (dcp if ours else torch_dcp).async_save(state, checkpoint_id=timer.folder, process_group=group)

    for _ in range(timer.saves):
        timer.time(save)


HOSTS = {
    "Trainer": with_trainer,
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
    "Fabric": with_fabric,
    "dcp.async_save": with_dcp,
}


def llama(gigabytes: float) -> Any:
    config = harness.outline(gigabytes * 1e9 / 12, "hybrid").config
    config.tie_word_embeddings = True
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def main() -> None:
    parser = harness.make_parser(__doc__, rounds=3)
    harness.add_state_options(parser)
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=list(HOSTS))
    args = parser.parse_args()
    harness.become_ranks("benchmarks.hosts", args.ranks)
    results: dict[str, dict[str, list[float]]] = {}
    for host in args.hosts:
        for name in ("stock", "booster"):
            PROCESS.reset()  # so that each host's first save allocates its buffers
            gc.collect()
            with harness.scratch(args.folder) as folder:
                HOSTS[host](llama(args.gigabytes), timer := Timer(folder, args.rounds + 1), name == "booster")
            results.setdefault(host, {})[name] = timer.seconds
    rows = []
    for host, seconds in results.items():
        stock, ours = (median(seconds[name][1:]) for name in ("stock", "booster"))
        rows.append([host, f"{stock:.2f} s", f"{ours:.2f} s", f"{ours / stock:.2f}", f"{seconds['booster'][0]:.2f} s"])
    header = ["", "stock", "Booster", "Booster's / stock", "Booster's first"]
    harness.print_table(f"DDP on {dist.get_world_size()} ranks. Medians.", header, rows)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
