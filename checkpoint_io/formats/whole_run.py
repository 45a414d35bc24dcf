"""What the manifest of a whole-run checkpoint says of the run: written by `describe_run`, read by `RunReader`."""

import platform
from contextlib import suppress
from datetime import datetime, timezone
from fnmatch import fnmatchcase
from functools import cache
from importlib import metadata as packages
from typing import Any, NamedTuple

from booster.checkpoint_io.formats.checksummed_json import Content, parse_count, parsing
from booster.checkpoint_io.formats.contents import RankInfo
from booster.checkpoint_io.formats.filenames import METADATA, SaveTarget
from booster.checkpoint_io.formats.json_codec import decode, encode
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.formats.open import open_index
from booster.checkpoint_io.formats.stored import StoredTensorSet
from booster.checkpoint_io.formats.user_metadata import parse_metadata
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.version import LIBRARY_VERSION


class ItemEntry(NamedTuple):
    """The manifest's entry for one object of the `state`."""

    kind: str
    has_tensors: bool
    """Whether an object that is stored as JSON also has a tensor set."""
    class_name: str
    at_top: bool
    """Whether a model's files lie in the checkpoint's own folder, where `from_pretrained` looks for them."""
    in_pieces: bool
    """Whether a model's weights stay in the pieces that ranks held."""
    # The rest is for a tensor that is listed directly in the `state`.
    key: str | int | None
    """Its key in its list or dict."""
    on_host: bool
    pack: str | None
    """The object that it is stored in, together with others."""

    @classmethod
    def parse(cls, fields: Any) -> "ItemEntry":
        key, pack = fields.get("key"), fields.get("pack")
        return cls(
            str(fields["kind"]),
            bool(fields.get("tensors")),
            str(fields.get("class")),
            bool(fields.get("at_top")),
            bool(fields.get("in_pieces")),
            key if isinstance(key, str | int) else None,
            bool(fields.get("on_host", True)),
            None if pack is None else str(pack),
        )


def describe_run(plugin: str | None, world_size: int, loss_scale: object, items: dict[str, Content]) -> Content:
    return {
        "time": datetime.now(timezone.utc).isoformat(),
        "versions": _library_versions(),
        "plugin": plugin,
        "world_size": world_size,
        "loss_scale": encode(loss_scale, "the loss scale"),
        "parts": items,
    }


@cache
def _library_versions() -> dict[str, str]:
    versions = {"booster": LIBRARY_VERSION, "python": platform.python_version()}
    for name in ("torch", "numpy", "transformers"):
        with suppress(packages.PackageNotFoundError):
            versions[name] = packages.version(name)
    return versions


class RunReader:
    """A whole-run checkpoint, opened by one rank. Each document is verified against the manifest as it is read."""

    def __init__(self, root: Location, rank_info: RankInfo) -> None:
        self.root, self._rank_info = root, rank_info
        self.manifest = Manifest.read(root)
        self.manifest.prefetch()
        content = self.manifest.content
        with parsing(self.manifest.path):
            self.items = {name: ItemEntry.parse(fields) for name, fields in content["parts"].items()}
            self.packs = {entry.pack for entry in self.items.values() if entry.pack}
            """The names of the objects that only hold other items' tensors."""
            if not self.packs <= self.items.keys():
                raise ValueError("a tensor's pack is not listed")
            self.world_size = parse_count(content["world_size"])
            self.loss_scale = decode(content["loss_scale"])
        self.provenance = {key: content.get(key) for key in ("time", "plugin", "world_size", "versions")}

    def read_metadata(self) -> dict[str, Any]:
        return parse_metadata(self.manifest.read_document(self.root / METADATA), self.root / METADATA)

    def open_tensors(self, target: SaveTarget) -> StoredTensorSet:
        return open_index(self.manifest.read_json(target.entry), target.entry, target.kind, self._rank_info)

    def verify_side_files(self) -> None:
        """Check the documents that no load needs, such as a model's config."""
        for path in self.manifest.documents:
            if not fnmatchcase(path.name, "*.index*.json"):
                self.manifest.read_document(path)
