"""`checkpoint.json`: the one file whose appearance commits a whole-run checkpoint.

Over an existing checkpoint, the manifest is replaced first and the other fixed-name files after it. Until they are,
the manifest's id tells readers to use their staged versions.
"""

import re
from dataclasses import dataclass
from pathlib import Path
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
from booster.checkpoint_io.errors import CheckpointDamagedError, damaged
from booster.checkpoint_io.index import Receipt, check_size
from booster.checkpoint_io.naming import MANIFEST, parse_staged, staged_path
from booster.checkpoint_io.storage import local


@dataclass
class Manifest:
    root: Path
    save_id: str
    documents: dict[Path, Receipt]
    """The files with fixed names: indexes and JSON. Their checksums cover all their bytes."""
    shards: dict[Path, Receipt]
    content: dict[str, Any]

    @property
    def path(self) -> Path:
        return self.root / MANIFEST

    def serialise(self) -> bytes:
        def table(files: dict[Path, Receipt]) -> dict[str, Any]:
            return {path.relative_to(self.root).as_posix(): receipt._asdict() for path, receipt in files.items()}

        files = {"documents": table(self.documents), "shards": table(self.shards)}
        return seal({"kind": "checkpoint", "id": self.save_id, **self.content, **files}, indent=1)

    @classmethod
    def read(cls, root: Path) -> "Manifest":
        path = root / MANIFEST
        body = unseal(read_object(path), path)
        with parsing(path):
            if body is None or body["kind"] != "checkpoint" or not re.fullmatch("[0-9a-f]{16}", body["id"]):
                raise damaged(path, "it is not Booster's manifest")
            documents, shards = (
                {parse_member(root, name): Receipt.parse(fields) for name, fields in body[key].items()}
                for key in ("documents", "shards")
            )
            return cls(root, body["id"], documents, shards, body)

    def read_document(self, path: Path) -> bytes:
        """The verified bytes of a listed document."""
        receipt = self.documents.get(path)
        if receipt is None:
            raise damaged(self.path, f"it does not list {path}")
        staged = staged_path(path, self.save_id)
        actual = staged if staged.exists() else path
        check_size(actual, receipt)
        data = local.read_bytes(actual, MAX_DOCUMENT_BYTES)
        if checksum(data) != receipt.checksum:
            raise damaged(actual, "checksum mismatch")
        return data


def is_committed(staged: Path, save_id: str) -> bool:
    """Whether a staged file belongs to the current manifest of a checkpoint around it."""
    for folder in staged.parents:
        if (folder / MANIFEST).is_file():
            try:
                if Manifest.read(folder).save_id == save_id:
                    return True
            except CheckpointDamagedError:
                continue
    return False


def current_version(path: Path) -> Path:
    """The file that holds the committed contents of `path`: itself, unless a save died before renaming it."""
    for name in local.names_in(path.parent):
        staged = parse_staged(name)
        if staged and staged[0] == path.name and is_committed(path.with_name(name), staged[1]):
            return path.with_name(name)
    return path
