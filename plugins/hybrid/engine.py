"""A model under any mix of data, tensor, pipeline, context and expert parallelism."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from booster.checkpoint_io import ModelLayout, Piece
from booster.checkpoint_io.core.geometry import Shape
from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.checkpoint_io.layouts.pieces import tensor_pieces
from booster.plugins import huggingface
from booster.plugins.buffers import persistent_buffers
from booster.plugins.checks import RareEvent
from booster.plugins.engine import BlockHook, ComputeConfig, EngineLayout
from booster.plugins.fsdp.sharding import Sharding, ShardingOptions, warn_of_no_sync
from booster.plugins.hybrid.context import ContextParallel
from booster.plugins.hybrid.experts import ExpertPlan, mark_rank_local, rank_local_names
from booster.plugins.hybrid.grad_sync import Averaging
from booster.plugins.hybrid.head import SplitHead, output_layer, split_output_layer
from booster.plugins.hybrid.inner_outputs import guard_inner_outputs
from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.hybrid.microbatches import BatchSharing
from booster.plugins.hybrid.pipeline import Pipeline
from booster.plugins.hybrid.policy import Policy
from booster.plugins.hybrid.random_streams import has_dropout
from booster.plugins.hybrid.shard_spec import ShardSpecs, named_tensors
from booster.plugins.hybrid.side_terms import SideTerms, parameters_used_since
from booster.plugins.hybrid.stages import Handover, Stages, layer_list
from booster.plugins.hybrid.tensor import TensorParallel
from booster.plugins.hybrid.tensor_plan import TensorPlan
from booster.plugins.model_changes import EditWatch
from booster.plugins.reducer import ReducingEngine
from booster.plugins.torch_internals import next_node_number


@dataclass
class Splitting:
    policy: Policy
    stages: int
    layers_per_stage: Sequence[int] | None
    sequences: bool
    loss_parallel: bool
    compiled: bool
    sharding: ShardingOptions | None
    share_buffers: bool


@dataclass
class Opaque:
    """Keeps a `Handover` from the wrapper, which would widen its tensors to fp32."""

    handover: Handover


class _Root(nn.Module):
    """FSDP's root, around the model: a stage leaves the model's own call by an exception."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class HybridEngine(ReducingEngine):
    def __init__(self, module: nn.Module, setting: ComputeConfig, grid: ParallelDims, splitting: Splitting) -> None:
        """Everything is planned, and so checked, before the model is changed."""
        self.grid, self._splitting = grid, splitting
        self.specs = specs = ShardSpecs.whole(module, grid.data)
        policy = splitting.policy
        mark_rank_local(module, grid, specs)
        self._tensor_plan = TensorPlan(module, policy, grid.tensor, specs) if grid.tensor.size > 1 else None
        self._sequence_layers: list[nn.Module] = []
        self._whole_sequences: list[nn.Module] = []
        if self._tensor_plan is not None and splitting.sequences:
            if policy.experts:
                raise ValueError("Sequence parallelism does not work with experts. Turn it off.")
            self._sequence_layers = list(layer_list(module, policy, "Sequence parallelism").children())
            self._whole_sequences = self._tensor_plan.split_sequences(self._sequence_layers)
        self._experts = ExpertPlan(module, policy, grid, specs) if grid.experts.size > 1 else None
        self._context, self._output_layer = None, None
        if grid.context.size > 1:
            self._context = ContextParallel(module, grid.context, grid.tensor.size, setting.device)
            self._output_layer = output_layer(module)
        if self._tensor_plan is not None and splitting.loss_parallel:
            self._output_layer = split_output_layer(module, self._tensor_plan)
        self._stages, self.pipeline = None, None
        if grid.pipeline.size > 1:
            self._stages = Stages(module, policy, grid, specs, splitting.stages, splitting.layers_per_stage)
            self.pipeline = Pipeline(module, grid, splitting.stages, setting.device)
        self._turn: tuple[int, Handover | None] | None = None
        self._seed: int | None = None
        self._has_cache = is_pretrained(module) and "use_cache" in inspect.signature(module.forward).parameters
        self.averaging = Averaging(grid, specs, setting.device)
        split = self._tensor_plan.split_modules() if self._tensor_plan else []
        split += [inner for layer in self._sequence_layers for inner in layer.modules()]
        split += self._context.divided_modules() if self._context else []
        self._side_terms = SideTerms(module, split, self._stages.early_modules if self._stages else ())
        self._first_node_after_forward = 0
        super().__init__(module, setting)
        # These gradients are multiplied by the number of ranks that each compute only a part of them.
        self._summed = {
            p for p in self.parameters if specs[p].factor != (stages.size if (stages := specs[p].stages) else 1)
        }
        self._steps = 0
        self._buffer_problems, self.batches = RareEvent("the sharing of buffers"), BatchSharing(grid, setting.device)
        self._watch_for_edits()
        self.reduced = set(self.parameters)
        self.has_half_weights |= self._sharding is not None
        self.reducer = self.averaging.make_reducer(module, paced=self._experts is not None)
        if self._experts is not None:
            self._experts.pace(self.reducer)
        self._watch()
        if specs.is_split():
            self.mark_partial("this rank has only a part of the model")
        guard_inner_outputs(
            module,
            policy,
            pipeline=self._stages is not None,
            tensor=self._tensor_plan is not None,
            sequences=bool(self._sequence_layers),
        )

    def _watch(self) -> None:
        for parameter in self.parameters:
            if not isinstance(parameter, DTensor):
                self.averaging.watch(parameter, parameter)

    def unshared(self) -> set[str]:
        return rank_local_names(self.module)

    def place(self) -> None:
        module, device, grid, specs = self.module, self.setting.device, self.grid, self.specs
        self._tensor: TensorParallel | None = None
        if (plan := self._tensor_plan) is not None:
            reseeds = not self._splitting.compiled or has_dropout(module)
            self._tensor = TensorParallel(
                plan, grid.tensor, device, self._sequence_layers, self._whole_sequences, reseeds_in_layers=reseeds
            )
        if self._experts is not None:
            self._experts.install()
        if self._context is not None:
            self._context.install(nullcontext if self._tensor is None else self._tensor.whole_sequences)
        by_vocabulary = self._tensor if self._splitting.loss_parallel else None
        self._head = None if self._output_layer is None else SplitHead(self._output_layer, grid, by_vocabulary)
        specs.shrink(module, device)
        self._root, self._sharding = _Root(module), None
        if (options := self._splitting.sharding) is None:
            super().place()
        else:
            named = dict(module.named_parameters())
            ignored = {p for name, p in named.items() if not specs.by_name[name].held or not specs.by_name[name].data}
            options = replace(
                options,
                blocks={name: block for name, block in options.blocks.items() if set(block.parameters()) - ignored},
                apart={
                    e: grid.expert_data
                    for e in (self._experts.counts if self._experts else ())
                    if set(e.parameters()) - ignored
                },
                meshes={peers: groups.mesh for peers, groups in grid.shard_groups.items()},
                ignored=ignored,
                on_gradient=self.averaging.watch,
            )
            self._sharding = Sharding(self._root, self.setting, grid.data, options)
        specs.follow(module)

    def batch_seed(self) -> int:
        """A number that is the same on all tensor peers, from which a batch's passes take their seeds."""
        if self._tensor is None and self._context is None:
            return 0
        seed = self._tensor.shared_seed() if self._tensor else int(torch.randint(1 << 31, (), device="cpu"))
        return seed if self._context is None else hash((seed, self.grid.context.rank))

    def before_compiled_block(self) -> BlockHook | None:
        return self._tensor.before_compiled_block if self._tensor is not None and self._sequence_layers else None

    @contextmanager
    def turn(self, stage: int, received: Handover | None, seed: int) -> Iterator[None]:
        """Within it, a call of the model runs one stage."""
        self._turn, self._seed = (stage, received), seed
        try:
            with self._not_syncing():  # The gradients are averaged after the last microbatch.
                yield
        finally:
            self._turn = self._seed = None

    def switches(self) -> str:
        """What decides the form of a `Handover`, besides the batch."""
        return "" if self._stages is None else str(self._stages.routers.is_on())

    def forward(self, args: Any, kwargs: Any) -> Any:
        if self._turn is None and self._stages is None:
            self.batches.check_direct_call((args, kwargs))
        if self._turn is not None and self._has_cache:
            huggingface.warn_if_cache_joins_sequences(self.module, kwargs)
            kwargs = {**kwargs, "use_cache": False}
        if self._stages is None:
            return self._run(partial(super().forward, args, kwargs))
        if self._turn is None:
            raise RuntimeError(
                "This rank has only a part of the model. Use booster.execute_pipeline(), which suits every plugin."
            )
        call = partial(super().forward, args, kwargs)
        outputs = self._run(partial(self._stages.run, self._turn[0], call, self._turn[1], kwargs))
        if not isinstance(outputs, Handover):
            return outputs
        self._side_terms.warn_of_stored_terms(outputs)
        return Opaque(outputs)

    def check_loss(self, loss: torch.Tensor) -> None:
        """All ranks hear of a problem when the gradients are averaged."""
        if self._summed:
            used = parameters_used_since(loss, self._first_node_after_forward)
            self.averaging.misused.update(self._summed.intersection(used))

    def generate(self, args: Any, kwargs: Any) -> Any:
        if self._stages is not None:
            raise RuntimeError(
                "generate() does not run in a pipeline. Save the model, and open it with from_pretrained."
            )
        if self.grid.experts.size > 1:
            kwargs = huggingface.in_lockstep(self.module, kwargs)
        with torch.no_grad():
            return self._run(partial(super().generate, args, kwargs), split_sequences=False)

    def _run(self, compute: Callable[[], Any], *, split_sequences: bool = True) -> Any:
        if recording := torch.is_grad_enabled():
            self.reducer.before_forward()
            self._watch()  # Some may have been unfrozen.
            self._side_terms.warn_of_hooks()
            self.averaging.warn_of_unaveraged_updates()
        seed = self.batch_seed() if self._seed is None else self._seed
        with ExitStack() as stack:
            if self._context is not None and split_sequences:
                stack.enter_context(self._context.one_pass(seed))
            if self._head is not None and split_sequences:
                stack.enter_context(self._head.one_pass())
            if self._tensor is not None:
                stack.enter_context(self._tensor.one_pass(seed, split_sequences=split_sequences))
            if self._sharding is None:
                outputs = compute()
            else:
                outputs = self._sharding.run(partial(self._root, compute), for_backward=recording)
        self._first_node_after_forward = next_node_number()
        return outputs

    def _watch_for_edits(self) -> None:
        """A script edits weights once before training, or after every step. So two looks at their values suffice."""
        split = (p for p in self.parameters if self.specs[p].cut and self.specs[p].data)
        self._edits = EditWatch(split, by_value=self._steps < 2)

    def _warn_of_edits(self) -> None:
        if self._edits.edited() is not None:
            warnings.warn(
                "The script has changed a weight of which this rank has only a part. That is right for an element-wise "
                "edit, but an index or a norm refers to the part alone. Make such a change before boost().",
                stacklevel=1,
            )

    def refuse_changes(self) -> None:
        self.outline.refuse_resized(self.parameters)
        self._warn_of_edits()
        if self.partial:
            self.outline.refuse_added()
        if self._sharding is not None:
            self._sharding.refuse_changes()

    def after_weights_changed(self) -> None:
        self._watch_for_edits()
        self._reshard()

    def method_call(self) -> AbstractContextManager[None]:
        return nullcontext() if self._sharding is None else self._sharding.method_call()

    def no_sync(self) -> AbstractContextManager[None]:
        if self._sharding is not None:
            warn_of_no_sync()
        return super().no_sync()

    def has_collectives(self) -> bool:
        return self._experts is not None or not self.can_overlap()

    def can_overlap(self) -> bool:
        """FSDP overlaps its own reductions. A model that divides its own experts exchanges tokens out of sight."""
        return self._sharding is None and not self.unshared() and not super().has_collectives()

    def current(self, parameter: torch.Tensor) -> torch.Tensor:
        return parameter if self._sharding is None else self._sharding.current(parameter)

    def _reshard(self) -> None:
        if self._sharding is not None:
            self._sharding.reshard()

    def parameter_names(self) -> dict[torch.Tensor, str]:
        self._reshard()
        return super().parameter_names()

    def finish_gradients(self, parameters: list[torch.Tensor], *, after_pass: bool) -> None:
        if self._sharding is not None:
            self._sharding.before_step(parameters)
        self.averaging.finish(self, [each for each in parameters if each in self.parameters], after_pass=after_pass)

    def after_step(self, parameters: list[torch.Tensor]) -> None:
        self._steps += 1
        self._watch_for_edits()
        if self._sharding is not None:
            self._sharding.after_step(parameters)
        if self._splitting.share_buffers and self.grid.data.size > 1 and (buffers := persistent_buffers(self.module)):
            specs = self.specs.by_name
            held = {
                name: each for name, each in buffers.items() if each is not None and name in specs and specs[name].held
            }
            if problem := self._buffer_problems.first_problem(self._buffer_sizes.problem(held, self.grid.data)):
                raise RuntimeError(problem)
            for peers in dict.fromkeys([self.grid.data, self.grid.expert_data]):
                peers.broadcast((each for name, each in held.items() if specs[name].data is peers), self.setting.device)

    def after_zero_grad(self, parameters: list[torch.Tensor]) -> None:
        if self._sharding is not None:
            self._sharding.after_zero_grad(parameters)

    @contextmanager
    def layout(self) -> Iterator[ModelLayout]:
        self._reshard()
        self._warn_of_edits()
        yield _HybridLayout(self)
        self._watch_for_edits()  # A load changes them.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._reshard()
        return super().state_dict(*args, **kwargs)

    def copy_module(self, memo: dict[int, Any]) -> nn.Module:
        raise TypeError("A split model cannot be copied. Copy it before boost(), and boost the copy as well.")


