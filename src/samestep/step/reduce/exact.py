"""The exact reduction: gradients summed in tree order, finished and applied by their owners."""

from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from samestep.loading.batch import MicroBatch
from samestep.observers import GradientListener
from samestep.runtime.comm.group import Group
from samestep.runtime.comm.shares import Bounds
from samestep.step.exchange.collective import CollectiveExchange
from samestep.step.exchange.direct import DirectExchange
from samestep.step.exchange.lanes import Legs
from samestep.step.exchange.layout import as_real
from samestep.step.exchange.routes import Routes
from samestep.step.exchange.wiring import Wiring
from samestep.step.losses.loss import Roots, Term
from samestep.step.losses.result import Row
from samestep.step.optim.optimizers import Optimizers
from samestep.step.passes.passes import Passes
from samestep.step.pieces import Piece
from samestep.step.reduce.accumulate import Accumulator, gradients_aside
from samestep.step.reduce.lists import TensorList
from samestep.step.reduce.reduction import Reduction

_LATE = (
    "A pass calls {}, which no pass of this Step has done before, and gradients are already on their way. "
    "Call a collective, such as barrier(), in the forward of this step or of the first."
)


class ExactReduction(Reduction):
    """For one set of trained parameters and one split of the micro-batches. Building it is a joint call.

    Attributes:
        parameters: Those that train.
    """

    can_break_off = True

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        group: Group,
        device: torch.device,
        micro_batches: int,
        bounds: Bounds | None,
    ) -> None:
        self.model, self.names = model, optimizers.names
        self._optimizers, self._group, self.channel = optimizers, group, group
        pieces, sharded = optimizers.pieces, optimizers.sharded
        shares = group.hosts, micro_batches, bounds
        self._exchange = (
            DirectExchange(group, Wiring(group, pieces, Routes(*shares), shares_weights=sharded))
            if device.type == "cpu" and not group.backend_only
            else CollectiveExchange(group, device, pieces, Legs(*shares), shares_weights=sharded)
        )
        sums = self._exchange.sums
        self._moves = sums.moves
        self._total_of = {piece: piece.shaped(total) for piece, total in sums.totals.items()}.__getitem__
        self._accumulator = Accumulator(pieces, sums, optimizers.names)
        self.parameters = self._accumulator.parameters
        self._owned = [piece for piece in pieces if piece.owner == group.rank]
        self._flat_totals = TensorList([as_real(sums.totals[piece]) for piece in self._owned])
        self._unused: set[Tensor] = set()

    def turns(self, call: str, passes: Passes, *, overlap: bool) -> Generator[MicroBatch, None, None]:
        parts = {part.number: part for part in passes.local_batch.parts}
        self._last = max(self._moves) if overlap else None
        self._call, self._passes, self._is_sending = call, passes, False
        self._exchange.begin(call)
        with self._accumulator:
            for number, move in self._moves.items():
                self._move, self._number = move, number
                if number in parts:
                    yield parts[number]
                else:
                    passes.setup.weighting.ask()
                    self.add(None, ())

    def backward(self, loss: Term, listeners: Sequence[GradientListener]) -> None:
        self.add(self._passes.roots(loss), listeners)

    def add(self, roots: Roots | None, listeners: Sequence[GradientListener]) -> None:
        self._is_sending = self._number == self._last
        if self._is_sending:
            self._exchange.announce()
        send = self._exchange.send if self._is_sending and self._exchange.overlaps else None
        self._accumulator.add(self._move, roots, listeners, send)

    def backward_ahead(self, loss: Term, listeners: Sequence[GradientListener]) -> Callable[[], None]:
        if (roots := self._passes.roots(loss)) is not None:
            roots.backward()
        put_back, done = gradients_aside(self.parameters), roots and roots._replace(values=[], gradients=[])

        def add() -> None:
            put_back()
            self.add(done, listeners)

        return add

    def holders(self) -> Iterable[Tensor]:
        return self.parameters

    def make_way(self, collective: str) -> Callable[[], None]:
        if self._is_sending and self._group.size > 1:
            raise RuntimeError(_LATE.format(collective))
        self._last = None
        return lambda: None

    def set_aside(self) -> Callable[[], None]:
        self._accumulator.stop_folding_early()
        is_backward = self._group.activity.phase == "backward"
        return gradients_aside(self.parameters if is_backward else ())

    def inspect(self, roots: Roots | None, listeners: Sequence[GradientListener]) -> None:
        self._accumulator.inspect(roots, listeners)

    def finish(self) -> tuple[Iterable[Row], list[float]]:
        self._exchange.finish_sums()
        passes = self._passes
        del self._passes  # It holds the batch.
        rows, norms = passes.take_rows(self._flat_totals.norms())
        notes = self._group.gather(self._call, (rows, norms, self._accumulator.unused, passes.note()))
        all_rows, all_norms, unused, of_passes = zip(*notes, strict=True)
        passes.learn(of_passes)
        self._unused = {self.parameters[index] for index in set.intersection(*unused)}
        by_owner = list(map(iter, all_norms))
        return chain(*all_rows), [next(by_owner[piece.owner]) for piece in self._optimizers.pieces]

    def update(self, factor: float) -> None:
        (self._update_owned if self._optimizers.sharded else self._update_all)(factor)

    def _update_owned(self, factor: float) -> None:
        if factor != 1:
            self._flat_totals.scale(factor)
        step = partial(self._step, gradient_of=self._total_of)
        # A user's hook on the optimizer expects one call a step.
        arrived = self._exchange.share(step, early=not self._optimizers.has_step_hooks)
        if arrived:
            torch._foreach_copy_([piece.weights() for piece in arrived], list(arrived.values()))
        self._exchange.release()

    def _update_all(self, factor: float) -> None:
        arrived = self._exchange.share(lambda _: None, early=False)
        own = {piece: self._total_of(piece) for piece in self._owned}
        # Copies, since an optimizer may write to its gradients.
        gradients = {piece: _times(gradient, factor) for piece, gradient in (own | arrived).items()}
        self._exchange.release()
        self._step(self._optimizers.pieces, gradients.__getitem__)

    def _step(self, pieces: list[Piece], gradient_of: Callable[[Piece], Tensor]) -> None:
        """A parameter that no micro-batch used has no gradient, so weight decay and momentum skip it."""
        used = [piece for piece in pieces if piece.parameter not in self._unused] if self._unused else pieces
        self._optimizers.step({piece: gradient_of(piece) for piece in used})


def _times(gradient: Tensor, factor: float) -> Tensor:
    """With the bits that an owner's scaling gives."""
    return torch.view_as_complex(as_real(gradient) * factor) if gradient.is_complex() else gradient * factor
