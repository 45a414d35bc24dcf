"""Whole-run checkpoints: named objects, random generators, the loss scale and metadata, as one transaction."""

import platform
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, timezone
from functools import cache, partial
from importlib import metadata as packages
from typing import Any, NamedTuple, Protocol

from booster.checkpoint_io import huggingface, rng
from booster.checkpoint_io.arguments import Async
from booster.checkpoint_io.calls import Call, Calls
from booster.checkpoint_io.disks import Disks
from booster.checkpoint_io.documents import compact, parse_count, parse_object, parsing, unseal
from booster.checkpoint_io.draft import Content, Draft
from booster.checkpoint_io.encoding import decode, encode
from booster.checkpoint_io.errors import CheckpointError, CheckpointMismatchError, damaged, listing, mismatched
from booster.checkpoint_io.foreign import open_foreign
from booster.checkpoint_io.foreign.restore import restore_contents
from booster.checkpoint_io.load import Restore, read_box
from booster.checkpoint_io.manifest import Manifest
from booster.checkpoint_io.metadata import parse_metadata, serialise_metadata, simplify_metadata
from booster.checkpoint_io.model_state import add_model, restore_model
from booster.checkpoint_io.naming import MANIFEST, METADATA, RNG, SOURCES, Naming, Target
from booster.checkpoint_io.object_state import (
    add_per_rank,
    add_shared,
    read_rank,
    restore_object,
    state_target,
    tensors_target,
)
from booster.checkpoint_io.opening import missing, open_index
from booster.checkpoint_io.optimizer_state import add_optimizer, restore_optimizer
from booster.checkpoint_io.parts import RANKS_SUFFIX, TENSORS_SUFFIX, Part, find_parts
from booster.checkpoint_io.reuse import History
from booster.checkpoint_io.scheduler_state import prepare_scheduler, read_scheduler, serialise_scheduler
from booster.checkpoint_io.storage.resolving import PathLike, StorageOptions
from booster.checkpoint_io.storage.url import Location, relative
from booster.checkpoint_io.stored import Stored
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.version import LIBRARY_VERSION

Callback = Callable[[Any, dict[str, Any]], object]
"""Its first argument is a `Path`, or a `Url` for a checkpoint in a store."""


class Callbacks(NamedTuple):
    before_save: Callback | None
    after_commit: Callback | None
    after_load: Callback | None


class Keeper(Protocol):
    """Looks after the folder around a checkpoint."""

    @property
    def disks(self) -> Disks: ...

    @property
    def history(self) -> History | None: ...

    def earlier(self) -> Location | None:
        """Once writing has begun, the checkpoint before this one."""

    def prepare(self) -> Callable[[Team], Content]:
        """Check the arguments. All ranks call the result as writing begins, for more of the manifest."""

    def committed(self, team: Team) -> None:
        """All ranks call it."""


