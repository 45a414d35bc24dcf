"""A save from start to end: describe, plan, write, commit."""

import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from booster.checkpoint_io.commit import SCRATCH
from booster.checkpoint_io.disks import Disks
from booster.checkpoint_io.dtypes import DTYPE_NAMES
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.fragments import PieceKey
from booster.checkpoint_io.index import Receipt, build_index
from booster.checkpoint_io.naming import Target, staged_path
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.plan import FilePlan, Offer, Request, contributions, plan_files
from booster.checkpoint_io.publication import Publication
from booster.checkpoint_io.snapshot import Arena
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.url import Location, relative
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.torch_format import repack
from booster.checkpoint_io.torch_internals import edit_count
from booster.checkpoint_io.write import FileTask, hash_share, write_share

Content = dict[str, Any]


@dataclass
class TensorSet:
    """One rank's view of the tensors that go under one index or into one file."""

    target: Target
    pieces: list[Piece]
    content: Content = field(default_factory=dict)
    """What this rank knows besides the tensors, as JSON data."""
    merge: Callable[[list[Content]], Content] = lambda contents: contents[0]
    whole: bool = False
    float_dtype: torch.dtype | None = None
    """The type to store floating-point tensors as."""
    as_plain: Callable[[Content, dict[str, torch.Tensor]], Any] = lambda content, tensors: tensors
    """The object that a single file in torch's format holds."""

    def offers(self) -> list[Offer]:
        if len({(piece.name, piece.box) for piece in self.pieces}) != len(self.pieces):
            names = Counter((piece.name, piece.box) for piece in self.pieces)
            raise CheckpointError(f"Two tensors would be stored as '{names.most_common(1)[0][0][0]}'. Rename one.")
        offers = []
        for piece in self.pieces:
            dtype = self.float_dtype if self.float_dtype and piece.view.is_floating_point() else piece.view.dtype
            if dtype not in DTYPE_NAMES:
                raise CheckpointError(f"'{piece.name}' is {dtype}, which safetensors cannot hold. Convert it.")
            if piece.authoritative:
                offers.append(Offer(piece.name, DTYPE_NAMES[dtype], piece.global_shape, piece.box))
        return offers


@dataclass
class Draft:
    """All that one save stores. Only the coordinator's `documents` and `manifest` are used."""

    sets: list[TensorSet] = field(default_factory=list)
    documents: dict[Location, bytes] = field(default_factory=dict)
    root: Location | None = None
    """The folder of a whole-run checkpoint, which gets a manifest."""
    manifest: Callable[[], Content] = dict
    """Gives the manifest's content. All ranks call it, just before the first file is touched."""
    disks: Disks | None = None
    """Which ranks share the folder, if that is known."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the objects that should be the same on all ranks."""
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    """All ranks call these once the checkpoint is committed."""


class _Description(NamedTuple):
    entries: list[str]
    offers: list[list[Offer]]
    contents: list[Content]
    fingerprints: dict[str, str]


class _Share(NamedTuple):
    """One rank's part of the plan."""

    own: list[FilePlan]
    owed: list[FilePlan]


