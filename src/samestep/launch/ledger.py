"""The lines that tell what has happened to a job, and where its time has gone."""

import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from samestep.launch.records import Plan

# An event's line waits this long for its cost.
_PATIENCE_SECONDS = 15


def say(text: str) -> None:
    print(f"samestep launch: {text}", file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{('es' if noun.endswith('s') else 's') * (count != 1)}"


@dataclass
class _History:
    """Times are seconds since the job began, so that they mean the same on another host."""

    now: float = 0.0
    starting: float | None = None
    lost: float = 0.0
    rounds: int = 0
    restarts: int = 0
    # The latest step that has begun, when, and the seconds that one takes.
    step: int | None = None
    stepped_at: float = 0.0
    pace: float = 0.0
    untold: list[str] = field(default_factory=list)


class Ledger:
    """Every launcher keeps it, and a round's first host speaks."""

    def __init__(self) -> None:
        self._history, self._began = _History(), time.monotonic()
        self._speaks, self._plan = False, Plan()
        self._first: tuple[int, float] | None = None
        self._since, self._source = 0.0, ""

    @property
    def rounds(self) -> int:
        return self._history.rounds

    def state(self) -> dict[str, Any]:
        return asdict(self._history) | {"now": self._now}

    def begin(self, plan: Plan, *, speaks: bool) -> None:
        """A round."""
        self._adopt(plan)
        self._history.untold += plan.events
        self._history.rounds += 1
        self._speaks, self._plan, self._first, self._since, self._source = speaks, plan, None, self._now, ""

    def resumed(self, facts: Mapping[str, Any]) -> None:
        self._source = " in memory" if facts["in_memory"] else " on the disk"
        if facts["is_lost"]:
            self._source += ", since both copies of a share in memory are lost"

    def stepped(self, step: int) -> None:
        history, now = self._history, self._now
        if self._first is None:
            self._first = step, now
            self._account(step, now)
        elif step > self._first[0]:
            history.pace = (now - self._first[1]) / (step - self._first[0])
        history.step, history.stepped_at = step, now

    def look(self) -> None:
        if self._now > self._since + _PATIENCE_SECONDS:
            self.tell("Restarting.")

    def tell(self, then: str) -> None:
        """The events that have had no line."""
        untold, self._history.untold = self._history.untold, []
        if untold and self._speaks:
            say(f"{'; '.join(dict.fromkeys(untold))}. {then}".rstrip())

    def close(self, plan: Plan, *, speaks: bool) -> None:
        """`plan` ends the job."""
        history, self._speaks = self._history, speaks
        self.tell("Restarted.")
        if not speaks or history.starting is None or plan.traceback:
            return
        total = history.stepped_at + history.pace
        training = max(0.0, total - history.starting - history.lost)
        say(
            f"{training / total:.1%} of {total:.0f} s went into training. The start took "
            f"{history.starting:.1f} s, and {counted(history.restarts, 'restart')} cost {history.lost:.1f} s."
        )

    @property
    def _now(self) -> float:
        return time.monotonic() - self._began

    def _adopt(self, plan: Plan) -> None:
        if plan.history is not None:
            is_same = plan.job == self._plan.job
            self._history = _History(**plan.history)
            self._began = self._began if is_same else time.monotonic() - self._history.now

    def _account(self, step: int, now: float) -> None:
        history, plan = self._history, self._plan
        if history.starting is None or history.step is None:
            history.starting = now
            self.tell(f"Training on {self._size()}.")
            return
        # An undisturbed run would have begun this step then.
        cost = max(
            0.0, now - max(history.starting, history.stepped_at + (step - history.step) * history.pace)
        )
        history.lost, history.restarts = history.lost + cost, history.restarts + 1
        again = counted(max(0, history.step - step), "step")
        history.untold = history.untold or ["the processes have restarted"]
        doing = "Too few hosts are left, so they save" if plan.only_saves else "Training goes on"
        self.tell(
            f"{doing} from step {step}{self._source}, on {self._size()}: {cost:.1f} s lost, "
            f"{again} done again."
        )

    def _size(self) -> str:
        return f"{counted(self._plan.processes, 'process')} of {counted(len(self._plan.hosts), 'host')}"
