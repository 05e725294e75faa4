"""The exchange of accelerators: an all-to-all for each bucket of gradients, and an all-gather of results.

A reduce-scatter would move the same bytes, but adds in an order of its own.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from samestep.runtime.comm.errors import JobError, who_has_what
from samestep.runtime.comm.group import Group, Message
from samestep.runtime.devices.side_stream import SideStream
from samestep.step.exchange.lanes import LaneLeg, Lanes, Legs, Span, cut_lanes
from samestep.step.exchange.layout import SumBuffers
from samestep.step.exchange.memory import private_buffer
from samestep.step.exchange.waiting import WaitingSums
from samestep.step.pieces import Piece
from samestep.step.tree import AT_HAND, moves, parked_after

# Of one type's gradients, and which of its calls.
Round = tuple["_Flat", int]


class _Stage:
    """A leg's buffers, which every round uses in turn."""

    def __init__(self, leg: LaneLeg, like: Tensor) -> None:
        """`like` is a cell."""
        self._rows = leg.rows_received, leg.rows_sent
        self._received, self._sent = (like.new_empty(sum(rows), len(like)) for rows in self._rows)
        self.outgoing = self._sent.view(len(leg.lanes), len(leg.nodes), len(like))
        sums = {
            node: rows.view(len(leg.collected), len(nodes), len(like))[:, index]
            for nodes, rows in zip(leg.sources, self._received.split(leg.rows_received), strict=True)
            for index, node in enumerate(nodes)
        }
        self._additions = []
        for left, right in leg.sums:
            self._additions.append((sums[left], sums.pop(right)))
            sums[left[0], right[1]] = sums.pop(left)
        self._results = [sums[node] for node in sorted(sums)]

    def start(self, group: Group) -> Callable[[], None]:
        return group.all_to_all(self._received, self._sent, *self._rows)

    def add_into(self, place: Tensor) -> None:
        """`place` has a row for each lane and each of the sums that remain."""
        for total, part in self._additions:
            total.add_(part)
        torch.stack(self._results, dim=1, out=place)


class _Flat:
    """One type's partial sums. The first slot at hand also takes the totals, and then the results."""

    def __init__(self, lanes: Lanes, device: torch.device, at_hand: int) -> None:
        self.lanes = lanes
        self.slots = [private_buffer(lanes.size, lanes.dtype, device) for _ in range(at_hand)]
        self.parked: list[Tensor] = []

    def connect(self, rank: int, legs: list[LaneLeg], parked: int) -> None:
        """In the end, this rank's first `parked` nodes are parked."""
        nodes = range(parked, len(legs[0].nodes))
        self._parked_nodes = parked
        self._other_nodes = {node: self._cells(self.slots[node % len(self.slots)]) for node in nodes}
        self._totals, self._own = self._cells(self.slots[0]), self.lanes.rounds[:, rank].tolist()
        self._order = self.lanes.rounds[:, legs[0].lanes]
        self._order_on_device = torch.tensor(self._order, device=self._totals.device).contiguous()
        self.stages = [_Stage(leg, self._totals[0]) for leg in legs]
        self.for_others, self.by_others = (
            self.lanes.summed_for_others(rank),
            self.lanes.summed_by_others(rank),
        )

    def pack(self, number: int) -> None:
        outgoing = self.stages[0].outgoing
        for node, cells in enumerate(map(self._cells, self.parked[: self._parked_nodes])):
            for place, cell in zip(outgoing[:, node], self._order[number].tolist(), strict=True):
                place.copy_(cells[cell], non_blocking=True)
        for node, cells in self._other_nodes.items():
            torch.index_select(cells, 0, self._order_on_device[number], out=outgoing[:, node])

    def total(self, number: int) -> Tensor:
        return self._totals[self._own[number]].view(1, 1, -1)

    def split(self, buffer: Tensor) -> dict[Piece, Tensor]:
        return {piece: buffer[start : start + piece.size] for piece, start in self.lanes.offsets.items()}

    def _cells(self, buffer: Tensor) -> Tensor:
        return buffer.view(-1, self.lanes.cell).view(buffer.dtype.to_real())


