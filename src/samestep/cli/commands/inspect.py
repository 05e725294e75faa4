"""`samestep inspect`."""

import math
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from samestep.cli.display import reporting, say, show_table
from samestep.errors import CheckpointError, Damaged

if TYPE_CHECKING:
    from samestep.checkpoint.convert.foreign import Found
    from samestep.checkpoint.convert.inspection import Inspection
    from samestep.checkpoint.store.folder import Folder

_LISTED = 10
_COLUMNS = ["checkpoint", "saved (UTC)", "processes", "size", "state"]


def inspect(
    folder: Annotated[str, typer.Argument(help="A folder or URL of checkpoints, or one checkpoint in it.")],
    quick: Annotated[bool, typer.Option("--quick", help="Check the manifests only.")] = False,
) -> None:
    """List checkpoints and check their checksums. Exits with 1 if one is damaged."""
    from samestep.checkpoint.convert import foreign

    with reporting(CheckpointError, OSError):
        found = foreign.find(folder, read_tensors=not quick)
        problems = _show_foreign(folder, found, quick) if found else _show_own(folder, quick)
    for problem in problems:
        say(problem)
    raise typer.Exit(1 if problems else 0)


def _show_foreign(folder: str, found: "list[Found]", quick: bool) -> list[CheckpointError]:
    """Lightning's and Accelerate's."""
    from samestep.checkpoint.convert.foreign import records_of

    rows: list[list[object]] = []
    for each in found:
        state = _state(each.problem, "listed" if quick else "whole")
        if (saved := each.progress) is None:
            rows.append([each.name, "", "", "", state])
        else:
            rows.append([each.name, _time(saved.saved_at), saved.processes, decimal(each.size), state])
    show_table(_COLUMNS, rows)
    say()
    if newest := next((each.progress for each in reversed(found) if not each.problem), None):
        say(f"The newest is from step {newest.step}.")
        facts = {"micro_batches": newest.micro_batches, "seed": newest.seed, **newest.environment}
        say("; ".join(f"{name}: {value}" for name, value in facts.items()))
    _show_record(*records_of(folder, found))
    return [each.problem for each in found if each.problem]


def _show_own(folder: str, quick: bool) -> list[CheckpointError]:
    from samestep.checkpoint.convert.inspection import inspect_slots, locate
    from samestep.checkpoint.save.step_record import record_folder
    from samestep.checkpoint.store.folder import Folder, Slot

    places = locate(folder)
    inspections = [
        found for each in reversed(places) for found in inspect_slots(*each, read_tensors=not quick)
    ]
    is_inner = places[0][0].key != Folder(folder).key and Slot.parse(Path(folder).name) is None
    rows = [
        _row(inspection, "listed" if quick else "whole", is_inner) for inspection in reversed(inspections)
    ]
    show_table(_COLUMNS, rows)
    say()
    if newest := next((f.manifest for f in inspections if f.manifest and not f.problem), None):
        say(f"Step {newest.step} holds: {', '.join(newest.objects)}")
        facts = {**newest.objects.get("Loader", {}).get("identity", {}), **newest.environment}
        say("; ".join(f"{name}: {value}" for name, value in facts.items()))
    _show_record(record_folder(Folder(folder) if is_inner else places[0][0]))
    return [inspection.problem for inspection in inspections if inspection.problem]


def _row(inspection: "Inspection", good: str, is_inner: bool) -> list[object]:
    """A checkpoint inside a Trainer's `output_dir` goes by its folder."""
    name = Path(inspection.folder.location).name if is_inner else inspection.slot
    state = _state(inspection.problem, good if inspection.published else "unfinished")
    if (manifest := inspection.manifest) is None:
        return [name, "", "", "", state]
    size = decimal(sum(part["bytes"] for part in manifest.all_files(inspection.slot).values()))
    return [name, _time(manifest.saved_at), manifest.processes, size, state]


def _state(problem: CheckpointError | None, otherwise: str) -> str:
    if problem is None:
        return otherwise
    return "damaged" if isinstance(problem, Damaged) else "newer format"


def _time(saved_at: str) -> str:
    return saved_at[:19].replace("T", " ")


def _show_record(*folders: "Folder") -> None:
    from samestep.checkpoint.save.step_record import read_record

    last, largest, not_finite = None, None, set()
    for last in chain(*map(read_record, folders)):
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
