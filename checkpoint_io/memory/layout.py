"""The files of a state in memory, derived from the plan of the save to the disk.

Each rank keeps the pieces that the disk's plan takes from it, so a save to the disk can be written from them. The files
are the same, except that weights stay in pieces too, as assembling them would take the network.
"""

import base64
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from booster.checkpoint_io.formats.checksummed_json import checksum, dump_document
from booster.checkpoint_io.formats.filenames import MANIFEST, SOURCES
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.planning.global_plan import GlobalPlan, leave_in_pieces
from booster.checkpoint_io.planning.rank_plan import make_rank_plan
from booster.checkpoint_io.save.index_builder import build_index
from booster.checkpoint_io.save.plan_exchange import SavePlan
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.storage.remote import Location, relative


class MemoryLayout:
    """It serves for as long as the disk's plan does."""

    def __init__(self, disk_plan: GlobalPlan, request: SaveRequest, rank: int, world_size: int) -> None:
        self.disk_plan, self._entries = disk_plan, _entries(request)
        plan = leave_in_pieces(disk_plan, world_size)
        self.rank_plan = make_rank_plan(plan, rank)
        self.bytes_by_rank: Counter[int] = Counter()
        for each in plan.sets:
            for file in each.files:
                self.bytes_by_rank[file.owner] += file.size

        def name(set_index: int, number: int) -> str:
            folder = relative(request.sets[set_index].target.folder, request.base)
            return f"{folder}/{number + 1:05d}.safetensors".lstrip("/")

        self.names = [name(*file.key) for file in self.rank_plan.files_to_write]
        self._blank_indexes: list[str] = []
        """On the coordinator, each set's index without its content and its files' checksums."""
        for index, each in enumerate(plan.sets if rank == 0 else ()):
            files = [(name(index, number).rpartition("/")[2], FileInfo(0, "")) for number in range(len(each.files))]
            kind = request.sets[index].target.kind
            self._blank_indexes.append(build_index(kind, {}, each, plan.tilings, files).decode())

    def serves(self, disk_plan: GlobalPlan, request: SaveRequest) -> bool:
        return disk_plan is self.disk_plan and _entries(request) == self._entries

    def describe_documents(self, request: SaveRequest, plan: SavePlan) -> dict[str, Any]:
        """All that the coordinator knows of the documents. Finishing them waits until the state is resumed."""
        files = {relative(path, request.base): data for path, data in request.documents.items()}
        return {
            "files": {name: base64.b64encode(data).decode() for name, data in files.items() if name != SOURCES},
            "indexes": list(zip(self._entries, self._blank_indexes, plan.contents, strict=True)),
            "manifest": dict(request.manifest),
        }


def _entries(request: SaveRequest) -> list[str]:
    return [relative(each.target.entry, request.base) for each in request.sets]


def assemble_documents(
    root: Location, save_id: str, described: Mapping[str, Any], shards: Mapping[str, FileInfo]
) -> dict[str, bytes]:
    """The indexes, the manifest and the other small files of a state, by their names below `root`."""
    documents = {name: base64.b64decode(text) for name, text in described["files"].items()}
    for entry, blank, content in described["indexes"]:
        index, folder = json.loads(blank), (root / entry).parent
        body = index["booster"] | {"content": content}
        for name, fields in body["files"].items():
            fields |= shards[relative(folder / name, root)]._asdict()
        documents[entry] = dump_document(body, beside={key: index[key] for key in ("metadata", "weight_map")})
    listed = {root / name: FileInfo(len(data), checksum(data)) for name, data in documents.items()}
    manifest = Manifest(
        root, save_id, listed, {root / name: info for name, info in shards.items()}, described["manifest"]
    )
    return documents | {MANIFEST: manifest.serialise()}
