"""One transaction on each disk, taken through its steps together, so that all ranks agree on the commit.

Each disk gets the files of its own ranks, and all documents. No disk publishes before all have staged, and none removes
anything old before all have published. So a checkpoint that any disk shows as committed is complete.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

from booster.checkpoint_io.commit import Ground, Transaction
from booster.checkpoint_io.disks import Disks, find_disks
from booster.checkpoint_io.documents import checksum
from booster.checkpoint_io.index import Receipt
from booster.checkpoint_io.manifest import Manifest
from booster.checkpoint_io.naming import Target, staged_path
from booster.checkpoint_io.storage.url import Location, relative
from booster.checkpoint_io.team import Team


class _Assignment(NamedTuple):
    """Names are relative, as hosts may keep the checkpoint at different paths."""

    own: list[str]
    on_disk: list[str]
    in_order: bool


class Publication:
    """Every rank makes every call. Only the coordinator's documents count."""

    def __init__(
        self,
        team: Team,
        targets: Sequence[Target],
        documents: dict[Location, bytes],
        root: Location | None,
        disks: Disks | None = None,
    ) -> None:
        self._team, self._targets, self._documents, self._root = team, targets, documents, root
        self._base = root or (targets[0].folder if targets else next(iter(documents)).parent)
        self._disks = disks or find_disks(team, self._base)
        self._transaction: Transaction | None = None
        self._owners: dict[Location, int] = {}
        self.files: list[list[Location]] = []
        """On the coordinator, those of each target."""
        self.in_order = False
        """Whether files must be written from start to end."""
        names = (secrets.token_hex(8), [relative(path, self._base) for path in documents])
        self.save_id, self._document_names = team.decide(lambda: names)

    def begin(self, owners: Sequence[Sequence[int]]) -> list[Location]:
        """The coordinator passes the writer of each file of each target. Returns this rank's files, in that order."""
        team = self._team

        def begin() -> Ground:
            documents = [self._base / name for name in self._document_names]
            self._transaction = Transaction(self.save_id, self._targets, documents, self._root, team.tick)
            return self._transaction.begin(team.timeout, alone=self._disks.shared)

        ground = team.run(lambda: begin() if self._disks.leading else None)
        assignment = team.lead(ground, lambda grounds: self._assign(owners, [each for each in grounds if each]))
        if self._transaction is not None:
            self._transaction.new_files += [self._base / name for name in assignment.on_disk]
        self.in_order = assignment.in_order
        return [self._base / name for name in assignment.own]

    def _assign(self, owners: Sequence[Sequence[int]], grounds: list[Ground]) -> list[_Assignment]:
        in_order = any(ground.in_order for ground in grounds)
        assignments = [_Assignment([], [], in_order) for _ in range(self._team.size)]
        for number, (target, ranks) in enumerate(zip(self._targets, owners, strict=True)):
            taken = {name for ground in grounds for name in ground.taken[number]}
            self.files.append(self._name_files(target, len(ranks), taken))
            for path, rank in zip(self.files[-1], ranks, strict=True):
                self._owners[path] = rank
                assignments[rank].own.append(relative(path, self._base))
                assignments[self._disks.leaders[rank]].on_disk.append(assignments[rank].own[-1])
        return assignments

    def _name_files(self, target: Target, number: int, taken: set[str]) -> list[Location]:
        if (naming := target.naming) is None or target.shard_bytes is None:
            return [staged_path(target.entry, self.save_id)]
        generations = (
            [naming.shard(i + 1, number, generation, torch_format=target.torch_format) for i in range(number)]
            for generation in count(1)
        )
        return [target.folder / name for name in next(filter(taken.isdisjoint, generations))]

    def commit(
        self,
        receipts: dict[Location, Receipt],
        indexes: Callable[[dict[Location, Receipt]], dict[Location, bytes]],
        content: dict[str, Any],
    ) -> None:
        """Each rank passes the receipts of its durable files. `indexes` and the manifest's `content` are rank 0's."""

        def compose(by_rank: list[dict[str, Receipt]]) -> list[tuple[dict[str, bytes], dict[str, Receipt]]]:
            written = {name: receipt for each in by_rank for name, receipt in each.items()}
            files = {path: written[relative(path, self._base)] for path in self._owners}
            by_leader: dict[int, dict[str, Receipt]] = defaultdict(dict)
            for path, rank in self._owners.items():
                by_leader[self._disks.leaders[rank]][relative(path, self._base)] = files[path]
            documents = self._documents | indexes(files)
            if self._root is not None:
                hosts = [
                    {"name": f"{self._disks.hosts[rank]}, with rank {rank}", "files": list(own)}
                    for rank, own in by_leader.items()
                ]
                listed = {path: Receipt(len(data), checksum(data)) for path, data in documents.items()}
                more = {} if self._disks.shared else {"hosts": hosts}
                manifest = Manifest(self._root, self.save_id, listed, files, content | more)
                documents[manifest.path] = manifest.serialise()
            named = {relative(path, self._base): data for path, data in documents.items()}
            return [
                (named if leader == rank else {}, by_leader[rank]) for rank, leader in enumerate(self._disks.leaders)
            ]

        own = {relative(path, self._base): receipt for path, receipt in receipts.items()}
        documents, files = self._team.lead(own, compose)

        def stage() -> None:
            self._leader.stage(
                {self._base / name: data for name, data in documents.items()},
                {self._base / name: receipt for name, receipt in files.items()},
            )

        def retire() -> None:
            self._leader.retire()
            self.close()  # before the others hear of it, as they may go straight on to the next save

        self._disks.act(self._team, stage, lambda: self._leader.keep(), lambda: self._leader.publish(), retire)

    @property
    def _leader(self) -> Transaction:
        if self._transaction is None:
            raise RuntimeError("This rank has begun no transaction.")
        return self._transaction

    def close(self) -> None:
        transaction, self._transaction = self._transaction, None
        if transaction is not None:
            transaction.close()
