"""Merging peft's adapters into the base weights. peft does the merging, on a copy of one layer at a time."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.core.torch_internals import RECOMPUTED_PREFIX, module_members
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.handlers import huggingface
from booster.checkpoint_io.handlers.derivation import Computation, Derivation, Tensors, whole_slice
from booster.checkpoint_io.layouts.layout import canonical_fqn


def plan_merge(root: nn.Module, base: nn.Module, tensors: Tensors) -> Derivation:
    """How the base model's tensors derive from the `tensors` of `root`, which is that model or peft's wrapper of it."""
    prefix = next(_stored_name(f"{name}.") if name else "" for name, each in root.named_modules() if each is base)
    layers = dict(_adapted_layers(base, prefix))
    inputs: dict[str, Tensors] = {path: {} for path in layers}
    slices = {}
    for name, tensor in tensors.items():
        parents = (name[: end + 1] for end, character in enumerate(name) if character == ".")
        if (path := next((parent for parent in parents if parent in layers), None)) is not None:
            inputs[path][name] = torch.empty_like(tensor)
        elif name.startswith(prefix):
            slices[name.removeprefix(prefix)] = whole_slice(name, tensor)
    computations = []
    for path, layer in layers.items():
        if inputs[path]:
            merge = partial(_merge, layer, path, path.removeprefix(prefix))
            computations.append(Computation(tuple(inputs[path]), merge(inputs[path]), merge))
        elif next(layer.parameters(), None) is not None:
            raise CheckpointError(
                f"The model's state_dict() has no weights under '{path[:-1]}', so its adapter cannot be merged. Remove "
                "the wrapper or hook that renames them, or leave merge_lora off."
            )
    return Derivation(slices, computations)


def _stored_name(path: str) -> str:
    """A module's path without the marks of wrappers, which a `state_dict` does not have."""
    return canonical_fqn(path).replace(RECOMPUTED_PREFIX, "")


def has_adapters(model: nn.Module) -> bool:
    return any(map(_is_adapted, model.modules()))


def _is_adapted(module: nn.Module) -> bool:
    """Whether the module is one of peft's, which stands in for a layer of the base model."""
    return any(hasattr(type(module), name) for name in ("get_base_layer", "unload_and_optionally_merge_module"))


def _adapted_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost of peft's modules, under each of their names."""
    paths: tuple[str, ...] = ()
    for name, child in module.named_modules(remove_duplicate=False):
        path = _stored_name(f"{prefix}{name}.")
        if not path.startswith(paths) and _is_adapted(child):
            paths = (path,)  # Modules come depth first, so only the latest layer can contain the next ones.
            yield path, child


def _merge(layer: nn.Module, path: str, new_path: str, tensors: Tensors) -> Tensors:
    replica = _replicate(layer, path, tensors)
    try:
        with torch.no_grad():
            if hasattr(replica, "unload_and_optionally_merge_module"):
                merged = replica.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            else:
                replica.merge()
                merged = replica.get_base_layer()
    except NotImplementedError as error:
        raise CheckpointError(
            f"peft cannot merge the adapter of '{new_path[:-1]}' ({error}). Leave merge_lora off to save the adapter."
        ) from error
    # The copy's state also has the buffers that the model does not save, which are the live ones.
    unsaved = set(layer.buffers())
    state = merged.state_dict(prefix=new_path, keep_vars=True)
    return {_stored_name(name): tensor.detach() for name, tensor in state.items() if tensor not in unsaved}


def _replicate(module: nn.Module, path: str, tensors: Tensors) -> Any:
    """A copy of a module that holds the given whole tensors, and has none of the hooks that a plugin gave it."""
    replica: Any = object.__new__(huggingface.user_class(module))
    nn.Module.__init__(replica)
    for name, value in vars(module).items():
        if name not in vars(replica):  # peft notes in lists and dicts what it has merged.
            vars(replica)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    parameters, buffers, children = module_members(module)
    own_parameters, own_buffers, own_children = module_members(replica)
    for name, parameter in parameters.items():
        own_parameters[name] = None if parameter is None else nn.Parameter(tensors[path + name], requires_grad=False)
    for name, buffer in buffers.items():
        own_buffers[name] = tensors.get(path + name, buffer)
    for name, child in children.items():
        own_children[name] = None if child is None else _replicate(child, _stored_name(f"{path}{name}."), tensors)
    return replica
