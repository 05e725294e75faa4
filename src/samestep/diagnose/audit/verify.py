"""Runs a script on several process counts and through a kill, and compares each run with the first."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from shutil import rmtree

from samestep.diagnose.audit.causes import Varied, likely_cause
from samestep.diagnose.audit.compare import Call, Difference, Key, first_difference, merge
from samestep.diagnose.audit.sandbox import AuditError, sandboxed
from samestep.diagnose.audit.script_run import Event, observe

DEFAULT_SIZES = (1, 2, 3)


@dataclass
class Row:
    run: str
    calls: dict[Key, Call]
    difference: Difference | None = None
    # Why the run did not happen.
    skipped: str | None = None


@dataclass
class Verdict:
    # The first is the reference.
    rows: list[Row]
    # The run that best shows the fault, and its likely cause.
    culprit: Row | None = None
    cause: str = ""


def verify(
    command: Sequence[str],
    sizes: Sequence[int] | None,
    steps: int,
    tell: Callable[[str], None],
    *,
    in_place: bool,
) -> Verdict:
    """With `sizes` None, those of `DEFAULT_SIZES` that the script and the devices allow."""
    with tempfile.TemporaryDirectory(prefix="samestep-verify-") as scratch, ExitStack() as sandboxes:
        return _Verification(command, steps, Path(scratch), tell, sandboxes, in_place).run(sizes)


class _Verification:
    def __init__(
        self,
        command: Sequence[str],
        steps: int,
        scratch: Path,
        tell: Callable[[str], None],
        sandboxes: ExitStack,
        in_place: bool,
    ) -> None:
        self._command, self._steps, self._scratch, self._tell = command, steps, scratch, tell
        self._sandboxes, self._in_place = sandboxes, in_place
        self._numbers = count()
        self._first: int | None = None
        # Beyond the run, so that only the run that is killed pays for saving.
        self._every = 2**62

    def run(self, wanted: Sequence[int] | None) -> Verdict:
        first, *others = wanted or DEFAULT_SIZES
        self._layout = {"micro_batches": None, "most_processes": max(wanted or DEFAULT_SIZES)}
        start, self._expected = self._observe(_count(first), first)
        if start is None:
            raise AuditError(
                "The script ended without calling a samestep.Step, so there is nothing to compare."
            )
        self._first = min(step for step, *_ in self._expected)
        self._layout["micro_batches"] = start["micro_batches"]
        most = min(start["micro_batches"], start["devices"] or start["micro_batches"])
        sizes = [first, *(size for size in others if wanted or size <= most)]
        resized = [self._compare(_count(size), size) for size in sizes[1:]]
        if len(sizes) == 1 and not wanted:
            reason = "micro_batches=1" if start["micro_batches"] == 1 else "one device"
            resized.append(Row("more processes", {}, skipped=reason))
        resumed = self._kill_and_resume(sizes, start)

        # Whether the script differs from itself tells chance from the rest.
        suspects: list[tuple[Varied, Row]] = [*(("processes", row) for row in resized), ("resume", resumed)]
        if any(row.difference for _, row in suspects) or all(row.skipped for _, row in suspects):
            suspects.insert(0, ("nothing", self._compare(f"{_count(first)} again", first)))
        verdict = Verdict([Row(_count(first), self._expected), *(row for _, row in suspects)])
        for varied, row in reversed(suspects):
            if row.difference:
                facts = {name: start[name] for name in ("ddp", "deterministic")}
                verdict.culprit, verdict.cause = row, likely_cause(varied, row.difference.stage, **facts)
        return verdict

    def _compare(self, name: str, size: int) -> Row:
        _, calls = self._observe(name, size)
        return Row(name, calls, first_difference(self._expected, calls))

    def _kill_and_resume(self, sizes: list[int], start: Event) -> Row:
        before, after = (sizes[1:] + sizes * 2)[:2] if not start["ddp"] else (sizes[0], sizes[0])
        name = f"killed on {before}, resumed on {after}"
        steps = sorted({step for step, *_ in self._expected})
        if not start["checkpoints"]:
            return Row("kill and resume", {}, skipped="the script has no Checkpoints")
        if len(steps) < 2:
            return Row("kill and resume", {}, skipped="the script takes one step")
        # The kill comes a step after a save, so that the resumed run has work to do again.
        self._every = len(steps) // 2
        _, calls = self._observe(f"killed on {before}", before, kill_at=steps[self._every])
        resumed_start, later = self._observe(f"resumed on {after}", after, fresh=False)
        self._every = 2**62
        if resumed_start and not resumed_start["resumed"]:
            return Row(name, {}, skipped="the script saved nothing; call maybe_save() after each step")
        # Both runs are compared whole, so a resume that goes too far back, or not far enough, shows.
        keys = list(self._expected)
        at = keys.index(head) if (head := next(iter(later), None)) in keys[1 : len(calls)] else len(calls) - 1
        difference = first_difference({key: self._expected[key] for key in keys[: len(calls)]}, calls)
        difference = difference or first_difference({key: self._expected[key] for key in keys[at:]}, later)
        return Row(name, calls | later, difference)

    def _observe(
        self, name: str, size: int, *, kill_at: int | None = None, fresh: bool = True
    ) -> tuple[Event | None, dict[Key, Call]]:
        self._tell(name)
        output = self._scratch / "output"
        if fresh:  # A resumed run finds what the killed one wrote.
            if output.exists():
                rmtree(output)
            self._sandboxes.close()
            sandbox = sandboxed(self._command, self._scratch, in_place=self._in_place)
            self._sandbox = self._sandboxes.enter_context(sandbox)
        options = {"steps": self._steps, "every": self._every, "first": self._first, "kill_at": kill_at}
        options |= self._layout
        folder = self._scratch / str(next(self._numbers))
        whole = {"task": "verify", "scratch": str(output), **options}
        events = observe(self._command, size, folder, whole, self._sandbox)
        return next((event for event in events[0] if event["kind"] == "start"), None), merge(events)


def _count(size: int) -> str:
    return "1 process" if size == 1 else f"{size} processes"
