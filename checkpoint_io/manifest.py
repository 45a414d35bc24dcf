"""`checkpoint.json`: the one file whose appearance commits a whole-run checkpoint.

Over an existing checkpoint, the manifest is replaced first and the other fixed-name files after it. Until they are,
the manifest's id tells readers to use their staged versions.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from booster.checkpoint_io.documents import (
    MAX_DOCUMENT_BYTES,
    checksum,
    parse_member,
    parsing,
    read_object,
    seal,
    unseal,
)
from booster.checkpoint_io.errors import CheckpointDamagedError, Denied, damaged
from booster.checkpoint_io.index import Receipt, compare_size
from booster.checkpoint_io.naming import MANIFEST, parse_staged, staged_path
from booster.checkpoint_io.staging import interrupted
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.url import Location, Url, relative

_PREFETCHED_BYTES = 1 << 20


@dataclass
class Manifest:
    root: Location
    save_id: str
    documents: dict[Location, Receipt]
    """The files with fixed names: indexes and JSON. Their checksums cover all their bytes."""
    shards: dict[Location, Receipt]
    content: dict[str, Any]
    _fetched: dict[Location, bytes] = field(default_factory=dict)

    @property
    def path(self) -> Location:
        return self.root / MANIFEST

    def serialise(self) -> bytes:
        def table(files: dict[Location, Receipt]) -> dict[str, Any]:
            return {relative(path, self.root): receipt._asdict() for path, receipt in files.items()}

        files = {"documents": table(self.documents), "shards": table(self.shards)}
        return seal({"kind": "checkpoint", "id": self.save_id, **self.content, **files}, indent=1)

    @staticmethod
    def exists(root: Location) -> bool:
        return (root / MANIFEST).is_file() or MANIFEST in interrupted(access.names_in(root))

    @classmethod
    def read(cls, root: Location) -> "Manifest":
        path = root / MANIFEST
        try:
            return cls.parse(root, path)
        except CheckpointDamagedError:
            if (save_id := interrupted(access.names_in(root)).get(MANIFEST)) is None:
                raise
        return cls.parse(root, staged_path(path, save_id))

    @classmethod
    def parse(cls, root: Location, path: Location) -> "Manifest":
        body = unseal(read_object(path), path)
        with parsing(path):
            if body is None or body["kind"] != "checkpoint" or not re.fullmatch("[0-9a-f]{16}", body["id"]):
                raise damaged(path, "it is not Booster's manifest")
            documents, shards = (
                {parse_member(root, name): Receipt.parse(fields) for name, fields in body[key].items()}
                for key in ("documents", "shards")
            )
            own = ("format", "kind", "id", "documents", "shards")
            return cls(root, body["id"], documents, shards, {key: body[key] for key in body if key not in own})

    def prefetch(self) -> None:
        """From a store, read the small documents side by side. Damage shows when one is asked for."""

        def fetch(path: Location) -> None:
            with suppress(CheckpointDamagedError):
                self._fetched[path] = self.read_document(path)

        if isinstance(self.root, Url):
            access.each(self.root, fetch, [path for path, r in self.documents.items() if r.size <= _PREFETCHED_BYTES])

    def read_document(self, path: Location) -> bytes:
        """The verified bytes of a listed document."""
        receipt = self.documents.get(path)
        if receipt is None:
            raise damaged(self.path, f"it does not list {path}")
        try:
            return self._fetched.get(path) or _read_verified(path, receipt)
        except CheckpointDamagedError:
            if not (staged := staged_path(path, self.save_id)).is_file():
                raise
        return _read_verified(staged, receipt)

    def check_hosts(self, folders: Iterable[Location]) -> None:
        """If hosts kept the shards on their own disks, name all that are missing below these folders."""
        with parsing(self.path):
            wanted = {folder.parts for folder in folders}
            lost = {
                str(host["name"]): [
                    name
                    for name in host["files"]
                    if (path := parse_member(self.root, name)).parent.parts in wanted and not path.is_file()
                ]
                for host in self.content.get("hosts", ())
            }
        if lines := [f"\n  - {', '.join(names)} (saved on {host})" for host, names in lost.items() if names]:
            raise CheckpointDamagedError(
                f"{self.root} was saved to the disks of {len(lost)} hosts, and these files are missing from all that "
                f"are here:{''.join(lines)}\nBring those hosts back, copy the files to any host's folder, or load "
                "another checkpoint."
            )


def _read_verified(path: Location, receipt: Receipt) -> bytes:
    data, size = access.read_start(path, min(receipt.size, MAX_DOCUMENT_BYTES))
    compare_size(path, size, receipt)
    if checksum(data) != receipt.checksum:
        raise damaged(path, "checksum mismatch")
    return data


def is_committed(staged: Location, save_id: str) -> bool:
    """Whether a staged file belongs to the current manifest of a checkpoint around it."""
    for folder in staged.parents:
        try:
            there = (folder / MANIFEST).is_file() or staged_path(folder / MANIFEST, save_id).is_file()
        except Denied:
            if folder == staged.parent:
                raise
            break  # the credentials are for a prefix, and this is above it
        with suppress(CheckpointDamagedError):
            if there and Manifest.read(folder).save_id == save_id:
                return True
    return False


def current_version(path: Location, names: list[str] | None = None) -> Location:
    """The file that holds the committed contents of `path`: itself, unless a save died before it was in place.

    `names` are those in its folder.
    """
    names = access.names_in(path.parent) if names is None else names
    if (save_id := interrupted(names).get(path.name)) is not None:
        return staged_path(path, save_id)
    for name in names:
        staged = parse_staged(name)
        if staged and staged[0] == path.name and is_committed(path.with_name(name), staged[1]):
            return path.with_name(name)
    return path
