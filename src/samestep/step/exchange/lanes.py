"""Cuts the gradient into one equal lane for each process, so that every call keeps all links busy.

A lane's process finishes that lane's sum. Pieces lie in the order of their owners, so a lane is nearly what
its process owns, and only the difference is handed over. Plain arithmetic, which no bit depends on.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from samestep.runtime.comm.shares import Bounds
from samestep.step.exchange import layout
from samestep.step.exchange.routes import Hop, Routes
from samestep.step.pieces import Piece, sum_dtype
from samestep.step.tree import Node

Span = tuple[slice, int]  # Of the flat buffer, and the rank at the other end.


class LaneLeg(NamedTuple):
    """One rank's part in an all-to-all. A row is one lane's cell of one partial sum."""

    # It sends each of these nodes for each of these lanes, lane by lane.
    lanes: list[int]
    nodes: list[Node]
    rows_sent: list[int]
    # From each rank, it gets these nodes for each of the lanes that it collects.
    collected: list[int]
    sources: list[list[Node]]
    sums: list[tuple[Node, Node]]

    @property
    def rows_received(self) -> list[int]:
        return [len(self.collected) * len(nodes) for nodes in self.sources]


class Legs:
    """Inside each host and then, if there are several, across them."""

    def __init__(
        self, hosts: Sequence[Sequence[int]], micro_batches: int, bounds: Bounds | None = None
    ) -> None:
        self._ranks = range(sum(map(len, hosts)))
        if len(hosts) == len(self._ranks):  # Nothing can be summed before the network.
            hosts = [[host[0] for host in hosts]]
        self.routes, self._crosses = Routes(hosts, micro_batches, bounds), len(hosts) > 1
        # About the most that any rank sends or receives in a call.
        self.rows = len(self._ranks) * max(len(self.routes.nodes(rank)) for rank in self._ranks)

    def of(self, rank: int) -> list[LaneLeg]:
        routes = self.routes
        relays = {lane: routes.relay(rank, lane) for lane in self._ranks}
        relayed = [lane for lane, relay in relays.items() if relay == rank]
        legs = [self._leg(rank, relays, routes.nodes(rank), relayed, routes.inside(rank, rank))]
        if self._crosses:
            ends = {lane: lane for lane in relayed}
            legs.append(self._leg(rank, ends, routes.host_nodes(rank), [rank], routes.across(rank, rank)))
        return legs

    def _leg(
        self, rank: int, ends: dict[int, int], nodes: list[Node], collected: list[int], hop: Hop
    ) -> LaneLeg:
        sources = [nodes if peer == rank else [] for peer in self._ranks]
        for node, peer in hop.receives:
            sources[peer].append(node)
        lanes_to = Counter(ends.values())
        rows = [lanes_to[peer] * len(nodes) for peer in self._ranks]
        return LaneLeg(sorted(ends, key=ends.__getitem__), nodes, rows, collected, sources, hop.sums)


class Lanes:
    """For the pieces of one type. Sizes are in elements.

    Attributes:
        size: Of the flat buffer.
        cell: What one call carries of each lane.
        rounds: For each call, the cell of each lane, numbered through the whole buffer.
        ready: For each call, the last turn of a piece that it carries.
    """

    def __init__(self, turns: dict[Piece, int], processes: int, rows: int) -> None:
        """`turns` numbers the pieces, in the order that backward is likely to complete them."""
        self.weight_dtype = next(iter(turns)).parameter.dtype
        self.dtype = sum_dtype(self.weight_dtype)
        self.offsets: dict[Piece, int] = {}
        loads, filled = [0] * processes, 0
        for piece in sorted(turns, key=lambda piece: piece.owner):
            self.offsets[piece] = filled
            filled += layout.aligned(piece.size)
            loads[piece.owner] += layout.aligned(piece.size)
        self._owned = list(pairwise(accumulate(loads, initial=0)))
        cells = -(-filled // (processes * layout.aligned(layout.BUCKET_BYTES // self.dtype.itemsize // rows)))
        self.cell = layout.aligned(-(-filled // (processes * cells)))
        self.size = processes * cells * self.cell
        self._lanes = list(pairwise(range(0, self.size + 1, cells * self.cell)))
        ready = np.zeros(processes * cells, dtype=np.int64)
        for piece, turn in turns.items():
            start = self.offsets[piece]
            ready[start // self.cell : -(-(start + piece.size) // self.cell)] = turn
        self.rounds = ready.reshape(processes, cells).argsort(kind="stable").T + cells * np.arange(processes)
        self.ready: list[int] = ready[self.rounds].max(axis=1).tolist()

    def summed_for_others(self, rank: int) -> list[Span]:
        return _overlaps(self._lanes[rank], self._owned, rank)

    def summed_by_others(self, rank: int) -> list[Span]:
        return _overlaps(self._owned[rank], self._lanes, rank)


def cut_lanes(pieces: Sequence[Piece], processes: int, rows: int) -> list[Lanes]:
    """One for each type. `pieces` are in the model's order."""
    by_type: dict[object, dict[Piece, int]] = {}
    for turn, piece in enumerate(reversed(pieces)):
        by_type.setdefault(piece.parameter.dtype, {})[piece] = turn
    return [Lanes(turns, processes, rows) for turns in by_type.values()]


def _overlaps(own: tuple[int, int], others: list[tuple[int, int]], rank: int) -> list[Span]:
    spans = (slice(max(own[0], start), min(own[1], stop)) for start, stop in others)
    return [(span, peer) for peer, span in enumerate(spans) if peer != rank and span.start < span.stop]