class WholeRuns:
    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.callbacks: list[Callbacks] = []

    def _notify(self, team: Team, event: str, root: Location, metadata: dict[str, Any]) -> None:
        for callbacks in list(self.callbacks):
            if (callback := getattr(callbacks, event)) is not None:
                try:
                    with team.patiently():
                        callback(root, metadata)
                except Exception as error:
                    outcome = {"before_save": "Nothing was saved", "after_commit": "The checkpoint is saved"}
                    raise CheckpointError(
                        f"The {event} callback for {root} raised {type(error).__name__}: {error}. "
                        f"{outcome.get(event, 'The state is loaded')}."
                    ) from error

    def save(
        self,
        path: PathLike,
        state: Mapping[str, Any],
        metadata: object,
        use_async: Async,
        sources: Callable[[Location], bytes | None],
        keeper: Keeper | None = None,
        options: StorageOptions = None,
    ) -> None:
        def describe(call: Call, root: Location, draft: Draft) -> None:
            team, surroundings = call.team, call.layouts.surroundings()
            draft.root = root
            values = simplify_metadata(metadata)
            self._notify(team, "before_save", root, values)
            draft.documents[root / METADATA] = serialise_metadata(values)
            scaler = surroundings.loss_scaler
            content = {
                "time": datetime.now(timezone.utc).isoformat(),
                "versions": library_versions(),
                "plugin": surroundings.plugin,
                "world_size": team.size,
                "loss_scale": None if scaler is None else encode(scaler.state_dict(), "the loss scale"),
                "parts": {part.name: _add_part(call, draft, part, root) for part in find_parts(state)},
            }
            add_per_rank(draft, rng.capture(surroundings.device), "the random state", root / RNG, team.rank)
            if team.is_coordinator and (archive := sources(root)) is not None:
                draft.documents[root / SOURCES] = archive
            draft.manifest = lambda: content
            # The callback comes first: it may still want a checkpoint that is about to be pruned.
            draft.afterwards.append(partial(team.run, partial(self._notify, team, "after_commit", root, values)))
            if keeper is not None:
                begin, draft.disks = keeper.prepare(), keeper.disks
                draft.manifest = lambda: content | begin(team)
                draft.history, draft.earlier = keeper.history, keeper.earlier
                _mark_still(draft, root)
                draft.afterwards.append(partial(keeper.committed, team))

        self.calls.save("save_checkpoint", path, describe, use_async, options)

    def load(
        self,
        path: PathLike,
        state: Mapping[str, Any],
        *,
        strict: bool = True,
        restore_rng: bool = True,
        verify_first: bool = False,
        trust_pickle: bool = False,
        options: StorageOptions = None,
    ) -> dict[str, Any]:
        metadata: dict[str, Any] = {}

        def prepare(call: Call, where: Location) -> list[Restore]:
            root, given = (each.parent if each.name == MANIFEST else each for each in (where, call.given or where))
            notify = partial(self._notify, call.team, "after_load", given, metadata)
            metadata.clear()
            if not Manifest.exists(root):
                if where != root or (contents := open_foreign(root, call.reader)) is None:
                    raise missing(root, f"whole-run checkpoint ({MANIFEST})")
                metadata.update(contents.metadata)
                restores = restore_contents(call, contents, find_parts(state), strict)
                return [*restores, Restore(contents.identity, apply=notify)]
            reader = _Reader(call, root)
            metadata.update(parse_metadata(reader.manifest.read_document(root / METADATA), root / METADATA))
            return [
                *reader.restore_parts(find_parts(state), strict, restore_rng),
                reader.restore_loss_scale(),
                *([reader.restore_rng()] if restore_rng and reader.has_rng else []),
                Restore(reader.manifest.save_id, apply=notify),
            ]

        self.calls.load(
            "load_checkpoint", path, prepare, verify_first=verify_first, trust_pickle=trust_pickle, options=options
        )
        return metadata


@cache
def library_versions() -> dict[str, str]:
    versions = {"booster": LIBRARY_VERSION, "python": platform.python_version()}
    for name in ("torch", "numpy", "transformers"):
        with suppress(packages.PackageNotFoundError):
            versions[name] = packages.version(name)
    return versions


def _target(part: Part, root: Location) -> Target:
    if part.kind == "per_rank":
        return state_target(root / (part.name + RANKS_SUFFIX))
    return Target.sharded(root / part.name, Naming(part.kind))


def _add_part(call: Call, draft: Draft, part: Part, root: Location) -> Content:
    """Returns what the manifest says of the part."""
    kind, more = type(part.value), {}
    if part.kind == "model":
        layout = call.model(part.value)
        kind = huggingface.user_class(layout.module)
        add_model(draft, layout, _target(part, root), None, coordinator=call.team.is_coordinator)
    elif part.kind == "optimizer":
        optimizer = call.optimizer(part.value)
        kind = type(optimizer.optimizer)
        add_optimizer(draft, optimizer, _target(part, root))
        draft.trained.append(list(optimizer.parameters))
    elif part.kind == "lr_scheduler":
        draft.documents[root / part.name] = serialise_scheduler(part.value, part.label)
    elif part.kind == "object":
        more["tensors"] = add_shared(draft, part, root / part.name)
    else:
        label = f"{part.label}.state_dict()"
        add_per_rank(draft, part.value.state_dict(), label, _target(part, root).folder, call.team.rank)
    return {"kind": part.kind, "class": f"{kind.__module__}.{kind.__qualname__}", **more}


def _mark_still(draft: Draft, root: Location) -> None:
    """The weights that no optimizer here trains. This only chooses their files: their content decides on sharing."""
    if draft.history is None:
        return
    trained = {name.rpartition(":")[2] for names in draft.trained for name in names}
    for tensors in draft.sets:
        if tensors.target.kind == "model":
            folder = relative(tensors.target.folder, root)
            tensors.still = {
                name
                for name, weight in tensors.stepped.items()
                if not weight.requires_grad or (draft.trained and name not in trained)
                if (folder, name) not in draft.history.restless
            }