class _HybridLayout(EngineLayout):
    def __init__(self, engine: HybridEngine) -> None:
        super().__init__(engine)
        self._grid = engine.grid
        by_name = engine.specs.by_name
        self._specs = {t: by_name[name] for name, t in named_tensors(self.module) if name in by_name}
        unknown = [name for name, tensor in self.tensors.items() if tensor not in self._specs]
        if unknown and engine.specs.is_split():
            raise ValueError(
                f"'{unknown[0]}' is no parameter or buffer that boost() saw, so its place is unknown. Add it before "
                "boost(), and let state_dict() hand out the tensors themselves."
            )

    def shape_of(self, tensor: torch.Tensor) -> Shape:
        return self._specs[tensor].shape if tensor in self._specs else tuple(tensor.shape)

    def pieces_of(self, name: str, tensor: torch.Tensor) -> list[Piece]:
        if (spec := self._specs.get(tensor)) is None:
            return super().pieces_of(name, tensor)
        if not spec.held:
            return []
        groups = spec.data, self._grid.tensor, spec.stages
        trusted = isinstance(tensor, nn.Parameter) or all(peers is None or peers.rank == 0 for peers in groups)
        return [piece for own in tensor_pieces(name, tensor, authoritative=trusted) for piece in spec.place(own)]
