"""One step of the script's loop: a turn for each micro-batch, and the sum in the last turn's backward."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from torch import Tensor, optim

from samestep.accelerate.counters import counted_batches
from samestep.accelerate.gathering import StepGathers
from samestep.accelerate.later import LaterBackwards
from samestep.accelerate.training import Training
from samestep.frameworks.epochs import Epochs
from samestep.frameworks.sums import accumulate, checks_weights
from samestep.loading.batch import Batch
from samestep.runtime.devices.checksum import checksums, is_plain_tensor
from samestep.runtime.rng.streams import Streams, global_states
from samestep.step.losses.loss import Loss
from samestep.step.step import abandon_passes, begin_passes, parts_of

_COLLECTIVE = (
    "A pass calls {}, and a `for` loop cannot pause one micro-batch until the others get there. For a log, "
    "use accelerator.gather. With as many processes as micro_batches, allow this cause. Otherwise write the "
    "loss for samestep.Step, where micro-batches meet."
)
_LEFT_OUT = (
    "The loop has gone past a micro-batch without accelerator.backward, and has called it for another of the "
    "same step. Call it for each batch before you take the next. To leave one out, multiply its loss by 0."
)
_STRAY = (
    "A gradient has come from another backward than accelerator.backward, or to a parameter that was frozen "
    "until this batch, and no other process would get it. Call accelerator.backward(loss), and thaw "
    "parameters before the loop takes the batch."
)
_WRITES = (
    "The loop changes parameters after a batch that ends no step, as an EMA does. A process has its own "
    "number of batches in each step, so the weights would follow the number of processes. Put that under "
    "`if accelerator.sync_gradients`."
)
_COUNTS_TURNS = (
    "The loop {}. A process has its own number of batches in each step, so the weights would follow the "
    "number of processes. {}"
)


class OpenStep:
    """Building it is a joint call.

    Attributes:
        number: Of the turn's micro-batch. None in a filler, the turn of a process that has none.
        is_last: The turn is this process's last.
        backwards: The calls in this turn.
        is_summed: The last turn has had its first backward.
        companions: Other loaders' batches that the turns have drawn.
        random: The script's own generators.
    """

    def __init__(self, training: Training, epochs: Epochs, batch: Batch, frame: FrameType) -> None:
        self._training, self._context, self._sums = training, training.context, training.sums
        batch.step, self._is_dry = training.steps, training.steps < training.dry_steps
        self.share, self.random = epochs.share(batch), global_states(self._context.device)
        self.companions: list[tuple[Epochs, Batch]] = [(epochs, batch)]
        divisor = self.share.count / training.weight(self.share.count)
        self.gathers = StepGathers(
            self._context, training.micro_batches, training.layout.accumulation, divisor
        )
        self._numbers: list[int | None] = [*self.share.parts] or [None]
        self._later = LaterBackwards(training, self.share)
        self._buffers = parts_of(self._sums.step).setup.buffers
        self._turns: Iterator[Any] | None = None
        if not self._is_dry:
            self._sums.follow(training.optimizers)
            with self._calling_step():
                self._turns, self._passes = begin_passes(self._sums.step, batch, frame, _COLLECTIVE)
        is_stock = training.micro_batches == training.layout.accumulation * self._context.group.size
        self._by_count = None if is_stock else counted_batches(sys._getframe())
        self._turn, self._tail = ExitStack(), ExitStack()
        self.number: int | None = None
        self.is_last = self.is_summed = self._has_gradients = False
        self.backwards, self.draws = 0, defaultdict[object, int](int)

    def take_turn(self) -> Any:
        """Returns its micro-batch."""
        self.number = self._numbers.pop(0)
        self.is_last, self.backwards = not self._numbers, 0
        self.draws.clear()
        self._stepped: set[optim.Optimizer] = set()
        self._rates: list[float] | None = None
        self._weights: list[int] | None = None
        self._streams: Streams | None = None
        self._known = {id(p.grad) for p in self._sums.parameters}
        if self._turns is not None and self.number is not None:
            with self._calling_step():
                return next(self._turns)
        self._turn.enter_context(self._sums.keyed("no pass", self.share.batch.step, self.number or 0))
        self._turn.callback(self._buffers.restore, self._buffers.snapshot())
        return self.share.data(self.number)

    def backward(self, loss: Tensor, options: dict[str, Any]) -> None:
        if self._turns is None and not (self._is_dry or self.is_summed):
            raise RuntimeError(_LEFT_OUT)
        if self._by_count is not None:
            self.refuse_counting(
                self._by_count, "Count steps instead, under `if accelerator.sync_gradients`."
            )
        self.backwards += 1
        if self.backwards == 1:
            self.gathers.losses[self.number] = loss.detach()
            self._first_backward(loss, options)
        elif not self._is_dry:
            self._later.backward(self.number, self.backwards, loss, options, is_last=self.is_last)
        self._key_tail(self.number or 0, self.backwards)

    def update(self, optimizer: optim.Optimizer, step: Callable[[], object]) -> None:
        """The script's `optimizer.step()`, which counts in the last turn."""
        self._stepped.add(optimizer)
        if not self.is_summed:
            self._refuse_stray_gradients()
        if not self.is_last:
            self._rates = self._read_rates()
            self._later.after_idle_update(optimizer, self._tail)
        elif self.is_summed and not self._is_dry:
            self._training.awaits_update = False
            place = self.share.batch.step, self._training.optimizers.index(optimizer), self.backwards
            with self._sums.updating(optimizer, *place):
                step()
            if len(self._stepped) == len(self._training.optimizers):
                self._key_tail(-1, self.backwards)  # What follows is no micro-batch's.

    def end_turn(self) -> None:
        self._tail.close()
        self._turn.close()
        if not self.backwards and self._has_gradients:
            raise RuntimeError(_LEFT_OUT)
        if not self.backwards:  # The loop only looks at these batches.
            self._abandon()
        if self._rates is not None and self._rates != self._read_rates():
            self.refuse_counting(
                "changes the learning rate after a batch that ends no step",
                "Pass the scheduler to accelerator.prepare, or step it under `if "
                "accelerator.sync_gradients`.",
            )
        if self._weights is not None and self._weights != self._read_weights():
            self._context.promise.note("parameter-writes", _WRITES)
        if self.is_last:
            self._later.end()

    def close(self) -> None:
        """After the last turn, or when the loop is left."""
        self._tail.close()
        self._turn.close()
        if self._has_gradients and not self.is_last:
            self._context.run.log.warning(
                "samestep: the loop was left in the middle of step %d, which is not trained on. Count steps, "
                "and leave the loop, under `if accelerator.sync_gradients`.",
                self.share.batch.step,
            )
        self._abandon()

    def refuse_counting(self, fault: str, remedy: str) -> None:
        """The other processes hear of it before the next update."""
        self._context.promise.note("own-count", _COUNTS_TURNS.format(fault, remedy))

    @contextmanager
    def as_it_began(self) -> Iterator[None]:
        """For a save in the middle of the step."""
        if self._turns is None:
            yield
            return
        now = self._buffers.snapshot()
        self._buffers.restore(self._passes.start)
        try:
            yield
        finally:
            self._buffers.restore(now)

    def _first_backward(self, loss: Tensor, options: dict[str, Any]) -> None:
        sums, training, self._has_gradients = self._sums, self._training, True
        if self._turns is not None and self.number is not None:
            self._refuse_stray_gradients()
            term = training.hold(loss, options).as_loss() if options else Loss(loss, 1)
            with sums.hiding_gradients():
                sums.step.backward(term)
            self._known = {id(p.grad) for p in sums.parameters}
        if not self.is_last:
            self._later.after_first(self.number, self._turn)
            if checks_weights(training.steps) and len(self.gathers.losses) == 1:
                self._weights = self._read_weights()
            return
        self._turn.close()
        if self._turns is not None:
            if training.awaits_update and any(p.grad is not None and p.grad.any() for p in sums.parameters):
                self.refuse_counting(
                    "adds up gradients over several steps by a count of its own",
                    "Call optimizer.step() after every backward, and let micro_batches do the accumulation.",
                )
            with self._calling_step():
                next(self._turns, None)
                self._turns, result = None, sums.step.update()
            factor = sums.scale * training.weight(self.share.count)
            accumulate(sums.take(result, factor), training.optimizers)
            training.was_skipped, training.awaits_update = result.skipped, training.micro_batches > 1
        for epochs, batch in self.companions:
            epochs.use(batch)
        self.is_summed, training.steps = True, training.steps + 1

    def _key_tail(self, *place: int) -> None:
        """The pass is over in the last turn only, so what follows a backward has a stream of its own."""
        if self._streams is None:
            self._streams = self._tail.enter_context(self._sums.streams())
        self._streams.key("after backward", self.share.batch.step, *place)

    def _abandon(self) -> None:
        if self._turns is not None:
            self._turns = None
            with self._sums.hiding_gradients():
                abandon_passes(self._sums.step)

    def _refuse_stray_gradients(self) -> None:
        if any(p.grad is not None and id(p.grad) not in self._known for p in self._sums.parameters):
            raise RuntimeError(_STRAY)

    def _read_weights(self) -> list[int]:
        parameters = (p for each in self._buffers.modules.values() for p in each.parameters(recurse=False))
        return checksums(filter(is_plain_tensor, parameters))

    def _read_rates(self) -> list[float]:
        return [float(g.get("lr") or 0) for each in self._training.optimizers for g in each.param_groups]

    @contextmanager
    def _calling_step(self) -> Iterator[None]:
        """A parameter that has trained stays in the sum, since a loop may thaw it once it has the batch."""
        frozen = [p for p in self._training.ever_trained() if not p.requires_grad]
        with self._sums.hiding_gradients():
            _train(frozen, True)
            try:
                yield
            finally:
                _train(frozen, False)


def _train(parameters: list[Tensor], trains: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(trains)