class _Reader:
    def __init__(self, call: Call, root: Location) -> None:
        self._call, self.root = call, root
        self.manifest = manifest = Manifest.read(root)
        manifest.prefetch()
        with parsing(manifest.path):
            self._parts = {
                name: (str(f["kind"]), bool(f.get("tensors"))) for name, f in manifest.content["parts"].items()
            }
            self._world_size = parse_count(manifest.content["world_size"])

    @property
    def has_rng(self) -> bool:
        """A converted checkpoint has none."""
        return state_target(self.root / RNG).entry in self.manifest.documents

    def _open(self, target: Target) -> Stored:
        document = parse_object(self.manifest.read_document(target.entry), target.entry)
        return open_index(document, target.entry, target.kind, self._call.reader)

    def restore_parts(self, parts: list[Part], strict: bool, with_rng: bool) -> list[Restore]:
        problems = {part.name: problem for part in parts if (problem := self._misfit(part))}
        if problems and strict:
            fix = f"It holds: {listing(self._parts)}. Leave these out of state, or pass strict=False to skip them."
            raise mismatched(self.root, "state", problems.values(), fix)
        if problems:
            warnings.warn(f"Not loaded from {self.root}: {'; '.join(problems.values())}.", stacklevel=2)
        names = [part.name + suffix for part in parts for suffix in ("", TENSORS_SUFFIX, RANKS_SUFFIX)]
        self.manifest.check_hosts(self.root / name for name in names + [RNG] * with_rng)
        restores, mismatches = [], []
        for part in parts:
            if part.name not in problems:
                try:
                    restores.append(self._restore(part, strict))
                except CheckpointMismatchError as error:
                    mismatches.append(str(error))
        if mismatches:
            raise CheckpointMismatchError("\n".join(mismatches))
        if self._call.team.is_coordinator and {part.name for part in parts} >= self._parts.keys():
            self._check_side_files()
        return restores

    def _check_side_files(self) -> None:
        """Files that no load needs, such as a model's config, are checked when the whole run is loaded."""
        for path in self.manifest.documents:
            if not path.name.endswith(".index.json"):
                self.manifest.read_document(path)

    def _misfit(self, part: Part) -> str | None:
        if part.name not in self._parts:
            return f"{part.label} is not in the checkpoint"
        if (saved := self._parts[part.name][0]) != part.kind:
            return f"{part.label} was saved as '{saved}' and is now '{part.kind}'"
        if part.kind == "per_rank" and self._world_size != self._call.team.size:
            return f"{part.label} is per rank, for {self._world_size} ranks, and there are {self._call.team.size} now"
        return None

    def _restore(self, part: Part, strict: bool) -> Restore:
        call, path = self._call, self.root / part.name
        if part.kind == "model":
            return restore_model(call.model(part.value), self._open(_target(part, self.root)), strict=strict)[0]
        if part.kind == "optimizer":
            return restore_optimizer(call.optimizer(part.value), self._open(_target(part, self.root)))
        if part.kind == "per_rank":
            stored = self._open(_target(part, self.root))
            return restore_object(part, stored.path, read_rank(stored, call.team.rank), stored, f"rank{call.team.rank}")
        document = parse_object(self.manifest.read_document(path), path)
        if part.kind == "lr_scheduler":
            return prepare_scheduler(part.value, path, *read_scheduler(path, document))
        body = unseal(document, path)
        if body is None or "state" not in body:
            raise damaged(path, "it holds no state")
        tensors = self._open(tensors_target(path)) if self._parts[part.name][1] else None
        return restore_object(part, path, body["state"], tensors, "state")

    def restore_loss_scale(self) -> Restore:
        scaler = self._call.layouts.surroundings().loss_scaler
        with parsing(self.manifest.path):
            saved = decode(self.manifest.content["loss_scale"])
            if scaler is None or saved is None:
                return Restore("loss scale")
            if problem := scaler.misfit(saved):
                raise ValueError(problem)
        return Restore("loss scale", apply=lambda: scaler.load_state_dict(saved))

    def restore_rng(self) -> Restore:
        """On another number of ranks, each gets a new stream that depends on the saved state and on its rank."""
        team, stored = self._call.team, self._open(state_target(self.root / RNG))
        with parsing(stored.path):
            saved = {
                rank: decode(read_rank(stored, rank), lambda name: read_box(stored.tensors[name]))
                for rank in range(team.rank, self._world_size, team.size)  # together, the ranks verify all of them
            }
            state = saved[team.rank] if team.size == self._world_size else None
            basis = state or decode(read_rank(stored, 0), lambda name: read_box(stored.tensors[name]))
            rng.check(basis)
            seed = rng.derive_seed(compact(encode(basis, "the random state")), team.size) + team.rank
        return Restore("rng", apply=partial(rng.restore, state, self._call.layouts.surroundings().device, seed))
