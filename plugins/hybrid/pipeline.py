"""Running microbatches through the stages with `torch.distributed.pipelining`.

Its stages have fixed shapes, and find them by a trial forward and backward pass that BatchNorm and FSDP would notice.
So shapes come from a pass in evaluation mode, once for each shape of microbatch. Tensors travel flat and padded to the
largest microbatch's, so that the last batch of an epoch need not divide evenly.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleLoopedBFS,
)

from booster.plugins.checks import any_rank
from booster.plugins.hybrid.handover import Form, Handover, Slot
from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.torch_internals import tensors_in

Forward = Callable[[int, int, Handover | None], Any]
"""Runs a stage on the microbatch of that number and what the stage before gave. All but the last give a `Handover`."""


class _Unpack(torch.autograd.Function):
    """Cuts the padding off. It is one node, so that a tensor which the stage leaves unused gets a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, slots: tuple[Slot, ...], *flat: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.rooms = [each.numel() for each in flat]
        return tuple(each[: prod(s.shape)].view(s.shape).clone() for each, s in zip(flat, slots, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        pairs = zip(grads, ctx.rooms, ctx.needs_input_grad[1:], strict=True)
        return None, *(_padded(grad, room) if needed else None for grad, room, needed in pairs)


def _rooms(forms: tuple[Form, ...]) -> list[tuple[int, torch.dtype]]:
    """The length and type of each message between two stages, given what each microbatch hands over there."""
    if len({tuple(slot.dtype for slot in form.slots) for form in forms}) > 1:
        raise RuntimeError("The microbatches take different ways through the model. Use num_microbatches=1.")
    messages = zip(*(form.slots for form in forms), strict=True)
    return [(max(1, *(prod(slot.shape) for slot in slots)), slots[0].dtype) for slots in messages]


def _padded(tensor: torch.Tensor, room: int) -> torch.Tensor:
    return F.pad(tensor.reshape(-1), (0, room - tensor.numel()))


def _made_up(slot: Slot, device: torch.device) -> torch.Tensor:
    """Values that vary, so that no norm divides by zero."""
    if not slot.dtype.is_floating_point:
        return torch.zeros(slot.shape, dtype=slot.dtype, device=device)
    return torch.arange(prod(slot.shape), device=device).cos().to(slot.dtype).view(slot.shape)


def _refuse_placeholders(result: Any) -> None:
    """Of the model's outputs, the first that is no scalar counts. A loss may be NaN for want of labels."""
    tensors = [each for each in tensors_in(result) if type(each) is torch.Tensor]
    if not isinstance(result, Handover):
        tensors = [each for each in tensors if each.ndim][:1] + [each for each in tensors[1:] if not each.ndim]
    if any(each.isnan().any() for each in tensors):
        raise ValueError(
            "It gives NaN. Unless its weights have diverged, it needs a value of which it has only a placeholder, as "
            "for a connection around a layer. Name the module that gives that value in the policy's `carried`, or use "
            "pp_size=1."
        )


class _Stage(nn.Module):
    def __init__(self, compute: Callable[[int, tuple[torch.Tensor, ...]], Any]) -> None:
        super().__init__()
        self._compute = compute

    def forward(self, *received: torch.Tensor, number: torch.Tensor) -> Any:
        return self._compute(int(number), received)


class _PipelineStage(PipelineStage):
    around_backward: Callable[[], AbstractContextManager[None]]

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self.around_backward():
            return super().backward_one_chunk(*args, **kwargs)


class Pipeline:
    def __init__(self, module: nn.Module, grid: ParallelDims, stages: int, device: torch.device) -> None:
        self._module, self._grid, self._stages, self._device = module, grid, stages, device
        self._known: dict[str, list[Form]] = {}
        """For an outline of a microbatch, what each stage but the last hands over."""
        self._forms: list[list[Form]] = []
        self._rooms: list[list[tuple[int, torch.dtype]]] = []
        self._forward: Forward | None = None
        self._backward_passes: list[Callable[[], AbstractContextManager[None]]] = []
        """What surrounds each of the backward passes that this rank still has to run, from the last to the next."""
        self._schedule: tuple[object, Any] = None, None

    def prepare(self, outlines: list[str], forward: Forward, *, with_data_peers: bool) -> None:
        """Find the shapes for a batch. `outlines` has one for each microbatch.

        If a pass has collectives among data peers, they must all make a trial pass when one of them needs it.
        """
        new = [each not in self._known and outlines.index(each) == number for number, each in enumerate(outlines)]
        if with_data_peers:
            new = any_rank(self._grid.data, "the start of a pipeline", new)
        for number in compress(range(len(outlines)), new):
            self._known[outlines[number]] = self._probe(number, forward)
        self._forms = [self._known[each] for each in outlines]

    def run(
        self,
        forward: Forward,
        loss: Callable[[int, Any], torch.Tensor],
        last_backward: Callable[[], AbstractContextManager[None]],
        *,
        training: bool,
    ) -> None:
        """Run the batch that was prepared.

        `last_backward` surrounds this rank's last backward pass. Its only message after that is the pass's result, and
        every replica ends its stages in the same order. So collectives among data peers are safe within it.
        """
        count = len(self._forms)
        self._rooms = [_rooms(forms) for forms in zip(*self._forms, strict=True)]
        if self._schedule[0] != (key := (self._rooms, count, training)):
            self._schedule = None, None
            self._schedule = key, self._make_schedule(count)
        schedule, numbers = self._schedule[1], torch.arange(count, device="cpu")

        def with_loss(stage: int, number: int, received: Handover | None) -> Any:
            result = forward(stage, number, received)
            return loss(number, result) if stage == self._stages - 1 else result

        self._forward = with_loss
        passes = count * self._stages // self._grid.pipeline.size
        self._backward_passes = [last_backward, *[nullcontext] * (passes - 1)]
        try:
            step = schedule.step if training else schedule.eval
            first = [numbers] if self._grid.pipeline.rank == 0 else []
            step(*first, number=numbers, target=numbers, losses=[], return_outputs=False)
        finally:
            self._forward, self._backward_passes = None, []

    def _probe(self, number: int, forward: Forward) -> list[Form]:
        peers, forms = self._grid.pipeline, list[Form]()
        modes = {module: module.training for module in self._module.modules()}
        devices = [] if self._device.type == "cpu" else [self._device]
        try:
            for module in modes:
                module.training = False
            with torch.no_grad(), torch.random.fork_rng(devices, device_type=self._device.type):
                for stage in range(self._stages):  # the last too, so that all ranks hear if it cannot run
                    outcome: Form | str | None = None
                    failure = None
                    if stage % peers.size == peers.rank:
                        received = (
                            forms[-1].build(_made_up(s, self._device) for s in forms[-1].slots) if forms else None
                        )
                        try:
                            result = forward(stage, number, received)
                            if stage:
                                _refuse_placeholders(result)
                            outcome = Form.of(result) if stage < self._stages - 1 else None
                        except Exception as error:
                            failure, outcome = error, f"{type(error).__name__}: {error}"
                    if isinstance(outcome := peers.share(outcome, stage % peers.size), str):
                        raise RuntimeError(f"Stage {stage} cannot run this batch. {outcome}") from failure
                    forms += [outcome] if outcome else []
        finally:
            for module, mode in modes.items():
                module.training = mode
        return forms

    def _make_schedule(self, microbatches: int) -> Any:
        def examples(rooms: list[tuple[int, torch.dtype]]) -> tuple[torch.Tensor, ...]:
            return tuple(torch.empty(n, dtype=t, device="meta", requires_grad=t.is_floating_point) for n, t in rooms)

        peers, edges = self._grid.pipeline, [[(1, torch.int64)], *self._rooms, [(1, torch.float32)]]
        stages = [
            _PipelineStage(
                _Stage(lambda number, received, stage=stage: self._compute(stage, number, received)),  # type: ignore[misc]
                stage,
                self._stages,
                self._device,
                input_args=examples(edges[stage]),
                output_args=examples(edges[stage + 1]),
                group=peers.group,
            )
            for stage in range(peers.rank, self._stages, peers.size)
        ]
        for each in stages:
            each.around_backward = lambda: self._backward_passes.pop()()
        # Scaling would also shrink the gradients that earlier batches have left.
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        # The other two take any number of microbatches, as an epoch's last batch may need.
        if len(stages) == 1:
            return (Schedule1F1B if microbatches >= self._stages else ScheduleGPipe)(stages[0], microbatches, **options)
        regular = microbatches >= peers.size and microbatches % (microbatches // peers.size) == 0
        return (ScheduleInterleaved1F1B if regular else ScheduleLoopedBFS)(list(stages), microbatches, **options)

    def _compute(self, stage: int, number: int, flat: tuple[torch.Tensor, ...]) -> Any:
        received = None
        if stage:
            form = self._forms[number][stage - 1]
            received = form.build(_Unpack.apply(form.slots, *flat))  # type: ignore[no-untyped-call]
        result: Any = self._forward(stage, number, received) if self._forward else None
        if stage == self._stages - 1:
            return result
        if (form := Form.of(result)) != (expected := self._forms[number][stage]):
            self._known.clear()
            raise RuntimeError(
                f"Stage {stage} gave {form.slots}, and before, for a batch of these shapes, {expected.slots}. A "
                "pipeline needs shapes that follow from those of the batch."
            )
        return tuple(_padded(each, n) for each, (n, _) in zip(tensors_in(result), self._rooms[stage], strict=True))
