"""How a load may change what it reads: other names, other shapes, and the script's own learning rate."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Literal

from booster.checkpoint_io.core.geometry import Box, Shape
from booster.checkpoint_io.errors import CheckpointError, join_truncated
from booster.checkpoint_io.formats.stored import Fill, StoredTensor
from booster.checkpoint_io.layouts.pieces import Piece

KeyMapping = Mapping[str, str | None] | Callable[[str], str | None] | None
OnShapeMismatch = Literal["raise", "skip", "partial"]


class LoadOptions:
    def __init__(
        self, key_mapping: KeyMapping = None, on_shape_mismatch: OnShapeMismatch = "raise", keep_lr: bool = False
    ) -> None:
        if on_shape_mismatch not in ("raise", "skip", "partial"):
            raise CheckpointError(f"on_shape_mismatch must be 'raise', 'skip' or 'partial', not {on_shape_mismatch!r}.")
        if not (isinstance(key_mapping, Mapping | None) or callable(key_mapping)):
            raise CheckpointError(
                f"key_mapping must be a dict such as {{'^old': 'new'}} or a function, not {key_mapping!r:.80}."
            )
        self.key_mapping, self.on_shape_mismatch, self.keep_lr = key_mapping, on_shape_mismatch, keep_lr
        self._matched: set[str] = set()

    def rename(self, names: Iterable[str]) -> dict[str, str]:
        """The new name for each of a checkpoint's, without those that the mapping drops."""
        renamed = {name: new for name in names if (new := self._rename(name)) is not None}
        first: dict[str, str] = {}
        for name, new in renamed.items():
            if first.setdefault(new, name) != name:
                raise CheckpointError(
                    f"key_mapping gives both '{first[new]}' and '{name}' the name '{new}'. Map one of them to None."
                )
        return renamed

    def _rename(self, name: str) -> str | None:
        if not isinstance(self.key_mapping, Mapping):
            return name if self.key_mapping is None else self.key_mapping(name)
        for pattern, replacement in self.key_mapping.items():
            try:
                if re.search(pattern, name):
                    self._matched.add(pattern)
                    return None if replacement is None else re.sub(pattern, replacement, name)
            except (re.error, TypeError) as error:
                raise CheckpointError(
                    f"key_mapping maps regular expressions to their replacements, and {pattern!r}: {replacement!r} is "
                    f"not such a pair: {error}."
                ) from None
        return name

    def warn_of_unused_patterns(self) -> None:
        patterns = self.key_mapping if isinstance(self.key_mapping, Mapping) else ()
        if unused := [repr(pattern) for pattern in patterns if pattern not in self._matched]:
            warnings.warn(f"In key_mapping, {join_truncated(unused)} matches no key of the checkpoint.", stacklevel=1)

    def fills_partly(self, saved: Shape, live: Shape) -> bool:
        """Shapes with different numbers of dimensions have no common part, so such a tensor is skipped."""
        return self.on_shape_mismatch == "partial" and len(saved) == len(live)


def common_fills(stored: StoredTensor, pieces: Iterable[Piece]) -> list[Fill]:
    """Fill the elements whose indices the stored tensor has too, such as the old rows of a grown embedding."""
    parts = ((piece, piece.box.intersect(Box.whole(stored.shape))) for piece in pieces)
    return [
        (stored, replace(piece, global_shape=stored.shape, view=piece.select(part)))
        for piece, part in parts
        if part is not None
    ]


def zero_outside(shape: Shape, pieces: Iterable[Piece]) -> None:
    """Zero the elements that `common_fills` leaves out."""
    for piece in pieces:
        for dim, (size, offset, length) in enumerate(zip(shape, *piece.box, strict=True)):
            kept = min(max(size - offset, 0), length)
            piece.view.narrow(dim, kept, length - kept).zero_()
