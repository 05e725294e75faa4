"""The checks that every Step runs on its passes: in its first steps, and rarely later."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor

from samestep.diagnose.checks.buffer_writes import BufferWrites
from samestep.diagnose.checks.compiled_means import CompiledMeans
from samestep.diagnose.checks.ddp import PartialBatch
from samestep.diagnose.checks.other_modules import OutsideModuleChecks
from samestep.diagnose.checks.parameters import ParameterWrites, written_alike
from samestep.diagnose.checks.recheck import Rechecks
from samestep.diagnose.checks.reruns import History, Reruns
from samestep.diagnose.checks.undo import snapshot_of
from samestep.diagnose.checks.violations import Violations
from samestep.loading.batch import MicroBatch
from samestep.observers import GradientListener, Observer, Rerun, Results
from samestep.runtime.comm.collectives import collectives_so_far, noticing_collectives
from samestep.runtime.objects.walk import reachable
from samestep.step import mistakes
from samestep.step.attempt import Attempt
from samestep.step.losses.loss import Term
from samestep.step.reduce.ddp import DdpReduction
from samestep.step.step import Step, parts_of

# A check takes two steps in a row, since state that is carried may show only in the second. Checks start with
# a Step's first step, with the first after a load, at these steps, and at each multiple of the last.
CHECKED_STEPS = (16, 128, 1024)
_COLLECTIVE = (
    "A pass calls a collective between the processes themselves, as through a DeviceMesh. It spans the "
    "micro-batches that happen to run at once, so the weights follow the number of processes. Call "
    "torch.distributed's own functions from loss_fn or Step.for_each, where each micro-batch is a rank."
)


def checks_for(step: Step) -> list[Observer]:
    others, every = OutsideModuleChecks(step), parts_of(step).recheck_every
    return [*([Rechecks(every)] if every else []), others, PassChecks(step, others)]


class PassChecks(Observer):
    """Lives as long as its Step."""

    def __init__(self, step: Step, others: OutsideModuleChecks) -> None:
        self.setup, self.others = parts_of(step).setup, others
        self.history, self.compiled_means = History(), CompiledMeans()
        # The parameters that passes were seen to write, all in the same way.
        self.written: dict[str, Tensor] = {}
        self._steps, self.has_collectives = 0, False

    def before_passes(self, attempt: Attempt) -> Observer | None:
        self._collectives: int | None = None
        self._steps += 1
        if isinstance(attempt.reduction, DdpReduction):
            is_partial = attempt.passes.local_batch.micro_batches != self.setup.context.group.size
            is_eager = not self.setup.outside.is_compiled
            return PartialBatch(attempt) if is_partial and is_eager and self._steps <= 2 else None
        self._collectives = collectives_so_far()
        self._is_short = attempt.passes.batch.size < 2 * attempt.passes.local_batch.micro_batches
        step, is_first = attempt.passes.batch.step, self._steps <= 2
        ends_check = _starts_check(step - 1)
        if is_first or ends_check or _starts_check(step):
            return _CheckedStep(
                self, attempt, reruns=is_first or ends_check, is_last=ends_check and self._steps > 1
            )
        self.history.end_check()
        return None

    def after_passes(self) -> None:
        if self._collectives is not None and collectives_so_far() != self._collectives:
            self.has_collectives = True
            self.setup.context.promise.note("collective", _COLLECTIVE)

    def before_update(self) -> None:
        if self.written and self._is_short:
            written_alike(self.setup.context, self.written)

    def around_repeat(self, attempt: Attempt) -> AbstractContextManager[object]:
        return snapshot_of(reachable(self.setup.outside.roots(None)))

    def on_abandon(self, step: Step) -> None:
        self.history = History()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.history, self._steps = History(), 0


class _CheckedStep(Observer):
    """For one step."""

    def __init__(self, checks: PassChecks, attempt: Attempt, *, reruns: bool, is_last: bool) -> None:
        self._checks, self._attempt, self._setup = checks, attempt, checks.setup
        self._context, self._may_rerun, self._is_last = checks.setup.context, reruns, is_last
        self._violations = violations = Violations(self._context)
        everything = reachable(self._setup.outside.roots(attempt.frame), services=True)
        checks.others.begin_step(everything)
        self._parameters = ParameterWrites(attempt, everything, violations)
        self._reruns = Reruns(attempt, checks.history, violations, self._parameters)
        self._buffers = BufferWrites(attempt, violations)
        self._counted = checks.compiled_means.begin_step(attempt, violations)

    @contextmanager
    def around_pass(self, part: MicroBatch | None) -> Iterator[None]:
        is_compiled = self._setup.outside.is_compiled
        with ExitStack() as watching:
            self._reruns.before_pass(part)
            watching.enter_context(self._parameters.around(part))
            watching.enter_context(self._checks.others.noticing(compiled=is_compiled))
            if not is_compiled and self._context.promise.allows("collective"):
                watching.enter_context(noticing_collectives(self._on_collective))
            yield

    def after_forward(self, part: MicroBatch, loss: Term) -> None:
        self._counted.see(part, loss)
        if self._attempt.frame is None and (names := mistakes.with_gradients(self._attempt.trained)):
            self._violations.add(
                "stray-backward",
                "loss_fn left a gradient on {} from a backward of its own, which is summed without the "
                "micro-batch's weight or the loss scale. Add that term to the returned loss, or use "
                "torch.autograd.grad.",
                names,
            )

    def before_backward(self, part: MicroBatch, results: Results) -> GradientListener | None:
        self._buffers.see(part)
        return self._reruns.see(part, results)

    def after_passes(self) -> Generator[Rerun, None, None] | None:
        self._reruns.after_passes()
        return self._all_reruns() if self._may_rerun else None

    def before_update(self) -> None:
        checks, dropped = self._checks, self._attempt.passes.dropped
        if self._is_last:
            checks.history.end_check()
        reports = (
            self._parameters.report(checks.others.end_step()),
            self._buffers.report(),
            self._counted.report(),
        )
        found, parameters, buffers, counts = zip(
            *self._context.group.gather("checking passes", (self._violations.take(), *reports)), strict=True
        )
        self._violations.merge(found)
        if not dropped:
            checks.written |= self._parameters.conclude(parameters)
            self._buffers.conclude(buffers)
            self._counted.conclude(counts)
        self._violations.tell()

    def _all_reruns(self) -> Generator[Rerun, None, None]:
        # A rerun's collective would have no partner.
        if not self._checks.has_collectives and (yield from self._reruns.check()):
            yield from self._buffers.check(self._reruns)
            yield from self._counted.check(self._reruns)

    def _on_collective(self, place: str) -> None:
        """With the cause allowed, it may be a real one."""
        self._checks.has_collectives = True


def _starts_check(step: int) -> bool:
    return step in CHECKED_STEPS or step % CHECKED_STEPS[-1] == 0
