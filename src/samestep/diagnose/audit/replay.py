"""Reproduces one step of a run on a single process."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from samestep.diagnose.audit.sandbox import AuditError, sandboxed
from samestep.diagnose.audit.script_run import Event, observe


@dataclass
class Replay:
    folder: str
    # None if the run was repeated from its start.
    resumed_from: int | None
    # Every call of a Step on the way, as `Replayer` describes them. The last are the step asked for.
    calls: list[Event]

    @property
    def first_mismatch(self) -> Event | None:
        recorded = (call for call in self.calls if call["recorded"])
        return next(
            (call for call in recorded if call["recorded"]["fingerprint"] != call["fingerprint"]), None
        )


def replay(command: Sequence[str], step: int, tell: Callable[[str], None], *, in_place: bool) -> Replay:
    def announce(event: Event) -> None:
        if event["kind"] == "start":
            tell(f"Running steps {event['resumed_from'] or 0} to {step}.")

    with tempfile.TemporaryDirectory(prefix="samestep-replay-") as scratch:
        options = {"task": "replay", "scratch": scratch, "target": step}
        with sandboxed(command, Path(scratch), in_place=in_place) as sandbox:
            (events,) = observe(command, 1, Path(scratch, "trace"), options, sandbox, announce)
    if events and events[0]["kind"] == "refusal":
        raise AuditError(events[0]["message"])
    if len(events) < 2 or events[-1]["step"] != step:
        raise AuditError(f"The script did not take step {step}. Give it the arguments of the run to replay.")
    return Replay(events[0]["folder"], events[0]["resumed_from"], events[1:])
