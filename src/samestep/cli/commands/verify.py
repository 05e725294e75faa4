"""`samestep verify`."""

import hashlib
from pathlib import Path
from typing import Annotated

import typer

from samestep.cli.display import TAKES_A_SCRIPT, InPlace, reporting, say, show_table
from samestep.diagnose.audit import verify as audit
from samestep.diagnose.audit.sandbox import AuditError


def verify(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Followed by its arguments.")],
    processes: Annotated[
        str | None,
        typer.Option(
            "--processes", "-n", help="Counts, such as 1,4,8. The default is 1,2,3, as far as they fit."
        ),
    ] = None,
    steps: Annotated[int, typer.Option(min=2, help="Steps in each run.")] = 6,
    in_place: InPlace = False,
) -> None:
    """Check that a script gives the same bits on several process counts, and through a kill and resume.

    What it writes goes to a temporary folder. Exits with 0 if all runs agree, and with 1 if not.
    """
    sizes = None if processes is None else _sizes(processes)
    with reporting(AuditError):
        verdict = audit.verify(
            [str(script), *context.args],
            sizes,
            steps,
            lambda name: say(f"Running: {name}", error=True),
            in_place=in_place,
        )
    reference, *others = verdict.rows
    rows = [_cells(reference, "reference"), *(_cells(row, "same") for row in others)]
    show_table(["run", "steps", "weights", "result"], rows)
    say()
    if verdict.culprit is None or (difference := verdict.culprit.difference) is None:
        say("PASSED: every step that was compared has the same bits.")
        return
    say(f"FAILED: '{verdict.culprit.run}' first differs from '{reference.run}' at step {difference.step}.")
    say(f"What differs: {difference.stage}: {difference.detail}.")
    say(f"Likely cause: {verdict.cause}")
    raise typer.Exit(1)


def _sizes(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise typer.BadParameter(
            f"{text!r} is no list of process counts, such as 1,2,3.", param_hint="--processes"
        )
    return list(map(int, words))


def _cells(row: audit.Row, good: str) -> list[object]:
    if row.skipped:
        return [row.run, "", "", f"not checked: {row.skipped}"]
    last_of_each_step = {number: call.after[0] for (_, number, _), call in row.calls.items()}
    weights = hashlib.sha256(repr(sorted(last_of_each_step.items())).encode()).hexdigest()[:12]
    result = f"differs at step {row.difference.step}: {row.difference.stage}" if row.difference else good
    return [row.run, len({step for step, *_ in row.calls}), weights, result]


def register(app: typer.Typer) -> None:
    app.command(context_settings=TAKES_A_SCRIPT)(verify)
