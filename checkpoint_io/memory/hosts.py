"""Which ranks share a host's memory, and which of them keep each other's replicas."""

from collections import defaultdict
from collections.abc import Sequence


class Hosts:
    def __init__(self, leaders: Sequence[int], replicas: int) -> None:
        """`leaders` names each rank's host by its lowest rank."""
        self._leaders = leaders
        self.ranks: dict[int, list[int]] = defaultdict(list)
        """Those of each host."""
        for rank, leader in enumerate(leaders):
            self.ranks[leader].append(rank)
        self.replicas = min(replicas, len(self.ranks) - 1)
        self._order = list(self.ranks)

    def host_of(self, rank: int) -> int:
        return self._leaders[rank]

    def beside(self, rank: int, distance: int = 0) -> list[int]:
        """The ranks of this rank's host, or of the one that is `distance` further round the ring of hosts."""
        position = self._order.index(self._leaders[rank]) + distance
        return self.ranks[self._order[position % len(self._order)]]

    def _keeper(self, rank: int, distance: int) -> int:
        others = self.beside(rank, distance)
        return others[self.beside(rank).index(rank) % len(others)]

    def keepers(self, rank: int) -> list[int]:
        """The ranks that keep a replica of this rank's share, nearest first."""
        return [self._keeper(rank, distance) for distance in range(1, self.replicas + 1)]

    def kept_by(self, rank: int) -> list[int]:
        """The ranks of whose shares this rank keeps a replica, nearest first."""
        return [
            other
            for distance in range(1, self.replicas + 1)
            for other in self.beside(rank, -distance)
            if self._keeper(other, distance) == rank
        ]

    def shares_on_host(self, rank: int) -> list[int]:
        """The ranks whose shares lie on this rank's host, replicas included."""
        return [other for distance in range(self.replicas + 1) for other in self.beside(rank, -distance)]
