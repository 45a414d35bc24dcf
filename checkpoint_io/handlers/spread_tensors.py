"""Deriving new tensors from tensors whose pieces are spread over the ranks, without gathering more than a few."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest

import torch

from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.core.geometry import Box
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.filenames import FileNames, SaveTarget
from booster.checkpoint_io.handlers.derivation import Computation, Derivation, Tensors
from booster.checkpoint_io.handlers.scratch import release, scratch_pieces
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.save.plan_exchange import digest, exchange_plan
from booster.checkpoint_io.save.request import SaveRequest, TensorSet
from booster.checkpoint_io.storage.remote import Location

_OWNERS_AT_ONCE = 32
"""Each rank sends to one owner after another. This limit keeps the wait of the last well within the timeout."""

_TAG = 0


class SpreadTensors:
    """Every rank creates it with the pieces that it holds, and makes the same calls."""

    def __init__(self, comm: Communicator, pieces: list[Piece], aliases: dict[str, str], folder: Location) -> None:
        """`folder` is where the results will be saved."""
        self._comm, self._folder, self._aliases = comm, folder, aliases
        self._pieces: dict[str, dict[Box, Piece]] = defaultdict(dict)
        for piece in pieces:
            self._pieces[piece.name][piece.box] = piece
        # The plan of a save checks that the pieces cover each tensor, and tells all ranks who holds which.
        request = SaveRequest([TensorSet(SaveTarget.sharded(folder, FileNames("model")), pieces, whole=True)])
        self._tilings, (plan,), _ = exchange_plan(comm, request, request.pieces(), {}).global_plan
        self._tiling = {tensor.name: tensor.tiling for tensor in plan.tensors}
        self._holder = {tensor.name: rank for tensor, rank in zip(plan.tensors, plan.choices, strict=True)}
        self.meta: Tensors = {
            tensor.name: torch.empty(tensor.shape, dtype=DTYPES[tensor.dtype], device="meta") for tensor in plan.tensors
        }
        """A meta tensor for each name. Tied names have the same one."""
        self.meta |= {alias: self.meta[original] for alias, original in aliases.items()}

    def derive(self, derivation: Derivation) -> list[Piece]:
        """This rank's pieces of the results. Computed ones wait in a scratch file of the rank that computed them."""
        self._check_agreement(derivation)
        pieces = [
            piece
            for name, each in derivation.slices.items()
            for piece in each.cut(name, self._pieces[self._original(each.source)].values())
        ]
        queues: dict[int, list[Computation]] = defaultdict(list)
        for computation in derivation.computations:
            largest = max(computation.inputs, key=lambda name: self.meta[name].nbytes)
            queues[self._holder[self._original(largest)]].append(computation)
        own = {name: meta for each in queues.get(self._comm.rank, ()) for name, meta in each.outputs.items()}
        results = scratch_pieces(own, self._folder)
        for turn in zip_longest(*queues.values()):
            due = [(owner, each) for owner, each in zip(queues, turn, strict=True) if each is not None]
            for start in range(0, len(due), _OWNERS_AT_ONCE):
                self._compute(dict(due[start : start + _OWNERS_AT_ONCE]), results)
        return [*pieces, *results.values()]

    def _original(self, name: str) -> str:
        return self._aliases.get(name, name)

    def _check_agreement(self, derivation: Derivation) -> None:
        """Ranks with different plans would wait for each other's messages."""
        steps = [(each.inputs, list(each.outputs)) for each in derivation.computations]
        digests = self._comm.gather(digest((derivation.slices, steps)))
        if other := next((rank for rank, each in enumerate(digests) if each != digests[0]), None):
            raise CheckpointError(
                f"Ranks 0 and {other} disagree about what to export. Load the model in the same way on every rank, "
                "and pass the same arguments."
            )
        self._comm.barrier()

    def _sources(self, name: str, owner: int) -> Iterator[tuple[int, Box]]:
        """The boxes of a tensor that concern this rank, each with the rank from which the owner gets it."""
        tiling, rank = self._tilings[self._tiling[name]], self._comm.rank
        senders = tiling.holders[0].copy()
        senders[(tiling.holders == owner).any(axis=0)] = owner
        for number in range(len(senders)) if rank == owner else (senders == rank).nonzero()[0].tolist():
            if (box := tiling.box(number)).numel:
                yield int(senders[number]), box

    def _compute(self, computations: dict[int, Computation], results: dict[str, Piece]) -> None:
        """Run one computation on each of some ranks."""
        inputs = self._gather(computations)
        if (own := computations.get(self._comm.rank)) is None:
            return
        with self._comm.keep_alive(), torch.no_grad():
            outputs = own.run(inputs)
            inputs.clear()
            for name in own.outputs:
                results[name].view.copy_(outputs.pop(name))
                release(results[name])

    def _gather(self, computations: dict[int, Computation]) -> Tensors:
        """Bring each computation's inputs to its owner. Returns those of this rank."""
        comm, inputs = self._comm, Tensors()
        messages: list[tuple[int, torch.Tensor, bool]] = []
        for owner, computation in computations.items():
            for name in computation.inputs:
                original, whole = self._original(name), Box.whole(tuple(self.meta[name].shape))
                if owner == comm.rank:
                    inputs[name] = torch.empty_like(self.meta[name], device="cpu")
                for sender, box in self._sources(original, owner):
                    if sender != comm.rank:
                        messages.append((sender, inputs[name][box.slices(whole)], False))
                    elif owner != comm.rank:
                        messages.append((owner, self._pieces[original][box].view.cpu().contiguous(), True))
                    else:
                        inputs[name][box.slices(whole)] = self._pieces[original][box].view
                        release(self._pieces[original][box])
        # Whatever can fail has been done, and all ranks hear of a failure here, before any waits for a message.
        comm.barrier()
        # All ranks go through the owners in the same order, so the exchange cannot deadlock.
        for peer, tensor, is_outgoing in messages:
            buffer = tensor.contiguous()
            if is_outgoing:
                comm.send(buffer.view(-1).view(torch.uint8), peer, _TAG)
            else:
                comm.receive(buffer.view(-1).view(torch.uint8), peer, _TAG)
                tensor.copy_(buffer)
            comm.on_progress()
        return inputs
