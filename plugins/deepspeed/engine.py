"""A model under DeepSpeed, with guards where DeepSpeed alone would train differently from one process, or hang."""

import re
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io import ModelLayout
from booster.checkpoint_io.core.torch_internals import uncompiled
from booster.plugins import distributed, half_weights, huggingface, master_weights, meta_init
from booster.plugins.data import epoch_end
from booster.plugins.deepspeed import internals
from booster.plugins.deepspeed.collective_order import Lockstep
from booster.plugins.deepspeed.grad_placeholders import StandIns
from booster.plugins.deepspeed.masters import Master, Masters, MastersLayout
from booster.plugins.deepspeed.watched_parameter import watch
from booster.plugins.engine import ComputeConfig, Engine
from booster.plugins.model_changes import ModelOutline
from booster.plugins.torch_internals import after_engines, own_modules


class _Shell(nn.Module):
    """The root that DeepSpeed sees. It lets `generate` pass through the engine, and autocasts, which DeepSpeed ends."""

    def __init__(self, module: nn.Module, setting: ComputeConfig) -> None:
        super().__init__()
        self.module, self._setting = module, setting

    def forward(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        device, dtype = self._setting.device, self._setting.dtype
        with torch.autocast(device.type, dtype) if dtype != torch.float32 else nullcontext():
            return getattr(self.module, method)(*args, **kwargs)


class DeepSpeedEngine(Engine):
    """DeepSpeed starts when the model gets its optimizer, or at a stage 3 model's first pass if it has none."""

    def __init__(
        self,
        module: nn.Module,
        setting: ComputeConfig,
        config: dict[str, Any],
        *,
        check_order: bool,
        share_buffers: bool,
    ) -> None:
        self._config, self.stage = config, config["zero_optimization"]["stage"]
        self._mixed = setting.dtype != torch.float32
        self.in_plain_bf16 = config["bf16"]["enabled"] and not self._mixed
        """Whether the weights, gradients and optimizer state are all bf16, with no fp32 masters."""
        self._norm_types = half_weights.norm_types(module, with_masters=True) if self._mixed else {}
        if self._mixed:
            master_weights.prepare_norms(module)
        self._lockstep = Lockstep(module) if check_order and self.stage > 1 and distributed.size() > 1 else None
        self._masters, self._stand_ins = Masters(), StandIns()
        self.zero: internals.Zero | None = None
        self.used: set[torch.Tensor] = set()
        """The parameters that have a gradient. DeepSpeed gives the others zeros, and so would decay them."""
        self.zeroed: set[torch.Tensor] = set()
        """Those that `zero_grad(set_to_none=False)` has left a gradient of zeros, with which they step if unused."""
        self._stepped: set[torch.Tensor] = set()
        """Those of the last step. DeepSpeed has freed their gradients, which plain PyTorch keeps until `zero_grad`."""
        self._awaiting_end = self._has_stepped = False
        self.arrivals = 0
        """How many gradients the backward passes have given to parameters so far."""
        super().__init__(module, setting, share_buffers=share_buffers)
        self.has_half_weights = True
        if self.stage == 3:
            self.mark_partial("parameters are empty between uses under DeepSpeed's stage 3")

    def place(self) -> None:
        if self.stage < 3:
            for parameter in self.module.parameters():
                parameter.data = parameter.data.contiguous()
            if not self._mixed:  # Otherwise `start` places them, or `after_boost` if no optimizer comes.
                super().place()
            return
        for encoder in (module for module in self.module.modules() if isinstance(module, nn.TransformerEncoder)):
            encoder.use_nested_tensor = False  # its fast path reads the layers' weights without calling them
        device = self.setting.device
        with internals.partitioner(self._config, device) as partition:
            for parameter in self.module.parameters():
                meta_init.materialise_in_place([parameter], device)
                start, count = internals.stage3_range(parameter.numel())
                parameter.data = whole = parameter.data.contiguous()
                if self._mixed and parameter.is_floating_point():
                    parameter.data = whole.to(self.setting.dtype)
                partition(parameter)
                values = internals.working_copy(parameter, start, count)
                if values.dtype != whole.dtype:  # a frozen parameter too must be saved as it came
                    values = whole.view(-1)[start : start + count].to("cpu", copy=True)
                self._masters[parameter] = Master(start, values)
                watch(parameter)
        self.module.to(device)
        self._masters.mark_in_step()

    def after_boost(self) -> None:
        """Below stage 3, a model that DeepSpeed has not started on keeps its types. It may be an average, say."""
        if self.zero is None and self.stage < 3:
            super().place()

    def _place_working_copies(self) -> dict[torch.Tensor, torch.Tensor]:
        """Stages 1 and 2: put the fp32 weights on the device as bf16, one at a time. Returns what they all were."""
        device = self.setting.device
        originals: dict[torch.Tensor, torch.Tensor] = {}
        for parameter in self.module.parameters():
            meta_init.materialise_in_place([parameter], torch.device("cpu"))
            original = parameter.data
            narrows = original.dtype == torch.float32
            originals[parameter] = original.cpu()
            parameter.data = original.to(device, self.setting.dtype if narrows else original.dtype)
        self.module.to(device)
        return originals

    def start(self, optimizer: Optimizer | None) -> internals.Zero:
        """`optimizer` holds the parameters to train, and will be given DeepSpeed's flat partitions of them."""
        self._masters.absorb_edits(self.module, _refuse)
        # DeepSpeed casts all parameters, and makes its masters from the bf16 copies. That would round the weights.
        originals = self._place_working_copies() if self._mixed and self.stage < 3 else {}
        shell = _Shell(self.module, self.setting)
        if self.stage == 3:
            _undo_compile(shell)
        zero = self.zero = internals.Zero(shell, optimizer, self._config, self.setting.device)
        # DeepSpeed's hooks on autograd's nodes would keep it and the model alive for good.
        destroy = weakref.finalize(self, zero.engine.destroy)
        destroy.atexit = False
        for parameter in self.module.parameters():
            before = self._masters.get(parameter)
            if (span := zero.ranges.get(parameter)) is not None:
                self._masters[parameter] = Master(span.start, span.of(span.flat))
                if parameter in originals:
                    self._masters.take_exact(parameter, originals.pop(parameter))
                elif before is not None:
                    span.of(span.flat).copy_(before.values)
            elif parameter in originals:
                self._keep_frozen(parameter, originals.pop(parameter))
            elif before is not None and before.values.dtype == parameter.dtype:
                self._masters[parameter] = Master(
                    before.start, internals.working_copy(parameter, before.start, len(before.values))
                )
        for trained_parameter, span in zero.ranges.items():
            if (trained_parameter.dtype, trained_parameter.device) != (span.flat.dtype, span.flat.device):
                watch(trained_parameter)  # Otherwise each step takes over the parameter's values anyway.
        self._masters.mark_in_step()
        self.outline = ModelOutline(self.module, self.current)
        half_weights.keep_norm_types(self._norm_types)
        if self._lockstep is not None:
            zero.guard(self._lockstep)
        if optimizer is not None:
            zero.before_reducing(self._stand_ins.lift)
        me = weakref.ref(self)  # the collector cannot see cycles through a tensor's hooks
        for number, each in enumerate(zero.ranges):
            weakref.finalize(self, each.register_hook(partial(_before_gradient, me)).remove)
            weakref.finalize(self, each.register_post_accumulate_grad_hook(partial(_after_gradient, me, number)).remove)
        self.reduced = set(zero.ranges)
        return zero

    def _keep_frozen(self, parameter: torch.Tensor, original: torch.Tensor) -> None:
        """A frozen weight must be saved as it came. One in fp32 stays on the host for that, and bf16 computes."""
        if original.dtype == torch.float32:
            self._masters[parameter] = Master(0, original.view(-1))
            watch(parameter)
        elif original.dtype != parameter.dtype:
            parameter.data = original.to(parameter.device)

    def refuse_blank_weights(self) -> None:
        if self.blank:
            self._masters.absorb_edits(self.module, _refuse)
        super().refuse_blank_weights()

    def refuse_changes(self) -> None:
        self.outline.refuse_converted(self.reduced)
        if self.stage < 3:
            self.outline.refuse_resized(self._masters)
        else:
            self.outline.refuse_added()
            self._masters.report_lost_edits(self.module, _refuse)

    def forward(self, args: Any, kwargs: Any) -> Any:
        return self._run("__call__", args, kwargs)

    def generate(self, args: Any, kwargs: Any) -> Any:
        if self.stage == 3 and distributed.size() > 1:
            kwargs = huggingface.in_lockstep(self.module, kwargs)
        with torch.no_grad():
            return self._run("generate", args, kwargs)

    def _run(self, method: str, args: Any, kwargs: Any) -> Any:
        if self.zero is None and self.stage < 3:
            return getattr(self.module, method)(*args, **kwargs)
        if self.stage == 3:
            epoch_end.meet(self.setting.device)
        # Gathered parameters outlive the pass, so they must not be inference tensors.
        recording = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(recording):
            zero = self.zero or self.start(None)
            zero.end_backward()
            if self._lockstep is not None:
                self._lockstep.before_forward(recording=recording)
            with torch.autocast(self.setting.device.type, enabled=False):
                outputs = zero.engine(method, *args, **kwargs)
        if self._lockstep is not None and self.stage == 3:
            self._lockstep.after_forward()
        return outputs

    def no_sync(self) -> AbstractContextManager[None]:
        if self.stage == 1:
            return super().no_sync()
        warnings.warn(
            "no_sync has no effect under DeepSpeed's stages 2 and 3: gradients accumulate in their partitions, with "
            "the same result.",
            stacklevel=1,
        )
        return nullcontext()

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self.lift_stand_ins()
        self._started().end_backward()
        try:
            self._started().engine.backward(loss.reshape(()), retain_graph=retain_graph)
        except RuntimeError as error:
            if self.stage == 3 and re.search(r"[(\[]0[)\]]", str(error)):  # It has met an empty parameter.
                raise RuntimeError(internals.NOT_GATHERED) from error
            raise
        if self.syncing:
            self.hide_gradients()

    def hide_gradients(self) -> None:
        """Average the gradients into the partitions, and leave a `.grad` that says where they are."""
        self.finish_gradients(after_pass=True)
        self.place_stand_ins()

    def place_stand_ins(self) -> None:
        self._stand_ins.place(self.used)

    def _prepare_for_gradient(self) -> None:
        self.lift_stand_ins()
        if self.stage == 2 and not self._awaiting_end:
            self._started().end_backward()  # DeepSpeed may have missed the end of the pass before.

    def _note_gradient(self, parameter: torch.Tensor, number: int) -> None:
        if self.stage > 1 and not self._awaiting_end:
            self._awaiting_end = True
            after_engines(self._backward_ended)
        elif self.stage == 1 and self.on_backward is not None and self.syncing and self.module.training:
            self.on_backward()  # The pass may have come by a way that no hook on the outputs sees.
        self._started().unreduced.add(number)
        self.used.add(parameter)
        self.arrivals += 1
        if self._lockstep is not None:
            self._lockstep.note(-2 - number)

    def _backward_ended(self) -> None:
        """Finish a backward pass, also one that another model's optimizer, or the loss itself, began."""
        self._awaiting_end = False
        if not self._started().unreduced:
            self._stand_ins.place(parameter for parameter in self.used if parameter.grad is None)

    def finish_gradients(self, *, after_pass: bool = False) -> None:
        """Make the partitions hold the average of all gradients so far. All ranks must call it."""
        self.lift_stand_ins()
        zero = self._started()
        zero.end_backward()
        self._awaiting_end = False
        if self.stage > 1 and (missed := next((p for p in self.used if p.grad is not None), None)) is not None:
            raise RuntimeError(
                f"DeepSpeed has not reduced the gradient of '{self.parameter_names()[missed]}'. That happens in a leaf "
                "module whose inputs need no gradient. Take it out of the config's leaf_module."
            )
        if self.stage == 1:
            here = [parameter.grad is not None for parameter in zero.ranges]
            anywhere = self.unaveraged_anywhere(list(zero.ranges), here, after_pass=after_pass)
            for parameter in (parameter for parameter, used in zip(zero.ranges, anywhere, strict=True) if used):
                self.used.add(parameter)
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            if any(anywhere):
                zero.reduce_local_gradients()

    def has_gradients(self) -> bool:
        """Whether any are left after those that the script has set to None or zeroed."""
        return not self.used.issubset(self._stand_ins.dropped())

    def gradients(self) -> list[torch.Tensor]:
        held = self._started().gradients() if self.used else {}
        return [values for parameter, values in held.items() if parameter in self.used]

    def step(self) -> bool:
        """Returns False if DeepSpeed skipped it."""
        if self._masters.absorb_edits(self.module, _refuse) and self._mixed and self._has_stepped:
            warnings.warn(
                "The script changes weights between steps. Under DeepSpeed with bf16 it sees only their bf16 copies, "
                "so a change of less than about 0.4% is lost. For exact edits, use the plugin 'zero2' or 'zero3'.",
                stacklevel=1,
            )
        self._has_stepped = True
        if self._lockstep is not None:
            self._lockstep.before_step()
        stepped = self._started().step() if self.used else True
        self._masters.mark_in_step()
        self._stepped = self.used | self.zeroed
        self.used.clear()
        self.zeroed.clear()
        return stepped

    def lift_stand_ins(self) -> None:
        if dropped := self._stand_ins.lift():
            self.after_zero_grad(dropped)

    def before_zero_grad(self, parameters: list[torch.Tensor], set_to_none: bool) -> None:
        if set_to_none:
            self.zeroed.difference_update(parameters)
        else:
            self.zeroed |= (self.used | self._stepped).intersection(parameters)
        self._stepped.difference_update(parameters)

    def after_zero_grad(self, parameters: list[torch.Tensor]) -> None:
        self._stand_ins.lift()
        if self.zero is not None:
            self.zero.end_backward()
        if self.used.issubset(parameters):
            if self.used:
                self._started().discard_gradients()
        else:
            held = self._started().gradients()
            for parameter in held.keys() & set(parameters):
                held[parameter].zero_()
        self.used.difference_update(parameters)

    def exact_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        self._masters.absorb_edits(self.module, _refuse)
        names = {tensor: name for name, tensor in super().exact_weights()}
        if self.stage == 3:
            yield from ((names.pop(parameter), master.values) for parameter, master in self._masters.items())
        elif self.zero is not None and self._mixed:
            yield from ((names.pop(p), values) for p, values in self.zero.whole_masters(self.setting.device))
            frozen = (parameter for parameter in self._masters if parameter not in self.reduced)
            yield from ((names.pop(p), self._masters[p].values.view(p.shape)) for p in frozen)
        yield from ((name, tensor) for tensor, name in names.items())

    def after_weights_changed(self) -> None:
        self._masters.write_working_copies()
        if self.zero is not None:
            self.zero.share_working_copies()
        self._masters.mark_in_step()

    def stored_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        return self._masters[parameter].values.dtype if parameter in self._masters else parameter.dtype

    def _started(self) -> internals.Zero:
        if self.zero is None:
            raise RuntimeError("This model has no optimizer. Pass one to boost() with it.")
        return self.zero

    @contextmanager
    def layout(self) -> Iterator[ModelLayout]:
        yield MastersLayout(self, self._masters, self.zero.share_working_copies if self.zero else lambda: None)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().load_state_dict(state_dict, *args, **kwargs)
        self._masters.absorb_edits(self.module, _refuse)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if parameter in self._masters and name in state_dict:
                self._masters.take_exact(parameter, state_dict[name])
        return result

    def copy_module(self, memo: dict[int, Any]) -> nn.Module:
        raise TypeError("A model under DeepSpeed cannot be copied. Copy it before boost().")


def _undo_compile(parent: nn.Module) -> None:
    """Stage 3 replaces each module's table of parameters, and `torch.compile`'s wrapper passes that on wrongly."""
    for name, child in own_modules(parent).items():
        if child is not None:
            if uncompiled(child) is not child:
                warnings.warn(
                    "torch.compile has no effect under DeepSpeed's stage 3, which gathers parameters in hooks on every "
                    "module. To compile, use the plugin 'zero3'.",
                    stacklevel=1,
                )
                own_modules(parent)[name] = uncompiled(child)
            _undo_compile(uncompiled(child))


def _before_gradient(engine: Callable[[], DeepSpeedEngine | None], _: object) -> None:
    if (alive := engine()) is not None:
        alive._prepare_for_gradient()


def _after_gradient(engine: Callable[[], DeepSpeedEngine | None], number: int, parameter: torch.Tensor) -> None:
    if (alive := engine()) is not None:
        alive._note_gradient(parameter, number)


def _refuse(message: str) -> None:
    raise RuntimeError(message)
