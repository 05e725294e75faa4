"""Who sends which partial sum to whom. Plain arithmetic, so that it can be checked at any size.

For each owner, every host has a relay; on the owner's host that is the owner. Gradients go to the relay,
which sums the host's part and sends it to the owner. New weights come back the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from samestep.runtime.comm.shares import Bounds, even_bounds
from samestep.step.tree import Node, merges, subtrees


@dataclass
class Hop:
    """One rank's part in one leg of the way to an owner. Peers are ranks."""

    sends: list[tuple[Node, int]] = field(default_factory=list)
    receives: list[tuple[Node, int]] = field(default_factory=list)
    sums: list[tuple[Node, Node]] = field(default_factory=list)


class Routes:
    def __init__(
        self, hosts: Sequence[Sequence[int]], micro_batches: int, bounds: Bounds | None = None
    ) -> None:
        self.root, self._bounds = (
            (0, micro_batches),
            bounds or even_bounds(sum(map(len, hosts)), micro_batches),
        )
        self._hosts = hosts
        self._host_of = {rank: index for index, host in enumerate(hosts) for rank in host}
        self._position = {rank: position for position, rank in enumerate(self._host_of)}
        self._host_nodes = [
            subtrees(self.root, range(self.held(host[0]).start, self.held(host[-1]).stop)) for host in hosts
        ]

    def held(self, rank: int) -> range:
        """The micro-batches that a rank computes."""
        return range(*self._bounds[self._position[rank] : self._position[rank] + 2])

    def nodes(self, rank: int) -> list[Node]:
        return subtrees(self.root, self.held(rank))

    def host_nodes(self, rank: int) -> list[Node]:
        return self._host_nodes[self._host_of[rank]]

    def relay(self, rank: int, owner: int) -> int:
        """The rank that stands for `owner` on the host of `rank`."""
        if self._host_of[rank] == self._host_of[owner]:
            return owner
        host = self._hosts[self._host_of[rank]]
        return host[self._position[owner] % len(host)]

    def inside(self, rank: int, owner: int) -> Hop:
        relay = self.relay(rank, owner)
        if rank != relay:
            return Hop(sends=[(node, relay) for node in self.nodes(rank)])
        host = self._hosts[self._host_of[rank]]
        return self._collect(rank, [(node, peer) for peer in host for node in self.nodes(peer)])

    def across(self, rank: int, owner: int) -> Hop:
        if rank == owner:
            relays = (self.relay(host[0], owner) for host in self._hosts)
            arrivals = zip(relays, self._host_nodes, strict=True)
            return self._collect(rank, [(node, relay) for relay, nodes in arrivals for node in nodes])
        if rank == self.relay(rank, owner):
            return Hop(sends=[(node, owner) for node in self.host_nodes(rank)])
        return Hop()

    def _collect(self, rank: int, parts: list[tuple[Node, int]]) -> Hop:
        receives = [(node, peer) for node, peer in parts if peer != rank]
        return Hop(receives=receives, sums=merges(self.root, (node for node, _ in parts)))
