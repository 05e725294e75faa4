"""The exact reduction: gradients summed in tree order, finished and applied by their owners."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor, nn

from samestep.loading.batch import portion_of
from samestep.runtime.group import Group
from samestep.step.exchange.carrier import Exchange
from samestep.step.exchange.layout import Layout, as_real
from samestep.step.exchange.wiring import Wiring
from samestep.step.optim.optimizers import Optimizers
from samestep.step.optim.pieces import Piece
from samestep.step.passes.buffers import Buffers
from samestep.step.passes.forward import Forward
from samestep.step.reduce.accumulate import Accumulator
from samestep.step.result import Summed


class Reduction(Protocol):
    def sum_gradients(self, call: str, forward: Forward) -> Summed:
        """Run this process's micro-batches, and sum the gradients of all."""

    def update(self, factor: float, forward: Forward) -> None:
        """Apply the sum times `factor`, and leave all processes with the same model."""


class ExactReduction:
    """For one set of trained parameters and one number of micro-batches. Building it is a joint call."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        buffers: Buffers,
        group: Group,
        device: torch.device,
        micro_batches: int,
    ) -> None:
        self._model, self._optimizers, self._buffers = model, optimizers, buffers
        self._group, self._device = group, device
        layout = Layout(optimizers.pieces)
        wiring = Wiring(group, device, layout, micro_batches, shares_weights=optimizers.sharded)
        self._moves, self._total_of = wiring.moves, wiring.gradient
        self._exchange = exchange = Exchange(group, wiring)
        self._accumulator = Accumulator(layout, wiring, exchange.send if exchange.overlaps else None)
        self._owned = [piece for piece in layout.pieces if piece.owner == group.rank]
        self._flat_totals = [as_real(wiring.totals[piece]) for piece in self._owned]
        self._unused: set[Tensor] = set()

    def sum_gradients(self, call: str, forward: Forward) -> Summed:
        parts = {part.number: part for part in portion_of(forward.batch).parts}
        last = max(self._moves)
        self._exchange.begin(call)
        with self._accumulator:
            for number, move in self._moves.items():
                seed = listener = None
                if number in parts:
                    seed = forward.seed(self._model, parts[number])
                    listener = forward.listener(parts[number], self._optimizers.names)
                self._accumulator.add(move, seed, last=number == last, listener=listener)
        self._group.activity.phase = "exchange"
        self._exchange.finish_sums()
        return self._compare_notes(call, forward)

    def update(self, factor: float, forward: Forward) -> None:
        with torch.set_grad_enabled(False):
            if factor != 1 and self._flat_totals:
                torch._foreach_mul_(self._flat_totals, factor)
            (self._update_owned if self._optimizers.sharded else self._update_all)()
            self._buffers.adopt(self._group, self._device, forward.kept)

    def _compare_notes(self, call: str, forward: Forward) -> Summed:
        rows, norms = forward.take_rows(torch._foreach_norm(self._flat_totals) if self._owned else ())
        news = self._buffers.news(forward.kept) if self._group.rank == 0 else None
        notes = self._group.gather(call, (rows, norms, self._accumulator.unused, news))
        all_rows, all_norms, unused, all_news = zip(*notes, strict=True)
        self._buffers.learn(all_news[0])
        self._unused = {self._accumulator.parameters[index] for index in set.intersection(*unused)}
        by_owner = list(map(iter, all_norms))
        return Summed(chain(*all_rows), [next(by_owner[piece.owner]) for piece in self._optimizers.pieces])

    def _update_owned(self) -> None:
        step = partial(self._step, gradient_of=self._total_of)
        # A user's hook on the optimizer expects one call a step.
        arrived = self._exchange.share(step, early=not self._optimizers.has_step_hooks)
        if arrived:
            torch._foreach_copy_([piece.weights() for piece in arrived], list(arrived.values()))
        self._exchange.release()

    def _update_all(self) -> None:
        arrived = self._exchange.share(lambda _: None, early=False)
        own = {piece: self._total_of(piece) for piece in self._owned}
        # Copies, since an optimizer may write to its gradients.
        gradients = {piece: gradient.clone() for piece, gradient in (own | arrived).items()}
        self._exchange.release()
        self._step(self._optimizers.pieces, gradients.__getitem__)

    def _step(self, pieces: list[Piece], gradient_of: Callable[[Piece], Tensor]) -> None:
        """A parameter that no micro-batch used has no gradient, so weight decay and momentum skip it."""
        used = [piece for piece in pieces if piece.parameter not in self._unused] if self._unused else pieces
        self._optimizers.step({piece: gradient_of(piece) for piece in used})
