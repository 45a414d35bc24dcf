"""The names of a checkpoint's files. Those of models are the ones that transformers looks for."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from booster.checkpoint_io.core.geometry import Box, Shape
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.storage.remote import Location

MANIFEST = "checkpoint.json"
METADATA = "running_states.json"
SOURCES = "source.zip"
RNG = "_rng"
PIECES = "booster-pieces"
"""The prefix of a model's files if its weights stay in pieces."""
TENSORS_SUFFIX, RANKS_SUFFIX = ".tensors", ".ranks"
RUN_LOCK = ".booster-lock"
SAVE_LOCK = ".booster-lock.0000000000000000.tmp"
"""It is named as a temporary file, so that a manager clears it away with the rest of a killed save."""
TORCH_SUFFIXES = (".pt", ".pth", ".bin")

_STEMS = {"model": ("model", "pytorch_model"), "optimizer": ("optimizer", "pytorch_optim"), "state": ("state", "state")}
KINDS = tuple(_STEMS)
_SUFFIXES = (".safetensors", ".bin")
_PREFIX = r"[\w.+=-]{1,100}"
_TEMP_NAME = re.compile(r"\.(.+)\.([0-9a-f]{16})\.tmp")


@dataclass(frozen=True)
class FileNames:
    """The files of one kind of tensor set within a folder. A prefix is what transformers calls a variant."""

    kind: str
    prefix: str | None = None

    def __post_init__(self) -> None:
        if self.prefix and not (isinstance(self.prefix, str) and re.fullmatch(_PREFIX, self.prefix)):
            raise CheckpointError(f"prefix={self.prefix!r} is part of file names. Use letters, digits and . _ - + =.")

    @property
    def _infix(self) -> str:
        return f".{self.prefix}" if self.prefix else ""

    def entry(self, *, sharded: bool, torch_format: bool) -> str:
        """The name of the entry point: the index, or the single file."""
        stem, suffix = _STEMS[self.kind][torch_format], _SUFFIXES[torch_format]
        return f"{stem}{suffix}.index{self._infix}.json" if sharded else f"{stem}{self._infix}{suffix}"

    def entries(self) -> list[str]:
        """Every name that the entry point can have. If several exist, the first is read, as in transformers."""
        return [self.entry(sharded=s, torch_format=t) for t in (False, True) for s in (False, True)]

    def shard(self, number: int, count: int, generation: int, *, torch_format: bool) -> str:
        version = f"-v{generation}" if generation > 1 else ""
        stem, suffix = _STEMS[self.kind][torch_format], _SUFFIXES[torch_format]
        return f"{stem}{self._infix}-{number:05d}-of-{count:05d}{version}{suffix}"

    def is_shard(self, name: str) -> bool:
        return any(
            re.fullmatch(rf"{stem}{re.escape(self._infix)}-\d{{5,}}-of-\d{{5,}}(-v\d+)?\{suffix}", name)
            for stem, suffix in zip(_STEMS[self.kind], _SUFFIXES, strict=True)
        )

    @classmethod
    def of_entry(cls, kind: str, name: str) -> "FileNames | None":
        """The file names of which `name` is an entry point, if it is one."""
        for stem, suffix in zip(_STEMS[kind], _SUFFIXES, strict=True):
            for pattern in (rf"{stem}\{suffix}\.index(?:\.({_PREFIX}))?\.json", rf"{stem}(?:\.({_PREFIX}))?\{suffix}"):
                match = re.fullmatch(pattern, name)
                if match and not re.search(r"-\d{5,}-of-\d{5,}", name):
                    return cls(kind, match[1])
        return None


class SaveTarget(NamedTuple):
    """Where a tensor set is saved."""

    entry: Location
    """The index, or the single file."""
    kind: str
    file_names: FileNames | None
    """None for a single file under a name of the user's own."""
    shard_bytes: int | None
    """None for a single file."""
    torch_format: bool = False
    first_generation: int = 1
    """transformers' `save_pretrained` removes the shards of generation 1 that it finds in its folder, and no others."""

    @property
    def folder(self) -> Location:
        return self.entry.parent

    @property
    def all_file_names(self) -> list[FileNames]:
        """The names of the files that this save replaces. Whole weights and weights in pieces replace each other."""
        alike = [FileNames("model"), FileNames("model", PIECES)]
        return alike if self.file_names in alike else [self.file_names] if self.file_names else []

    @classmethod
    def sharded(
        cls, folder: Location, file_names: FileNames, shard_bytes: int = 1 << 30, *, torch_format: bool = False
    ) -> "SaveTarget":
        entry = folder / file_names.entry(sharded=True, torch_format=torch_format)
        return cls(entry, file_names.kind, file_names, shard_bytes, torch_format)


def checkpoint_root(path: Location) -> Location:
    """A whole-run checkpoint may be named by its folder or by its manifest."""
    return path.parent if path.name == MANIFEST else path


def step_folder(step: int) -> str:
    return f"step-{step:09d}"


@lru_cache(maxsize=1 << 16)  # Each managed save goes through all the names in its run's folder.
def parse_step_folder(name: str) -> int | None:
    match = re.fullmatch(r"step-([0-9]{9}|[1-9][0-9]{9,})", name)
    return int(match[1]) if match else None


def pending_marker(folder: Location) -> Location:
    """The file that lies beside a step's folder while a manager writes or removes it."""
    return folder.parent / f".{folder.name}.pending"


def item_target(path: Location, kind: str, *, in_pieces: bool = False) -> SaveTarget:
    """The tensor set of a model, an optimizer or other state within a whole-run checkpoint.

    Weights `in_pieces` get other names, since `from_pretrained` would take them for a model with no matching key.
    """
    return SaveTarget.sharded(path, FileNames(kind, PIECES if in_pieces else None))


def temp_path(path: Location, save_id: str) -> Location:
    """Where a save keeps a file until the file takes its final name."""
    return path.with_name(f".{path.name}.{save_id}.tmp")


def parse_temp_name(name: str) -> tuple[str, str] | None:
    """The final name and the save's id, if this is the name of a temporary file."""
    match = _TEMP_NAME.fullmatch(name)
    return (match[1], match[2]) if match else None


def item_name(*keys: object) -> str:
    """Where a whole-run checkpoint keeps the object that these keys lead to in its `state`."""

    def escape(key: str) -> str:
        return re.sub(r"^[._]|[^\w.+=@ -]|[. ]$", lambda match: "".join(f"%{b:02X}" for b in match[0].encode()), key)

    first, *rest = (escape(str(key)) or "%" for key in keys)
    return "/".join(["modeling" if first == "model" else first, *rest])


def piece_key(name: str, shape: Shape, box: Box) -> str:
    """A piece's name in its file."""
    return name if box.shape == shape else f"{name}@{','.join(map(str, box.offset))}"
