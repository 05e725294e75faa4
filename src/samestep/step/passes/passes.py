"""A step's passes: each micro-batch gets its own random stream, the step's buffers and autocast."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import set_multithreading_enabled

from samestep.loading.batch import Batch, MicroBatch, local_batch_of
from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import Context
from samestep.step.exchange.small_sums import Holdings
from samestep.step.losses.loss import Roots, Term
from samestep.step.losses.result import Outcome, Row, read_outcomes
from samestep.step.losses.weighting import Weighting
from samestep.step.meet.calls import Call
from samestep.step.meet.process_group import View
from samestep.step.meet.ranks import ALONE, Ranks
from samestep.step.passes.buffers import NO_CHANGES, BufferChanges, BufferLayout, Buffers
from samestep.step.passes.graph import compiling_each_shape
from samestep.step.passes.hooks import PassHooks
from samestep.step.passes.outside import OutsideModules
from samestep.step.passes.packed_rows import keeping_documents_apart
from samestep.step.passes.precision import Precision, roots_for, roots_in_meeting
from samestep.step.passes.statistics import Statistics

_NOTHING: AbstractContextManager[object] = nullcontext()


class PassSetup(NamedTuple):
    """What all of a Step's passes run under."""

    context: Context
    precision: Precision
    streams: Streams
    buffers: Buffers
    statistics: Statistics
    weighting: Weighting
    outside: OutsideModules
    hooks: PassHooks
    ranks: Ranks
    # Whether gradients pass through fp16.
    narrow: bool


def setup_for(
    context: Context, model: nn.Module, loss_fn: object, precision: str, *, scaled: bool
) -> PassSetup:
    streams, buffers = Streams(context.settings.seed, context.device), Buffers(model)
    outside = OutsideModules(model, loss_fn, buffers, streams, ranks := Ranks(context))
    outside.is_compiled = context.settings.mode == "graph" and loss_fn is not None
    return PassSetup(
        context,
        Precision(precision, context.device),
        streams,
        buffers,
        Statistics(context, buffers),
        Weighting(context),
        outside,
        keeping_documents_apart(model.modules()),
        ranks,
        narrow=scaled or any(p.dtype == torch.float16 for p in model.parameters()),
    )


class Note(NamedTuple):
    """What a process tells the others of its passes, beside their losses."""

    buffers: BufferLayout | None
    statistics: Holdings
    # The modules outside the model that they changed.
    changed: frozenset[str]
    dropped: bool
    left_out: list[int]


