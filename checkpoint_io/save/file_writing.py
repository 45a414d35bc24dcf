"""Writing a save's files, and deciding which of them several ranks write."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from weakref import WeakKeyDictionary

from booster.checkpoint_io.commit.two_phase import TwoPhaseCommit
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.topology import leaders_by_file_id
from booster.checkpoint_io.planning import stripes
from booster.checkpoint_io.planning.rank_plan import FileKey, FilePlan, RankPlan
from booster.checkpoint_io.planning.stripe_plan import StripePlan, make_stripe_plan
from booster.checkpoint_io.save.cowriting import CowrittenFile, Offer, Stripe, Written, hand_over
from booster.checkpoint_io.save.non_finite import NonFiniteCheck
from booster.checkpoint_io.save.open_file import FileTask, HashedFile, OpenFile
from booster.checkpoint_io.save.plan_exchange import SavePlan
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.save.writer import Writer
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.tuning import hosts_may_share_files

_last_stripe_plans: WeakKeyDictionary[RankPlan, tuple[object, StripePlan]] = WeakKeyDictionary()
"""For each cached plan, its last division into stripes, with all else that the division depended on."""


class FileWriting:
    """One rank's part in writing the files of a save. Afterwards, each of its tasks has its `info`."""

    def __init__(
        self,
        comm: Communicator,
        request: SaveRequest,
        plan: SavePlan,
        commit: TwoPhaseCommit,
        tasks: Sequence[FileTask],
        skipped: Collection[FileKey],
    ) -> None:
        """`tasks` are the files that this rank owns. The `skipped` files, of any rank, exist already."""
        self._comm, self._request, self._plan, self._commit = comm, request, plan, commit
        self._tasks, self._skipped = {task.plan.key: task for task in tasks}, frozenset(skipped)
        self.checks = [task.non_finite for task in tasks]

    def run(self, writer: Writer, on_failure: ExitStack) -> None:
        """Every rank calls it. `on_failure` is closed once all ranks have stopped writing."""
        if not self._commit.sequential and self._has_files_to_share():
            self._write_in_stripes(writer, on_failure)
            return
        to_send = [file for file in self._plan.rank_plan.files_to_send if file.key not in self._skipped]
        if self._commit.sequential:  # The header is written first, so its checksums take a pass of their own.
            hashed = [HashedFile(task) for task in self._tasks.values()]
            writer.run(hashed, to_send)
            for file in hashed:
                file.task.digests = bytes(file.digests)
            self._comm.barrier()
        writer.run([OpenFile(task, sequential=self._commit.sequential) for task in self._tasks.values()], to_send)

    def _has_files_to_share(self) -> bool:
        """The answer is the same on all ranks."""
        sets = self._plan.global_plan.sets
        return any(self._is_worth_sharing((i, n)) for i, each in enumerate(sets) for n in range(len(each.files)))

    def _is_worth_sharing(self, key: FileKey) -> bool:
        """A file in torch's format starts as a scratch file, which may lie where other ranks do not look."""
        file, target = self._plan.global_plan.sets[key[0]].files[key[1]], self._request.sets[key[0]].target
        if file.first_turn is None or target.torch_format or key in self._skipped:
            return False
        return file.size >= stripes.MIN_STRIPE_BYTES and fs.backend(target.entry).may_share(file.size)

    def _write_in_stripes(self, writer: Writer, on_failure: ExitStack) -> None:
        offers, places = self._agree_on_offers(on_failure)
        bodies, heads = self._stripe_plan(offers, places)
        own_stripes: dict[FileKey, list[FilePlan]] = defaultdict(list)
        for part in bodies.files_to_write:
            if part.key in offers:
                own_stripes[part.key].append(part)
        files = {key: self._cowritten(key, offers[key], parts) for key, parts in own_stripes.items()}
        writer.run(
            [
                Stripe(part, files[part.key], self._check(part, offers[part.key]))
                if part.key in offers
                else OpenFile(self._tasks[part.key], part)
                for part in bodies.files_to_write
            ],
            bodies.files_to_send,
        )
        written = hand_over(self._comm, files)
        writer.run(
            [self._head(part, offers[part.key], written.get(part.key)) for part in heads.files_to_write],
            heads.files_to_send,
        )

    def _agree_on_offers(self, on_failure: ExitStack) -> tuple[dict[FileKey, Offer], tuple[int, ...]]:
        """Returns all ranks' offers, and for each rank a number that it shares with those whose files it may write."""
        tasks = [task for key, task in self._tasks.items() if self._is_worth_sharing(key)]
        created = fs.map_requests(self._request.base, partial(self._offer, on_failure), tasks)
        own = {task.plan.key: offer for task, offer in zip(tasks, created, strict=True) if offer is not None}
        offers = {key: offer for each in self._comm.gather(own) for key, offer in each.items()}
        topology = self._commit.topology
        places = topology.leaders if hosts_may_share_files() else leaders_by_file_id(topology.identities)
        return self._comm.broadcast((offers, tuple(places)))

    def _offer(self, on_failure: ExitStack, task: FileTask) -> Offer | None:
        size, backend = task.file_size, fs.backend(task.path)
        if (ticket := backend.create_shared(task.path, size, self._commit.save_id)) is None:
            return None
        on_failure.callback(backend.abandon_shared, task.path, ticket)
        self._comm.on_progress()
        names = self._request.sets[task.plan.set_index].trainable
        trainable = frozenset(entry.name for entry in task.plan.entries if entry.name in names)
        return Offer(self._comm.rank, task.path.name, size, task.data_start, task.block, ticket, trainable)

    def _stripe_plan(self, offers: dict[FileKey, Offer], places: tuple[int, ...]) -> StripePlan:
        plan, rank_plan = self._plan.global_plan, self._plan.rank_plan
        grids = {key: offer.grid for key, offer in offers.items()}
        terms, last = (grids, places, self._skipped), _last_stripe_plans.get(rank_plan)
        if last is None or last[0] != terms:
            divided = stripes.divide_files(plan, *terms)
            last = _last_stripe_plans[rank_plan] = terms, make_stripe_plan(plan, rank_plan, divided, self._skipped)
        return last[1]

    def _cowritten(self, key: FileKey, offer: Offer, parts: list[FilePlan]) -> CowrittenFile:
        """Hosts may see the folder under different paths, so an offer has only the file's name."""
        return CowrittenFile(offer, self._request.sets[key[0]].target.entry.with_name(offer.name), parts)

    def _check(self, part: FilePlan, offer: Offer) -> NonFiniteCheck:
        names = self._request.sets[part.set_index].trainable
        trainable = {entry.name for entry in part.entries if entry.name in names or entry.name in offer.trainable}
        self.checks.append(check := NonFiniteCheck(part, trainable))
        return check

    def _head(self, part: FilePlan, offer: Offer, written: Written | None) -> OpenFile:
        task, (digests, receipts) = self._tasks[part.key], written or Written({}, {})
        reopen = partial(fs.backend(task.path).open_shared, task.path, offer.size, offer.ticket, receipts)
        return OpenFile(task, part, open_writer=reopen, digests_of_rest=digests)
