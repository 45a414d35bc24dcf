"""Finding all the damage in a checkpoint, and the differences between two."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

from booster.checkpoint_io.contents import Contents, Item
from booster.checkpoint_io.documents import parsing, read_object, unseal
from booster.checkpoint_io.encoding import decode
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError
from booster.checkpoint_io.geometry import Box, range_boxes
from booster.checkpoint_io.index import Receipt, listed_files
from booster.checkpoint_io.load import read_box
from booster.checkpoint_io.manifest import Manifest, current_version
from booster.checkpoint_io.naming import MANIFEST, RNG
from booster.checkpoint_io.read import SafetensorsFile
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.stored import StoredTensor
from booster.checkpoint_io.tools.reading import named_tensors, open_any
from booster.checkpoint_io.torch_format import TorchFile
from booster.checkpoint_io.trees import read_tree, stored_in
from booster.checkpoint_io.workers import Job, Worker, run_jobs, threads_for

Progress = Callable[[int, int], None]
"""Is told of bytes newly done, and of bytes newly known to be due."""

_SLICE = 1 << 22


def slices_of(tensor: StoredTensor) -> Iterator[Box]:
    whole = Box.whole(tensor.shape)
    for start in range(0, whole.numel, _SLICE):
        yield from range_boxes(whole, start, min(whole.numel, start + _SLICE))


class Verification:
    def __init__(self, path: Location, progress: Progress) -> None:
        self._progress, self._damage = progress, dict[str, None]()
        self.has_checksums = True
        path = path.parent if path.name == MANIFEST else path
        with self._noting():
            if Manifest.exists(path):
                manifest = Manifest.read(path)
                for document in manifest.documents:
                    with self._noting():
                        manifest.read_document(document)
                self._check_files(manifest.shards)
            else:
                self._check_other(path)

    @property
    def damage(self) -> list[str]:
        return sorted(self._damage)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointDamagedError as error:
            self._damage[str(error).partition(". Load an earlier")[0]] = None

    def _check_files(self, files: dict[Location, Receipt]) -> None:
        def attempt(job: Job, share: int, worker: Worker) -> None:
            with self._noting():
                job(worker)
            self._progress(share, 0)

        self._progress(0, sum(receipt.size for receipt in files.values()))
        for path, receipt in files.items():
            with self._noting():
                if path.suffix != ".safetensors":
                    _ = TorchFile(path, receipt).identity
                    continue
                jobs = SafetensorsFile(path, receipt).checks()
                run_jobs(
                    [[partial(attempt, job, receipt.size // len(jobs)) for job in jobs]],
                    (),
                    lambda: None,
                    threads_for(path),
                )

    def _check_other(self, path: Location) -> None:
        """Booster's separate saves by their checksums; other formats by reading them through."""
        if (path / RNG).exists():
            Manifest.read(path)
        members = [path / name for name in access.names_in(path)]
        members += [each / name for each in members if each.is_dir() for name in access.names_in(each)]
        indexes = [each for each in members if fnmatchcase(each.name, "*.index*.json")]
        checked = set()
        for index in map(current_version, [path] if path.suffix == ".json" else indexes):
            with self._noting(), parsing(index):
                if (body := unseal(document := read_object(index), index)) is not None:
                    files = listed_files(document, index)
                    self._check_files({file: Receipt.parse(body["files"][name]) for name, file in files.items()})
                    checked.add(index)
        if self._damage:
            return
        contents = open_any(path)
        sets = [item.tensors for item in contents.items.values() if item.tensors and item.tensors.path not in checked]
        self.has_checksums = contents.format == "Booster"
        tensors = list(dict.fromkeys(tensor for stored in sets for tensor in stored.tensors.values()))
        self._progress(0, sum(tensor.nbytes for tensor in tensors))
        for tensor in tensors:
            for box in slices_of(tensor):
                with self._noting():
                    read_box(tensor, box)
            self._progress(tensor.nbytes, 0)


