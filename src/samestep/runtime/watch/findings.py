"""Decides who is to blame, and words it."""

from collections.abc import Sequence
from dataclasses import dataclass

from samestep.runtime.disagreement import name_ranks
from samestep.runtime.host import Member
from samestep.runtime.watch.status import Status
from samestep.text import printable

_SAME_CALLS = (
    "Every process must take the same steps and make the same joint calls. Look for a call under "
    "`if run.is_main`, or a loop that is longer on some ranks."
)


@dataclass
class Finding:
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
        lines = [f"samestep: {headline}", *(f"  {line}" for line in (*details, closing))]
        return "".join(f"{printable(line)}\n" for line in lines)


class Findings:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members

    def died(self, status: Status, *, exact: bool, or_launcher: bool = False) -> Finding:
        what = "died, or its launcher did," if or_launcher else "died"
        advice = "It gave no reason, as after SIGKILL, a crash in native code, or running out of memory."
        headline = f"{self._who(status)} {what} {_where(status, exact)}."
        return Finding("died", [status.rank], [headline, advice])

    def silent(self, status: Status, *, exact: bool, others: Sequence[int] = ()) -> Finding:
        lines = [
            f"{self._who(status)} fell silent {_where(status, exact)}.",
            "It is stopped, or hangs in native code, or the link to its host is lost.",
            *_likewise(others),
            *_stack(status, "Its last known stack"),
        ]
        return Finding("silent", [status.rank, *others], lines)

    def gone(self, status: Status) -> Finding:
        if status.fate == "raised":
            lines = [f"{self._who(status)} raised an exception {_where(status)}.", status.error]
        else:
            how = f" ({status.error})" if status.error else ""
            lines = [f"{self._who(status)} left early{how} {_where(status)}.", _SAME_CALLS]
        return Finding("left", [status.rank], lines + _stack(status))

    def terminated(self, status: Status) -> Finding:
        return Finding("terminated", [status.rank], [f"{self._who(status)} got SIGTERM {_where(status)}."])

    def blame(self, earlier: Sequence[Status], later: Sequence[Status], asker: Status) -> Finding:
        """From two readings of every process, a few beats apart, while `asker` waits."""
        present = [status for status in later if not status.fate]
        if silent := [status for status in present if status.beat == earlier[status.rank].beat]:
            first, watcher = silent[0], later[silent[0].rank - 1]
            if watcher.next_rank_at is not None:
                first.step, first.phase = watcher.next_rank_at
            others = [status.rank for status in silent[1:]]
            return self.silent(first, exact=watcher.next_rank_at is not None, others=others)
        if busy := [status for status in present if not status.waiting]:
            return self._stalled(busy, "is stalled", [])
        if departed := [status for status in later if status.fate]:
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
        return Finding("unclear", [], lines + _stack(asker))

    def _stalled(self, suspects: list[Status], what: str, advice: list[str]) -> Finding:
        first, *others = sorted(suspects, key=lambda status: status.calls)
        ranks = [status.rank for status in others]
        lines = [f"{self._who(first)} {what} {_where(first)}.", *advice, *_likewise(ranks), *_stack(first)]
        return Finding("stalled", [first.rank, *ranks], lines)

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


def _stack(status: Status, title: str = "Its stack") -> list[str]:
    if not status.stack:
        return []
    return [f"{title} (most recent call last):", *(f"  {line}" for line in status.stack)]
