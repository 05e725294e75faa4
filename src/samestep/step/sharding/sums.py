"""Carries each unit's gradients to their owners, who fold them into the tree."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.runtime.comm.group import Group, Message
from samestep.step.pieces import Piece, sum_dtype
from samestep.step.tree import Node, filled, halves

# A flat sum of the gradients under a node. A micro-batch without one is left out, which changes no bit.
NodeSum = tuple[Node, Tensor]
# The ranks that have a gradient for a parameter, each with its type.
Givers = Mapping[int, torch.dtype]


class _Team(NamedTuple):
    """Processes of one host whose micro-batches fill a node."""

    node: Node
    ranks: list[int]
    host: list[int]


class OwnerSums:
    """An owner holds one sum of each of its pieces for each level of the tree that is still open."""

    def __init__(self, group: Group, device: torch.device, micro_batches: int) -> None:
        self._group, self._device, self._root = group, device, (0, micro_batches)
        # The micro-batches that will give nothing more, and the others that have given each unit.
        self._ended: list[Node] = []
        self._given: dict[Hashable, list[Node]] = {}
        self._complete: list[Node] = []
        self._held: dict[Piece, list[NodeSum]] = {}
        self._arriving: dict[Piece, list[NodeSum]] = {}
        self._wait: Callable[[], None] | None = None

    def clear(self) -> None:
        self._held, self._arriving, self._ended, self._given = {}, {}, [], {}
        self.settle()

    def end(self, numbers: Iterable[int]) -> None:
        """These micro-batches have given all that they will."""
        self.settle()
        self._ended = filled(self._root, [*self._ended, *((number, number + 1) for number in numbers)])

    def send(
        self,
        unit: Hashable,
        numbers: Mapping[int, int],
        givers: Mapping[Piece, Givers],
        own: Mapping[Tensor, Tensor],
    ) -> None:
        """Start one unit's gradients on their way. A joint call.

        `numbers` has each rank's micro-batch, and `own` this process's gradients, by parameter.
        """
        self.settle()
        leaves = {rank: (number, number + 1) for rank, number in numbers.items()}
        given = [*self._ended, *self._given.get(unit, ()), *leaves.values()]
        self._complete = self._given[unit] = filled(self._root, given)
        teams = [
            _Team(node, [rank for rank in host if node[0] <= numbers.get(rank, -1) < node[1]], host)
            for host in self._group.hosts
            for node in filled(self._root, (leaves[rank] for rank in host if rank in leaves))
        ]
        near, far = _Messages(self._group, self._device), _Messages(self._group, self._device)
        relayed: list[tuple[Piece, Node, int]] = []
        for turn, (piece, types) in enumerate(givers.items()):
            gradient = piece.of(own[piece.parameter]).view(-1) if piece.parameter in own else None
            for node, ranks, host in teams:
                ranks = [rank for rank in ranks if rank in types]
                relay = ranks[turn % len(ranks)] if len(ranks) > 1 and piece.owner not in host else None
                for rank in ranks:
                    messages, target = (far, piece.owner) if relay is None else (near, relay)
                    messages.add(piece, leaves[rank], types[rank], rank, target, gradient)
                if relay is not None:
                    relayed.append((piece, node, relay))
        near.start()()
        for piece, node, relay in relayed:
            total = _total(node, near.arriving[piece]) if relay == self._group.rank else None
            far.add(piece, node, sum_dtype(piece.parameter.dtype), relay, piece.owner, total)
        self._wait, self._arriving = far.start(), far.arriving

    def settle(self) -> None:
        """Fold in what was sent last. Until then it travels while backward goes on."""
        wait, arriving, self._wait, self._arriving = self._wait, self._arriving, None, {}
        if wait is not None:
            wait()
        for piece, terms in arriving.items():
            terms += self._held.get(piece, ())
            self._held[piece] = [
                (node, total) for node in self._complete if (total := _total(node, terms)) is not None
            ]

    def totals(self) -> dict[Piece, Tensor]:
        """After the last round. Of this process's pieces, those that any micro-batch used."""
        self.settle()
        held, self._held = self._held, {}
        return {piece: t for piece, terms in held.items() if (t := _total(self._root, terms)) is not None}


class _Messages:
    """Every process adds the same in the same order, and keeps those that concern it."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._sends: list[Message] = []
        self._receives: list[Message] = []
        self.arriving: dict[Piece, list[NodeSum]] = {}

    def add(
        self, piece: Piece, node: Node, dtype: torch.dtype, source: int, target: int, values: Tensor | None
    ) -> None:
        if self._group.rank == target:
            # A copy even of its own, since autograd may give two parameters one tensor.
            place = torch.empty(piece.size, dtype=dtype, device=self._device)
            self.arriving.setdefault(piece, []).append((node, place))
            if source != target:
                self._receives.append((place, source))
            elif values is not None:
                place.copy_(values)
        elif self._group.rank == source:
            assert values is not None
            self._sends.append((values, target))

    def start(self) -> Callable[[], None]:
        return self._group.transfer(self._sends, self._receives)


def _total(node: Node, terms: Sequence[NodeSum]) -> Tensor | None:
    """Of the terms under this node, in the memory of one of them."""
    inside = [term for term in terms if node[0] <= term[0][0] and term[0][1] <= node[1]]
    if len(inside) < 2:
        return inside[0][1].to(sum_dtype(inside[0][1].dtype)) if inside else None
    left, right = (_total(half, inside) for half in halves(node))
    return right if left is None else left if right is None else left.add_(right)
