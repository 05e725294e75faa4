"""`samestep inspect`."""

import math
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from samestep.checkpoint.errors import CheckpointError, Damaged
from samestep.cli.display import reporting, say, show_table

if TYPE_CHECKING:
    from samestep.checkpoint.folder import Folder
    from samestep.checkpoint.survey import Finding

_LISTED = 10


def inspect(
    folder: Annotated[str, typer.Argument(help="A folder or URL of checkpoints, or one checkpoint in it.")],
    quick: Annotated[bool, typer.Option("--quick", help="Check the manifests only.")] = False,
) -> None:
    """List checkpoints and check their checksums. Exits with 1 if one is damaged."""
    from samestep.checkpoint.survey import locate, survey

    with reporting(CheckpointError, OSError):
        place, slots = locate(folder)
        findings = list(survey(place, slots, read_tensors=not quick))
        rows = [_row(finding, "listed" if quick else "whole") for finding in reversed(findings)]
        show_table(["checkpoint", "saved (UTC)", "processes", "size", "state"], rows)
        say()
        if newest := next((f.manifest for f in findings if f.manifest and not f.problem), None):
            say(f"Step {newest.step} holds: {', '.join(newest.objects)}")
            facts = {**newest.objects.get("Loader", {}).get("identity", {}), **newest.environment}
            say("; ".join(f"{name}: {value}" for name, value in facts.items()))
        _show_record(place)
    problems = [finding.problem for finding in findings if finding.problem]
    for problem in problems:
        say(problem)
    raise typer.Exit(1 if problems else 0)


def _row(finding: "Finding", good: str) -> list[object]:
    state = good if finding.published else "unfinished"
    if finding.problem:
        state = "damaged" if isinstance(finding.problem, Damaged) else "newer format"
    if (manifest := finding.manifest) is None:
        return [finding.slot, "", "", "", state]
    size = decimal(sum(part["bytes"] for part in manifest.files.values()))
    return [finding.slot, manifest.saved_at[:19].replace("T", " "), manifest.processes, size, state]


def _show_record(folder: "Folder") -> None:
    from samestep.checkpoint.record import read_record

    last, largest, not_finite = None, None, set()
    for last in read_record(folder):
        if not math.isfinite(last["grad_norm"]):
            not_finite.add(last["step"])
        elif largest is None or last["grad_norm"] > largest["grad_norm"]:
            largest = last
    if last:
        say(f"The record ends at step {last['step']}, with a loss of {last['loss']:.6g}.")
    if largest:
        say(f"The largest gradient norm is {largest['grad_norm']:.6g}, at step {largest['step']}.")
    if not_finite:
        first = ", ".join(map(str, sorted(not_finite)[:_LISTED]))
        say(f"The gradient is not finite at {len(not_finite)} step(s), first at: {first}.")


def register(app: typer.Typer) -> None:
    app.command()(inspect)