class CollectiveExchange:
    """Has the methods of `DirectExchange`."""

    def __init__(
        self,
        group: Group,
        device: torch.device,
        pieces: Sequence[Piece],
        legs: Legs,
        *,
        shares_weights: bool,
    ) -> None:
        self._group, self._shares_weights, self.overlaps = group, shares_weights, group.size > 1
        held = legs.routes.held(group.rank)
        own_moves = moves(legs.routes.root, held)
        depth = 1 + max(move.slot for move in own_moves)
        at_hand = min(depth, AT_HAND)
        self._flats = [_Flat(lanes, device, at_hand) for lanes in cut_lanes(pieces, group.size, legs.rows)]
        forms = [(flat.lanes.size, flat.lanes.dtype) for flat in self._flats]
        self._waiting = WaitingSums(forms, device, depth - at_hand)
        self._rounds: list[Round] = []
        self._flying: list[tuple[Round, Callable[[], None]] | None] = []
        if group.size > 1:
            own_legs, self._side = legs.of(group.rank), SideStream(device)
            for flat in self._flats:
                flat.connect(group.rank, own_legs, parked_after(own_moves) if depth > at_hand else 0)
                self._rounds += [(flat, number) for number in range(len(flat.lanes.ready))]
            self._rounds.sort(key=lambda each: each[0].lanes.ready[each[1]])
            self._flying = [None] * len(own_legs)
        self._sent = 0
        self._owned = [piece for piece in pieces if piece.owner == group.rank]
        self._results = [
            flat.slots[0].view(flat.lanes.weight_dtype)[: flat.lanes.size]
            if shares_weights
            else flat.slots[0]
            for flat in self._flats
        ]
        self._incoming = self._views(self._results)
        self._outgoing = [self._incoming.pop(piece) for piece in self._owned]
        slots = [self._views([flat.slots[slot] for flat in self._flats]) for slot in range(at_hand)]
        totals = {piece: part for flat in self._flats for piece, part in flat.split(flat.slots[0]).items()}
        backward, ready = pieces[::-1], [flat.lanes.ready[number] + 1 for flat, number in self._rounds]
        self.sums = SumBuffers(
            moves=dict(zip(held, own_moves, strict=True)),
            slots=[slots[slot % at_hand] for slot in range(depth)],
            parked=self._park(),
            buckets=[backward[start:stop] for start, stop in pairwise([0, *ready])],
            totals={piece: totals[piece] for piece in self._owned},
        )

    def begin(self, call: str) -> None:
        if self._sent:
            self._drop_rounds()
        if self._waiting.begin_step():
            self.sums.parked = self._park()
        self._call: str | None = call if self._group.size > 1 else None
        self._confirm: Callable[[], object] | None = None

    def announce(self) -> None:
        if self._call is not None:
            self._confirm, self._call = self._group.begin_gather(self._call), None

    def send(self, index: int) -> None:
        self._check_partners()
        flat, number = self._rounds[index]
        with self._side.following():
            self._advance()
            flat.pack(number)
            self._start(0, self._rounds[index])
        self._sent = index + 1

    def finish_sums(self) -> None:
        self._waiting.end_passes()
        if self._group.size == 1:
            return
        self.announce()
        self._check_partners()
        for index in range(self._sent, len(self._rounds)):
            self.send(index)
        self._land_rounds()

    def share(self, update: Callable[[list[Piece]], None], *, early: bool) -> dict[Piece, Tensor]:
        """One update, whatever `early` allows: a device needs longer to launch many than to run them."""
        update(self._owned)
        if self._group.size > 1:
            if self._shares_weights and self._owned:
                torch._foreach_copy_(self._outgoing, [piece.weights() for piece in self._owned])
            for flat, results in zip(self._flats, self._results, strict=True):
                self._group.transfer(
                    _messages(results, flat.by_others), _messages(results, flat.for_others)
                )()
                whole = results.view(torch.uint8)
                self._group.all_gather(whole, whole.view(self._group.size, -1)[self._group.rank])
        return self._incoming

    def release(self) -> None:
        """No other process reads these buffers."""

    def _park(self) -> list[dict[Piece, Tensor]]:
        for number, flat in enumerate(self._flats):
            flat.parked = [buffers[number] for buffers in self._waiting.slots]
        return list(map(self._views, self._waiting.slots))

    def _check_partners(self) -> None:
        """Before the first call: the backend pairs calls by order alone, so all must be in this very step."""
        if self._confirm is not None:
            confirm, self._confirm = self._confirm, None
            confirm()

    def _drop_rounds(self) -> None:
        """Of a step that was given up while they travelled."""
        if len(set(sent := self._group.gather("recovering from an error in backward", self._sent))) > 1:
            raise JobError(
                "An error in backward stopped the processes at different points of the exchange (buckets "
                f"sent: {who_has_what(sent)}). Let the job end, and resume from a checkpoint."
            )
        self._land_rounds()

    def _land_rounds(self) -> None:
        with self._side.following():
            for _ in self._flying:
                self._advance()
            for flat in self._flats:
                totals = flat.slots[0]
                self._group.transfer(_messages(totals, flat.for_others), _messages(totals, flat.by_others))()
        self._side.finish(self._group.wait)
        self._sent = 0

    def _start(self, leg: int, each: Round) -> None:
        self._flying[leg] = each, each[0].stages[leg].start(self._group)

    def _advance(self) -> None:
        """Each round under way ends its leg. The furthest goes first, which frees the next one's buffers."""
        for leg, flying in reversed(list(enumerate(self._flying))):
            if flying is None:
                continue
            (flat, number), arrive = flying
            self._flying[leg] = None
            arrive()
            if leg + 1 == len(flat.stages):
                flat.stages[leg].add_into(flat.total(number))
            else:
                flat.stages[leg].add_into(flat.stages[leg + 1].outgoing)
                self._start(leg + 1, (flat, number))

    def _views(self, buffers: list[Tensor]) -> dict[Piece, Tensor]:
        parts = (flat.split(buffer) for flat, buffer in zip(self._flats, buffers, strict=True))
        return {piece: piece.shaped(part) for each in parts for piece, part in each.items()}


def _messages(buffer: Tensor, spans: list[Span]) -> list[Message]:
    return [(buffer[span].view(torch.uint8), peer) for span, peer in spans]
