"""Dividing each sequence before a decoder's first layer, and joining it after the last.

The rest of the model runs on whole sequences, so masks, positions and losses come out as the model computes them.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.plugins import huggingface
from booster.plugins.groups import ParallelGroup, divisors
from booster.plugins.hybrid.context import attention, trial
from booster.plugins.hybrid.context.arguments import LayerCall, first_output
from booster.plugins.hybrid.context.attention import Sequence
from booster.plugins.hybrid.exchange import all_parts, own_part
from booster.plugins.hybrid.random_streams import seed_generators

_INNER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class ContextParallel:
    def __init__(self, root: nn.Module, peers: ParallelGroup, tp_size: int, device: torch.device) -> None:
        """It checks the model, and changes nothing before `install`."""
        self._peers, self._device, self._kind = peers, device, type(root).__name__
        self._decoder, self._layers = self._find_layers(root)
        self._names = {module: name for name, module in root.named_modules()}
        self._untried = set(self._layers)
        self._is_dividing, self._is_between_layers, self._length = False, False, 0
        self._masks: dict[torch.Tensor, torch.Tensor] = {}
        heads = self._decoder.config.num_attention_heads
        if heads % (peers.size * tp_size):
            raise ValueError(
                f"cp_size={peers.size} times tp_size={tp_size} does not divide the model's {heads} attention heads. "
                f"Make the product one of {divisors(heads)}."
            )
        if getattr(self._decoder, "layerdrop", 0):
            raise self._refusal("it drops layers at random")

    def divided_modules(self) -> list[nn.Module]:
        """Those that see only this rank's tokens."""
        return [module for layer in self._layers for module in layer.modules()]

    def _refusal(self, why: str) -> ValueError:
        return ValueError(
            f"cp_size={self._peers.size} cannot divide the sequences of a {self._kind}: {why}. To save activation "
            "memory, use activation_checkpointing or tp_size."
        )

    def _find_layers(self, root: nn.Module) -> tuple[Any, list[nn.Module]]:
        model: Any = next(filter(is_pretrained, root.modules()), None)
        if model is None or model.config.is_encoder_decoder:
            raise self._refusal("it is not a decoder from transformers")
        lists = [each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList)]
        layers = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=nn.ModuleList())
        *_, decoder = model, *(m for m in model.modules() if is_pretrained(m) and layers in m.modules())
        if not any(map(attention.attention_modules, layers)) or not huggingface.head_counts(decoder):
            raise self._refusal("its layers do not use transformers' attention functions")
        if "input_ids" not in inspect.signature(decoder.forward).parameters:
            raise self._refusal("it is not a decoder of tokens")
        return decoder, list(layers)

    def install(self, without_sequence_parallelism: Callable[[], AbstractContextManager[None]]) -> None:
        """Call it after tensor parallelism has added its hooks, and before FSDP does."""
        self._without_sequence_parallelism = without_sequence_parallelism
        self._decoder.register_forward_pre_hook(self._before_decoder, with_kwargs=True)
        for layer in self._layers:
            layer.register_forward_pre_hook(self._before_layer, with_kwargs=True, prepend=True)
            for module in attention.attention_modules(layer):
                attention.redirect(module)
        for layer in self._layers[:-1]:
            layer.register_forward_hook(self._after_layer)
        self._layers[-1].register_forward_hook(self._join)

    @contextmanager
    def one_pass(self, seed: int) -> Iterator[None]:
        """Sequences are divided only within it. Each rank has other tokens, and so draws its own dropout."""
        devices = [] if self._device.type == "cpu" else [self._device]
        self._is_dividing = True
        try:
            with torch.random.fork_rng(devices, device_type=self._device.type):
                seed_generators(self._device, seed)
                yield
        except (IndexError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError) or not self._is_between_layers:
                raise
            raise self._refusal(f"its code between the layers fails on a part of a sequence ({error})") from error
        finally:
            self._is_dividing = self._is_between_layers = False
            self._masks.clear()

    def _before_decoder(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_dividing:
            return None
        call = LayerCall.of(decoder, args, kwargs)
        for name in _INNER_OUTPUTS:
            if getattr(decoder.config, name, False) if call.get(name) is None else call.get(name):
                raise ValueError(
                    f"{name} does not work with cp_size, where a rank has only a part of those. Turn it off."
                )
        if any(map(huggingface.is_cache, (*args, *kwargs.values()))):
            raise ValueError("A pass under cp_size cannot take a key-value cache. Use generate(), or cp_size=1.")
        tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call.get("input_ids")
        self._length = tokens.shape[1]
        if self._length < self._peers.size:
            raise ValueError(
                f"Sequences of {self._length} tokens are too short for cp_size={self._peers.size}. Pad them to at "
                f"least {self._peers.size}."
            )
        if "use_cache" in call.names:
            names = "use_cache", "position_ids", "attention_mask"
            huggingface.warn_if_cache_joins_sequences(decoder, {name: call.get(name) for name in names})
            call = call.replacing("use_cache", False)
        return call.args, call.kwargs

    def _before_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_dividing:
            return None
        self._is_between_layers = False
        call = LayerCall.of(layer, args, kwargs)
        if layer in self._untried:
            with self._without_sequence_parallelism():
                if why := trial.obstacle(layer, call, self._length):
                    raise self._refusal(f"in '{self._names[layer]}', {why}")
            self._untried.remove(layer)
        select = partial(own_part, peers=self._peers)
        call = call.for_tokens(select, Sequence(self._peers, self._length, call.get("position_ids")))
        if isinstance(mask := call.get("attention_mask"), torch.Tensor) and mask.dtype == torch.bool and mask.ndim == 4:
            call = call.replacing("attention_mask", self._additive(mask, call.hidden))
        if layer is self._layers[0]:
            call = call.with_hidden(select(call.hidden, 1).clone())  # A view would keep the whole in memory.
        return call.args, call.kwargs

    def _after_layer(self, *_: object) -> None:
        self._is_between_layers = self._is_dividing

    def _additive(self, mask: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """SDPA would convert a boolean mask itself, and keep one such copy for each layer, whole on every rank."""
        if mask not in self._masks:
            kind = hidden.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
            self._masks[mask] = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)
        return self._masks[mask]

    def _join(self, layer: nn.Module, args: object, outputs: Any) -> Any:
        if not self._is_dividing:
            return None
        whole = all_parts(first_output(outputs), 1, self._length, self._peers).contiguous()
        return whole if isinstance(outputs, torch.Tensor) else (whole, *outputs[1:])
