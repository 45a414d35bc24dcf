"""The private names of torch that training relies on. tests/checkpoint_io/test_internals.py pins each."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.modules.batchnorm import _NormBase as RunningNormBase
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.hooks import RemovableHandle

from booster.checkpoint_io.distributed.gloo import close_gloo

__all__ = ["BatchNormBase", "RunningNormBase"]


T = TypeVar("T", bound=torch.Tensor)


def without_torch_function() -> AbstractContextManager[None]:
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


def changes_its_arguments(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return tree_map_only(torch.Tensor, function, tree)


def map_leaves(function: Callable[..., Any], tree: Any, is_whole: Callable[[Any], bool], *others: Any) -> Any:
    """Containers for which `is_whole` holds count as leaves. Any other trees give further arguments."""
    return tree_map(function, tree, *others, is_leaf=is_whole)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def convert_tensors(module: nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Convert parameters and buffers as `Module.to` does, so that FSDP follows the change."""
    module._apply(function)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters, which also accepts tensors that are no `Parameter`."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) - {"_buffers"}


def own_attributes(module: nn.Module) -> list[Any]:
    """What a module's code has stored on it, besides parameters and submodules."""
    attributes = vars(module)
    return [attributes[name] for name in attributes.keys() - _MODULE_ATTRIBUTES]


def new_hook_key() -> int:
    return RemovableHandle(OrderedDict()).id


def surround_forward(module: nn.Module, key: int, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Add a first pre-hook, and a last hook that also runs after an error.

    torch would give them new keys in each module, for which `torch.compile` would compile each block anew.
    """
    module._forward_pre_hooks[key] = before
    module._forward_pre_hooks.move_to_end(key, last=False)  # type: ignore[attr-defined]
    module._forward_hooks[key] = after
    module._forward_hooks_always_called[key] = True


def add_forward_pre_hook(module: nn.Module, key: int, hook: Callable[..., Any]) -> None:
    """A pre-hook that also takes the keyword arguments. See `surround_forward` for the key."""
    module._forward_pre_hooks[key] = hook
    module._forward_pre_hooks_with_kwargs[key] = True


def count_forward_hooks(module: nn.Module) -> int:
    return len(module._forward_hooks)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """What `register_hook` has added."""
    return list((tensor._backward_hooks or {}).values())


def share_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """Give a tensor another's tables of gradient hooks, so that the handles of those hooks still remove them."""
    if source._backward_hooks:
        target._backward_hooks = source._backward_hooks
    if source._post_accumulate_grad_hooks:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def run_first_after_accumulation(tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """If a tensor has hooks from `register_post_accumulate_grad_hook`, put this one before them, once."""
    hooks: Any = tensor._post_accumulate_grad_hooks
    if hooks and hook not in hooks.values():
        earlier = list(hooks)
        tensor.register_post_accumulate_grad_hook(hook)
        for key in earlier:  # Autograd goes by the order of insertion, and would ignore `move_to_end`.
            hooks[key] = hooks.pop(key)


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's children, which lists one as often as it occurs."""
    return module._modules


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


@contextmanager
def step_hooks_once(optimizer: torch.optim.Optimizer, *, run: bool = True) -> Iterator[None]:
    """Run an optimizer's step hooks around the block, or not at all, rather than around each `step` within it."""
    # An optimizer that wraps another often skips the constructor that makes these tables.
    before = getattr(optimizer, "_optimizer_step_pre_hooks", OrderedDict())
    after = getattr(optimizer, "_optimizer_step_post_hooks", OrderedDict())
    for hook in before.values() if run else ():
        hook(optimizer, (optimizer,), {})
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    try:
        yield
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after
    for later_hook in after.values() if run else ():
        later_hook(optimizer, (optimizer,), {})


def tensor_without_memory(kind: type[T], like: torch.Tensor, shape: tuple[int, ...] | None = None) -> T:
    """An instance of a subclass whose `__torch_dispatch__` answers for all operations."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape if shape is None else shape, dtype=like.dtype, device=like.device
    )


def after_backward(action: Callable[[], None]) -> None:
    """Run a function when the backward pass that is under way ends."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def after_engines(action: Callable[[], None]) -> None:
    """Like `after_backward`, but later than the functions by which the engines finish the pass."""
    after_backward(lambda: after_backward(action))


def current_backward_id() -> int:
    """A number for the backward pass that is under way, or -1 outside of one."""
    return torch._C._current_graph_task_id()


def accumulates_all_gradients() -> bool:
    """Whether the backward pass that is under way is a `backward()` without `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


def node_number(tensor: torch.Tensor) -> int:
    """When, in the order of this thread's autograd nodes, a tensor was computed, or -1 if it is a leaf."""
    return -1 if tensor.grad_fn is None else graph_node_number(tensor.grad_fn)


def graph_node_number(node: torch.autograd.graph.Node) -> int:
    """The node that accumulates a parameter's gradient has the highest possible number."""
    return int(node._sequence_nr())


def running_node_number() -> int:
    """The number of the node that a backward pass is running on this thread, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else graph_node_number(node)


def next_node_number() -> int:
    return int(torch.autograd._get_sequence_nr())


def will_run(node: torch.autograd.graph.Node) -> bool:
    """Whether the backward pass that is under way includes a node of the graph."""
    return torch._C._will_engine_execute_node(node)


def prepare_reducer(ddp: Any, outputs: list[torch.Tensor]) -> None:
    """Have DDP average the coming gradients. If it looks for unused parameters, the outputs depend on the used ones."""
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward(outputs)


def scale_in_place(tensors: list[torch.Tensor], factor: float | torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning about the order of calls when a step was skipped on purpose."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def abort(group: dist.ProcessGroup) -> None:
    """Make the group's collectives fail on this rank, also those that are under way. Any thread may call it."""
    with suppress(RuntimeError):
        backends = [group._get_backend(device) for device in group._device_types]
        if any(backend.name() != "gloo" for backend in backends):
            group.abort()
        else:
            close_gloo(backends[0], set(range(group.size())) - {group.rank()})
