"""`checkpoint.json`: the one file whose appearance commits a whole-run checkpoint.

Over an existing checkpoint, the manifest is replaced first and the other fixed-name files after it. Until they are,
the manifest's id tells readers to use their temporary versions.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from booster.checkpoint_io.errors import AccessDeniedError, CheckpointDamagedError, damaged
from booster.checkpoint_io.formats.atomic_rename import interrupted_copies
from booster.checkpoint_io.formats.checksummed_json import (
    MAX_DOCUMENT_BYTES,
    checksum,
    dump_document,
    loadable,
    parse_member,
    parse_object,
    parsing,
    read_object,
    verify_document,
)
from booster.checkpoint_io.formats.filenames import MANIFEST, parse_temp_name, temp_path
from booster.checkpoint_io.formats.index import FileInfo, compare_size
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location, relative

FINGERPRINTS = "fingerprints"
"""The field that has a hash of the tensors in each file that the next checkpoint may share."""

NON_FINITE = "non_finite"
"""The field that names some trainable weights with NaN or infinite values. It is absent if there are none."""

_PREFETCHED_BYTES = 1 << 20


@dataclass
class Manifest:
    root: Location
    save_id: str
    documents: dict[Location, FileInfo]
    """The files with fixed names: indexes and JSON. Their checksums cover all their bytes."""
    shards: dict[Location, FileInfo]
    content: dict[str, Any]
    _fetched: dict[Location, bytes] = field(default_factory=dict)

    @property
    def path(self) -> Location:
        return self.root / MANIFEST

    def serialise(self) -> bytes:
        def table(files: dict[Location, FileInfo]) -> dict[str, Any]:
            named = {relative(path, self.root): info._asdict() for path, info in files.items()}
            with loadable(f"The path {(longest := max(named, key=len, default=MANIFEST)):.200}"):
                parse_member(self.root, longest)
            return named

        files = {"documents": table(self.documents), "shards": table(self.shards)}
        return dump_document({"kind": "checkpoint", "id": self.save_id, **self.content, **files}, indent=1)

    @staticmethod
    def exists(root: Location) -> bool:
        return (root / MANIFEST).is_file() or MANIFEST in interrupted_copies(fs.listdir(root))

    @classmethod
    def read(cls, root: Location) -> "Manifest":
        path = root / MANIFEST
        try:
            return cls.parse(root, path)
        except CheckpointDamagedError:
            if (save_id := interrupted_copies(fs.listdir(root)).get(MANIFEST)) is None:
                raise
        return cls.parse(root, temp_path(path, save_id))

    @classmethod
    def parse(cls, root: Location, path: Location) -> "Manifest":
        body = verify_document(read_object(path), path)
        with parsing(path):
            if body is None or body["kind"] != "checkpoint" or not re.fullmatch("[0-9a-f]{16}", body["id"]):
                raise damaged(path, "it is not Booster's manifest")
            documents, shards = (
                {parse_member(root, name): FileInfo.parse(fields) for name, fields in body[key].items()}
                for key in ("documents", "shards")
            )
            own = ("kind", "id", "documents", "shards")
            return cls(root, body["id"], documents, shards, {key: body[key] for key in body if key not in own})

    def prefetch(self) -> None:
        """On remote storage, read the small documents in parallel. `read_document` reports any damage later."""

        def fetch(path: Location) -> None:
            with suppress(CheckpointDamagedError):
                self._fetched[path] = self.read_document(path)

        if fs.is_remote(self.root):
            fs.map_requests(
                self.root, fetch, [path for path, r in self.documents.items() if r.size <= _PREFETCHED_BYTES]
            )

    def read_document(self, path: Location) -> bytes:
        """The verified bytes of a listed document."""
        info = self.documents.get(path)
        if info is None:
            raise damaged(self.path, f"it does not list {path}")
        try:
            return self._fetched.get(path) or _read_verified(path, info)
        except CheckpointDamagedError:
            with suppress(CheckpointDamagedError):
                return _read_verified(temp_path(path, self.save_id), info)
        return _read_verified(path, info)  # The job that saves it may have renamed the temporary file just now.

    def read_json(self, path: Location) -> dict[str, Any]:
        return parse_object(self.read_document(path), path)

    @property
    def nbytes(self) -> int:
        return sum(info.size for info in (*self.documents.values(), *self.shards.values()))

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


def _read_verified(path: Location, info: FileInfo) -> bytes:
    data, size = fs.read_start(path, min(info.size, MAX_DOCUMENT_BYTES))
    if info.size < size <= min(2 * info.size, MAX_DOCUMENT_BYTES):  # Git and FTP may turn line ends into CRLF.
        restored = fs.read_bytes(path, size).replace(b"\r\n", b"\n")
        if checksum(restored) == info.checksum:
            return restored
    compare_size(path, size, info)
    if checksum(data) != info.checksum:
        raise damaged(path, "checksum mismatch")
    return data


def is_committed(temp: Location, save_id: str) -> bool:
    """Whether a temporary file belongs to the current manifest of a checkpoint around it."""
    for folder in temp.parents:
        try:
            there = (folder / MANIFEST).is_file() or temp_path(folder / MANIFEST, save_id).is_file()
        except AccessDeniedError:
            if folder == temp.parent:
                raise
            break  # The credentials cover only a prefix, and this folder is above it.
        with suppress(CheckpointDamagedError):
            if there and Manifest.read(folder).save_id == save_id:
                return True
    return False


def current_version(path: Location, names: list[str] | None = None) -> Location:
    """The file that holds the committed contents of `path`: itself, unless a save died before it was in place.

    `names` are those in its folder.
    """
    names = fs.listdir(path.parent) if names is None else names
    if (save_id := interrupted_copies(names).get(path.name)) is not None:
        return temp_path(path, save_id)
    for name in names:
        temp = parse_temp_name(name)
        if temp and temp[0] == path.name and is_committed(path.with_name(name), temp[1]):
            return path.with_name(name)
    return path