def differences(first: Contents, second: Contents, progress: Progress, tolerance: float) -> list[dict[str, Any]]:
    """Of models, optimizers, schedulers and objects. Metadata and random generators are not compared."""
    pairs, unmatched = [], {name for name, item in second.items.items() if _is_compared(item, second)}
    for name, item in first.items.items():
        if _is_compared(item, first):
            other = second.match(item.kind, name, alone=len(first.names(item.kind)) == 1)
            pairs.append((name, _values(item), None if other is None else _values(second.items[other])))
            unmatched -= {other}
    if not pairs and not unmatched:
        raise CheckpointError(f"Neither {first.path} nor {second.path} holds a tensor or any known state to compare.")
    progress(0, sum(value.nbytes for _, ours, _ in pairs for value in ours.values() if isinstance(value, StoredTensor)))
    found: list[dict[str, Any]] = [{"part": name, "only_in": "second"} for name in sorted(unmatched)]
    for part, ours, theirs in pairs:
        if theirs is None:
            found.append({"part": part, "only_in": "first"})
            continue
        for name in {**ours, **theirs}:
            if name not in ours or name not in theirs:
                found.append({"part": part, "name": name, "only_in": "first" if name in ours else "second"})
            elif difference := _compare(ours[name], theirs[name], tolerance):
                found.append({"part": part, "name": name, **difference})
            progress(getattr(ours.get(name), "nbytes", 0), 0)
    return found


def _is_compared(item: Item, contents: Contents) -> bool:
    """Another library's settings and counters are objects too, but count as metadata."""
    return item.kind != "object" or contents.format == "Booster" or bool(stored_in(item.value))


def _leaves(name: str, tree: Any) -> dict[str, Any]:
    members = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list | tuple) else None
    if members is None or not tree:
        return {name: tree}
    return {
        key: leaf for own, item in members for key, leaf in _leaves(f"{name}.{own}".removeprefix("."), item).items()
    }


def _values(item: Item) -> dict[str, Any]:
    if item.tensors is None or item.kind == "object":
        return _leaves("", item.value)
    values: dict[str, Any] = dict(named_tensors(item.tensors))
    content = item.tensors.content
    with parsing(item.tensors.path):
        values |= _leaves("", decode(content["extra"])) if content.get("extra") else {}
        for number, group in enumerate(content.get("groups", ())):
            values |= _leaves(f"param_groups[{number}]", decode(group["settings"]))
        for name, fields in content.get("parameters", {}).items():
            for key, spec in fields["state"].items():
                if "value" in spec and f"{name}/{key}" not in values:
                    values[f"{name}/{key}"] = decode(spec["value"], lambda _: torch.empty(0))
    return values


def _compare(ours: Any, theirs: Any, tolerance: float) -> dict[str, Any]:
    if not (isinstance(ours, StoredTensor) and isinstance(theirs, StoredTensor)):
        ours, theirs = (repr(each.tolist() if hasattr(each, "tolist") else each) for each in read_tree([ours, theirs]))
        return {} if ours == theirs else {"first": ours[:200], "second": theirs[:200]}
    if ours.shape != theirs.shape:
        return {"first": list(ours.shape), "second": list(theirs.shape)}
    count, largest = 0, 0.0
    for box in slices_of(ours):
        a, b = read_box(ours, box), read_box(theirs, box)
        if a.dtype != b.dtype or not a.equal(b):
            wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
            x, y = a.to(wide), b.to(wide)
            gaps = (x - y).abs().nan_to_num(float("inf"), float("inf"))[(x != y) & ~(x.isnan() & y.isnan())]
            count += int((gaps > tolerance).sum())
            largest = max(largest, float(gaps.max()) if len(gaps) else 0.0)
    types = (
        {"first": str(ours.dtype), "second": str(theirs.dtype)} if ours.dtype != theirs.dtype and not tolerance else {}
    )
    return {**types, "elements": count, "of": Box.whole(ours.shape).numel, "max_abs": largest} if count or types else {}