class Save:
    """Construct it on the training thread. After `snapshot`, `finish` may run on another."""

    def __init__(self, team: Team, describe: Callable[[Draft], None]) -> None:
        self._team, self._draft = team, Draft()
        self._description = team.run(lambda: self._describe(describe))
        self._pieces: dict[PieceKey, Piece] = {
            (number, piece.name, piece.box): piece
            for number, tensors in enumerate(self._draft.sets)
            for piece in tensors.pieces
        }
        self._draft.sets = [replace(tensors, pieces=[]) for tensors in self._draft.sets]
        self._share: _Share | None = None
        self._uncopied: dict[Piece, int] = {}
        # The rest is the coordinator's alone.
        self._plans: list[list[FilePlan]] = []
        self._contents: list[Content] = []

    def _describe(self, describe: Callable[[Draft], None]) -> _Description:
        describe(self._draft)
        sets = self._draft.sets
        return _Description(
            [relative(each.target.entry, self._draft.root or each.target.folder) for each in sets],
            [tensors.offers() for tensors in sets],
            [tensors.content for tensors in sets],
            self._draft.fingerprints,
        )

    def snapshot(self, arena: Arena, folder: Path | None) -> None:
        """Copy the pieces that this rank will write or send, so that training can go on."""
        team, sets = self._team, self._draft.sets
        question = (team.rank, team.size, self._description.offers, [(s.whole, s.target.shard_bytes) for s in sets])
        # The plan is a pure function of this on all ranks. If none has changed, making it can wait for the background.
        if not team.lead(arena.question == question, lambda same: [all(same)] * team.size):
            arena.question = None
            share = self._plan()
            arena.needed = [
                (plan.request, entry.name, box)
                for plan in (*share.own, *share.owed)
                for entry in plan.entries
                for rank, box in entry.sources
                if rank == team.rank
            ]
            arena.question = question
        needed = {key: self._pieces[key] for key in arena.needed}
        self._uncopied = {piece: edit_count(piece.view) for piece in needed.values() if piece.on_disk}
        self._pieces = team.run(lambda: arena.snapshot(needed, team.tick, folder))

    def finish(self) -> None:
        """Write and commit. When it returns, the checkpoint is durable."""
        team, draft, share = self._team, self._draft, self._plan()
        manifest = draft.manifest()
        targets = [tensors.target for tensors in draft.sets]
        with closing(Publication(team, targets, draft.documents, draft.root, draft.disks)) as publication:
            paths = publication.begin([[plan.owner for plan in plans] for plans in self._plans])
            receipts = self._write(publication, share, paths)
            publication.commit(receipts, partial(self._indexes, publication), manifest)
        for step in draft.afterwards:
            step()

    def _plan(self) -> _Share:
        if self._share is None:
            self._share = self._team.lead(self._description, self._make_shares)
        return self._share

    def _make_shares(self, descriptions: list[_Description]) -> list[_Share]:
        first, size = descriptions[0], self._team.size
        for rank, other in enumerate(descriptions):
            if other.entries != first.entries:
                odd = min({*other.entries} ^ {*first.entries} or first.entries)
                raise CheckpointError(
                    f"Ranks 0 and {rank} disagree about saving {odd}. Pass the same arguments on every rank."
                )
        for name, fingerprint in first.fingerprints.items():
            if any(other.fingerprints.get(name) != fingerprint for other in descriptions):
                warnings.warn(
                    f"{name} differs between ranks, and only that of rank 0 is saved. Wrap it in booster.PerRank to "
                    "keep each rank's.",
                    stacklevel=1,
                )
        requests = []
        for number, tensors in enumerate(self._draft.sets):
            requests.append(
                Request([d.offers[number] for d in descriptions], tensors.whole, tensors.target.shard_bytes)
            )
            self._contents.append(tensors.merge([d.contents[number] for d in descriptions]))
        plans = plan_files(requests, size)
        self._plans = [[plan for plan in plans if plan.request == number] for number in range(len(requests))]
        shares = [_Share([], owed) for owed in contributions(plans, size)]
        for plan in plans:
            shares[plan.owner].own.append(plan)
        return shares

    def _body(self, plan: FilePlan) -> Content:
        """A single file has no index, and is the coordinator's to write."""
        target = self._draft.sets[plan.request].target
        single = target.shard_bytes is None
        return {"kind": target.kind, "content": self._contents[plan.request]} if single else {"kind": "shard"}

    def _write(self, publication: Publication, share: _Share, paths: list[Location]) -> dict[Location, Receipt]:
        team, sets, in_order = self._team, self._draft.sets, publication.in_order
        tasks = [FileTask(plan, path, self._body(plan)) for plan, path in zip(share.own, paths, strict=True)]

        def write() -> dict[Location, Receipt]:
            with ExitStack() as cleanup:
                packed = {
                    task.path: replace(task, path=_scratch(sets[task.plan.request].target, task, publication, cleanup))
                    for task in tasks
                    if sets[task.plan.request].target.torch_format
                }
                todo = [packed.get(task.path, task) for task in tasks]
                receipts = write_share(team, todo, share.owed, self._pieces, in_order=in_order)
                self._check_uncopied()
                for path, task in packed.items():
                    as_plain = sets[task.plan.request].as_plain
                    arrange = partial(as_plain, task.body["content"]) if "content" in task.body else dict
                    receipts[path] = repack(Path(str(task.path)), path, arrange, team.tick)
                    access.remove(task.path)
            return {path: receipts[path] for path in paths}

        if in_order:
            team.run(lambda: hash_share(team, tasks, share.owed, self._pieces))
        return team.run(write)

    def _check_uncopied(self) -> None:
        if changed := next((p for p, count in self._uncopied.items() if edit_count(p.view) != count), None):
            raise CheckpointError(
                f"'{changed.name}' lies on the disk, and was changed while a background save was reading it, so "
                "nothing was saved. Call booster.wait() before editing offloaded state."
            )

    def _indexes(self, publication: Publication, written: dict[Location, Receipt]) -> dict[Location, bytes]:
        indexes = {}
        for tensors, content, plans, paths in zip(
            self._draft.sets, self._contents, self._plans, publication.files, strict=True
        ):
            if tensors.target.shard_bytes is not None:
                files = [(path.name, plan, written[path]) for path, plan in zip(paths, plans, strict=True)]
                indexes[tensors.target.entry] = build_index(tensors.target.kind, content, files)
        return indexes


def _scratch(target: Target, task: FileTask, publication: Publication, cleanup: ExitStack) -> Path:
    """Where the tensors of a file in torch's format are assembled: beside it, if that is an ordinary disk."""
    final = target.entry if target.shard_bytes is None else task.path
    beside = staged_path(final.with_name(final.name + SCRATCH), publication.save_id)
    if isinstance(beside, Path) and not publication.in_order:
        cleanup.callback(access.remove, beside)
        return beside
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="booster-")), beside.name)
