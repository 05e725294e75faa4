"""Drives a step with a `BatchLoss`: all outputs first, then the loss, then each micro-batch's backward."""

import copy
from contextlib import ExitStack, closing
from functools import partial

import torch
from torch import Tensor

from samestep.loading.batch import MicroBatch
from samestep.nested import map_tensors
from samestep.step.attempt import Attempt
from samestep.step.losses.batch_loss import BatchLoss, Encoded, WholeBatch
from samestep.step.losses.loss import Roots, Term, counts_nothing, detached, read_output
from samestep.step.losses.result import Outcome
from samestep.step.passes.buffers import BufferChanges


class TwoPasses:
    """Both passes over a micro-batch have one random key, and gradients on, so that they run alike."""

    def __init__(self, batch_loss: BatchLoss, attempt: Attempt) -> None:
        self._functions, self._attempt, self._reduction = batch_loss, attempt, attempt.reduction
        self._passes, self._buffers = attempt.passes, attempt.passes.setup.buffers
        self._parts = attempt.passes.local_batch.parts
        # The first micro-batch's graph, and its buffers as that graph knows them.
        self._held: tuple[Encoded, BufferChanges] | None = None

    def run(self) -> None:
        ahead = partial(self._reduction.ahead, self._attempt.call)
        with self._passes.borrowing():
            with closing(ahead(self._parts[::-1])) as parts:
                own = list(map(self._first_pass, parts))
            whole = self._gather(own)
            del own  # It would keep the first micro-batch's graph.
            with closing(ahead([whole] if whole.size else [])) as once:
                for _ in once:
                    with self._attempt.observed(None):
                        self._take_loss(whole)
        with closing(self._attempt.turns()) as turns:
            for part in turns:
                try:
                    self._backward(part, whole)
                except Exception as error:
                    if not self._attempt.excuses(error):
                        raise

    def _first_pass(self, part: MicroBatch) -> Encoded:
        """Last to first, so that the graph which stays is the one that backward needs first."""
        passes, stays = self._passes, part is self._parts[0] and self._reduction.can_hold_a_graph
        with self._attempt.observed(part), ExitStack() as undo:
            passes.enter(part, self._attempt.meetings.view(part, counts=True))
            undo.callback(passes.leave)
            # `encode` may change its data in place.
            data = part.data if stays else map_tensors(part.data, copy.deepcopy)
            encoded = Encoded.read(part, self._functions.encode(self._reduction.model, data))
            self._attempt.listeners(part, _results(encoded.tensors))
            passes.see_forward(part)
            passes.see_buffers(part)
            if stays:
                self._held = encoded, passes.kept if part.number == 0 else passes.changes()
                return encoded
            plain = [
                tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in encoded.tensors
            ]
            return encoded._replace(tensors=plain)

    def _gather(self, own: list[Encoded]) -> WholeBatch:
        context, passes = self._passes.setup.context, self._passes
        context.group.activity.phase = "exchange"
        whole = WholeBatch(context.group, context.device, self._attempt.call, own, passes.note())
        passes.learn(whole.notes)
        return whole

    def _take_loss(self, whole: WholeBatch) -> None:
        """On every process, from the buffers that micro-batch 0 left."""
        passes = self._passes
        passes.enter(None)
        try:
            passes.adopt(for_now=True)
            output = self._functions.loss(self._reduction.model, whole.outputs())
            passes.end_forward()
            loss, metrics = read_output(output, whole.size)
            passes.see_buffers(None)
            counted = not counts_nothing(loss)
            self._loss = loss.value if loss.is_mean or not counted else loss.value / loss.count
            if (roots := passes.roots(Term(self._loss, whole.size * counted, True))) is not None:
                roots.backward()
        finally:
            passes.leave()
        # The gradients of parameters that the loss itself uses enter the sum with the first micro-batch.
        self._direct = {p: p.grad for p in self._reduction.holders() if p.grad is not None}
        for parameter in self._direct:
            parameter.grad = None
        for part in self._parts:
            rows = whole.rows[part.number]
            own = detached(Term(self._loss, (rows.stop - rows.start) * counted, True))
            self._attempt.record(
                part, Outcome(part.number, part.count, own, metrics if rows.start == 0 else {})
            )

    def _backward(self, part: MicroBatch, whole: WholeBatch) -> None:
        passes, attempt, rows = self._passes, self._attempt, whole.rows[part.number]
        if self._held is not None and part is self._parts[0]:
            (encoded, written), self._held = self._held, None
            self._buffers.apply(written, passes.start)
        else:
            encoded = Encoded.read(part, self._functions.encode(self._reduction.model, part.data))
        passes.end_forward()
        passes.key("backward", part.number)
        pairs: list[tuple[Tensor, Tensor]] = [
            (tensor, joined.grad[rows].to(tensor.device))
            for tensor, joined in zip(encoded.tensors, whole.tensors, strict=True)
            if tensor.requires_grad and joined.grad is not None
        ]
        if part.number == min(whole.rows):
            pairs += [(parameter, gradient.clone()) for parameter, gradient in self._direct.items()]
        roots = Roots([value for value, _ in pairs], [gradient for _, gradient in pairs]) if pairs else None
        results = {"the loss": torch.as_tensor(self._loss), **_results(encoded.tensors)}
        attempt.end_turn()
        if attempt.counts:
            self._reduction.add(roots, attempt.listeners(part, results))
        else:
            attempt.rerun_backward(results, None, roots)


def _results(outputs: list[Tensor]) -> dict[str, Tensor]:
    return {f"encode's output {number}": tensor for number, tensor in enumerate(outputs)}
