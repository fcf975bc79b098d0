"""Who sends a partition to whom under push/pull.

Values climb a tree to the partition's owner and the result comes back down it. Where hosts hold
several ranks, one rank of each host sums that host's values first, so that a gradient crosses
each network card about twice. The order of sums is by rank within a host, then by host: it does
not depend on the owner, and so not on the partition size.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Tier(NamedTuple):
    """Every rank of `group` pushes its value to each of `sinks`, which sum in that order."""

    group: tuple[int, ...]
    sinks: tuple[int, ...]


class Route(NamedTuple):
    """One rank's part in one partition."""

    tiers: tuple[Tier, ...]  # those it takes part in; it is a sink of all but perhaps the last
    pull_from: int | None  # None where this rank computes the result
    pull_to: tuple[int, ...]


class Topology:
    """The ranks of a job, grouped by host."""

    def __init__(self, host_of_rank: Sequence[Hashable]) -> None:
        members: dict[Hashable, list[int]] = {}
        for rank, host in enumerate(host_of_rank):
            members.setdefault(host, []).append(rank)
        self.size = len(host_of_rank)
        self.hosts = [tuple(ranks) for ranks in members.values()]
        self._host = {rank: host for host in self.hosts for rank in host}
        self._routes: dict[tuple[int, int, bool], Route] = {}

    def host_of(self, rank: int) -> tuple[int, ...]:
        return self._host[rank]

    @property
    def is_pair(self) -> bool:
        """Whether the top of the tree has two ranks, which can simply exchange their values."""
        return self.size == 2 or len(self.hosts) == 2

    def route(self, rank: int, owner: int, exchange: bool) -> Route:
        key = (rank, owner, exchange and self.is_pair)
        if key not in self._routes:
            self._routes[key] = self._build(*key)
        return self._routes[key]

    def _build(self, rank: int, owner: int, exchange: bool) -> Route:
        mine: tuple[int, ...]
        if len(self.hosts) == 1:
            top, mine = self.hosts[0], (rank,)
            leader = rank
        else:
            seat = self._host[owner].index(owner)
            top, mine = tuple(host[seat % len(host)] for host in self.hosts), self._host[rank]
            leader = mine[seat % len(mine)]
        tiers: tuple[Tier, ...] = (Tier(mine, (leader,)),) if len(mine) > 1 else ()
        if rank != leader:
            return Route(tiers, leader, ())
        sinks = top if exchange else (owner,)
        tiers += (Tier(top, sinks),)
        below = tuple(peer for peer in mine if peer != rank)
        if rank not in sinks:
            return Route(tiers, owner, below)
        # Start with the next rank, so that owners do not all send to rank 0 first.
        across = sorted(set(top) - set(sinks), key=lambda peer: (peer - rank) % self.size)
        return Route(tiers, None, (*across, *below))