class Passes:
    """Lives for one step. Passes run inside `borrowing`, each from `enter` to `leave`.

    Attributes:
        use: Counts the earlier steps on this batch.
        start: The buffers as the step found them.
        kept: The buffers as micro-batch 0 left them, on the process that ran it.
        dropped: A pass broke off, so the gradients are not whole. After `learn`, on any process.
        number: Of the running pass's micro-batch.
        has_met: The running pass has called a collective.
        left_out: The micro-batches that a loop went past without a backward. After `learn`, everywhere.
    """

    def __init__(self, setup: PassSetup, batch: Batch, use: int, scale: float) -> None:
        self.setup, self.batch, self.use, self.scale = setup, batch, use, scale
        self.local_batch, self._activity = local_batch_of(batch), setup.context.group.activity
        self.start, self.kept = setup.buffers.snapshot(), NO_CHANGES
        self.dropped = self._kept_everywhere = False
        self._outcomes: list[Outcome] = []
        self.left_out: list[int] = []
        self._changed: frozenset[str] = frozenset()
        self._autocast: AbstractContextManager[object] | None = None
        setup.statistics.begin(self.local_batch.micro_batches, self.start.values)

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """A block in which the global generators are the step's, and gradients are on."""
        setup = self.setup
        following = self._following() if setup.statistics.has_layers else _NOTHING
        compiling = compiling_each_shape(setup.context.promise) if setup.outside.is_compiled else _NOTHING
        # Or the gradients of CPU and device operations would add up in the order that their threads finish.
        in_order = _NOTHING if setup.context.device.type == "cpu" else set_multithreading_enabled(False)
        with (
            in_order,
            setup.streams,
            torch.set_grad_enabled(True),
            setup.hooks,
            setup.ranks,
            following,
            compiling,
        ):
            yield

    def enter(self, part: MicroBatch | None, view: View = ALONE) -> None:
        """With None, for a loss over the whole batch."""
        self._view, self.has_met = view, False
        self.setup.ranks.enter(view)
        self._activity.phase = "forward"
        self.number, self._samples = (0, self.batch.size) if part is None else (part.number, part.count)
        self.setup.statistics.begin_pass()
        if part is None:
            self.key("batch loss", 0)
        else:
            self.local_batch.lend(part)
            self.key("model", part.number)
        self.resume_forward()

    def key(self, purpose: str, number: int) -> None:
        self.setup.streams.key(purpose, self.batch.step, number, self.use)

    def resume_forward(self) -> None:
        if self.setup.precision.dtype is not None:
            self._autocast = self.setup.precision.autocast()
            self._autocast.__enter__()

    def end_forward(self) -> None:
        """Backward runs outside autocast."""
        self._end_autocast()
        self._activity.phase = "backward"

    def leave(self) -> None:
        self._end_autocast()
        self.setup.buffers.restore(self.start)
        self.setup.ranks.leave()
        self._view = ALONE

    def set_aside(self) -> Callable[[], None]:
        """Lets another pass run in the middle of this one. Returns what lets this one go on."""
        own = self.number, self._samples, self._view, self.has_met, self._autocast, self._activity.phase
        put_backs = [each.set_aside() for each in (self.setup.streams, self.setup.statistics)]
        put_backs.append(self.setup.ranks.activations.set_aside(self._samples))
        self._autocast = None

        def put_back() -> None:
            self.number, self._samples, self._view, self.has_met, self._autocast, self._activity.phase = own
            for each in put_backs:
                each()

        return put_back

    def see_forward(self, part: MicroBatch) -> None:
        """Call it before backward, which may run checkpointed layers again."""
        self._share_changed()
        if self.setup.statistics.has_layers and any(part is own for own in self.local_batch.parts):
            self.setup.statistics.add(part.number, part.count)

    def see_buffers(self, part: MicroBatch | None) -> None:
        """Call it once a pass has written all that it will."""
        self._share_changed()
        if part is None or part.number == 0:
            self.kept, self._kept_everywhere = self.changes(), part is None

    def note(self) -> tuple[object, ...] | None:
        """For every process's `learn`, before `adopt`. A `Note` as a plain tuple, which pickles faster."""
        setup, layout = self.setup, None
        if setup.context.group.rank == 0 and not self._kept_everywhere:
            self.kept = self.changes() if self.kept is NO_CHANGES else self.kept
            layout = setup.buffers.new_layout(self.kept)
        note = layout, setup.statistics.holdings(), self._changed, self.dropped, self.left_out
        return note if any(note) else None

    def learn(self, notes: Sequence[tuple[object, ...] | None]) -> None:
        """A joint call."""
        if not any(notes):
            return
        read = [Note(*note) if note else Note(None, {}, frozenset(), False, []) for note in notes]  # type: ignore[arg-type]
        buffers, self.dropped = self.setup.buffers, any(note.dropped for note in read)
        self.left_out = sorted(number for note in read for number in note.left_out)
        buffers.learn(read[0].buffers)
        buffers.shared.update(name for note in read for name in note.changed if name in buffers.modules)
        if any(note.statistics for note in read):
            whole = self.setup.statistics.combined([note.statistics for note in read], self.kept.values)
            self.kept = self.kept._replace(values=self.kept.values | whole)

    def adopt(self, *, for_now: bool = False) -> None:
        """Give every process the kept buffers: for good, or until the pass ends. A joint call."""
        context, buffers = self.setup.context, self.setup.buffers
        if self._kept_everywhere:
            buffers.apply(self.kept)
        else:
            buffers.adopt(context.group, context.device, self.kept, self.start if for_now else None)

    def changes(self) -> BufferChanges:
        return self.setup.buffers.changes(self.start)

    def record(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)

    def roots(self, loss: Term) -> Roots | None:
        if self.has_met:
            counts = self._view.meet(Call("backward", value=float(loss.count))) if self.setup.narrow else None
            counted = None if counts is None else math.fsum(call.value for call in counts.calls)
            return roots_in_meeting(loss, self.scale, self.batch.size, counted)
        sizes = self._samples, self.batch.size, self.local_batch.micro_batches
        return roots_for(loss, self.scale, *sizes, narrow=self.setup.narrow)

    def take_rows(self, norms: Sequence[Tensor]) -> tuple[list[Row], list[float]]:
        """This process's outcomes and `norms` as Python numbers: the step's one wait for the device."""
        outcomes, self._outcomes = self._outcomes, []
        if self.setup.context.device.type != "cpu":
            return read_outcomes(outcomes, norms)
        return [outcome.as_row(float) for outcome in outcomes], list(map(float, norms))

    def _share_changed(self) -> None:
        if self.setup.outside.is_first:
            self._changed |= self.setup.buffers.share_changed(self.start)

    def _following(self) -> AbstractContextManager[object]:
        local_batch = self.local_batch
        # Where full batches have micro-batches of one too, BatchNorm's own error is the right answer.
        is_rare = local_batch.batch_size is None or local_batch.batch_size >= 2 * local_batch.micro_batches
        # Alike on all processes where the batch is short, since one may compute another's micro-batch.
        has_single = self.batch.size < 2 * local_batch.micro_batches or any(
            part.count == 1 for part in local_batch.parts
        )
        return self.setup.statistics.following(spares_single=is_rare and has_single)

    def _end_autocast(self) -> None:
        if (autocast := self._autocast) is not None:
            self._autocast = None
            autocast.__exit__(None, None, None)
