"""Takes the processes through the stages of a save together, in the background, and finds a stuck store."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from samestep.checkpoint.store.background import BackgroundCall
from samestep.errors import CheckpointError
from samestep.runtime.comm.group import Group
from samestep.runtime.comm.joint_work import all_or_none
from samestep.runtime.monitor.blame import stack_lines, text_of
from samestep.runtime.monitor.status import Stopwatch

T = TypeVar("T")

# Only for a thread that was left behind: gloo would count the time for which a job is suspended.
_BACKEND_SECONDS = 6 * 3600
# A process that is dead or silent gets its own report first.
_SLACK_SECONDS = 8.0


class Stalled(CheckpointError):
    """The store does not answer, and is asked nothing more."""


class _StageStatus(NamedTuple):
    done: bool
    # The process wants to end.
    is_ending: bool
    # Only once it has made no progress for the whole timeout.
    stack: list[str] | None


class SaveStages:
    """A slow store is no reason to give up. One that is stuck is, if a process waits or wants to end.

    Building it is a joint call.
    """

    def __init__(self, group: Group, is_ending: Callable[[], bool]) -> None:
        self._group, self._is_ending = group, is_ending
        # The thread cannot share the training loop's process group.
        self._backend = group.backends.new("gloo", _BACKEND_SECONDS) if group.size > 1 else None
        self._gathers, self._gathering, self._unanswered = 0, False, Stopwatch()

    def run(self, doing: str, work: Callable[[Callable[[], None]], T]) -> list[T]:
        """Every process's result of a `BackgroundCall`, or the same error on all."""
        group, call = self._group, BackgroundCall(work)
        warn_at = min(group.warn_after, group.timeout)
        while True:
            done = call.is_done()
            stuck = not done and call.stalled_for > group.timeout
            statuses = self._gather(_StageStatus(done, self._is_ending(), call.stack() if stuck else None))
            if all(one.done for one in statuses):
                return all_or_none(CheckpointError, self._gather, f"{doing} failed", call.outcome.result)
            for rank, one in enumerate(statuses):
                if one.stack is not None and any(other.done or other.is_ending for other in statuses):
                    call.abandon()
                    lines = self._describe(f"{doing} failed", rank, group.timeout, one.stack)
                    advice = "Earlier checkpoints are whole. Check the store, or raise init(timeout=...)."
                    raise Stalled(text_of([*lines, advice]).removeprefix("samestep: ").rstrip())
            if not done and call.stalled_for > warn_at:
                warn_at = 4 * call.stalled_for
                lines = self._describe(doing, group.rank, call.stalled_for, call.stack())
                logging.getLogger("samestep").warning("%s", text_of([*lines, "Still waiting."]).rstrip())

    def check(self) -> None:
        """For the thread that waits for a save: raises if some process takes no part in it."""
        seconds = self._unanswered.read(self._gathers)
        if self._gathering and seconds > self._group.timeout + _SLACK_SECONDS:
            raise Stalled(
                f"Rank {self._group.rank} has waited {seconds:.0f} s for the other processes to take part in "
                "a save. Read their logs."
            )

    def close(self) -> None:
        """While all processes are there. Otherwise the run takes the backend down."""
        self._group.backends.destroy(self._backend)

    def _describe(self, doing: str, rank: int, seconds: float, stack: list[str]) -> list[str]:
        member = self._group.members[rank]
        who = f"rank {rank} (host {member.host}, pid {member.pid})"
        headline = (
            f"{doing}: {who} is stalled in phase 'saving'. The store has not answered for {seconds:.0f} s."
        )
        return [headline, *stack_lines(stack)]

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self._group.size
        if self._backend is not None:
            self._gathers, self._gathering = self._gathers + 1, True
            try:
                dist.all_gather_object(values, value, group=self._backend)
            finally:
                self._gathering = False
        return values
