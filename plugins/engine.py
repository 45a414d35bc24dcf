"""An engine runs one model on this rank. The base class serves a model that is whole and needs no communication."""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.core.torch_internals import uncompiled
from booster.checkpoint_io.errors import CheckpointError, join_truncated
from booster.checkpoint_io.layouts.layout import ModelLayout, canonical_fqn
from booster.plugins import checks, control, distributed, master_weights, meta_init
from booster.plugins.buffers import SizeCheck, persistent_buffers
from booster.plugins.groups import ParallelGroup
from booster.plugins.model_changes import ModelOutline
from booster.plugins.precision import LossScaler

BlockHook = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]
"""It takes a block, and the positional and keyword arguments of a call."""


@dataclass(frozen=True)
class ComputeConfig:
    """Where and how a Booster computes."""

    device: torch.device
    dtype: torch.dtype
    scaler: LossScaler | None
    widens: bool = False
    """Whether trainable half-precision parameters become fp32, to serve as master weights."""


class Engine:
    partial: str | None = None
    """Why the module's own `state_dict` is not the model, if it is not."""
    zero_grad_calls = 0
    """How often the script has called the model's `zero_grad`."""
    syncing = True
    """False within `no_sync`."""
    on_backward: Callable[[], None] | None = None
    """To be called when a backward pass reaches the model's outputs."""
    latest_outputs: Sequence[weakref.ref[torch.Tensor]] = ()
    """Those of a forward pass that still awaits its backward pass, on more than one rank."""
    has_half_weights = False
    """Whether the model came with half-precision weights, or the engine makes such copies under mixed precision."""

    def __init__(self, module: nn.Module, setting: ComputeConfig, *, share_buffers: bool = False) -> None:
        self.module, self.setting = module, setting
        self._share_buffers = share_buffers and distributed.size() > 1
        self._buffer_sizes, self._stray_gradients = SizeCheck(), checks.RareEvent("an optimizer's step")
        self.deferred = False
        """Whether the last forward pass that recorded gradients ran under `no_sync`."""
        self.reduced: set[torch.Tensor] = set()
        """The parameters whose gradients the engine averages over ranks."""
        self.blank = set(map(canonical_fqn, meta_init.meta_names(module)))
        """The entries that came from the meta device and may have no values yet."""
        self.has_half_weights = any(parameter.dtype in master_weights.HALF for parameter in module.parameters())
        _check_same_on_all_ranks(module)
        named, unshared = (*module.named_parameters(), *module.named_buffers()), self.unshared()
        real = [tensor for name, tensor in named if not tensor.is_meta and name not in unshared]
        meta_init.materialise_buffers(module, setting.device)
        distributed.broadcast(real, setting.device)
        if setting.widens:
            master_weights.prepare_norms(module)
            master_weights.widen_partly_frozen_norms(module)
        self.place()
        self.parameters: set[torch.Tensor] = set(module.parameters())
        self.outline = ModelOutline(module, self.current)

    def unshared(self) -> set[str]:
        """The names of the tensors that each rank keeps as it built them."""
        return set()

    def place(self) -> None:
        """Put the parameters where training needs them. All ranks have rank 0's values by now."""
        meta_init.materialise_in_place(list(self.module.parameters()), self.setting.device)
        self.module.to(self.setting.device)
        if self.setting.widens:
            master_weights.widen(self.module.parameters())

    def after_boost(self) -> None:
        """`boost` is about to return. Any optimizer that came with the model has adopted it."""

    def before_compiled_block(self) -> BlockHook | None:
        """Any work that cannot be traced. It runs before each call of a compiled block, also a recomputation."""
        return None

    def refuse_changes(self) -> None:
        """Raise if the script has changed the model in a way that this engine would ignore or get wrong."""
        if distributed.size() > 1:
            self.outline.refuse_resized(self.reduced)

    def forward(self, args: Any, kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def generate(self, args: Any, kwargs: Any) -> Any:
        module: Any = self.module
        return module.generate(*args, **kwargs)

    def method_call(self) -> AbstractContextManager[None]:
        """Surrounds a call of any other method of the model. It may well be one that only a single rank makes."""
        return nullcontext()

    def no_sync(self) -> AbstractContextManager[None]:
        return self._not_syncing()

    @contextmanager
    def _not_syncing(self) -> Iterator[None]:
        before, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = before

    def leaves_gradients_local(self) -> bool:
        """Whether a backward pass that starts now leaves the averaging to `before_step`. All ranks answer alike."""
        return False

    def current(self, parameter: torch.Tensor) -> torch.Tensor:
        """What an optimizer updates in place of a parameter from before `boost`, or of a temporary copy."""
        return parameter

    def parameter_names(self) -> dict[torch.Tensor, str]:
        """Each parameter's name in a checkpoint."""
        entries = ModelLayout(self.module).tensors
        names: dict[torch.Tensor, str] = {p: canonical_fqn(n) for n, p in uncompiled(self.module).named_parameters()}
        return names | {tensor: name for name, tensor in entries.items() if tensor in names}

    @contextmanager
    def layout(self) -> Iterator[ModelLayout]:
        yield EngineLayout(self)

    def exact_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """This rank's part of each parameter and persistent buffer, in the precision in which it is trained.

        All ranks must call it. To change them, which only a model without an optimizer allows, write to them and call
        `after_weights_changed`.
        """
        buffers = persistent_buffers(self.module)
        yield from ((name, self.current(parameter)) for name, parameter in self.module.named_parameters())
        yield from ((name, buffer) for name, buffer in self.module.named_buffers() if name in buffers)

    def after_weights_changed(self) -> None:
        """Bring any copies of the weights up to date. All ranks must call it."""

    def after_backward(self, parameters: list[torch.Tensor]) -> None:
        """Finish the gradients of a backward pass for which `leaves_gradients_local` was true."""
        self.before_step(parameters)

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        """Finish the gradients that an optimizer is about to use."""

    def any_unaveraged(self, example: torch.Tensor | None, *, after_pass: bool) -> bool:
        """Whether any rank has a gradient that is not averaged yet. `example` is a parameter with one on this rank."""
        examples = [] if example is None else [example]
        return self.unaveraged_anywhere(examples, [example is not None], after_pass=after_pass)[0]

    def unaveraged_anywhere(self, parameters: list[torch.Tensor], here: list[bool], *, after_pass: bool) -> list[bool]:
        """For each parameter, whether any rank has a gradient that is not averaged yet. All ranks must call it.

        Right after a backward pass, ranks usually have all. Later they have none, unless a pass went unnoticed.
        """
        if after_pass:
            return checks.any_rank(ParallelGroup.everyone(), "the end of a backward pass", here)

        def too_late() -> str:
            return (
                f"'{self.parameter_names().get(parameters[here.index(True)])}' has a gradient on rank "
                f"{distributed.rank()} from a backward pass that other ranks did not make, and they have already taken "
                "the step. Add that term to the loss of booster.backward(), or make the pass on all ranks."
            )

        return self._stray_gradients.any_rank(ParallelGroup.everyone(), here, too_late)

    def after_step(self, parameters: list[torch.Tensor]) -> None:
        # Here rather than before each forward pass, as in DDP: buffers then agree whenever a checkpoint is taken, two
        # passes can share one backward, and a single rank can evaluate alone.
        if self._share_buffers and (buffers := persistent_buffers(self.module)):
            if problem := self._buffer_sizes.problem(buffers, ParallelGroup.everyone()):
                raise RuntimeError(problem)
            distributed.broadcast((buffer for buffer in buffers.values() if buffer is not None), self.setting.device)

    def before_zero_grad(self, parameters: list[torch.Tensor], set_to_none: bool) -> None:
        """The script has called `zero_grad`, on the model or on an optimizer."""

    def after_zero_grad(self, parameters: list[torch.Tensor]) -> None:
        """The gradients of these parameters are now None, or zeros that stand for a real gradient."""

    def mark_partial(self, why: str) -> None:
        self.partial = why

        def warn(module: nn.Module, entries: dict[str, Any], *_: object) -> None:
            if not any(isinstance(value, nn.Parameter) for value in entries.values()):  # layouts pass keep_vars
                warnings.warn(f"state_dict() is incomplete: {why}. Use booster.save_model().", stacklevel=1)

        self.module.register_state_dict_post_hook(warn)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def copy_module(self, memo: dict[int, Any]) -> nn.Module:
        return copy.deepcopy(self.module, memo)

    def refuse_blank_weights(self) -> None:
        if self.blank:
            with self.layout() as layout:
                here = _still_blank(self.blank, layout)
                filled = [
                    p
                    for name in sorted(self.blank & layout.tensors.keys())
                    for p in layout.pieces_of(name, layout.tensors[name])
                ]
            if names := {name for names in distributed.all_gather_object(here) for name in names}:
                raise RuntimeError(_blank_message(names))
            meta_init.check_initialisation(filled)
            self.blank.clear()


class EngineLayout(ModelLayout):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.module)
        self._blank, self._refuse_changes = engine.blank, engine.refuse_changes

    def before_save(self) -> None:
        if control.parting():  # An aborted collective may have left anything in the weights.
            raise CheckpointError(
                "The ranks have parted ways, so the model may be half updated and is not saved. Resume from the last "
                "checkpoint."
            )
        try:
            self._refuse_changes()
        except RuntimeError as error:  # The weights are still worth saving.
            warnings.warn(str(error), stacklevel=1)
        if names := _still_blank(self._blank, self):
            raise CheckpointError(_blank_message(names))

    def after_load(self, names: set[str], extra: dict[str, Any] | None) -> None:
        super().after_load(names, extra)
        self._blank.intersection_update(self.tensors.keys() - names)


