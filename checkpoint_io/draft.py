"""What a save is to store, as one rank describes it."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from booster.checkpoint_io.disks import Disks
from booster.checkpoint_io.dtypes import DTYPE_NAMES
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.naming import Target
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.reuse import History
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.tilings import Holding, summarise

Content = dict[str, Any]


class Merging(NamedTuple):
    """How the ranks' contents become one. By default, that of rank 0 counts."""

    gist: Callable[[Content], object] = lambda content: None
    """Of the ranks whose gists are equal, only the first is heard."""
    merge: Callable[[list[Content]], Content] = lambda contents: contents[0]
    suffices: Callable[[Content], bool] = lambda merged: True
    """If not, all ranks are heard."""


@dataclass
class TensorSet:
    """One rank's view of the tensors that go under one index or into one file."""

    target: Target
    pieces: list[Piece]
    content: Content = field(default_factory=dict)
    """What this rank knows besides the tensors, as JSON data."""
    merging: Merging = field(default_factory=Merging)
    whole: bool = False
    float_dtype: torch.dtype | None = None
    """The type to store floating-point tensors as."""
    as_plain: Callable[[Content, dict[str, torch.Tensor]], Any] = lambda content, tensors: tensors
    """The object that a single file in torch's format holds."""
    stepped: dict[str, torch.Tensor] = field(default_factory=dict)
    """The tensors that only an optimizer's step is expected to change, as the user's code would refer to them."""
    still: Collection[str] = ()
    """Those that not even a step is expected to change."""

    def holding(self) -> Holding:
        if len({(piece.name, piece.box) for piece in self.pieces}) != len(self.pieces):
            names = Counter((piece.name, piece.box) for piece in self.pieces)
            raise CheckpointError(f"Two tensors would be stored as '{names.most_common(1)[0][0][0]}'. Rename one.")
        offers = []
        for piece in self.pieces:
            dtype = self.float_dtype if self.float_dtype and piece.view.is_floating_point() else piece.view.dtype
            if dtype not in DTYPE_NAMES:
                raise CheckpointError(f"'{piece.name}' is {dtype}, which safetensors cannot hold. Convert it.")
            if piece.authoritative:
                offers.append((piece.name, DTYPE_NAMES[dtype], piece.global_shape, piece.box, piece.name in self.still))
        return summarise(offers)


@dataclass
class Draft:
    """All that one save stores. Only the coordinator's `documents`, and what its `manifest` gives, are used."""

    sets: list[TensorSet] = field(default_factory=list)
    documents: dict[Location, bytes] = field(default_factory=dict)
    root: Location | None = None
    """The folder of a whole-run checkpoint, which gets a manifest."""
    manifest: Callable[[], Content] = dict
    """Gives the manifest's content. All ranks call it, just before the first file is touched."""
    disks: Disks | None = None
    """Which ranks share the folder, if that is known."""
    earlier: Callable[[], Location | None] = lambda: None
    """After `manifest`, gives the checkpoint whose unchanged files this one may share."""
    trained: list[list[str]] = field(default_factory=list)
    """The names of each optimizer's parameters."""
    history: History | None = None
    """None if no files are to be shared."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the objects that should be the same on all ranks."""
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    """All ranks call these once the checkpoint is committed."""
