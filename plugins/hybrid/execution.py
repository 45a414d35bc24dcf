"""One batch through a split model, a microbatch at a time."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from booster.plugins import weighting
from booster.plugins.batches import call_on_batch
from booster.plugins.constant_loss import is_constant, plus_zero_times
from booster.plugins.hybrid import microbatches
from booster.plugins.hybrid.engine import HybridEngine, Opaque
from booster.plugins.hybrid.logits import gathered
from booster.plugins.hybrid.microbatches import Microbatch
from booster.plugins.hybrid.optimizer import HybridOptimizer
from booster.plugins.hybrid.stages import Handover
from booster.plugins.model_wrapper import ModelWrapper
from booster.plugins.outputs import tensors_within
from booster.plugins.torch_internals import map_tensors


def execute(
    engine: HybridEngine,
    model: ModelWrapper,
    parts: list[Microbatch],
    criterion: Callable[[Any, Any], torch.Tensor],
    optimizer: HybridOptimizer | None,
    factor: float,
    return_outputs: bool,
) -> tuple[torch.Tensor, Any]:
    """The batch's loss on every rank, and its outputs in the last stage. `factor` multiplies only the gradients."""
    engine.refuse_blank_weights()  # It is checked here because all ranks reach this line.
    total, kept = torch.zeros((), device=engine.setting.device), []
    seed = engine.batch_seed()
    scale = 1.0 if optimizer is None else optimizer.scale_loss(torch.ones_like(total))

    def forward(stage: int, number: int, received: Handover | None) -> Any:
        with engine.turn(stage, received, hash((seed, stage, number))):
            outputs = call_on_batch(model, parts[number].batch)
        return outputs.handover if isinstance(outputs, Opaque) else outputs

    def loss_of(number: int, outputs: Any) -> torch.Tensor:
        batch, weight = parts[number]
        loss = criterion(outputs, batch).float().reshape(())
        engine.check_loss(loss)
        if optimizer is not None and is_constant(loss):
            loss = plus_zero_times(loss, tensors_within(outputs))
        if weight:  # The mean over no labels is NaN.
            total.add_(loss.detach() * weight)
        if return_outputs:
            kept.append(map_tensors(lambda tensor: gathered(tensor.detach()), outputs))
        return (weighting.scaled(loss, weight * factor) * scale).view(1)

    last_backward = nullcontext if optimizer is None else optimizer._last_microbatch
    with torch.set_grad_enabled(optimizer is not None):
        if engine.pipeline is None:
            for number in range(len(parts)):
                loss = loss_of(number, forward(0, number, None))
                if optimizer is not None:
                    with last_backward() if number == len(parts) - 1 else nullcontext():
                        loss.backward()
        else:
            outlines = [microbatches.outline(batch) + engine.switches() for batch, _ in parts]
            engine.pipeline.prepare(outlines, forward, with_data_peers=engine.has_collectives())
            engine.pipeline.run(forward, loss_of, last_backward, training=optimizer is not None)
    if optimizer is not None:
        optimizer._after_backward()
    engine.grid.pipeline.broadcast([total], engine.setting.device, engine.grid.pipeline.size - 1)
    return total, microbatches.merge(kept, [weight for _, weight in parts]) if kept else None
