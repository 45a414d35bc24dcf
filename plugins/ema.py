"""An exponential moving average of a model's weights, kept in a second model that the same plugin has distributed."""

import warnings
from numbers import Real

import torch

from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.core.torch_internals import is_dtensor, local_tensor
from booster.plugins.engine import Engine
from booster.plugins.master_weights import HALF

_RECIPE = "Make the average with copy.deepcopy(model).float().requires_grad_(False) before boost(), and boost it too."


@torch.no_grad()
def update_average(average: Engine | None, model: Engine | None, decay: float) -> None:
    if not isinstance(decay, Real | torch.Tensor) or not 0 <= decay <= 1:
        raise ValueError(f"decay must be a number from 0 to 1, such as 0.999, not {decay!r}.")
    if average is None or model is None or average is model or average.setting is not model.setting:
        raise ValueError(f"update_ema() takes two models that this Booster has boosted, the average first. {_RECIPE}")
    if difference := next(iter(sorted(_outline(average).items() ^ _outline(model).items())), None):
        raise ValueError(f"The average and the model differ in '{difference[0]}'. {_RECIPE}")
    average.refuse_blank_weights()
    PROCESS.step_guard.before_step()  # A background save may still be reading the average.
    targets, buffers = dict(average.exact_weights()), dict(average.module.named_buffers())
    for name, source in model.exact_weights():
        target = targets[name]
        source = _placed_like(target, source)
        target = local_tensor(target)
        if name in buffers or not (target.is_floating_point() or target.is_complex()):
            target.copy_(source)
            continue
        if target.dtype in HALF and source.dtype not in HALF:
            warnings.warn(f"The average is in half precision, which rounds most updates away. {_RECIPE}", stacklevel=4)
        target.lerp_(source.to(target.device, target.dtype), 1 - float(decay))
    average.after_weights_changed()


def _outline(engine: Engine) -> dict[str, tuple[int, ...]]:
    with engine.layout() as layout:
        return layout.shapes()


def _placed_like(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """This rank's part of the source. In a block of mixed types, FSDP may have sharded only one of the two."""
    if is_dtensor(source) and not is_dtensor(target):
        whole: torch.Tensor = source.full_tensor()
        return whole
    if is_dtensor(target) and not is_dtensor(source):
        from torch.distributed.tensor import distribute_tensor

        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    return local_tensor(source)
