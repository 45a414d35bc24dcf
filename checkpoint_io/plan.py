"""Who writes what: a pure function from the pieces that ranks hold to files with one writer each."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from booster.checkpoint_io.buffers import WINDOW
from booster.checkpoint_io.dtypes import DTYPES
from booster.checkpoint_io.errors import CheckpointError, name_ranks
from booster.checkpoint_io.geometry import Box, Shape, covers_exactly


class Offer(NamedTuple):
    """A piece without its memory. `dtype` is the type to store it as."""

    name: str
    dtype: str
    shape: Shape
    box: Box


class Request(NamedTuple):
    """One set of tensors to store."""

    offers: Sequence[Sequence[Offer]]
    """What each rank holds."""
    whole: bool
    """Assemble each tensor in one file, instead of leaving pieces with the ranks that hold them."""
    shard_bytes: int | None
    """The size at which a rank starts another file, or None for a single file from the coordinator."""


class Entry(NamedTuple):
    """One tensor of a safetensors file: `box` of the tensor `name`, from byte `start` of the file's data."""

    key: str
    name: str
    dtype: str
    shape: Shape
    box: Box
    start: int
    sources: tuple[tuple[int, Box], ...]
    """The ranks that supply it, each with its piece."""

    @property
    def nbytes(self) -> int:
        return self.box.numel * DTYPES[self.dtype].itemsize


@dataclass
class FilePlan:
    request: int
    owner: int
    entries: list[Entry]
    size: int
    """Bytes of tensor data."""
    first_turn: int = 0
    """How many windows the owner writes before this file. Senders and receivers order their messages by turn."""

    @property
    def windows(self) -> int:
        return -(-self.size // WINDOW)

    @property
    def needs_exchange(self) -> bool:
        return any(rank != self.owner for entry in self.entries for rank, _ in entry.sources)


@dataclass
class _Tensor:
    dtype: str
    shape: Shape
    holders: dict[Box, list[int]] = field(default_factory=lambda: defaultdict(list))


class _Item(NamedTuple):
    request: int
    entry: Entry
    holders: dict[Box, list[int]]
    candidates: Sequence[int]


def plan_files(requests: Sequence[Request], world_size: int) -> list[FilePlan]:
    """Give every box one writer, balancing bytes over ranks and over all requests. Files come in naming order."""
    items = [item for number, request in enumerate(requests) for item in _items(number, request)]
    sizes = [item.entry.nbytes for item in items]
    loads = [0] * world_size
    owners = [0] * len(items)
    # Boxes that have only one holder go first, so that the others can fill the gaps, largest first.
    for index in sorted(range(len(items)), key=lambda i: (len(items[i].candidates) > 1, -sizes[i])):
        owners[index] = owner = min(items[index].candidates, key=loads.__getitem__)
        loads[owner] += sizes[index]

    shares: dict[tuple[int, int], list[Entry]] = defaultdict(list)
    for number, request in enumerate(requests):
        if request.shard_bytes is None:
            shares[number, 0] = []  # the single file exists even without tensors
    for index, (item, owner) in enumerate(zip(items, owners, strict=True)):
        sources = tuple(
            (owner if owner in ranks else ranks[index % len(ranks)], box) for box, ranks in item.holders.items()
        )
        shares[item.request, owner].append(item.entry._replace(sources=sources))
    files = [
        _lay_out(number, owner, group)
        for (number, owner), entries in sorted(shares.items())
        for group in _split(entries, requests[number].shard_bytes)
    ]

    turns = [0] * world_size
    # Exchanged files go first: their senders are waiting, and local files keep the disk busy afterwards.
    for file in sorted(files, key=lambda file: not file.needs_exchange):
        file.first_turn = turns[file.owner]
        turns[file.owner] += file.windows
    return files


def _items(number: int, request: Request) -> list[_Item]:
    items = []
    for name, tensor in _collect(request.offers).items():
        whole = Box.whole(tensor.shape)
        single = request.shard_bytes is None
        if request.whole or single or not whole.numel:
            holders = sorted({rank for ranks in tensor.holders.values() for rank in ranks})
            entry = Entry(name, name, tensor.dtype, tensor.shape, whole, 0, ())
            items.append(_Item(number, entry, tensor.holders, [0] if single else holders))
            continue
        for box, ranks in tensor.holders.items():
            if box.numel:
                key = name if box == whole else f"{name}@{','.join(map(str, box.offset))}"
                items.append(
                    _Item(number, Entry(key, name, tensor.dtype, tensor.shape, box, 0, ()), {box: ranks}, ranks)
                )
    return items


def _collect(offers: Sequence[Sequence[Offer]]) -> dict[str, _Tensor]:
    tensors: dict[str, _Tensor] = {}
    for rank, held in enumerate(offers):
        for name, dtype, shape, box in held:
            tensor = tensors.get(name) or tensors.setdefault(name, _Tensor(dtype, shape))
            if (tensor.dtype, tensor.shape) != (dtype, shape):
                first = next(iter(tensor.holders.values()))[0]
                raise CheckpointError(
                    f"Ranks disagree about '{name}': it is {tensor.dtype} {list(tensor.shape)} on rank {first} and "
                    f"{dtype} {list(shape)} on rank {rank}. Every rank must pass the same object."
                )
            tensor.holders[box].append(rank)
    for name, tensor in tensors.items():
        if not covers_exactly(tensor.shape, tuple(tensor.holders)):
            ranks = {rank for ranks in tensor.holders.values() for rank in ranks}
            raise CheckpointError(
                f"The pieces of '{name}' on {name_ranks(ranks)} overlap or leave gaps in its shape "
                f"{list(tensor.shape)}, so nothing was saved. The plugin's layout is wrong."
            )
    return tensors


def _split(entries: list[Entry], limit: int | None) -> list[list[Entry]]:
    """Consecutive groups within the limit. A larger tensor has a file to itself."""
    groups: list[list[Entry]] = [[]]
    size = 0
    for entry in entries:
        if limit is not None and groups[-1] and size + entry.nbytes > limit:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.nbytes
    return groups


def _lay_out(request: int, owner: int, entries: list[Entry]) -> FilePlan:
    placed, start = [], 0
    # safetensors allows no padding, so only this order keeps every element aligned.
    for entry in sorted(entries, key=lambda entry: -DTYPES[entry.dtype].itemsize):
        placed.append(entry._replace(start=start))
        start += entry.nbytes
    return FilePlan(request, owner, placed, start)


def contributions(files: Sequence[FilePlan], world_size: int) -> list[list[FilePlan]]:
    """For each rank, the files of other ranks, reduced to what this rank must send."""
    result: list[list[FilePlan]] = [[] for _ in range(world_size)]
    for file in files:
        by_sender: dict[int, list[Entry]] = defaultdict(list)
        for entry in file.entries:
            for source in entry.sources:
                if source[0] != file.owner:
                    by_sender[source[0]].append(entry._replace(sources=(source,)))
        for rank, entries in by_sender.items():
            result[rank].append(replace(file, entries=entries))
    return result
