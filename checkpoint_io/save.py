"""A save from start to end: describe, plan, write, commit."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from booster.checkpoint_io.background import BACKGROUND
from booster.checkpoint_io.commit import SCRATCH
from booster.checkpoint_io.draft import Content, Draft
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.index import Receipt, build_index
from booster.checkpoint_io.naming import Target, staged_path
from booster.checkpoint_io.overlap import Window
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.planning import Agreed, agree_on_plan, gather_contents
from booster.checkpoint_io.publication import Publication
from booster.checkpoint_io.reuse import FINGERPRINTS, Reuse
from booster.checkpoint_io.shares import FileKey, FilePlan, PieceKey
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.url import Location, relative
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.tilings import Holding
from booster.checkpoint_io.torch_format import repack
from booster.checkpoint_io.torch_internals import edit_count
from booster.checkpoint_io.write import FileTask, hash_share, write_share


class Save:
    """Construct it on the training thread. Then call `finish`, or `snapshot` to go on in the background."""

    def __init__(
        self, team: Team, describe: Callable[[Draft], None], folder: Path | None, *, overlap: bool = False
    ) -> None:
        """Snapshots go to `folder`, or to memory without one."""
        self._team, self._draft, self._folder = team, Draft(), folder
        self._pieces: dict[PieceKey, Piece] = {}
        self._uncopied: dict[Piece, int] = {}
        self._window: Window | None = None
        self._contents: list[Content] = []
        team.run(lambda: self._describe(describe, overlap))

    def _describe(self, describe: Callable[[Draft], None], overlap: bool) -> None:
        describe(self._draft)
        sets = self._draft.sets
        self._pieces = {
            (number, each.name, each.box): each for number, tensors in enumerate(sets) for each in tensors.pieces
        }
        if overlap:
            self._window = window = Window(self._draft, self._pieces)
            self._pieces, window.pieces = window.pieces, {}
            self._freeze(self._pieces.values())
            if window.urgent:
                self._pieces |= BACKGROUND.urgent_arena.snapshot(window.urgent, self._team.tick, self._folder)
        else:
            _ = self._holdings

    @cached_property
    def _holdings(self) -> list[Holding]:
        holdings = [tensors.holding() for tensors in self._draft.sets]
        self._draft.sets = [replace(tensors, pieces=[], stepped={}) for tensors in self._draft.sets]
        return holdings

    @cached_property
    def _agreed(self) -> Agreed:
        return agree_on_plan(self._team, self._draft, self._holdings)

    def _freeze(self, pieces: Iterable[Piece]) -> None:
        """State on a disk is not copied. Its keeper leaves it as it is instead."""
        for piece in pieces:
            if piece.on_disk is not None:
                piece.on_disk.freeze()
                self._uncopied[piece] = edit_count(piece.view)

    def snapshot(self) -> Callable[[], None]:
        """See to it that training can go on. Returns the rest of the save, for another thread."""
        team, window = self._team, self._window
        if window is None:
            needed = self._keep_needed()

            def copy_all() -> None:
                self._freeze(needed.values())
                self._copy(needed)

            team.run(copy_all)
            return self.finish

        def copy() -> None:
            try:
                team.run(lambda: self._holdings)
                later = {key: piece for key, piece in self._keep_needed().items() if key in window.deferred}
                team.run(lambda: window.compare(self._copy(later)))
            finally:
                window.release()

        def rest() -> None:
            with closing(window):
                if not window.on_trial:
                    copy()
                self.finish()

        window.open()
        if window.on_trial:  # ranks need not agree on that, as they take the same steps on either thread
            copy()
        return rest

    def abandon(self) -> None:
        """The rest of the save may never run."""
        if self._window is not None:
            self._window.abandon()

    def _keep_needed(self) -> dict[PieceKey, Piece]:
        self._pieces = {key: self._pieces[key] for key in self._agreed.share.needed}
        return dict(self._pieces)

    def _copy(self, pieces: dict[PieceKey, Piece]) -> dict[PieceKey, Piece]:
        self._pieces |= (copies := BACKGROUND.arena.snapshot(pieces, self._team.tick, self._folder))
        return copies

    def finish(self) -> None:
        """Write and commit. When it returns, the checkpoint is durable."""
        team, draft, (_, plan, share) = self._team, self._draft, self._agreed
        self._contents = gather_contents(team, draft)
        manifest, targets = draft.manifest(), [tensors.target for tensors in draft.sets]
        with closing(Publication(team, targets, draft.documents, draft.root, draft.disks)) as publication:
            own = publication.begin([[file.owner for file in each.files] for each in plan.sets if team.is_coordinator])
            paths = {file.key: path for file, path in zip(share.own, own, strict=True)}
            receipts, linked = self._link(publication, paths, manifest)
            receipts |= self._write(publication, paths, linked)
            publication.commit(receipts, partial(self._indexes, publication), manifest)
        for step in draft.afterwards:
            step()

    def _link(
        self, publication: Publication, paths: dict[FileKey, Location], manifest: Content
    ) -> tuple[dict[Location, Receipt], set[FileKey]]:
        draft, (_, plan, share) = self._draft, self._agreed
        if draft.history is None or draft.root is None or not any(f.still for each in plan.sets for f in each.files):
            return {}, set()
        folders = [relative(tensors.target.folder, draft.root) for tensors in draft.sets]
        reuse = Reuse(self._team, draft.history, folders, draft.earlier())
        outcome = reuse.link(share, self._pieces, paths)
        manifest[FINGERPRINTS] = {
            relative(publication.files[request][number], draft.root): fingerprint
            for (request, number), fingerprint in sorted(reuse.fingerprints.items())
        }
        return outcome

    def _body(self, plan: FilePlan) -> Content:
        """A single file has no index, and is the coordinator's to write."""
        target = self._draft.sets[plan.request].target
        single = target.shard_bytes is None
        return {"kind": target.kind, "content": self._contents[plan.request]} if single else {"kind": "shard"}

    def _write(
        self, publication: Publication, paths: dict[FileKey, Location], linked: set[FileKey]
    ) -> dict[Location, Receipt]:
        team, sets, in_order, share = self._team, self._draft.sets, publication.in_order, self._agreed.share
        tasks = [FileTask(plan, paths[plan.key], self._body(plan)) for plan in share.own if plan.key not in linked]
        owed = [plan for plan in share.owed if plan.key not in linked]

        def write() -> dict[Location, Receipt]:
            with ExitStack() as cleanup:
                packed = {
                    task.path: replace(task, path=_scratch(sets[task.plan.request].target, task, publication, cleanup))
                    for task in tasks
                    if sets[task.plan.request].target.torch_format
                }
                todo = [packed.get(task.path, task) for task in tasks]
                receipts = write_share(team, todo, owed, self._pieces, in_order=in_order)
                self._check_unchanged()
                for path, task in packed.items():
                    as_plain = sets[task.plan.request].as_plain
                    arrange = partial(as_plain, task.body["content"]) if "content" in task.body else dict
                    receipts[path] = repack(Path(str(task.path)), path, arrange, team.tick)
                    access.remove(task.path)
            return {task.path: receipts[task.path] for task in tasks}

        if in_order:
            team.run(lambda: hash_share(team, tasks, owed, self._pieces))
        return team.run(write)

    def _check_unchanged(self) -> None:
        if self._window is not None:
            self._window.check()
        if changed := next((p for p, count in self._uncopied.items() if edit_count(p.view) != count), None):
            raise CheckpointError(
                f"'{changed.name}' lies on the disk, and was changed while a background save was reading it, so "
                "nothing was saved. Call booster.wait() before editing offloaded state."
            )

    def _indexes(self, publication: Publication, written: dict[Location, Receipt]) -> dict[Location, bytes]:
        plan, indexes = self._agreed.plan, {}
        for tensors, content, each, paths in zip(
            self._draft.sets, self._contents, plan.sets, publication.files, strict=True
        ):
            if tensors.target.shard_bytes is not None:
                files = [(path.name, written[path]) for path in paths]
                indexes[tensors.target.entry] = build_index(tensors.target.kind, content, each, plan.tilings, files)
        return indexes


def _scratch(target: Target, task: FileTask, publication: Publication, cleanup: ExitStack) -> Path:
    """Where the tensors of a file in torch's format are assembled: beside it, if that is an ordinary disk."""
    final = target.entry if target.shard_bytes is None else task.path
    beside = staged_path(final.with_name(final.name + SCRATCH), publication.save_id)
    if isinstance(beside, Path) and not publication.in_order:
        cleanup.callback(access.remove, beside)
        return beside
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="booster-")), beside.name)
