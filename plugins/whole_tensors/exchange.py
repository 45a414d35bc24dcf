"""Moving sharded tensors to their owners and back, with one all-to-all for many of them."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from math import prod

import torch
import torch.distributed as dist

from booster.checkpoint_io.core.geometry import Box, Shape
from booster.plugins.groups import ParallelGroup

ROUND_ELEMENTS = 8 << 20
"""In one round, an owner gets this many elements at most, unless a single tensor has more."""


@dataclass(eq=False)
class Owned:
    """A parameter that is divided among some ranks, of which one updates it."""

    parameter: torch.Tensor
    shape: Shape
    holders: ParallelGroup
    owner: int
    own_boxes: list[Box]
    """The parts that this rank holds."""
    all_boxes: list[list[Box]] = field(default_factory=list)
    """On the owner only: the parts that each holder has."""

    @property
    def is_here(self) -> bool:
        return self.owner == self.holders.rank


Parts = Callable[[Owned], list[torch.Tensor]]
"""This rank's memory for each of `own_boxes`, of the parameter or of its gradient."""


def tell_owners(members: list[Owned], device: torch.device) -> None:
    """Fill in `all_boxes`. The members have the same holders, which must all call it."""
    holders = members[0].holders
    messages = [
        json.dumps([each.own_boxes for each in members if each.owner == rank]).encode() for rank in range(holders.size)
    ]
    sent, ones = list(map(len, messages)), [1] * holders.size
    lengths = _all_to_all(torch.tensor(sent, device=device), ones, ones, holders).tolist()
    payload = torch.frombuffer(bytearray(b"".join(messages)), dtype=torch.uint8).to(device)
    ours = [each for each in members if each.is_here]
    for message in _all_to_all(payload, sent, lengths, holders).cpu().split(lengths):
        for each, boxes in zip(ours, json.loads(message.numpy().tobytes()), strict=True):
            each.all_boxes.append([Box(tuple(offset), tuple(shape)) for offset, shape in boxes])


def rounds(members: list[Owned]) -> Iterator[list[Owned]]:
    """Batches in which all owners work at once, each ordered by owner. The large tensors come first, and together."""
    queues: dict[int, list[list[Owned]]] = {}
    filled: dict[int, int] = {}
    for each in sorted(members, key=lambda each: -prod(each.shape)):
        queue = queues.setdefault(each.owner, [])
        if not queue or filled[each.owner] + prod(each.shape) > ROUND_ELEMENTS:
            queue.append([])
            filled[each.owner] = 0
        queue[-1].append(each)
        filled[each.owner] += prod(each.shape)
    for batches in zip_longest(*(queues[owner] for owner in sorted(queues)), fillvalue=list[Owned]()):
        yield [each for batch in batches for each in batch]


class Round:
    """The messages of one batch from `rounds`. They pass through `device`, and whole tensors lie where `like` does."""

    def __init__(self, members: list[Owned], device: torch.device) -> None:
        self._members, self._device, self._holders = members, device, members[0].holders
        self.ours = [each for each in members if each.is_here]
        self._to_owners = [0] * self._holders.size
        for each in members:
            self._to_owners[each.owner] += sum(box.numel for box in each.own_boxes)
        self._from_holders = [
            sum(box.numel for each in self.ours for box in each.all_boxes[rank]) for rank in range(self._holders.size)
        ]

    def gather(self, parts: Parts, like: torch.Tensor) -> list[torch.Tensor]:
        """The whole tensor for each of `ours`."""
        packed = self._pack([part for each in self._members for part in parts(each)], like.dtype)
        received = _all_to_all(packed, self._to_owners, self._from_holders, self._holders)
        del packed
        wholes = [like.new_empty(each.shape) for each in self.ours]
        _unpack(received, self._boxes_of(wholes))
        return wholes

    def scatter(self, wholes: list[torch.Tensor], parts: Parts, like: torch.Tensor) -> None:
        packed = self._pack(self._boxes_of(wholes), like.dtype)
        received = _all_to_all(packed, self._from_holders, self._to_owners, self._holders)
        _unpack(received, [part for each in self._members for part in parts(each)])

    def _boxes_of(self, wholes: list[torch.Tensor]) -> list[torch.Tensor]:
        """Views of the whole tensors, in the order of the holders."""
        return [
            whole[box.slices(Box.whole(each.shape))]
            for rank in range(self._holders.size)
            for each, whole in zip(self.ours, wholes, strict=True)
            for box in each.all_boxes[rank]
        ]

    def _pack(self, views: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        sizes = [view.numel() for view in views]
        flat = torch.empty(sum(sizes), dtype=dtype, device=self._device)
        for view, place in zip(views, flat.split(sizes), strict=True):
            place.view(view.shape).copy_(view)
        return flat


def _unpack(flat: torch.Tensor, views: list[torch.Tensor]) -> None:
    for view, values in zip(views, flat.split([view.numel() for view in views]), strict=True):
        view.copy_(values.view(view.shape))


def _all_to_all(flat: torch.Tensor, sent: list[int], received: list[int], holders: ParallelGroup) -> torch.Tensor:
    result = flat.new_empty(sum(received))
    dist.all_to_all_single(result, flat, received, sent, group=holders.group)
    return result
