"""`ddp`: every rank holds the whole model, and DistributedDataParallel averages the gradients."""

import inspect
import warnings
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from booster.plugins import checks, distributed, gradients, sparse_gradients
from booster.plugins.base import Plugin
from booster.plugins.colossalai_options import DDP, accepting
from booster.plugins.engine import ComputeConfig, Engine
from booster.plugins.groups import ParallelGroup
from booster.plugins.torch_internals import after_backward, prepare_reducer, will_run


class DDPEngine(Engine):
    """DDP is told which parameters to wait for when the backward pass starts.

    Left alone, it would decide that from the forward pass's outputs, and fail on a loss with any other term.
    """

    def __init__(self, module: nn.Module, setting: ComputeConfig, *, share_buffers: bool, **options: Any) -> None:
        super().__init__(module, setting, share_buffers=share_buffers)
        self.reduced = {parameter for parameter in module.parameters() if parameter.requires_grad}
        self._ddp = None
        self._armed = False
        """Whether DDP is to average the gradients of the next backward pass, or of the one under way."""
        self._reducing = False
        self._expected: set[torch.Tensor] = set()
        """The parameters whose next gradient DDP will average."""
        self._unaveraged = gradients.LocalGradients()
        self._stubs: dict[torch.Tensor, tuple[Node, torch.Tensor]] = {}
        """For each parameter, the node that accumulates its gradient, and a tensor that depends on it alone."""
        if self.reduced and distributed.size() > 1:
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # torch 2.13
            options["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
            self._ddp = DistributedDataParallel(module, init_sync=False, **options)
            if sparse_gradients.has_sparse_gradients(module):
                self._ddp.register_comm_hook(self._ddp.process_group, sparse_gradients.average_bucket)
            self._add_hooks()

    @torch.enable_grad()
    def _add_hooks(self) -> None:
        me = weakref.ref(self)  # The collector cannot see cycles through a tensor's hooks.
        for parameter in self.reduced:
            accumulator = get_gradient_edge(parameter).node
            self._stubs[parameter] = accumulator, parameter.sum()
            before = accumulator.register_prehook(partial(_before_gradient, me, parameter))
            after = parameter.register_post_accumulate_grad_hook(
                partial(_after_gradient, self._expected, self._unaveraged)
            )
            weakref.finalize(self, before.remove)
            weakref.finalize(self, after.remove)

    def forward(self, args: Any, kwargs: Any) -> Any:
        if self._ddp is None or not torch.is_grad_enabled():
            return super().forward(args, kwargs)
        self.deferred, self._armed, self._reducing = not self.syncing, self.syncing, False
        self._expected.clear()
        # With a static graph, DDP counts the gradients of the first step and needs no help.
        with nullcontext() if self._ddp.static_graph and self.syncing else self._ddp.no_sync():
            return self._ddp(*args, **kwargs)

    def leaves_gradients_local(self) -> bool:
        return self._ddp is not None and not self._armed

    def _expect_gradient(self, parameter: torch.Tensor) -> None:
        if self._ddp is None or not self._armed:
            return
        if not self._reducing:
            self._start_reduction(self._ddp)
        elif parameter not in self._expected and not self._ddp.static_graph:
            raise RuntimeError(
                f"DDP had not expected a gradient for '{self.parameter_names()[parameter]}'. That happens with "
                "reentrant activation checkpointing. Checkpoint with use_reentrant=False, or if each step uses every "
                "parameter, pass the plugin option find_unused_parameters=False (static_graph=True if a parameter "
                "serves several checkpointed calls)."
            )

    def _start_reduction(self, ddp: DistributedDataParallel) -> None:
        checks.note_progress("a backward pass")  # Otherwise a rank that skips a step would drift away unnoticed.
        self._reducing = True
        after_backward(self._end_reduction)
        if ddp.find_unused_parameters and not ddp.static_graph:
            used = {parameter: stub for parameter, (node, stub) in self._stubs.items() if will_run(node)}
            self._expected.update(used)
            self._unaveraged.clear()  # DDP averages the earlier gradients of unused parameters too.
            prepare_reducer(ddp, list(used.values()))
        else:
            self._expected.update(self.reduced)
            if not ddp.static_graph:
                prepare_reducer(ddp, [])

    def _end_reduction(self) -> None:
        self._armed = self._reducing = False

    def after_backward(self, parameters: list[torch.Tensor]) -> None:
        self._average_rest(parameters, after_pass=True)

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        self._average_rest(parameters, after_pass=False)

    def _average_rest(self, parameters: list[torch.Tensor], *, after_pass: bool) -> None:
        """Average what DDP has not: the gradients of a backward pass that followed no call of its `forward`."""
        ours = [parameter for parameter in parameters if parameter in self.reduced]
        anywhere = self.unaveraged_anywhere(ours, self._unaveraged.take(ours), after_pass=after_pass)
        gradients.average(list(compress(ours, anywhere)), self.setting.device, ParallelGroup.everyone())
        self._expected.difference_update(ours)

    def after_zero_grad(self, parameters: list[torch.Tensor]) -> None:
        self._unaveraged.forget(parameters)


def _before_gradient(engine: Callable[[], DDPEngine | None], parameter: torch.Tensor, _: object) -> None:
    if (alive := engine()) is not None:
        alive._expect_gradient(parameter)


def _after_gradient(expected: set[torch.Tensor], unaveraged: gradients.LocalGradients, parameter: torch.Tensor) -> None:
    if parameter in expected:
        expected.discard(parameter)
        unaveraged.forget([parameter])
    else:
        unaveraged.note(parameter)


@accepting(DDP)
@dataclass(kw_only=True, eq=False)
class TorchDDPPlugin(Plugin):
    """Data parallelism with a full copy of the model and of the optimizer's state on each rank."""

    find_unused_parameters: bool | None = None
    """Cope with parameters that a rank does not use in a step, which would otherwise hang the others. On unless
    `static_graph` is. Turn it off for a little speed, or for reentrant activation checkpointing."""
    broadcast_buffers: bool = True
    """Give all ranks the buffers of rank 0, such as BatchNorm's statistics, after each step."""
    bucket_cap_mb: float = 25
    gradient_as_bucket_view: bool = False
    static_graph: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("find_unused_parameters", self.find_unused_parameters in (True, False, None), "True or False")
        self._require(
            "bucket_cap_mb", isinstance(self.bucket_cap_mb, int | float) and self.bucket_cap_mb > 0, "positive"
        )

    def label(self) -> str:
        return "ddp"

    def make_engine(self, module: nn.Module) -> Engine:
        find_unused = self.find_unused_parameters
        if find_unused is None and distributed.size() > 1:  # torch would advise against an option that nobody passed.
            warnings.filterwarnings("ignore", "find_unused_parameters=True was specified in DDP constructor")
        return DDPEngine(
            module,
            self.setting,
            share_buffers=self.broadcast_buffers,
            find_unused_parameters=not self.static_graph if find_unused is None else find_unused,
            bucket_cap_mb=self.bucket_cap_mb,
            gradient_as_bucket_view=self.gradient_as_bucket_view,
            static_graph=self.static_graph,
        )
