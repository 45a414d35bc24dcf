"""What stands in for the classes and functions that most ColossalAI scripts import."""

import logging
import math
import re
import resource
import warnings
from abc import ABC
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from booster.checkpoint_io import CheckpointIO
from booster.plugins import Plugin, devices, distributed

_LOG_FORMAT = logging.Formatter("%(asctime)s %(name)s %(levelname)s: %(message)s")


class HybridAdam(torch.optim.Adam):
    """torch's Adam under ColossalAI's arguments. Where its state lies is the plugin's business."""

    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        adamw_mode: bool = True,
        nvme_offload_fraction: float = 0.0,
        nvme_offload_dir: str | None = None,
    ) -> None:
        if not bias_correction:
            raise ValueError("bias_correction=False is not supported: torch's Adam always corrects the bias.")
        if nvme_offload_fraction or nvme_offload_dir:
            warnings.warn(
                "nvme_offload_fraction and nvme_offload_dir have no effect. Use GeminiPlugin's offload_disk_frac and "
                "offload_dir.",
                stacklevel=2,
            )
        super().__init__(model_params, lr, betas, eps, weight_decay, decoupled_weight_decay=adamw_mode)


class LazyInitContext:
    """The model within is built as it would be without: whole, with its initial or pretrained values."""

    def __init__(self, tensor_cls: Any = None, default_device: Any = None) -> None:
        warnings.warn(
            "LazyInitContext has no effect: each rank builds the whole model in host memory. If that does not fit, "
            "build it within torch.device('meta'), and call load_model() after boost().",
            stacklevel=2,
        )

    def __enter__(self) -> "LazyInitContext":
        return self

    def __exit__(self, *_: object) -> None:
        return None

    @staticmethod
    def materialize(module: torch.nn.Module, verbose: bool = False) -> torch.nn.Module:
        return module


class LinearWarmupLR(LRScheduler):
    """The rate rises in a straight line for `warmup_steps`, and then falls in one to reach 0 at `total_steps`."""

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup_steps: int = 0, last_epoch: int = -1) -> None:
        _check_steps(total_steps, warmup_steps)
        self.total_steps, self.warmup_steps = total_steps, warmup_steps
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | torch.Tensor]:
        if self.last_epoch < self.warmup_steps:
            factor = (self.last_epoch + 1) / (self.warmup_steps + 1)
        else:  # ColossalAI's goes below 0 after the end, which would climb the loss.
            factor = max(0, self.total_steps - self.last_epoch) / max(1, self.total_steps - self.warmup_steps)
        return [factor * rate for rate in self.base_lrs]


class CosineAnnealingWarmupLR(LRScheduler):
    """The rate rises in a straight line for `warmup_steps`, and then follows a cosine to `eta_min` at `total_steps`."""

    def __init__(
        self, optimizer: Optimizer, total_steps: int, warmup_steps: int = 0, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        _check_steps(total_steps, warmup_steps)
        # The state has ColossalAI's keys, so that its checkpoints load. It counts the cosine's steps apart from the
        # warm-up's. Here that count stays as it was loaded, and the two add up to the same step.
        self.warmup_epochs = int(warmup_steps)
        self.after_scheduler_dict = {"T_max": total_steps - warmup_steps, "eta_min": eta_min, "last_epoch": 0}
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | torch.Tensor]:
        cosine = self.after_scheduler_dict
        step = self.last_epoch + cosine["last_epoch"]
        if step < self.warmup_epochs:
            return [(step + 1) / self.warmup_epochs * rate for rate in self.base_lrs]
        factor = (1 + math.cos(math.pi * (step - self.warmup_epochs) / (cosine["T_max"] or 1))) / 2
        return [cosine["eta_min"] + factor * (rate - cosine["eta_min"]) for rate in self.base_lrs]


def _check_steps(total_steps: int, warmup_steps: int) -> None:
    if min(total_steps, warmup_steps) < 0:
        raise ValueError(f"total_steps and warmup_steps must be 0 or more, not {total_steps} and {warmup_steps}.")


class DPPluginBase(Plugin, ABC):
    """Any plugin under which every rank sees different data is an instance of it. The hybrid ones are not."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> Any:
        if cls is DPPluginBase and issubclass(kind, Plugin) and kind.dp_size is Plugin.dp_size:
            return True
        return NotImplemented


class GeneralCheckpointIO(CheckpointIO):
    """Saves and loads on the calling rank alone, as ColossalAI's does. Use the Booster's methods for sharded state."""

    def __init__(self) -> None:
        super().__init__()
        self.session.ranks = (distributed.rank(),) if dist.is_initialized() else None

    def synchronize(self) -> None:
        self.wait()


def get_current_device() -> torch.device:
    """The accelerator that a launcher or a Booster has chosen for this rank, or the CPU if there is none."""
    if (accelerator := devices.available_accelerator()) is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


class Accelerator:
    """torch's module for this rank's device, such as `torch.cuda`, with ColossalAI's additions."""

    def __init__(self) -> None:
        self.name = get_current_device().type
        self.communication_backend = dist.get_default_backend_for_device(self.name)

    def get_current_device(self) -> torch.device:
        return get_current_device()

    def __getattr__(self, name: str) -> Any:
        module = torch.get_device_module(get_current_device())
        return _ON_THE_CPU[name] if module is torch.cpu and name in _ON_THE_CPU else getattr(module, name)


_ON_THE_CPU = {
    "empty_cache": lambda: None,
    "manual_seed": torch.manual_seed,
    "max_memory_allocated": lambda device=None: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
}
"""What training scripts call, and `torch.cpu` lacks."""


def get_accelerator() -> Accelerator:
    return Accelerator()


class DistributedLogger(logging.LoggerAdapter):  # type: ignore[type-arg]
    """A logger whose methods take `ranks`, the ranks that are to log the message. By default, all do."""

    def log(self, level: int, msg: object, *args: Any, **kwargs: Any) -> None:
        ranks = kwargs.pop("ranks", None)
        if len(args) == 1 and isinstance(args[0], list) and not re.search("%[rs]", str(msg)):
            ranks, args = args[0], ()  # Scripts also pass the ranks by position.
        if ranks is None or distributed.rank() in ranks:
            super().log(level, msg, *args, **kwargs)

    def set_level(self, level: str) -> None:
        self.setLevel(level)

    def log_to_file(self, path: str | Path, mode: str = "a", level: str = "INFO", suffix: str | None = None) -> None:
        """Also write to this rank's own file in the folder `path`."""
        Path(path).mkdir(parents=True, exist_ok=True)
        ending = "" if suffix is None else f"_{suffix}"
        handler = logging.FileHandler(Path(path, f"rank_{distributed.rank()}{ending}.log"), mode)
        handler.setLevel(level)
        handler.setFormatter(_LOG_FORMAT)
        self.logger.addHandler(handler)


@cache
def _logger_to_stderr(name: str) -> DistributedLogger:
    logger, handler = logging.getLogger(name), logging.StreamHandler()
    handler.setFormatter(_LOG_FORMAT)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    return DistributedLogger(logger, {})


def get_dist_logger(name: str = "colossalai") -> DistributedLogger:
    """The logger of that name, which writes messages from INFO up to the standard error stream."""
    return _logger_to_stderr(name)


def disable_existing_loggers(
    include: Collection[str] | None = None, exclude: Collection[str] = ("colossalai", "booster")
) -> None:
    """Let only warnings and errors through the loggers in `include`, or else through all but those in `exclude`."""
    for name in list(logging.root.manager.loggerDict):
        if name not in exclude if include is None else name in include:
            logging.getLogger(name).setLevel(logging.WARNING)
