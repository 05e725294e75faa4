"""The exact reduction for a sharded model: the same tree and the same owners, reached block by block."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import torch
from torch import Tensor

from samestep.loading.batch import MicroBatch
from samestep.observers import GradientListener, Rerun
from samestep.overrides import overriding
from samestep.step.dtensors import Request, fetch, put_back
from samestep.step.losses.loss import Roots, Term
from samestep.step.losses.result import Row
from samestep.step.optim.optimizers import Optimizers
from samestep.step.passes.passes import Passes
from samestep.step.pieces import Piece, sum_dtype
from samestep.step.reduce.accumulate import densify, gradients_aside
from samestep.step.reduce.lists import TensorList
from samestep.step.reduce.reduction import Reduction, T
from samestep.step.sharding import refusals
from samestep.step.sharding.lockstep import Unit
from samestep.step.sharding.model import Sharded, sharded_of
from samestep.step.sharding.progress import set_progress_aside
from samestep.step.sharding.sums import OwnerSums

# Of the weights that an owner holds at a time, beside its shards.
_UPDATED_AT_ONCE = 2**23


class ShardedReduction(Reduction):
    """For one set of trained parameters and one number of micro-batches, which are dealt in rounds."""

    can_break_off = can_hold_a_graph = False

    def __init__(
        self, sharded: Sharded, optimizers: Optimizers, device: torch.device, micro_batches: int
    ) -> None:
        self.model, self._sharded, self._optimizers = sharded.root.module, sharded, optimizers
        self._lockstep, self._group = sharded.lockstep, sharded.lockstep.group
        self.channel = sharded.lockstep
        self._sums = OwnerSums(self._group, device, micro_batches)
        units = {name: unit for unit in sharded.blocks for name in unit.places}
        self._pieces: dict[Unit, dict[Tensor, list[Piece]]] = {}
        for piece in optimizers.pieces:
            unit = units.get(optimizers.names[piece.parameter], sharded.root)
            self._pieces.setdefault(unit, {}).setdefault(piece.parameter, []).append(piece)

    def turns(self, call: str, passes: Passes, *, overlap: bool) -> Generator[MicroBatch, None, None]:
        refusals.check_divided(self._optimizers)
        group, local_batch = self._group, passes.local_batch
        parts = {part.number: part for part in local_batch.parts}
        everyone = group.gather(call, list(parts))
        self._call, self._passes = call, passes
        self._totals: dict[Piece, Tensor] = {}
        self._sums.clear()
        self._sums.end(set(range(local_batch.micro_batches)).difference(*everyone))
        with self._sharded.running(call), overriding(self._lockstep, on_gradients=self._send):
            for numbers in zip_longest(*everyone):
                if (number := numbers[group.rank]) is not None:
                    yield parts[number]
                    self._sharded.refuse_stray_gradients()
                else:
                    group.activity.phase = "exchange"
                    if passes.setup.weighting.asks:
                        self.pause()
                        passes.setup.weighting.ask()
                self._sharded.end_pass()
                self._sums.end(number for number in numbers if number is not None)

    def backward(self, loss: Term, listeners: Sequence[GradientListener]) -> None:
        self.add(self._passes.roots(loss), listeners)

    def add(self, roots: Roots | None, listeners: Sequence[GradientListener]) -> None:
        self._sharded.refuse_stray_gradients()
        if roots is not None:
            self._sharded.backward(roots.backward, lambda unit: self._give(unit, roots, listeners))

    def ahead(self, call: str, inputs: Sequence[T]) -> Generator[T, None, None]:
        return self._sharded.in_turns(call, inputs)

    def holders(self) -> Iterable[Tensor]:
        names = self._optimizers.names
        return [unit.gathered.get(names[p], p) for unit, pieces in self._pieces.items() for p in pieces]

    def make_way(self, collective: str) -> Callable[[], None]:
        return set_progress_aside(self._lockstep.units.values())

    def set_aside(self) -> Callable[[], None]:
        units = list(self._lockstep.units.values())
        put_backs = [model.set_aside() for unit in units if (model := sharded_of(unit.module))]
        if self._group.activity.phase == "backward":
            holders = chain(self._optimizers.names, *(unit.gathered.values() for unit in units))
            put_backs.append(gradients_aside(holders))

        def put_back() -> None:
            for each in put_backs:
                each()

        return put_back

    def pause(self) -> None:
        self._lockstep.serve()

    def spare_turns(self, reruns: Iterator[Rerun | None]) -> Generator[Rerun, None, None]:
        with self._sharded.running(self._call):
            while any(self._group.gather(self._call, len(own := list(islice(reruns, 1))))):
                yield from filter(None, own)
                self._sharded.end_pass()

    def inspect(self, roots: Roots | None, listeners: Sequence[GradientListener]) -> None:
        def show(unit: Unit) -> None:
            assert roots is not None
            self._take(unit, roots, listeners)

        if roots is not None:
            self._sharded.backward(roots.backward, show)

    def finish(self) -> tuple[Iterable[Row], list[float]]:
        passes, pieces = self._passes, self._optimizers.pieces
        del self._passes  # It holds the batch.
        self._totals = {piece: t.view(piece.weights().shape) for piece, t in self._sums.totals().items()}
        rows, norms = passes.take_rows(TensorList([*self._totals.values()]).norms())
        own = dict(zip(self._totals, norms, strict=True))
        numbered = {number: own[piece] for number, piece in enumerate(pieces) if piece in own}
        all_rows, found, of_passes = zip(
            *self._group.gather(self._call, (rows, numbered, passes.note())), strict=True
        )
        passes.learn(of_passes)
        used = {number: norm for each in found for number, norm in each.items()}
        self._used = [piece for number, piece in enumerate(pieces) if number in used]
        return chain(*all_rows), [used.get(number, 0.0) for number in range(len(pieces))]

    def update(self, factor: float) -> None:
        """Owners fetch the weights from the shards, so they see whatever the script did to those."""
        if factor != 1:
            TensorList([*self._totals.values()]).scale(factor)
        for pieces in self._portions():
            own = [piece for piece in pieces if piece.owner == self._group.rank]
            lent = [piece for piece in own if piece.stand_in is not None]
            values = fetch(self._group, [_request(piece) for piece in pieces if piece.stand_in is not None])
            blanks = [piece.weights().data for piece in lent]
            try:
                for piece, value in zip(lent, values, strict=True):
                    piece.weights().data = value.view(piece.weights().shape)
                self._optimizers.step({piece: self._totals.pop(piece) for piece in own})
                put_back(
                    self._group, list(map(_request, pieces)), [p.weights().detach().view(-1) for p in own]
                )
            finally:
                for piece, blank in zip(lent, blanks, strict=True):
                    piece.weights().data = blank

    def _portions(self) -> list[list[Piece]]:
        """In each, every owner has about as much to do. A hook on the optimizer expects one call a step."""
        if self._optimizers.has_step_hooks:
            return [self._used]
        portions: dict[int, list[Piece]] = {0: []}
        taken = [0] * self._group.size
        for piece in self._used:
            portions.setdefault(taken[piece.owner] // _UPDATED_AT_ONCE, []).append(piece)
            taken[piece.owner] += piece.size
        return list(portions.values())

    @torch.no_grad()
    def _give(self, unit: Unit, roots: Roots, listeners: Sequence[GradientListener]) -> None:
        own, present = self._take(unit, roots, listeners)
        if unit in self._pieces:
            detail = present, roots.multiplier is not None, self._passes.number
            self._send(unit, self._lockstep.ask("gradients", unit, detail), own)

    @torch.no_grad()
    def _take(
        self, unit: Unit, roots: Roots, listeners: Sequence[GradientListener]
    ) -> tuple[dict[Tensor, Tensor], int]:
        """A unit's gradients, off its parameters, and a bit for each parameter that has one."""
        own: dict[Tensor, Tensor] = {}
        present = 0
        for at, parameter in enumerate(self._pieces.get(unit, ())):
            name = self._optimizers.names[parameter]
            holder = unit.gathered.get(name, parameter)
            gradient, holder.grad = holder.grad, None
            if gradient is None or (roots.counts is not None and not roots.counts()):
                continue
            if gradient.is_sparse:
                gradient = densify(gradient)
            if roots.multiplier is not None:
                gradient = gradient.to(sum_dtype(gradient.dtype)) * roots.multiplier
            for listener in listeners:
                listener(name, gradient)
            own[parameter], present = gradient.contiguous(), present | 1 << at
        unit.drop_gradients()
        return own, present

    def _send(self, unit: Unit, details: list[Any], own: dict[Tensor, Tensor] | None = None) -> None:
        """Each rank's detail says which gradients it has, whether they are widened, and whose they are."""
        givers: dict[Piece, dict[int, torch.dtype]] = {}
        for at, (parameter, pieces) in enumerate(self._pieces[unit].items()):
            types = {
                rank: sum_dtype(parameter.dtype) if detail[1] else parameter.dtype
                for rank, detail in enumerate(details)
                if detail and detail[0] >> at & 1
            }
            givers |= dict.fromkeys(pieces, types)
        numbers = {rank: detail[2] for rank, detail in enumerate(details) if detail}
        self._sums.send(unit, numbers, givers, own or {})


def _request(piece: Piece) -> Request:
    return Request(piece.parameter, piece.span, piece.owner)
