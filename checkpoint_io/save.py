"""A save from start to end: describe, plan, write, commit."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from booster.checkpoint_io.commit import Transaction
from booster.checkpoint_io.dtypes import DTYPE_NAMES
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.fragments import PieceKey
from booster.checkpoint_io.index import Receipt, build_index
from booster.checkpoint_io.naming import Target
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.plan import FilePlan, Offer, Request, contributions, plan_files
from booster.checkpoint_io.snapshot import Arena
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.torch_format import repack
from booster.checkpoint_io.torch_internals import edit_count
from booster.checkpoint_io.write import FileTask, write_share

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
    documents: dict[Path, bytes] = field(default_factory=dict)
    root: Path | None = None
    """The folder of a whole-run checkpoint, which gets a manifest."""
    manifest: Callable[[], Content] = dict
    """Gives the manifest's content. It is called just before the first file is touched."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the objects that should be the same on all ranks."""
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    """Steps for all ranks, once the checkpoint is committed."""


class _Description(NamedTuple):
    entries: list[Path]
    offers: list[list[Offer]]
    contents: list[Content]
    fingerprints: dict[str, str]


class _Share(NamedTuple):
    """One rank's part of the plan."""

    own: list[FilePlan]
    owed: list[FilePlan]


class _Order(NamedTuple):
    """What the owner of a file needs besides its plan."""

    path: Path
    scratch: Path | None
    """For a file in torch's format, where its tensors are assembled first."""
    body: Content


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
        self._plans: list[FilePlan] = []
        self._contents: list[Content] = []
        self._files: dict[Path, FilePlan] = {}
        self._manifest: Content = {}
        self._transaction: Transaction | None = None

    def _describe(self, describe: Callable[[Draft], None]) -> _Description:
        describe(self._draft)
        sets = self._draft.sets
        return _Description(
            [tensors.target.entry for tensors in sets],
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
        team, share = self._team, self._plan()
        try:
            orders = team.lead(None, self._begin)
            team.lead(team.run(lambda: self._write(share, orders)), self._commit)
        finally:
            self._close()
        for step in self._draft.afterwards:
            team.run(step)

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
        self._plans = plan_files(requests, size)
        shares = [_Share([], owed) for owed in contributions(self._plans, size)]
        for plan in self._plans:
            shares[plan.owner].own.append(plan)
        return shares

    def _begin(self, _: object) -> list[list[_Order]]:
        draft, team = self._draft, self._team
        self._manifest = draft.manifest()
        self._transaction = transaction = Transaction([each.target for each in draft.sets], draft.documents, draft.root)
        transaction.begin(team.timeout, team.tick)
        orders: list[list[_Order]] = [[] for _ in range(team.size)]
        for number, tensors in enumerate(draft.sets):
            target, plans = tensors.target, [plan for plan in self._plans if plan.request == number]
            single = target.shard_bytes is None
            body = {"kind": target.kind, "content": self._contents[number]} if single else {"kind": "shard"}
            for plan, path in zip(plans, transaction.name_files(target, len(plans)), strict=True):
                self._files[path] = plan
                scratch = transaction.scratch_for(target, path) if target.torch_format else None
                orders[plan.owner].append(_Order(path, scratch, body))
        return orders

    def _write(self, share: _Share, orders: list[_Order]) -> dict[Path, Receipt]:
        pairs = list(zip(share.own, orders, strict=True))
        tasks = [FileTask(plan, order.scratch or order.path, order.body) for plan, order in pairs]
        receipts = write_share(self._team, tasks, share.owed, self._pieces)
        if changed := next((p for p, count in self._uncopied.items() if edit_count(p.view) != count), None):
            raise CheckpointError(
                f"'{changed.name}' lies on the disk, and was changed while a background save was reading it, so "
                "nothing was saved. Call booster.wait() before editing offloaded state."
            )
        for plan, (path, scratch, body) in pairs:
            if scratch is not None:
                as_plain = self._draft.sets[plan.request].as_plain
                arrange = partial(as_plain, body["content"]) if "content" in body else dict
                receipts[path] = repack(scratch, path, arrange, self._team.tick)
                local.remove(scratch)
        return receipts

    def _commit(self, by_rank: list[dict[Path, Receipt]]) -> list[None]:
        written = {path: receipt for receipts in by_rank for path, receipt in receipts.items()}
        documents = dict(self._draft.documents)
        for number, tensors in enumerate(self._draft.sets):
            if tensors.target.shard_bytes is not None:
                files = [
                    (path.name, plan, written[path]) for path, plan in self._files.items() if plan.request == number
                ]
                documents[tensors.target.entry] = build_index(tensors.target.kind, self._contents[number], files)
        if self._transaction is not None:
            self._transaction.commit(documents, {path: written[path] for path in self._files}, self._manifest)
        self._close()  # before the others hear of the commit, as they may go straight on to the next save
        return [None] * self._team.size

    def _close(self) -> None:
        transaction, self._transaction = self._transaction, None
        if transaction is not None:
            transaction.close()
