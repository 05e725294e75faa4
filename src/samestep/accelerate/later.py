"""A turn's backward calls after its first. Each micro-batch holds their gradients until the last turn."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn.modules.module import register_module_forward_pre_hook

from samestep.accelerate.training import Training
from samestep.frameworks.epochs import Share
from samestep.frameworks.held import Held
from samestep.frameworks.sums import accumulate
from samestep.runtime.comm.broadcast import broadcast, is_writable
from samestep.step.passes.buffers import BufferSnapshot
from samestep.step.step import parts_of

_ALTERNATES = (
    "The loop {} and then calls backward again for the same batch, as a GAN does. A `for` loop cannot hold "
    "a micro-batch there until the process's others have come as far, so the weights would follow the "
    "number of processes. Start as many processes as micro_batches, or use micro_batches=1 and a larger "
    "batch. Or run all forward passes before the first backward."
)
_UNEQUAL = (
    "The loop calls accelerator.backward more often for some of a step's micro-batches than for others. "
    "Decide by the number of updates, which `if accelerator.sync_gradients` can count, and not by that of "
    "batches."
)


class LaterBackwards:
    """Lives for one step."""

    def __init__(self, training: Training, share: Share) -> None:
        self._training, self._share, self._context = training, share, training.context
        self._buffers = parts_of(training.sums.step).setup.buffers
        self._held: dict[int, dict[int, Held]] = defaultdict(dict)
        self._start: BufferSnapshot | None = None
        self._has_used_stale = False

    def after_first(self, number: int | None, turn: ExitStack) -> None:
        """In a turn before the last, whose pass is still open. The last turn's has ended by now."""
        self._has_used_stale, self._start = False, None
        if number == 0:  # The one whose writes the step keeps.
            self._start = self._buffers.snapshot()
            turn.callback(self._buffers.restore, self._start)

    def after_idle_update(self, optimizer: optim.Optimizer, tail: ExitStack) -> None:
        """Until the turn ends, its parameters lack the update that a process of their own would give them."""

        def look(module: nn.Module, _: Any) -> None:
            stale = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            self._has_used_stale |= not stale.isdisjoint(module.parameters(recurse=False))

        tail.enter_context(register_module_forward_pre_hook(torch.compiler.disable(look)))

    def backward(
        self, number: int | None, call: int, loss: Tensor, options: dict[str, Any], *, is_last: bool
    ) -> None:
        training = self._training
        if number is not None:
            self._held[call][number] = training.hold(loss, options)
        if not is_last:
            self._check_turn()
            return
        if (held := self._held.pop(call, {})).keys() != self._share.parts.keys():
            raise RuntimeError(_UNEQUAL)
        result, gradients = training.held_sums()(self._share.batch, held, training.weight(self._share.count))
        accumulate(gradients, training.optimizers)
        training.was_skipped = result.skipped
        if training.micro_batches == self._context.group.size:  # As DDP does.
            buffers = filter(is_writable, training.sums.step.model.buffers())
            broadcast(self._context.group, "accelerator.backward()", buffers)

    def end(self) -> None:
        if self._held:
            raise RuntimeError(_UNEQUAL)

    def _check_turn(self) -> None:
        if self._has_used_stale:
            self._refuse("runs a model after its optimizer's step,")
        elif self._start is not None:
            then = self._start.values
            if any(
                place in then and not torch.equal(now, then[place]) for place, now in self._buffers.present()
            ):
                self._refuse("changes buffers, such as BatchNorm's, after a backward")

    def _refuse(self, fault: str) -> None:
        self._context.promise.note("alternating-updates", _ALTERNATES.format(fault))
