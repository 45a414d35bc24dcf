"""What a save is to store, as one rank describes it."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from booster.checkpoint_io.core.dtypes import DTYPE_NAMES
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import Content
from booster.checkpoint_io.formats.filenames import SaveTarget
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.rank_plan import PieceKey
from booster.checkpoint_io.planning.tilings import LocalPlan, WriteItem, make_local_plan
from booster.checkpoint_io.run.managed_step import ManagedStep
from booster.checkpoint_io.storage.remote import Location


class ContentMerger:
    """How the ranks' contents for a tensor set become one. By default, that of rank 0 counts."""

    def dedup_key(self, content: Content) -> object:
        """Ranks with the same key hold equivalent content, so only the lowest one sends it."""
        return None

    def merge(self, contents: list[Content]) -> Content:
        return contents[0]

    def needs_all_ranks(self, merged: Content) -> bool:
        """Whether the merged content shows that every rank must send its own after all."""
        return False


@dataclass
class TensorSet:
    """One rank's view of the tensors that go under one index or into one file."""

    target: SaveTarget
    pieces: list[Piece]
    content: Content = field(default_factory=dict)
    merger: ContentMerger = field(default_factory=ContentMerger)
    whole: bool = False
    """Whether each tensor is assembled in one file, as model weights are, or stays in pieces."""
    float_dtype: torch.dtype | None = None
    """The type to store floating-point tensors as."""
    uncast: Collection[str] = ()
    """The names of the tensors that keep their own type all the same."""
    to_state_dict: Callable[[Content, dict[str, torch.Tensor]], Any] = lambda content, tensors: tensors
    """Builds the object that a single file in torch's format holds."""
    optimizer_updated: dict[str, torch.Tensor] = field(default_factory=dict)
    """The tensors that only an optimizer's step should change, as the user's code refers to them."""
    frozen: Collection[str] = ()
    """The names of the tensors that not even a step should change."""
    trainable: Collection[str] = ()
    """The names of the weights in which NaN or infinite values mean that training has failed."""

    def local_plan(self) -> LocalPlan:
        if len({(piece.name, piece.box) for piece in self.pieces}) != len(self.pieces):
            (name, _), _ = Counter((piece.name, piece.box) for piece in self.pieces).most_common(1)[0]
            raise CheckpointError(f"Two tensors would be stored as '{name}'. Rename one.")
        items = []
        for piece in self.pieces:
            is_cast = piece.view.is_floating_point() and piece.name not in self.uncast
            dtype = self.float_dtype if self.float_dtype and is_cast else piece.view.dtype
            if dtype not in DTYPE_NAMES:
                raise CheckpointError(f"'{piece.name}' is {dtype}, which safetensors cannot hold. Convert it.")
            if piece.authoritative:
                items.append(
                    WriteItem(piece.name, DTYPE_NAMES[dtype], piece.global_shape, piece.box, piece.name in self.frozen)
                )
        return make_local_plan(items)


@dataclass
class SaveRequest:
    """Everything that one save stores. Of `documents` and `manifest`, only the coordinator's are used."""

    sets: list[TensorSet] = field(default_factory=list)
    documents: dict[Location, bytes] = field(default_factory=dict)
    """Small files with fixed names."""
    obsolete: list[Location] = field(default_factory=list)
    """Files to remove once the save is committed."""
    folder: Location | None = None
    """The folder that holds all the files, if that is not the first set's own."""

    # The rest is for whole-run checkpoints.
    root: Location | None = None
    """The folder that gets the manifest."""
    manifest: Content = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    """The user's metadata, for the callbacks."""
    replica_hashes: dict[str, str] = field(default_factory=dict)
    """A hash of each object that should be the same on all ranks."""
    trained: list[list[str]] = field(default_factory=list)
    """The names of each optimizer's parameters."""
    managed: ManagedStep | None = None
    """The checkpoint's place in a manager's run."""
    gather_weights: bool = True
    """False if models' weights stay in the pieces that ranks hold."""
    to_disk: bool = True
    """False if the state goes only to the memory tier."""

    @property
    def base(self) -> Location:
        """The folder that holds all the files."""
        if (given := self.root or self.folder) is not None:
            return given
        return self.sets[0].target.folder if self.sets else next(iter(self.documents)).parent

    def pieces(self) -> dict[PieceKey, Piece]:
        return {
            (number, piece.name, piece.box): piece for number, each in enumerate(self.sets) for piece in each.pieces
        }

    def forget_mappings(self) -> None:
        """Treat the pieces in mapped files like any others, so that they are copied too."""
        for each in self.sets:
            each.pieces = [piece if piece.on_disk is None else replace(piece, on_disk=None) for piece in each.pieces]

    def release_tensors(self) -> None:
        """Drop the references to live tensors, some of which may be temporary copies."""
        for each in self.sets:
            each.pieces, each.optimizer_updated = [], {}
