"""Carries partial sums to their owners, and what the owners made of them back to everyone.

The routes are turned once into lists of tensors to send, receive and add. Shared memory and the backend
follow the same routes, so they give the same bits.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from samestep.runtime.group import Group, Message
from samestep.step.layout import Layout, Segment, as_real, views
from samestep.step.memory import private_buffer, shared_buffers
from samestep.step.pieces import Piece
from samestep.step.routes import Hop, Routes
from samestep.step.tree import Node, moves


@dataclass
class _Leg:
    sends: list[Message] = field(default_factory=list)
    receives: list[Message] = field(default_factory=list)
    sums: list[tuple[Tensor, Tensor]] = field(default_factory=list)


@dataclass
class _Bucket:
    """Four legs, in the order that they run, and the views in which results leave and arrive."""

    inside: _Leg = field(default_factory=_Leg)
    across: _Leg = field(default_factory=_Leg)
    back_across: _Leg = field(default_factory=_Leg)
    back_inside: _Leg = field(default_factory=_Leg)
    outgoing: dict[Piece, Tensor] = field(default_factory=dict)
    incoming: dict[Piece, Tensor] = field(default_factory=dict)


class Exchange:
    """Building one is a joint call.

    Attributes:
        moves: This process's move for each micro-batch that it holds.
        slots: What those moves fill: in each, a buffer for every segment.
        totals: Each owned piece's whole gradient, flat, once `finish_sums` returns.
        overlaps: Whether it pays to send buckets while other work goes on.
    """

    def __init__(
        self, group: Group, device: torch.device, layout: Layout, micro_batches: int, *, shares_weights: bool
    ) -> None:
        self._group, self._device, self._shares_weights = group, device, shares_weights
        self._routes = routes = Routes(group.hosts, micro_batches)
        held = routes.held(group.rank)
        self.moves = dict(zip(held, moves(routes.root, held), strict=True))
        self._nodes = routes.nodes(group.rank)
        can_share = device.type == "cpu" and group.size > 1
        self._shared = shared_buffers(group, routes, layout.segments) if can_share else {}
        depth = 1 + max(move.slot for move in self.moves.values())
        self.slots = [{s: self._buffer(s, slot) for s in layout.segments} for slot in range(depth)]
        self.totals: dict[Piece, Tensor] = {}
        self._buckets = [self._wire(segments) for segments in layout.buckets]
        self.overlaps = len(group.hosts) > 1 or (group.size > 1 and not self._shared)

    def begin(self, call: str) -> None:
        self._confirm: Callable[[], object] | None = None
        if self._group.size > 1:
            self._confirm = self._group.begin_gather(call)
        self._sent = 0
        self._in_host: deque[tuple[_Bucket, Callable[[], None]]] = deque()
        self._on_network: list[tuple[_Bucket, Callable[[], None]]] = []

    def send(self, index: int) -> None:
        """Start a complete bucket on its way."""
        bucket = self._buckets[index]
        self._in_host.append((bucket, self._start(bucket.inside)))
        self._sent = index + 1
        if len(self._group.hosts) > 1:
            # The backend gets one bucket's time to deliver inside the host before anyone waits for it.
            lag = 0 if self._shared or len(self._group.neighbours) == 1 else 1
            while len(self._in_host) > lag:
                self._forward()

    def finish_sums(self) -> None:
        if not self.overlaps:
            self._check_partners()  # Also the barrier behind which the others' slots are complete.
            for bucket in self._buckets:
                _add(bucket.inside)
            return
        for index in range(self._sent, len(self._buckets)):
            self.send(index)
        self._check_partners()
        while self._in_host:
            self._forward()
        for bucket, arrive in self._on_network:
            arrive()
            _add(bucket.across)

    def share(self, produce: Callable[[list[Piece]], list[Tensor]], *, early: bool) -> dict[Piece, Tensor]:
        """Give every process what `produce` makes of the owned pieces. Call `release` after reading it.

        With `early`, `produce` runs a bucket at a time, while the earlier buckets travel.
        """
        if self._group.size == 1:
            produce(list(self.totals))
            return {}
        stages = [[bucket] for bucket in self._buckets] if early and self.overlaps else [self._buckets]
        first, second = [], []
        for stage in stages:
            outgoing = {piece: view for bucket in stage for piece, view in bucket.outgoing.items()}
            values = produce(list(outgoing))
            if values:
                torch._foreach_copy_(list(outgoing.values()), values)
            for bucket in stage if self.overlaps else ():
                first.append(self._start(bucket.back_across))
                if len(self._group.hosts) == 1:
                    second.append(self._start(bucket.back_inside))
        if len(self._group.hosts) > 1:
            for bucket, arrive in zip(self._buckets, first, strict=True):
                arrive()
                second.append(self._start(bucket.back_inside))
        for arrive in second:
            arrive()
        if self._shared:
            self._group.host_barrier()
        return {piece: view for bucket in self._buckets for piece, view in bucket.incoming.items()}

    def release(self) -> None:
        """The next step's gradients overwrite the results, so wait until the host has read them."""
        if self._shared and self._group.size > 2:  # Of two processes, each reads only buffers that it fills.
            self._group.host_barrier()

    def _check_partners(self) -> None:
        """Before the first wait or sum: the others must be in this very step."""
        if self._confirm is not None:
            confirm, self._confirm = self._confirm, None
            confirm()

    def _forward(self) -> None:
        bucket, arrive = self._in_host.popleft()
        if len(self._group.neighbours) > 1:
            self._check_partners()
        if self._shared:
            self._group.host_barrier()
        arrive()
        _add(bucket.inside)
        self._on_network.append((bucket, self._start(bucket.across)))

    def _start(self, leg: _Leg) -> Callable[[], None]:
        return self._group.transfer(leg.sends, leg.receives)

    def _buffer(self, segment: Segment, slot: int) -> Tensor:
        """Slot `i` ends up holding this process's node `i`. Any further ones are scratch."""
        shared = self._shared.get(segment, {})
        if slot < len(self._nodes) and self._nodes[slot] in shared:
            return shared[self._nodes[slot]]
        return private_buffer(segment, self._device)

    def _wire(self, segments: Iterable[Segment]) -> _Bucket:
        bucket, rank = _Bucket(), self._group.rank
        for segment in segments:
            inside = self._routes.inside(rank, segment.owner)
            across = self._routes.across(rank, segment.owner)
            sums = {node: slot[segment] for node, slot in zip(self._nodes, self.slots, strict=False)}
            self._wire_sums(segment, inside, bucket.inside, sums, self._shared.get(segment, {}))
            self._wire_sums(segment, across, bucket.across, sums, {})
            if segment.owner == rank:
                self.totals |= segment.split(sums[self._routes.root])

            result = self._result_place(segment)
            _wire_back(across, bucket.back_across, result)
            if not self._shared:
                _wire_back(inside, bucket.back_inside, result)
            (bucket.outgoing if segment.owner == rank else bucket.incoming).update(views({segment: result}))
        return bucket

    def _wire_sums(
        self, segment: Segment, hop: Hop, leg: _Leg, sums: dict[Node, Tensor], shared: dict[Node, Tensor]
    ) -> None:
        own = set(sums)
        if not shared:
            leg.sends += [(as_real(sums[node]), peer) for node, peer in hop.sends]
        for node, peer in hop.receives:
            if shared:
                sums[node] = shared[node]
            else:
                sums[node] = private_buffer(segment, self._device)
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
        buffer = next(iter(self._shared[segment].values())) if self._shared else self.slots[0][segment]
        return buffer.view(segment.weight_dtype)[: segment.size] if self._shares_weights else buffer


def _wire_back(hop: Hop, leg: _Leg, result: Tensor) -> None:
    """A result retraces the gradient's way, once for each peer."""
    raw = result.view(torch.uint8)
    leg.sends += [(raw, peer) for peer in dict.fromkeys(peer for _, peer in hop.receives)]
    leg.receives += [(raw, peer) for peer in dict.fromkeys(peer for _, peer in hop.sends)]


def _add(leg: _Leg) -> None:
    for total, part in leg.sums:
        total.add_(part)
