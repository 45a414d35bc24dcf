"""A model and a batch, and their traces under each way of splitting them."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.planner import phantoms
from booster.planner.collectives import WithoutPeers
from booster.planner.gpu_kernels import GpuKernels
from booster.planner.layout import Layout, Split
from booster.planner.recorder import Recorder, Span
from booster.planner.repeats import Repeats
from booster.planner.splitting import Splitting
from booster.plugins import block_wrappers, half_weights, master_weights
from booster.plugins.batches import call_on_batch, leaves_of, map_batch, rows_of
from booster.plugins.blocks import find_blocks
from booster.plugins.hybrid.derive import find_policy
from booster.plugins.hybrid.head import output_layer
from booster.plugins.hybrid.isolation import isolated
from booster.plugins.hybrid.policy import Policy, joined
from booster.plugins.outputs import tensors_within
from booster.plugins.torch_internals import map_tensors, own_attributes, own_modules, own_parameters

Criterion = Callable[[Any, Any], torch.Tensor]


class _Pass(NamedTuple):
    """All that a trace depends on. Many layouts share one."""

    split: Split
    rows: int
    gathers_in_half: bool
    recompute: bool
    has_stages: bool
    is_hybrid: bool


class Workload:
    def __init__(self, model: nn.Module, batch: Any, criterion: Criterion | None, dtype: torch.dtype) -> None:
        """It keeps a copy of the model, with its parameters on the meta device and in the types that are trained."""
        self.dtype, self._criterion = dtype, criterion or _default_loss
        self.model = _copy(model, self._outline).train()
        self.batch = map_batch(lambda leaf: phantoms.stand_in(leaf) if torch.is_tensor(leaf) else leaf, batch)
        self.batch_size = rows_of(self.batch)
        self.batch_bytes = sum(leaf.nbytes for leaf in leaves_of(self.batch) if torch.is_tensor(leaf))
        self.blocks = find_blocks(self.model, None)
        self.is_language_model = (
            isinstance(self.batch, Mapping)
            and {"input_ids", "labels"} <= self.batch.keys()
            and output_layer(self.model) is not None
        )
        self._policies: dict[tuple[int, bool, bool, int], Policy] = {}
        self._splittings: dict[Split, Splitting] = {}
        self._traces: dict[_Pass, list[Span]] = {}

    def _outline(self, parameter: torch.Tensor) -> torch.Tensor:
        widens = self.dtype != torch.float32 and master_weights.needs_master(parameter)
        dtype = torch.float32 if widens else parameter.dtype
        return nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device="meta"), parameter.requires_grad)

    def policy(self, split: Split, *, pipeline: bool = False) -> Policy:
        """The one that `boost` would find. It raises ValueError if there is none."""
        key = split.tp_size, pipeline, split.sequence_parallel, split.ep_size
        if key not in self._policies:
            self._policies[key] = find_policy(self.model, key[0], pipeline=pipeline, sequences=key[2], ep_size=key[3])
        return self._policies[key]

    def layers(self) -> dict[str, nn.Module]:
        """Those that a pipeline divides among its stages."""
        lists = self.policy(Split(), pipeline=True).layer_lists
        members = ((name, own_modules(self.model.get_submodule(name))) for name in lists)
        return {joined(name, key): layer for name, layers in members for key, layer in layers.items()}

    def splitting(self, split: Split) -> Splitting:
        if split not in self._splittings:
            self._splittings[split] = Splitting(self.model, self.policy(split), split)
        return self._splittings[split]

    def trace(self, layout: Layout) -> list[Span]:
        """One microbatch's forward and backward pass through the whole model."""
        rows = -(-self.batch_size // layout.microbatches)
        in_half = layout.zero_stage > 1 and self.dtype != torch.float32
        key = _Pass(layout.split, rows, in_half, layout.recompute, layout.pp_size > 1, layout.is_hybrid)
        if key not in self._traces:
            try:
                self._traces[key] = isolated(partial(self._trace, key))
            except Exception as error:  # The model's own code may raise anything.
                reason = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
                raise ValueError(
                    f"A {type(self.model).__name__} does not run on this batch without weights ({reason}). Check that "
                    "the batch suits the model, and that no shape in the model depends on computed values."
                ) from error
        return self._traces[key]

    def _trace(self, kind: _Pass) -> list[Span]:
        model = self._local_model(kind)
        batch = map_batch(partial(_first_rows, kind.rows, self.batch_size), self.batch)
        if kind.is_hybrid and isinstance(batch, Mapping) and _has_cache(model):
            batch = {**batch, "use_cache": False}
        recorder = Recorder(model.parameters())
        names = [*self.blocks, *(self.layers() if kind.has_stages else ())]
        outermost = [name for name in names if not any(name.startswith(f"{other}.") for other in names)]
        repeats = Repeats({name: model.get_submodule(name) for name in outermost}, recorder)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(recorder.take_gradient)
        with GpuKernels(), WithoutPeers(splits_logits=self.splitting(kind.split).head is not None), recorder:
            loss = self._criterion(self._outputs(model, batch), batch)
            # Given a tensor, `backward` would switch the GPU's kernels off for blocks that are computed again.
            edge, gradient = get_gradient_edge(loss), torch.ones_like(loss)
            recorder.begin_backward()
            torch.autograd.backward(edge, gradient)
        recorder.stop()
        return repeats.spans()

    def _outputs(self, model: nn.Module, batch: Any) -> Any:
        """As the model that `boost` returns would give them."""
        with nullcontext() if self.dtype == torch.float32 else torch.autocast("cpu", self.dtype):
            outputs = call_on_batch(_Wrapper(model), batch)  # type: ignore[arg-type]
        return map_tensors(lambda tensor: tensor.float() if tensor.dtype == self.dtype else tensor, outputs)

    def _local_model(self, kind: _Pass) -> nn.Module:
        splitting = self.splitting(kind.split)

        def local(parameter: torch.Tensor) -> torch.Tensor:
            dtype = self.dtype if kind.gathers_in_half and parameter.is_floating_point() else parameter.dtype
            return phantoms.phantom_parameter(splitting.shapes[parameter], dtype, trained=parameter.requires_grad)

        model = _copy(self.model, local)
        scaled = [
            parameter
            for original, parameter in zip(self.model.parameters(), model.parameters(), strict=True)
            if original in splitting.of_experts
        ]
        for parameter in [*scaled, *(_untie(model) if kind.has_stages else ())]:
            if parameter.requires_grad:  # Booster multiplies these gradients as they arrive, which makes a copy.
                parameter.register_hook(torch.clone)
        if kind.gathers_in_half:
            names = {module: name for name, module in self.model.named_modules()}
            types = half_weights.norm_types(self.model, with_masters=True)
            half_weights.keep_norm_types({model.get_submodule(names[norm]): each for norm, each in types.items()})
        splitting.install(model)
        if kind.recompute:
            block_wrappers.recompute_blocks(dict.fromkeys(find_blocks(model, None, to_shard=False).values()))
            block_wrappers.leave_caches_out(model)
        return model


class _Wrapper(NamedTuple):
    module: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _has_cache(model: nn.Module) -> bool:
    return is_pretrained(model) and "use_cache" in inspect.signature(model.forward).parameters


def _copy(model: nn.Module, replace: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    others = [each for module in model.modules() for each in own_attributes(module) if torch.is_tensor(each)]
    memo = {id(tensor): phantoms.stand_in(tensor) for tensor in (*others, *model.buffers())}
    memo |= {id(parameter): replace(parameter) for parameter in model.parameters()}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"The plan works on a copy of the model, and a {type(model).__name__} cannot be copied ({error}). Plan "
            "before you give it that attribute."
        ) from error


def _untie(model: nn.Module) -> list[torch.Tensor]:
    """The first and the last stage each have their own copy of a tied embedding. Returns the copies."""
    seen: set[torch.Tensor] = set()
    copies: list[torch.Tensor] = []
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in seen:
                twin = phantoms.phantom_parameter(parameter.shape, parameter.dtype, trained=parameter.requires_grad)
                own_parameters(module)[name] = twin
                copies += [parameter, twin]
            seen.add(parameter)
    return list(dict.fromkeys(copies))


def _first_rows(count: int, rows: int, leaf: Any) -> Any:
    return leaf[:count] if torch.is_tensor(leaf) and leaf.ndim and len(leaf) == rows else leaf


def _default_loss(outputs: Any, batch: Any) -> torch.Tensor:
    """The model's own loss, or else one that depends on its first output and keeps nothing."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    results = [tensor for tensor in tensors_within(outputs if loss is None else loss) if tensor.requires_grad]
    if not results:
        raise ValueError("None of the model's outputs depends on a trainable weight.")
    return results[0].mean()
