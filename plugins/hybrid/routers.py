"""Carrying a transformers model's router logits through a pipeline, to the auxiliary loss in its last stage."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.plugins import huggingface


class Routers:
    def __init__(self, root: nn.Module) -> None:
        self._model: Any = next((module for module in root.modules() if is_pretrained(module)), None)
        self._routers = {} if self._model is None else huggingface.routers(self._model)

    def are_known(self) -> bool:
        return bool(self._routers)

    def is_on(self) -> bool:
        return bool(self._routers and getattr(self._model.config, "output_router_logits", False))

    @contextmanager
    def carrying(self, earlier: tuple[torch.Tensor, ...], kwargs: dict[str, Any]) -> Iterator[list[torch.Tensor]]:
        """Yields the logits of the earlier stages, to which it adds this one's."""
        logits, asked = list(earlier), kwargs.get("output_router_logits")

        def collect(index: int, module: nn.Module, args: object, outputs: Any) -> None:
            logits.append(outputs[index] if isinstance(outputs, tuple) else outputs)

        def complete(module: nn.Module, args: object, outputs: Any) -> None:
            outputs.router_logits = tuple(logits)

        with ExitStack() as hooks:
            if self._routers and (self.is_on() if asked is None else asked):
                for router, index in self._routers.items():
                    hooks.enter_context(router.register_forward_hook(partial(collect, index)))
                hooks.enter_context(huggingface.base_model(self._model).register_forward_hook(complete))
            yield logits
