"""The full-precision weights of which DeepSpeed's parameters are working copies, and the layout that saves them."""

import warnings
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import nn

from booster.checkpoint_io.core.geometry import Shape
from booster.checkpoint_io.layouts.deepspeed import refuse_computed_entries
from booster.checkpoint_io.layouts.pieces import Piece, flat_pieces
from booster.plugins.deepspeed import internals
from booster.plugins.engine import Engine, EngineLayout


class Master(NamedTuple):
    """This rank's range of a flattened parameter."""

    start: int
    values: torch.Tensor


class Masters(dict[torch.Tensor, Master]):
    def __init__(self) -> None:
        super().__init__()
        self._edits: dict[torch.Tensor, tuple[int, int]] = {}

    def _working(self, parameter: torch.Tensor) -> torch.Tensor:
        start, values = self[parameter]
        return internals.working_copy(parameter, start, len(values))

    def mark_in_step(self) -> None:
        self._edits = {parameter: internals.edit_counts(parameter) for parameter in self}

    def absorb_edits(
        self, module: nn.Module, report: Callable[[str], object], but: Container[torch.Tensor] = ()
    ) -> bool:
        """Take over what the script has written to parameters, which the next step would otherwise undo.

        Returns whether a working copy of another type or device had been written to.
        """
        self.report_lost_edits(module, report, but)
        any_edited = False
        for parameter in (parameter for parameter in self if parameter not in but):
            working, master = self._working(parameter), self[parameter].values
            if (working.dtype, working.device) == (master.dtype, master.device):
                if working.data_ptr() != master.data_ptr():
                    master.copy_(working)
            elif internals.edit_counts(parameter) != self._edits[parameter]:
                edited, any_edited = working.to(master.device), True
                master.copy_(torch.where(master.to(edited.dtype) == edited, master, edited))
        self.mark_in_step()
        return any_edited

    def report_lost_edits(
        self, module: nn.Module, report: Callable[[str], object], but: Container[torch.Tensor] = ()
    ) -> None:
        """Under stage 3, a change is lost if it has reached the parameter and not its partition."""
        lost = set()
        for parameter, before in self._edits.items():
            now = internals.edit_counts(parameter)
            if now[0] != before[0] and now[1] == before[1] and parameter not in but:
                lost.add(parameter)
                self._edits[parameter] = now
        if lost:
            name = next((name for name, parameter in module.named_parameters() if parameter in lost), "A parameter")
            report(
                f"'{name}' was changed in place, which has no effect under DeepSpeed's stage 3, where parameters are "
                "empty between uses. Change it before boost(), or within deepspeed.zero.GatheredParameters(..., "
                "modifier_rank=0), or use the plugin 'zero3'. For an EMA, use booster.update_ema()."
            )

    def take_exact(self, parameter: torch.Tensor, whole: torch.Tensor) -> None:
        start, values = self[parameter]
        values.copy_(whole.detach().reshape(-1)[start : start + len(values)])

    def write_working_copies(self) -> None:
        for parameter, (_, master) in self.items():
            working = self._working(parameter)
            if working.data_ptr() != master.data_ptr():
                working.copy_(master)


class MastersLayout(EngineLayout):
    def __init__(self, engine: Engine, masters: Masters, share: Callable[[], None]) -> None:
        """`share` tells the other ranks of this rank's new working copies."""
        super().__init__(engine)
        self._masters, self._share = masters, share
        stored = (masters[p].values if p in masters else p for p in engine.module.parameters())
        self.float_dtype = next((values.dtype for values in stored if values.is_floating_point()), None)

    def shape_of(self, tensor: torch.Tensor) -> Shape:
        return internals.shape_of(tensor)

    def pieces_of(self, name: str, tensor: torch.Tensor) -> list[Piece]:
        if tensor not in self._masters:
            return super().pieces_of(name, tensor)
        return flat_pieces(name, internals.shape_of(tensor), *self._masters[tensor])

    def before_save(self) -> None:
        refuse_computed_entries(self)
        self._masters.absorb_edits(self.module, warnings.warn)
        super().before_save()

    def after_load(self, names: set[str], extra: dict[str, Any] | None) -> None:
        loaded = {self.tensors[name] for name in names}
        if extra is None:  # The model's own code may have loaded a parameter from an entry of another name.
            loaded.update(self.unlisted_parameters().values())
        self._masters.absorb_edits(self.module, warnings.warn, but=loaded)
        self._masters.write_working_copies()
        self._share()
        super().after_load(names, extra)
        self._masters.mark_in_step()
