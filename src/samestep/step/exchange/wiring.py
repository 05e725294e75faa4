"""Turns the routes, once, into lists of tensors for CPU processes to send, receive and add.

Shared memory and the backend follow the same routes, so they give the same bits.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor

from samestep.runtime.comm.group import Group
from samestep.step.exchange.layout import Layout, Segment, SumBuffers, as_real, travels_alone, views
from samestep.step.exchange.memory import private_buffer, shared_buffers
from samestep.step.exchange.routes import Hop, Routes
from samestep.step.pieces import Piece
from samestep.step.tree import Node, moves

_CPU = torch.device("cpu")


@dataclass
class Leg:
    # With the rank at the other end. A piece stands for its weights, wherever they lie at the time.
    sends: list[tuple[Tensor | Piece, int]] = field(default_factory=list)
    receives: list[tuple[Tensor | Piece, int]] = field(default_factory=list)
    sums: list[tuple[Tensor, Tensor]] = field(default_factory=list)


@dataclass
class Bucket:
    """Four legs, in the order that they run, and the views in which results leave and arrive."""

    inside: Leg = field(default_factory=Leg)
    across: Leg = field(default_factory=Leg)
    back_across: Leg = field(default_factory=Leg)
    back_inside: Leg = field(default_factory=Leg)
    owned: list[Piece] = field(default_factory=list)
    outgoing: dict[Piece, Tensor] = field(default_factory=dict)
    incoming: dict[Piece, Tensor] = field(default_factory=dict)


class Wiring:
    """Building one is a joint call.

    Attributes:
        shares_weights: The results are new weights. Otherwise they are the totals.
        shares_memory: This host's processes read each other's buffers.
    """

    def __init__(
        self, group: Group, pieces: Sequence[Piece], routes: Routes, *, shares_weights: bool
    ) -> None:
        self._group, self.shares_weights, layout = group, shares_weights, Layout(pieces)
        self._routes = routes
        held = routes.held(group.rank)
        own_moves = dict(zip(held, moves(routes.root, held), strict=True))
        self._nodes = routes.nodes(group.rank)
        self._shared = shared_buffers(group, routes, layout.segments) if group.size > 1 else {}
        self._in_place = shares_weights and not any(group.gather("share memory", bool(self._shared)))
        depth = 1 + max(move.slot for move in own_moves.values())
        self._slots = [{s: self._buffer(s, slot) for s in layout.segments} for slot in range(depth)]
        self._totals: dict[Piece, Tensor] = {}
        self._shaped_totals: dict[Piece, Tensor] = {}
        self.buckets = [self._wire(segments) for segments in layout.buckets]
        self.shares_memory = bool(self._shared)
        filled: list[Sequence[Piece]] = [[p for s in bucket for p in s.offsets] for bucket in layout.buckets]
        self.sums = SumBuffers(own_moves, list(map(views, self._slots)), [], filled, self._totals)

    def gradient(self, piece: Piece) -> Tensor:
        """An owned piece's total, in the shape of its weights."""
        return self._shaped_totals[piece]

    def _buffer(self, segment: Segment, slot: int) -> Tensor:
        """Slot `i` ends up holding this process's node `i`. Any further ones are scratch."""
        shared = self._shared.get(segment, {})
        if slot < len(self._nodes) and self._nodes[slot] in shared:
            return shared[self._nodes[slot]]
        return private_buffer(segment.size, segment.dtype, _CPU)

    def _wire(self, segments: Iterable[Segment]) -> Bucket:
        bucket, rank = Bucket(), self._group.rank
        for segment in segments:
            inside = self._routes.inside(rank, segment.owner)
            across = self._routes.across(rank, segment.owner)
            sums = {node: slot[segment] for node, slot in zip(self._nodes, self._slots, strict=False)}
            self._wire_sums(segment, inside, bucket.inside, sums, self._shared.get(segment, {}))
            self._wire_sums(segment, across, bucket.across, sums, {})
            if segment.owner == rank:
                self._totals |= segment.split(sums[self._routes.root])
                self._shaped_totals |= views({segment: sums[self._routes.root]})
                bucket.owned += segment.offsets
            self._wire_results(segment, inside, across, bucket)
        return bucket

    def _wire_results(self, segment: Segment, inside: Hop, across: Hop, bucket: Bucket) -> None:
        buffer = self._result_place(segment)
        packed = views({segment: buffer})
        alone = [piece for piece in segment.offsets if self._in_place and travels_alone(piece)]
        for piece in alone:
            del packed[piece]
        parts: list[Tensor | Piece] = [*alone]
        if packed:
            parts.append(buffer[: segment.offsets[alone[0]] if alone else None].view(torch.uint8))
        _wire_back(across, bucket.back_across, parts)
        if not self._shared:
            _wire_back(inside, bucket.back_inside, parts)
        (bucket.outgoing if segment.owner == self._group.rank else bucket.incoming).update(packed)

    def _wire_sums(
        self, segment: Segment, hop: Hop, leg: Leg, sums: dict[Node, Tensor], shared: dict[Node, Tensor]
    ) -> None:
        own = set(sums)
        if not shared:
            leg.sends += [(as_real(sums[node]), peer) for node, peer in hop.sends]
        for node, peer in hop.receives:
            if shared:
                sums[node] = shared[node]
            else:
                sums[node] = private_buffer(segment.size, segment.dtype, _CPU)
                leg.receives.append((as_real(sums[node]), peer))
        for left, right in hop.sums:
            # Addition commutes, so the sum can stay in memory that this process has already touched.
            kept, other = (right, left) if right in own else (left, right)
            parent = left[0], right[1]
            sums[parent] = sums[kept]
            leg.sums.append((as_real(sums[kept]), as_real(sums[other])))
            if kept in own:
                own.add(parent)

    def _result_place(self, segment: Segment) -> Tensor:
        """Results reuse a buffer: in shared memory, one that the relay has just read."""
        buffer = next(iter(self._shared[segment].values())) if self._shared else self._slots[0][segment]
        return buffer.view(segment.weight_dtype)[: segment.size] if self.shares_weights else buffer


def _wire_back(hop: Hop, leg: Leg, parts: list[Tensor | Piece]) -> None:
    """A result retraces the gradient's way, once for each peer."""
    leg.sends += product(parts, dict.fromkeys(peer for _, peer in hop.receives))
    leg.receives += product(parts, dict.fromkeys(peer for _, peer in hop.sends))
