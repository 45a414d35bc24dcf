"""The output layer of a language model, which computes only this rank's part of the logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.exchange import own_part
from booster.plugins.hybrid.logits import Division, SplitLogits, gathered
from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.hybrid.tensor import TensorParallel
from booster.plugins.hybrid.tensor_plan import TensorPlan

_ALONE = ParallelGroup(0, 1)


def output_layer(root: nn.Module) -> nn.Module | None:
    """That of a transformers model with a language-modelling head."""
    model: Any = next(filter(is_pretrained, root.modules()), None)
    return None if model is None else model.get_output_embeddings()


def split_output_layer(root: nn.Module, plan: TensorPlan) -> nn.Module:
    """The layer whose outputs `loss_parallel` leaves split."""
    gathering = [m for m in root.modules() if (s := plan.styles.get(m)) and s.kind == "column" and s.whole_outside]
    head = output_layer(root) if any(map(is_pretrained, root.modules())) else next(reversed(gathering), None)
    if head is None or head not in gathering:
        raise ValueError(
            f"loss_parallel needs an output layer that tp_size splits by vocabulary, and this {type(root).__name__} "
            "has none. Give a plain nn.Linear the style 'colwise_gather_output', or turn loss_parallel off."
        )
    return head


class SplitHead:
    def __init__(self, head: nn.Module, grid: ParallelDims, tensor_parallel: TensorParallel | None) -> None:
        """Context peers divide the tokens. Given `tensor_parallel`, the vocabulary stays divided too."""
        self._context, self._tensor = grid.context, grid.tensor if tensor_parallel else _ALONE
        self._in_pass, self._tokens = False, torch.Size()
        self._columns: int | None = None
        head.register_forward_pre_hook(self._own_tokens)
        head.register_forward_hook(self._as_logits, prepend=True)
        if tensor_parallel is not None:
            tensor_parallel.leave_split(head, self._note_columns)

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Outside it, as in `generate`, the logits are whole."""
        self._in_pass = True
        try:
            yield
        finally:
            self._in_pass = False

    def _row_peers(self) -> ParallelGroup:
        return self._context if self._in_pass else _ALONE

    def _note_columns(self, part: torch.Tensor, columns: int) -> torch.Tensor:
        self._columns = columns
        return part

    def _own_tokens(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden, *others = args
        self._tokens = hidden.shape[:-1]
        return own_part(hidden.reshape(-1, hidden.shape[-1]), 0, self._row_peers()), *others

    def _as_logits(self, _: nn.Module, args: object, part: torch.Tensor) -> torch.Tensor:
        if not self._in_pass and self._columns is None:
            return part.view(*self._tokens, -1)
        rows = torch.arange(self._tokens.numel(), device=part.device).view(self._tokens)
        division = Division(self._row_peers(), self._tensor, rows.numel(), self._columns or part.shape[1])
        logits = SplitLogits.of(part, rows, division)
        return logits if self._in_pass else gathered(logits)
