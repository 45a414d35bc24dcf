"""Attention over whole sequences, for which the ranks trade their tokens for a share of the heads (Ulysses).

The model's own attention function then runs as it is, with the mask that the model has made for the whole sequences.
This module holds what that needs of transformers' private names.
"""

import sys
from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import nn

from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.exchange import all_to_all, even_parts, own_part
from booster.plugins.torch_internals import own_parameters

SEQUENCE = "booster_sequence"
"""The keyword by which a layer passes a `Sequence` on to its attention function."""
_PER_HEAD = ("attention_mask", "position_bias", "s_aux")
"""The keywords of transformers' attention functions that may have a value for each head."""


class Sequence(NamedTuple):
    """What attention needs to know of the whole sequences."""

    peers: ParallelGroup | None
    """None in a trial, where each token attends only to itself."""
    length: int
    position_ids: torch.Tensor | None
    """FlashAttention finds the bounds of packed sequences in them."""


class _Overlay:
    """An object, with some attributes replaced."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        self.original = original
        for name, value in replaced.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "original":  # A copy is still empty when Python asks for its methods.
            raise AttributeError(name)
        return getattr(self.original, name)


def attention_modules(layer: nn.Module) -> list[nn.Module]:
    """Those that choose their attention function by a config. The list may have others, such as the MLP."""
    return [each for each in layer.modules() if hasattr(getattr(each, "config", None), "_attn_implementation")]


def redirect(module: Any) -> None:
    """Give a module a view of its config that names our function. The model's own config, and its masks, stay."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    # Some modules look for "flash" within the name.
    name = f"booster_context_{module.config._attn_implementation}"
    ALL_ATTENTION_FUNCTIONS.register(name, _attend)
    module.config = _Overlay(module.config, _attn_implementation=name)


def _own_function(module: Any) -> Callable[..., Any]:
    name = module.config.original._attn_implementation
    if name in (None, "eager"):
        defining = sys.modules[type(module).forward.__module__]
        return defining.eager_attention_forward  # type: ignore[no-any-return]
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS[name]  # type: ignore[no-any-return]


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, Any]:
    """It takes [batch, heads, tokens, width], and gives [batch, tokens, heads, width]."""
    sequence: Sequence | None = kwargs.pop(SEQUENCE, None)
    function, config = _own_function(module), module.config.original
    if sequence is None:
        return function(_Overlay(module, config=config), query, key, value, *args, **kwargs)  # type: ignore[no-any-return]
    if (peers := sequence.peers) is None:
        return _attend_to_itself(query, key, value), None
    # With fewer key-value heads than ranks, say, several ranks need the same one.
    if (copies := peers.size // gcd(peers.size, key.shape[1])) > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    if "position_ids" in kwargs:
        kwargs["position_ids"] = sequence.position_ids
    heads = query.shape[1]
    args = tuple(_of_own_heads(each, heads, peers) for each in args)
    kwargs = {name: _of_own_heads(each, heads, peers) if name in _PER_HEAD else each for name, each in kwargs.items()}
    weights = {name: _of_own_heads(each, heads, peers) for name, each in own_parameters(module).items()}
    stand_in = _Overlay(module, config=config, num_key_value_groups=heads // key.shape[1], **weights)
    lengths = even_parts(sequence.length, peers.size)
    query, key, value = (_to_own_heads(each, lengths, peers) for each in (query, key, value))
    output, _ = function(stand_in, query, key, value, *args, **kwargs)
    return _to_own_tokens(output, lengths, peers), None


def _of_own_heads(value: Any, heads: int, peers: ParallelGroup) -> Any:
    """This rank's part of an attention sink, or of a mask or bias that differs by head. Anything else as it is."""
    if isinstance(value, torch.Tensor) and value.ndim in (1, 4):
        dim = 0 if value.ndim == 1 else 1
        return own_part(value, dim, peers) if value.shape[dim] == heads else value
    return value


def _to_own_heads(x: torch.Tensor, lengths: list[int], peers: ParallelGroup) -> torch.Tensor:
    by_peer = x.unflatten(1, (peers.size, -1)).permute(1, 3, 0, 2, 4)  # [peer, tokens, batch, heads, width]
    whole = all_to_all(by_peer.flatten(0, 1), [lengths[peers.rank]] * peers.size, lengths, peers)
    return whole.permute(1, 2, 0, 3)


def _to_own_tokens(x: torch.Tensor, lengths: list[int], peers: ParallelGroup) -> torch.Tensor:
    own = all_to_all(x.transpose(0, 1), lengths, [lengths[peers.rank]] * peers.size, peers)
    return torch.unflatten(own, 0, (peers.size, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3).contiguous()


def _attend_to_itself(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    return (value * (query * key).mean(-1, keepdim=True).sigmoid()).transpose(1, 2).contiguous()
