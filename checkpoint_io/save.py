"""A save from start to end: describe, plan, write, commit."""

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
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.torch_format import repack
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
    manifest: Content = field(default_factory=dict)


class _Description(NamedTuple):
    entry: Path
    offers: list[Offer]
    content: Content


@dataclass
class _Share:
    """One rank's orders."""

    tasks: list[FileTask]
    owed: list[FilePlan]
    repacked: dict[Path, Path]
    """For a file in torch's format, the scratch file that its task writes, and the file to make of it."""


class Save:
    """Construct it on the training thread. `finish` may run on another, once `pieces` are copies."""

    def __init__(self, team: Team, describe: Callable[[], Draft]) -> None:
        self._team = team
        self._transaction: Transaction | None = None
        self._contents: list[Content] = []
        self._files: dict[Path, FilePlan] = {}
        draft, descriptions = team.run(lambda: self._describe(describe))
        held = {(n, piece.name, piece.box): piece for n, tensors in enumerate(draft.sets) for piece in tensors.pieces}
        self._draft = replace(draft, sets=[replace(tensors, pieces=[]) for tensors in draft.sets])
        try:
            self._share = team.lead(descriptions, self._plan)
        except BaseException:
            self.close()
            raise
        self.pieces: dict[PieceKey, Piece] = {
            (plan.request, entry.name, box): held[plan.request, entry.name, box]
            for plan in (*(task.plan for task in self._share.tasks), *self._share.owed)
            for entry in plan.entries
            for rank, box in entry.sources
            if rank == team.rank
        }
        """Only those that this rank writes or sends."""

    @staticmethod
    def _describe(describe: Callable[[], Draft]) -> tuple[Draft, list[_Description]]:
        draft = describe()
        return draft, [_Description(each.target.entry, each.offers(), each.content) for each in draft.sets]

    def _plan(self, by_rank: list[list[_Description]]) -> list[_Share]:
        draft, team = self._draft, self._team
        for rank, descriptions in enumerate(by_rank):
            odd = {each.entry for each in descriptions} ^ {each.entry for each in by_rank[0]}
            if odd:
                raise CheckpointError(
                    f"Ranks 0 and {rank} disagree about saving {min(odd)}. Pass the same arguments on every rank."
                )
        requests = []
        for number, tensors in enumerate(draft.sets):
            offers = [descriptions[number].offers for descriptions in by_rank]
            requests.append(Request(offers, tensors.whole, tensors.target.shard_bytes))
            self._contents.append(tensors.merge([descriptions[number].content for descriptions in by_rank]))
        plans = plan_files(requests, team.size)

        self._transaction = transaction = Transaction([each.target for each in draft.sets], draft.documents, draft.root)
        transaction.begin(team.timeout, team.tick)
        shares = [_Share([], owed, {}) for owed in contributions(plans, team.size)]
        for number, tensors in enumerate(draft.sets):
            target, own = tensors.target, [plan for plan in plans if plan.request == number]
            single = target.shard_bytes is None
            body = {"kind": target.kind, "content": self._contents[number]} if single else {"kind": "shard"}
            for plan, path in zip(own, transaction.name_files(target, len(own)), strict=True):
                self._files[path] = plan
                written = transaction.scratch_for(target, path) if target.torch_format else path
                shares[plan.owner].tasks.append(FileTask(plan, written, body))
                if target.torch_format:
                    shares[plan.owner].repacked[written] = path
        return shares

    def finish(self) -> None:
        """Write and commit. When it returns, the checkpoint is durable."""
        try:
            receipts = self._team.run(self._write)
            self._team.lead(receipts, self._commit)
        finally:
            self.close()

    def close(self) -> None:
        transaction, self._transaction = self._transaction, None
        if transaction is not None:
            transaction.close()

    def _write(self) -> dict[Path, Receipt]:
        receipts = write_share(self._team, self._share.tasks, self._share.owed, self.pieces)
        for task in self._share.tasks:
            if task.path in self._share.repacked:
                path = self._share.repacked[task.path]
                as_plain = self._draft.sets[task.plan.request].as_plain
                arrange = partial(as_plain, task.body["content"]) if "content" in task.body else dict
                receipts[path] = repack(task.path, path, arrange, self._team.tick)
                del receipts[task.path]
                local.remove(task.path)
        return receipts

    def _commit(self, by_rank: list[dict[Path, Receipt]]) -> list[None]:
        receipts = {path: receipt for written in by_rank for path, receipt in written.items()}
        documents = dict(self._draft.documents)
        for number, tensors in enumerate(self._draft.sets):
            if tensors.target.shard_bytes is not None:
                files = [
                    (path.name, plan, receipts[path]) for path, plan in self._files.items() if plan.request == number
                ]
                documents[tensors.target.entry] = build_index(tensors.target.kind, self._contents[number], files)
        if self._transaction is not None:
            self._transaction.commit(documents, {path: receipts[path] for path in self._files}, self._draft.manifest)
        self.close()  # before the others hear of the commit, as they may go straight on to the next save
        return [None] * self._team.size
