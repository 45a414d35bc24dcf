"""The channel of one kind of checkpoint traffic. Each save, load or mirror copy is one of its rounds."""

import json
import operator
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from booster.checkpoint_io.distributed.job import Absent, Joined, Ranks, current_job, membership, rank_and_size
from booster.checkpoint_io.distributed.network import Notice, PeerGone, Round, RoundFailed, Stopped
from booster.checkpoint_io.distributed.rendezvous import absent_ranks, report_presence
from booster.checkpoint_io.distributed.transfers import Transfers
from booster.checkpoint_io.errors import CheckpointError, CheckpointTimeoutError, name_ranks

_ABORTED = "aborted"
"""A rank has left the round, so that nobody need wait for it."""
_CALLED_OFF = "called off"
"""The round never began, because a rank was absent. That rank skips it when it comes."""
_ROLL_CALL_SECONDS = 1.0


class _Arrival(NamedTuple):
    call: str
    other_call: str | None
    needs_new_transfers: bool

    def merged(self, other: "_Arrival") -> "_Arrival":
        other_call = self.other_call or (other.call if other.call != self.call else other.other_call)
        return _Arrival(self.call, other_call, self.needs_new_transfers or other.needs_new_transfers)


class CheckpointGroup:
    """It carries one operation at a time. Its methods raise RuntimeError if a peer dies, gives up or times out."""

    def __init__(self, name: str, ranks: Ranks = None) -> None:
        self.rank, self.size = rank_and_size(ranks)
        self._job, self._membership = current_job(), membership(ranks)
        self._round = Round(name, 0)
        self._joined: Joined | None = None
        self._transfers: Transfers | None = None

    @property
    def is_outdated(self) -> bool:
        """Whether the process has joined or left a job since this group was made."""
        return self._job is not current_job()

    @property
    def round_number(self) -> int:
        """The same on all ranks once they have connected, and different for each call."""
        return self._round.number

    @property
    def round_name(self) -> str:
        """Like `round_number`, and also different for each channel."""
        return f"{self._round.channel}/{self._round.number}"

    @property
    def is_connected(self) -> bool:
        return self.size == 1 or self._transfers is not None

    def connect(self, call: str, timeout: float) -> None:
        """Begin a round: wait until all ranks make the same `call`."""
        if self._membership is None:
            self._round = Round(self._round.channel, self._round.number + 1)
            return
        try:
            joined = self._joined = self._membership.join(timeout)
        except Absent as error:
            raise _absence_error(f"{call} waited {timeout:g} s for", error.ranks) from None
        arrival = self._meet(joined, _Arrival(ascii(call), None, self._transfers is None), call, timeout)
        if arrival.needs_new_transfers:
            self._transfers = Transfers(self._round_store(joined), self.rank, self.size, joined.address, timeout)
        if arrival.other_call is not None:
            raise CheckpointError(
                f"Ranks disagree: one called {arrival.other_call} while another called {arrival.call}. Every rank must "
                "make the same checkpoint calls, in the same order, with the same path."
            )

    def _meet(self, joined: Joined, own: _Arrival, call: str, timeout: float) -> _Arrival:
        network, stop = joined.network, (_CALLED_OFF, _ABORTED)
        number = self._round.number + 1
        while network.has_heard(Notice(Round(self._round.channel, number), _CALLED_OFF)):
            number += 1
        self._round = Round(self._round.channel, number)
        network.discard_before(self._round)
        try:
            merged = network.reduce(self._round, own, _Arrival.merged, timeout, stop)
            return network.broadcast(self._round, merged, timeout, stop)
        except RoundFailed as error:
            called_off = Notice(self._round, _CALLED_OFF)
            if isinstance(error, Stopped) and not network.has_heard(called_off):
                raise
            self._transfers = None
            network.announce(called_off, isinstance(error, PeerGone))
            what = "lost contact with" if network.content_of(called_off) else f"waited {timeout:g} s for"
            raise _absence_error(f"{call} {what}", self._call_roll(joined)) from None

    def _call_roll(self, joined: Joined) -> list[int]:
        """Who was absent. The tree cannot tell, because an absent rank hides all those below it."""
        store = self._round_store(joined)
        report_presence(store, self.rank)
        time.sleep(_ROLL_CALL_SECONDS)
        absent: list[int] = json.loads(store.compare_set("absent", "", json.dumps(absent_ranks(store, self.size))))
        return absent

    def _round_store(self, joined: Joined) -> dist.Store:
        return dist.PrefixStore(self.round_name, joined.store)

    def disconnect(self) -> None:
        """Leave the round, so that ranks that are waiting for this one fail at once."""
        transfers, self._transfers = self._transfers, None
        if self._joined is not None:
            self._joined.network.announce(Notice(self._round, _ABORTED))
        if transfers is not None:
            transfers.close()

    @property
    def transfers(self) -> Transfers:
        if (transfers := self._transfers) is None:
            raise RuntimeError("the connection was closed")
        return transfers

    def gather(self, value: object, timeout: float) -> list[Any]:
        """Rank 0 gets every rank's value, in order."""
        if self._joined is None:
            return [value]
        self._check_connection()
        return self._joined.network.reduce(self._round, [value], operator.add, timeout, [_ABORTED])

    def scatter(self, values: Sequence[object], timeout: float) -> Any:
        """This rank's element of rank 0's values."""
        if self._joined is None:
            return values[0]
        self._check_connection()
        return self._joined.network.scatter(self._round, values, timeout, [_ABORTED])

    def _check_connection(self) -> None:
        if not self.is_connected:
            raise RuntimeError("the connection was closed")


def _absence_error(what: str, ranks: list[int]) -> CheckpointTimeoutError:
    return CheckpointTimeoutError(
        f"{what} {name_ranks(ranks) if ranks else 'a rank that came just too late'}. Every rank must make this call, "
        "not only the master. If a rank is merely slow, raise Booster(checkpoint_timeout=...)."
    )
