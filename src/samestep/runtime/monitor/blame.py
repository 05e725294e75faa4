"""Decides which process is at fault, and words it."""

from collections.abc import Sequence
from dataclasses import dataclass

from samestep.runtime.comm.errors import name_ranks
from samestep.runtime.comm.host import Member
from samestep.runtime.monitor.status import Status
from samestep.text import printable

_SAME_CALLS = (
    "Every process must take the same steps and make the same joint calls. Look for a call under "
    "`if run.is_main`, or a loop that is longer on some ranks."
)


@dataclass
class Diagnosis:
    # One of: died, silent, stalled, left, terminated, unclear.
    kind: str
    ranks: list[int]
    lines: list[str]
    # For a warning, the joint call and the step that it is about.
    about: list[object] | None = None

    def report(self, own: Status, waited: float, closing: str) -> str:
        """The report as one process prints it."""
        headline, *details = self.lines
        if own.rank not in self.ranks:
            doing = f"has waited {waited:.0f} s in {_call(own)}" if own.waiting else f"is {_where(own)}"
            details.insert(0, f"This process, rank {own.rank}, {doing}.")
        return text_of([headline, *details, closing])


class Diagnoses:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members

    def died(self, status: Status, *, exact: bool) -> Diagnosis:
        advice = "It gave no reason, as after SIGKILL, a crash in native code, or running out of memory."
        headline = f"{self._who(status)} died {_where(status, exact)}."
        return Diagnosis("died", [status.rank], [headline, advice])

    def launcher_ended(self, first: Status, *, exact: bool) -> Diagnosis:
        lines = [
            f"the launcher on host {self._members[0].host} has ended {_where(first, exact)}.",
            "It held the job's store. Read its log, and check that its host is up.",
            "torchrun dies of a signal that is not in its --signals-to-handle, such as Slurm's SIGUSR1.",
        ]
        return Diagnosis("died", [], lines)

    def standstill(self, status: Status, seconds: float) -> Diagnosis:
        headline = f"{self._who(status)} has made no progress for {seconds:.0f} s {_where(status)}."
        return Diagnosis("stalled", [status.rank], [headline, *stack_lines(status.stack)])

    def unstoppable(self, status: Status, signal: str, seconds: float) -> Diagnosis:
        lines = [
            f"{self._who(status)} cannot save and stop: it is stalled {_where(status)}.",
            f"It got {signal} {seconds:.0f} s ago, and has not come to maybe_save() since.",
            "The earlier checkpoints stay. If this phase is meant to be so long, raise init(timeout=...).",
        ]
        return Diagnosis("stalled", [status.rank], lines + stack_lines(status.stack))

    def silent(self, status: Status, *, exact: bool, others: Sequence[int] = ()) -> Diagnosis:
        lines = [
            f"{self._who(status)} fell silent {_where(status, exact)}.",
            "It is stopped, or hangs in native code, or the link to its host is lost.",
            *_likewise(others),
            *stack_lines(status.stack, "Its last known stack"),
        ]
        return Diagnosis("silent", [status.rank, *others], lines)

    def gone(self, status: Status) -> Diagnosis:
        if status.ending == "raised":
            lines = [f"{self._who(status)} raised an exception {_where(status)}.", status.error]
        else:
            how = f" ({status.error})" if status.error else ""
            lines = [f"{self._who(status)} left early{how} {_where(status)}.", _SAME_CALLS]
        return Diagnosis("left", [status.rank], lines + stack_lines(status.stack))

    def terminated(self, status: Status) -> Diagnosis:
        return Diagnosis("terminated", [status.rank], [f"{self._who(status)} got SIGTERM {_where(status)}."])

    def cause_of_wait(self, earlier: Sequence[Status], later: Sequence[Status], asker: Status) -> Diagnosis:
        """From two readings of every process, a few beats apart, while `asker` waits."""
        present = [status for status in later if not status.ending]
        if silent := [status for status in present if status.beat == earlier[status.rank].beat]:
            first, watcher = silent[0], later[silent[0].rank - 1]
            if watcher.next_rank_at is not None:
                first.step, first.phase = watcher.next_rank_at
            others = [status.rank for status in silent[1:]]
            return self.silent(first, exact=watcher.next_rank_at is not None, others=others)
        if busy := [status for status in present if not status.waiting]:
            return self._stalled(busy, "is stalled", [])
        if departed := [status for status in later if status.ending]:
            return self.gone(departed[0])
        own, joint = ([status for status in present if status.waiting == kind] for kind in ("own", "joint"))
        if own and joint:
            few, many = sorted((own, joint), key=len)
            rest = f"Waiting in {_call(many[0])} instead: {name_ranks([status.rank for status in many])}."
            return self._stalled(few, f"waits in {_call(few[0])},", [rest, _SAME_CALLS])
        if behind := [status for status in present if status.calls < max(other.calls for other in present)]:
            return self._stalled(behind, "is stalled", [])
        lines = [
            f"every process is waiting, {self._who(asker)} {_where(asker)}.",
            "The processes are in different collectives, or the network between them has failed.",
            *([asker.error] if asker.error else []),
        ]
        return Diagnosis("unclear", [], lines + stack_lines(asker.stack))

    def _stalled(self, suspects: list[Status], what: str, advice: list[str]) -> Diagnosis:
        first, *others = sorted(suspects, key=lambda status: status.calls)
        ranks = [status.rank for status in others]
        lines = [f"{self._who(first)} {what} {_where(first)}.", *advice, *_likewise(ranks)]
        return Diagnosis("stalled", [first.rank, *ranks], lines + stack_lines(first.stack))

    def _who(self, status: Status) -> str:
        member = self._members[status.rank]
        return f"rank {status.rank} (host {member.host}, pid {member.pid})"


def _where(status: Status, exact: bool = True) -> str:
    place = "before the first step" if status.step is None else f"at step {status.step}"
    return f"{'' if exact else 'after it was last seen '}{place}, in phase '{status.phase}'"


def _call(status: Status) -> str:
    return status.call if status.waiting == "joint" else "the script's own torch.distributed call"


def _likewise(ranks: Sequence[int]) -> list[str]:
    return [f"The same goes for {name_ranks(ranks)}."] if ranks else []


def text_of(lines: Sequence[str]) -> str:
    """A headline and its details."""
    return "".join(f"{'  ' if n else 'samestep: '}{printable(line)}\n" for n, line in enumerate(lines))


def stack_lines(stack: Sequence[str], title: str = "Its stack") -> list[str]:
    return [f"{title} (most recent call last):", *(f"  {line}" for line in stack)] if stack else []