def _still_blank(candidates: set[str], layout: ModelLayout) -> set[str]:
    pieces = (p for name in candidates & layout.tensors.keys() for p in layout.pieces_of(name, layout.tensors[name]))
    return {piece.name for piece in pieces if meta_init.is_uninitialized(piece.view)}


def _blank_message(names: set[str]) -> str:
    return (
        "The model was built on the meta device, and these weights have no values yet: "
        f"{join_truncated(sorted(names), 8)}. Call booster.load_model(), or initialise them, first."
    )


def _check_same_on_all_ranks(module: nn.Module) -> None:
    """A broadcast between tensors of different sizes would abort the process."""
    outline = []
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"'{name}' belongs to a lazy module and has no shape yet. Run a forward pass before boost()."
            )
        traits = [str(tensor.dtype), *["trainable"] * tensor.requires_grad, *["meta"] * tensor.is_meta]
        outline.append(f"'{name}' {list(tensor.shape)} ({', '.join(traits)})")
    first = distributed.broadcast_object(outline)
    pairs = zip([*first, "nothing"], [*outline, "nothing"], strict=False)
    for rank, difference in enumerate(
        distributed.all_gather_object(next((pair for pair in pairs if pair[0] != pair[1]), None))
    ):
        if difference is not None:
            raise ValueError(
                f"The model differs between ranks: rank 0 has {difference[0]} where rank {rank} has {difference[1]}. "
                "Build the same model on every rank."
            )
