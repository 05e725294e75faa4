"""Folds each micro-batch's gradients into this process's partial sums, as backward yields them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from samestep.observers import GradientListener
from samestep.step.exchange import layout
from samestep.step.exchange.layout import SumBuffers, as_real
from samestep.step.losses.loss import Roots
from samestep.step.pieces import CHUNK, Piece, sum_dtype
from samestep.step.reduce.nested import Nesting
from samestep.step.tree import AT_HAND, Move, parked_after

# Smaller gradients wait for backward to end and fold in one call, which is cheaper than a hook each.
EAGER_FROM = 2**15
# What a missing gradient counts as. x + -0.0 is x for every x, where -0.0 + 0.0 would lose its sign.
ABSENT = -0.0
_NESTED = (
    "A custom autograd function or a hook has begun to run backward inside backward, which it did not at "
    "first. It reached a parameter whose gradient had already been summed, so this step was not applied. "
    "Keep the code that the function runs as an attribute of its ctx, or run the step again, which now waits."
)

Send = Callable[[int], None]


class Accumulator:
    def __init__(self, trained: Sequence[Piece], sums: SumBuffers, names: Mapping[Tensor, str]) -> None:
        pieces: dict[Tensor, list[Piece]] = {}
        for piece in trained:
            pieces.setdefault(piece.parameter, []).append(piece)
        self.parameters, self._names = list(pieces), names
        self._index = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self._sums, self._pieces = sums, list(pieces.values())
        self._views = self._by_parameter(sums.slots)
        self._parked_in: list[dict[Piece, Tensor]] | None = None
        # On a device, fewer and larger calls are quicker, and the first may wait for the loss's count.
        self._fold_bytes = 0 if all(p.is_cpu for p in self.parameters) else layout.BUCKET_BYTES
        self._buckets = [list({self._index[id(p.parameter)] for p in bucket}) for bucket in sums.buckets]
        self._eager = [index for index, p in enumerate(self.parameters) if p.numel() >= EAGER_FROM]
        self._whole_and_real = {
            index for index, p in enumerate(self.parameters) if len(pieces[p]) == 1 and not p.is_complex()
        }
        self._nesting, self._may_hide = Nesting(), False
        # The parameters in the graph, while gradients may be folded as they come.
        self._reached: set[int] | None = None
        self.unused: set[int] = set()

    def __enter__(self) -> None:
        """Encloses a step's micro-batches. Afterwards `unused` has the parameters that none reached."""
        self.unused = set(range(len(self.parameters)))
        self._next_bucket = self._parked = 0
        if self._parked_in is not self._sums.parked:
            self._parked_in, self._parking = self._sums.parked, self._by_parameter(self._sums.parked)
        self._hooks = [
            self.parameters[index].register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index in self._eager
        ]

    def __exit__(self, *_: object) -> None:
        self._reached = None
        for hook in self._hooks:
            hook.remove()

    def add(
        self,
        move: Move,
        roots: Roots | None,
        listeners: Sequence[GradientListener],
        send: Send | None,
    ) -> None:
        """Run one micro-batch's backward. One with no roots has no gradient, but still takes its move.

        `send(bucket)` is called, in order, as this backward completes each.
        """
        self._move, self._listeners, self._send = move, listeners, send
        self._multiplier, self._counts = (roots.multiplier, roots.counts) if roots else (None, None)
        self._waiting = set(range(len(self.parameters)))
        if roots is not None and roots.values:
            (self._backward_with_early_folds if self._eager else Roots.backward)(roots)
        self._fold(list(self._waiting))
        if self._parking:
            self._parked = parked_after([move], self._parked)

    def stop_folding_early(self) -> None:
        """For the backward under way, since other passes' gradients will arrive too."""
        self._reached = None

    def inspect(self, roots: Roots | None, listeners: Sequence[GradientListener]) -> None:
        """Run a backward whose gradients only the listeners get. Call it outside the `with` block."""
        if roots is None or not (roots.counts is None or roots.counts()):
            return
        self._listeners, self._multiplier = listeners, roots.multiplier
        with ExitStack() as hooks:
            # Large gradients go as they come, or a rerun would set the run's peak of memory.
            if self._eager and (graph := self._nesting.look(roots.values)).is_trusted:
                for parameter in map(self.parameters.__getitem__, self._eager):
                    if id(parameter) in graph.leaves:
                        hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._show))
            roots.backward()
        for parameter in self.parameters:
            self._show(parameter)

    def _by_parameter(self, slots: list[dict[Piece, Tensor]]) -> list[list[list[Tensor]]]:
        return [[[as_real(slot[piece]) for piece in parts] for parts in self._pieces] for slot in slots]

    def _show(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
            self._prepare(parameter, gradient)

    def _backward_with_early_folds(self, roots: Roots) -> None:
        leaves, self._may_hide, trusted = self._nesting.look(roots.values)
        reached = {self._index[leaf] for leaf in leaves if leaf in self._index}
        if not trusted:
            arrivals: list[int] = []
            with ExitStack() as hooks:
                for index, parameter in enumerate(self.parameters):
                    hooks.enter_context(parameter.register_hook(partial(_note, arrivals, get_ident(), index)))
                roots.backward()
            self._nesting.learn(nested=len(arrivals) > len(reached.intersection(arrivals)))
            return
        self._reached, self._arrived, self._arrived_bytes = reached, set[int](), 0
        roots.backward()
        self._reached = None
        if any(p.grad is not None and index not in self._waiting for index, p in enumerate(self.parameters)):
            self._nesting.learn(nested=True)
            raise RuntimeError(_NESTED)

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        if self._reached is not None and index in self._reached and index in self._waiting:
            self._arrived.add(index)
            self._arrived_bytes += parameter.nbytes
            if self._arrived_bytes >= self._fold_bytes:
                self._fold(list(self._arrived & self._waiting))
                self._arrived, self._arrived_bytes = set(), 0
            if self._send is not None:
                self._send_complete_buckets(self._send, self._reached)

    def _send_complete_buckets(self, send: Send, reached: set[int]) -> None:
        # In one order on every process, whichever branches of the model each took.
        while self._next_bucket < len(self._buckets):
            waiting = [index for index in self._buckets[self._next_bucket] if index in self._waiting]
            if any(
                self.parameters[index].grad is None if index in reached else self._may_hide
                for index in waiting
            ):
                return
            self._fold(waiting)
            send(self._next_bucket)
            self._next_bucket += 1

    def _fold(self, indices: list[int]) -> None:
        if not indices:
            return
        slot, fresh, carries = self._move
        parked, counts = self._parked, self._counts is None or self._counts()
        if self._parking and slot - parked == AT_HAND:
            _copy_across(self._parking[parked], self._views[parked], indices)
            parked += 1
        held = self._views[slot]
        parameters = [self.parameters[index] for index in indices]
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        if counts and self._are_plain(indices, gradients):
            targets, sources = [held[index][0] for index in indices], gradients
            self.unused.difference_update(indices)
        else:
            targets, sources = self._pair(indices, gradients if counts else [None] * len(indices), held)
        if targets:
            (torch._foreach_copy_ if fresh else torch._foreach_add_)(targets, sources)
        for top in range(slot, slot - carries, -1):
            if top <= parked:
                _copy_across(self._views[top - 1], self._parking[top - 1], indices)
            below, above = ([v for i in indices for v in self._views[at][i]] for at in (top - 1, top))
            torch._foreach_add_(below, above)
        self._waiting.difference_update(indices)

    def _are_plain(self, indices: list[int], gradients: list[Tensor | None]) -> bool:
        """Whether all can be added as they are, which is the usual case and the quickest."""
        if self._multiplier is not None or self._listeners or not self._whole_and_real.issuperset(indices):
            return False
        return not [None for gradient in gradients if gradient is None or gradient.is_sparse]

    def _pair(
        self, indices: list[int], gradients: Sequence[Tensor | None], held: list[list[Tensor]]
    ) -> tuple[list[Tensor], list[Tensor]]:
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for index, gradient in zip(indices, gradients, strict=True):
            own = held[index]
            if gradient is None:
                for view in own if self._move.fresh else ():
                    view.fill_(ABSENT)
                continue
            self.unused.discard(index)
            gradient = self._prepare(self.parameters[index], gradient)
            targets += own
            sources += [gradient] if len(own) == 1 else gradient.reshape(-1).split(CHUNK)
        return targets, sources

    def _prepare(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        if gradient.is_sparse:
            gradient = densify(gradient)
        if self._multiplier is not None:
            gradient = gradient.to(sum_dtype(gradient.dtype)) * self._multiplier
        for listener in self._listeners:
            listener(self._names[parameter], gradient)
        return as_real(gradient)


def gradients_aside(parameters: Iterable[Tensor]) -> Callable[[], None]:
    """Takes them off the parameters, and returns what puts them back."""
    held = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    for parameter, _ in held:
        parameter.grad = None

    def put_back() -> None:
        while held:
            parameter, gradient = held.pop()
            parameter.grad = gradient

    return put_back


def _copy_across(targets: list[list[Tensor]], sources: list[list[Tensor]], indices: list[int]) -> None:
    """To or from where a slot waits, which may be the host. The device's queue keeps the order."""
    to, of = ([view for index in indices for view in side[index]] for side in (targets, sources))
    torch._foreach_copy_(to, of, non_blocking=True)


def _note(arrivals: list[int], thread: int, index: int, _: Tensor) -> None:
    if get_ident() == thread:  # On another runs a pass that has met this one.
        arrivals.append(index)


def densify(gradient: Tensor) -> Tensor:
    """Untouched rows are `ABSENT` and touched ones never are, so that SparseAdam can tell them apart."""
    gradient = gradient.coalesce()
    dense = torch.full(gradient.shape, ABSENT, dtype=gradient.dtype, device=gradient.device)
    return dense.index_put_(tuple(gradient.indices()), gradient.values() + 0.0)
