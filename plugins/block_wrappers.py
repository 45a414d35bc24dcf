"""Activation checkpointing and `torch.compile`, block by block.

Both wrap a block's `forward`, so its name and its hooks stay as they are. The engines work in those hooks, which are
therefore neither traced nor run again in the backward pass.
"""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.plugins.engine import BlockHook
from booster.plugins.huggingface import is_cache, warn_if_cache_joins_sequences
from booster.plugins.torch_internals import is_persistent, own_buffers


class _Compiled:
    def __init__(
        self, forward: Callable[..., Any], options: dict[str, Any], before: Callable[..., None] | None
    ) -> None:
        self.__wrapped__, self._options, self._before = forward, options, before
        self._compiled = torch.compile(forward, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._before is not None:
            self._before(args, kwargs)
        return self._compiled(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model must compile its own block. It would otherwise compute with this one's weights."""
        return _Compiled, (self.__wrapped__, self._options, self._before)


class _Recomputed:
    def __init__(self, block: nn.Module) -> None:
        self.__wrapped__ = block.forward
        self._buffers = [
            (module, name)
            for module in block.modules()
            for name, _ in module.named_buffers(recurse=False)
            if is_persistent(module, name)
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        if any(map(is_cache, (*args, *kwargs.values()))):
            warnings.warn(
                "activation_checkpointing has no effect in a pass with a key-value cache, which it would fill twice.",
                stacklevel=1,
            )
            return self.__wrapped__(*args, **kwargs)
        # torch finds the device whose random state to keep among the positional arguments.
        compute = partial(_call, self.__wrapped__, len(args), list(kwargs))
        options: dict[str, Any] = {"context_fn": self._contexts} if self._buffers else {}
        return checkpoint(compute, *args, *kwargs.values(), use_reentrant=False, **options)

    def _contexts(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """The second pass gets copies of the buffers as they were, so that BatchNorm counts each batch once."""
        return nullcontext(), _Buffers([(own_buffers(module), name) for module, name in self._buffers])


class _Buffers(AbstractContextManager[None]):
    """Within it, some buffers have the values that they had when it was made. It may be entered several times."""

    def __init__(self, slots: list[tuple[dict[str, Any], str]]) -> None:
        self._earlier = [(table, name, table[name].clone()) for table, name in slots if table.get(name) is not None]

    def __enter__(self) -> None:
        self._present = [table[name] for table, name, _ in self._earlier]
        for table, name, values in self._earlier:
            table[name] = values.clone()

    def __exit__(self, *_: object) -> None:
        for (table, name, _values), buffer in zip(self._earlier, self._present, strict=True):
            table[name] = buffer


def _call(forward: Callable[..., Any], positional: int, names: list[str], *values: Any) -> Any:
    return forward(*values[:positional], **dict(zip(names, values[positional:], strict=True)))


def _without_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """A transformers model makes a key-value cache by default, even in training."""
    by_position = "use_cache" in list(inspect.signature(model.forward).parameters)[: len(args)]
    if not torch.is_grad_enabled() or by_position or any(map(is_cache, kwargs.values())):
        return None
    warn_if_cache_joins_sequences(model, kwargs)
    return args, {**kwargs, "use_cache": False}


def replace_forward(module: nn.Module, function: Callable[..., Any], *first: Any) -> None:
    """Let a module within a block compute `function(module, *first, ...)`.

    `torch.compile` tells closures apart by their code, but a `partial` by its identity, and so for each block.
    """
    # As an attribute, it makes a copy of the module fail on the process groups. A closure alone would be shared.
    vars(module)["_booster_forward"] = replacement = partial(function, module, *first)
    module.forward = lambda *args, **kwargs: replacement(*args, **kwargs)


def compile_blocks(blocks: Iterable[nn.Module], options: Mapping[str, Any], before: BlockHook | None) -> None:
    for block in blocks:
        block.forward = _Compiled(block.forward, dict(options), None if before is None else partial(before, block))


def recompute_blocks(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        if not getattr(block, "gradient_checkpointing", False):  # The script has turned on transformers' own.
            block.forward = _Recomputed(block)


def leave_caches_out(root: nn.Module) -> None:
    """Use no key-value cache in the passes that record gradients, unless the script hands one in."""
    for model in filter(is_pretrained, root.modules()):
        if "use_cache" in inspect.signature(model.forward).parameters:
            model.register_forward_pre_hook(_without_cache, with_kwargs=True)
