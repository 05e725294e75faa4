"""One step's collectives. At the first, this process's other micro-batches begin, and all take turns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from samestep.loading.batch import MicroBatch
from samestep.runtime.comm.errors import JobError
from samestep.step.meet import exchange
from samestep.step.meet.calls import Call, Meeting, site
from samestep.step.meet.process_group import View
from samestep.step.meet.ranks import copied
from samestep.step.meet.turns import SetAside, Turns
from samestep.step.passes.own_state import OwnState, Table
from samestep.step.passes.passes import Passes
from samestep.step.reduce.reduction import Reduction

_OWN_LOOP = (
    "A pass calls {}, and a loop over step.micro_batches cannot pause one micro-batch until the others get "
    "there. Make the loop's body a function: write `def body(micro_batch):` for the `for` line, and call "
    "`step.for_each(batch, body)` after it."
)
_BATCH_LOSS = (
    "A BatchLoss's encode calls {}, and its micro-batches run one after another. Move that to its loss, "
    "which sees the whole batch, or give Step a plain loss function, in which micro-batches meet."
)
_MEMORY = (
    "samestep: this step's passes meet in a collective, so a process holds the activations of all its "
    "micro-batches at once. Use activation checkpointing, more processes, or a samestep.BatchLoss, which "
    "holds one micro-batch's."
)


class Meetings:
    """Lives for one step.

    Attributes:
        tables: Dicts of the driver's, in which each pass has its own entries.
        asides: The driver's `set_aside` of whatever else each pass has to itself.
        failure: The error that came first, once all passes have ended.
        refusal: What to say of a collective, if the driver can only run passes in order.
        records: Reruns will follow, which get their collectives' results from the real passes.
    """

    def __init__(
        self, passes: Passes, reduction: Reduction, set_aside: SetAside, *, is_own_loop: bool
    ) -> None:
        self._passes, self._reduction, self._driver_aside = passes, reduction, set_aside
        self._context, self._ranks = passes.setup.context, passes.setup.ranks
        self._parts = passes.local_batch.parts
        self._run_pass: Callable[[MicroBatch], None] | None = None
        self.refusal = _OWN_LOOP if is_own_loop else _BATCH_LOSS
        self.tables: Sequence[Table] = ()
        self.asides: Sequence[SetAside] = ()
        self.records = False
        self._record: list[Meeting] = []
        self._turns: Turns | None = None
        self._state: OwnState | None = None
        self.failure: BaseException | None = None
        self._first: MicroBatch | None = None

    @property
    def have_begun(self) -> bool:
        return self._turns is not None

    @property
    def is_failing(self) -> bool:
        return self._turns is not None and self._turns.failure is not None

    def is_ahead(self, part: MicroBatch) -> bool:
        """Whether its pass runs before the sum has come to it."""
        return self._first is not None and part is not self._first

    def view(self, part: MicroBatch, *, counts: bool) -> View:
        rank = self._ranks.rank_of(part.number)
        if counts:
            return View(rank, self._ranks.size, partial(self._meet, part), not self.is_ahead(part))
        return View(rank, self._ranks.size, partial(self._replay, part, iter(self._record)))

    def open(self, run_pass: Callable[[MicroBatch], None] | None) -> None:
        """Until `close`, a process whose passes have ended, or that has none, takes part as it waits.

        `run_pass` runs a whole pass of any micro-batch. It is None if the driver can only run them in order.
        """
        self._reduction.channel.bystander, self._run_pass = self._stand_by, run_pass
        if self._ranks.may_meet and run_pass is not None and len(self._parts) > 1:
            self._ranks.note_settings()

    def close(self) -> None:
        """Lets go of the attempt, so that neither waits for the collector."""
        self._reduction.channel.bystander = self._run_pass = None
        self._record, self._driver_aside = [], _nothing_aside

    def end_pass(self) -> None:
        """While the state is as the pass has left it."""
        if self._state is not None:
            self._state.hold_shared()

    def finish(self) -> None:
        """After the first pass that has met."""
        assert self._turns is not None
        if self._state is not None:
            self._state.end_first_pass()
        self._turns.finish()
        self._conclude()
        if self.failure is not None:
            raise self.failure

    def cancel(self, error: BaseException) -> None:
        """After an error in a pass on the step's own thread."""
        if self._turns is not None:
            if self._state is not None:
                self._state.end_first_pass()
            self._turns.cancel(error)
            self._conclude()

    def _meet(self, part: MicroBatch, call: Call) -> Meeting:
        call = self._prepared(part, call)
        if self._passes.local_batch.micro_batches == 1:
            return self._seen(Meeting([call]))
        if self._run_pass is None:
            self._context.promise.refuse("collective", self.refusal.format(f"{call.name} {call.site}"))
        go_on = self._reduction.make_way(f"{call.name} {call.site}")
        meeting = (self._turns or self._begin(part)).meet(call)
        go_on()
        return meeting

    def _prepared(self, part: MicroBatch, call: Call) -> Call:
        self._passes.has_met = True
        torch.clear_autocast_cache()  # Passes may share it, and one that ends would clear it for the others.
        has_rows = call.moves_rows and any(_has_rows(tensor, part.count) for tensor in call.tensors)
        return Call(*call[:2], list(map(copied, call.tensors)), call.value, has_rows, site(), part.count)

    def _replay(self, part: MicroBatch, record: Iterator[Meeting], call: Call) -> Meeting:
        """With this pass's own part as it is now."""
        call, calls = self._prepared(part, call), list(next(record, Meeting(())).calls)
        if not calls or calls[0][:2] != call[:2]:
            raise RuntimeError(f"A micro-batch that runs again calls {call}, which it did not at first.")
        calls[self._ranks.rank_of(part.number)] = call
        return Meeting(calls)

    def _begin(self, first: MicroBatch) -> Turns:
        passes, self._first = self._passes, first
        later = [part for part in self._parts if part.number > first.number]
        if later:
            if self._ranks.switches is None:
                self._ranks.note_settings_late()
            passes.local_batch.lend(first, stays=True)
            tables = *self._ranks.kept.tables, *self.tables
            self._state = OwnState(self._ranks.modules(), tables, passes.setup.buffers, passes.start)
        work = [(self._ranks.rank_of(part.number), partial(self._run, part)) for part in later]
        self._turns = Turns(
            self._ranks.rank_of(first.number), work, self._send, self._set_aside, self._ranks.thread_settings
        )
        return self._turns

    def _run(self, part: MicroBatch) -> None:
        assert self._state is not None and self._run_pass is not None
        self._state.begin_pass()
        self._passes.local_batch.lend(part, stays=True)
        self._run_pass(part)

    def _set_aside(self) -> Callable[[], None]:
        assert self._state is not None and self._ranks.switches is not None
        holders = self._state, self._ranks.switches, self._passes, self._reduction
        put_backs = [self._driver_aside(), *(holder.set_aside() for holder in holders)]
        put_backs += [set_aside() for set_aside in self.asides]

        def put_back() -> None:
            for each in put_backs:
                each()

        return put_back

    def _send(self, calls: Mapping[int, Call]) -> Meeting:
        context = self._context
        return self._seen(
            exchange.send(self._reduction.channel, context.group, context.device, self._ranks.size, calls)
        )

    def _stand_by(self, everyone: list[Any]) -> None:
        self._seen(
            exchange.receive(self._context.group, self._context.device, self._ranks.size, everyone, {})
        )

    def _seen(self, meeting: Meeting) -> Meeting:
        self._ranks.see(meeting)
        if self.records:
            self._record.append(Meeting(meeting.calls))
        return meeting

    def _conclude(self) -> None:
        turns, state, self._turns, self._state = self._turns, self._state, None, None
        if state is not None:
            state.end_step()
        if turns is None or turns.failure is None:
            return
        rank, error = turns.failure
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            error.add_note(_MEMORY)
        if rank is not None and isinstance(error, Exception) and not isinstance(error, JobError):
            with suppress(JobError):  # Which the other processes raise.
                self._send({rank: Call(exchange.FAILED, value=f"{type(error).__name__}: {error}"[:300])})
        self.failure = error


def _has_rows(tensor: torch.Tensor, samples: int) -> bool:
    """Not a single number, nor the bytes of an object."""
    is_flat = tensor.dim() == 1 and (len(tensor) == 1 or tensor.dtype == torch.uint8)
    return tensor.dim() > 0 and not is_flat and len(tensor) % samples == 0


def _nothing_aside() -> Callable[[], None]:
    return lambda: None
