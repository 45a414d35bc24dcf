"""What stands in for two classes that most ColossalAI scripts import."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch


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
