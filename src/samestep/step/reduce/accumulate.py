"""Folds each micro-batch's gradients into this process's partial sums, as backward yields them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.step.exchange.layout import Layout, as_real, views
from samestep.step.exchange.wiring import Wiring
from samestep.step.optim.pieces import CHUNK, Piece, sum_dtype
from samestep.step.passes.loss import Seed
from samestep.step.reduce.tree import Move

# Smaller gradients wait for backward to end and fold in one call, which is cheaper than a hook each.
EAGER_FROM = 2**15
# What a missing gradient counts as. x + -0.0 is x for every x, where -0.0 + 0.0 would lose its sign.
ABSENT = -0.0

GradientListener = Callable[[Tensor, Tensor], None]  # Sees a parameter and its gradient, before the fold.


class Accumulator:
    def __init__(self, layout: Layout, wiring: Wiring, send: Callable[[int], None] | None) -> None:
        """`send(bucket)` is called, in order, as the last micro-batch's backward completes each."""
        pieces: dict[Tensor, list[Piece]] = {}
        for piece in layout.pieces:
            pieces.setdefault(piece.parameter, []).append(piece)
        self.parameters = list(pieces)
        self._index = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self._views = [
            [[as_real(places[piece]) for piece in parts] for parts in pieces.values()]
            for places in map(views, wiring.slots)
        ]
        self._buckets = [
            list({self._index[id(piece.parameter)] for segment in bucket for piece in segment.offsets})
            for bucket in layout.buckets
        ]
        self._eager = [index for index, p in enumerate(self.parameters) if p.numel() >= EAGER_FROM]
        self._send = send
        self._next_bucket = 0
        self._in_backward = False
        self.unused: set[int] = set()

    def __enter__(self) -> None:
        """Encloses a step's micro-batches. Afterwards `unused` has the parameters that none reached."""
        self.unused = set(range(len(self.parameters)))
        self._next_bucket = 0
        for parameter in self.parameters:
            parameter.grad = None
        self._hooks = [
            self.parameters[index].register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index in self._eager
        ]

    def __exit__(self, *_: object) -> None:
        self._in_backward = False
        for hook in self._hooks:
            hook.remove()

    def add(self, move: Move, seed: Seed | None, *, last: bool, listener: GradientListener | None) -> None:
        """Run one micro-batch's backward. One with no seed has no gradient, but still takes its move."""
        self._move, self._last, self._listener = move, last, listener
        self._multiplier = seed.multiplier if seed else None
        self._waiting = set(range(len(self.parameters)))
        if seed is not None:
            self._reached = self._reach(seed.value) if self._eager else None
            self._in_backward = self._reached is not None
            seed.value.backward(seed.gradient)
            self._in_backward = False
        self._fold(list(self._waiting))

    def _reach(self, loss: Tensor) -> set[int] | None:
        """The parameters in the graph, or None if it has reentrant checkpoints.

        Those hide parameters and can yield one's gradient in several parts, which must be summed with
        each other before they meet another micro-batch's.
        """
        reached: set[int] = set()
        stack: list[Any] = [torch.autograd.graph.get_gradient_edge(loss).node]
        seen = {None, *stack}
        while stack:
            node = stack.pop()
            kind = type(node).__name__
            if kind == "AccumulateGrad":
                reached.add(self._index.get(id(node.variable), -1))
            elif "Checkpoint" in kind:
                return None
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
        return reached

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if self._in_backward and self._reached is not None:
            if index not in self._waiting or index not in self._reached:
                raise RuntimeError(
                    "A custom autograd function runs backward inside backward, so the gradient sum cannot "
                    "keep its order. Use torch.utils.checkpoint, or put 'Checkpoint' in the class's name."
                )
            self._fold([index])
            if self._last and self._send is not None:
                self._send_complete_buckets(self._send, self._reached)

    def _send_complete_buckets(self, send: Callable[[int], None], reached: set[int]) -> None:
        # In one order on every process, whichever branches of the model each took.
        while self._next_bucket < len(self._buckets):
            waiting = [index for index in self._buckets[self._next_bucket] if index in self._waiting]
            if any(index in reached and self.parameters[index].grad is None for index in waiting):
                return
            self._fold(waiting)
            send(self._next_bucket)
            self._next_bucket += 1

    def _fold(self, indices: list[int]) -> None:
        slot, fresh, carries = self._move
        held = self._views[slot]
        as_they_are = self._multiplier is None and self._listener is None
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for index in indices:
            parameter = self.parameters[index]
            gradient = parameter.grad
            if gradient is None:
                for view in held[index] if fresh else ():
                    view.fill_(ABSENT)
                continue
            parameter.grad = None
            self.unused.discard(index)
            if gradient.is_sparse or gradient.is_complex() or not as_they_are:
                gradient = self._prepare(parameter, gradient)
            own = held[index]
            targets += own
            sources += [gradient] if len(own) == 1 else gradient.reshape(-1).split(CHUNK)
        if targets:
            (torch._foreach_copy_ if fresh else torch._foreach_add_)(targets, sources)
        for top in range(slot, slot - carries, -1) if indices else ():
            below, above = ([v for i in indices for v in self._views[at][i]] for at in (top - 1, top))
            torch._foreach_add_(below, above)
        self._waiting.difference_update(indices)

    def _prepare(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        if gradient.is_sparse:
            gradient = densify(gradient)
        if self._multiplier is not None:
            gradient = gradient.to(sum_dtype(gradient.dtype)) * self._multiplier
        if self._listener is not None:
            self._listener(parameter, gradient)
        return as_real(gradient)


def densify(gradient: Tensor) -> Tensor:
    """Untouched rows are `ABSENT` and touched ones never are, so that SparseAdam can tell them apart."""
    gradient = gradient.coalesce()
    dense = torch.full(gradient.shape, ABSENT, dtype=gradient.dtype, device=gradient.device)
    return dense.index_put_(tuple(gradient.indices()), gradient.values() + 0.0)
