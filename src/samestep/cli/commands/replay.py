"""`samestep replay`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from samestep.cli.display import TAKES_A_SCRIPT, InPlace, reporting, say, show_table
from samestep.diagnose.audit import replay as audit
from samestep.diagnose.audit.sandbox import AuditError
from samestep.diagnose.audit.script_run import Event


def replay(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Followed by its arguments.")],
    step: Annotated[int, typer.Option(min=0, help="As in batch.step and the record.")],
    in_place: InPlace = False,
) -> None:
    """Reproduce one step of a run on one process, and show each micro-batch's samples, loss and gradient.

    It starts from the newest checkpoint before the step and changes no file. Exits with 1 if a step
    differs from the run's record.
    """
    with reporting(AuditError):
        found = audit.replay([str(script), *context.args], step, partial(say, error=True), in_place=in_place)
    origin = "the start" if found.resumed_from is None else f"the checkpoint of step {found.resumed_from}"
    say(f"Replayed {found.folder} from {origin}.")
    for call in found.calls:
        if call["parts"] is not None:
            _show(call)
    say()
    if mismatch := found.first_mismatch:
        say(
            f"MISMATCH: step {mismatch['step']} gave {_result(mismatch)}; the record has "
            f"{_result(mismatch['recorded'])}."
        )
        say("Use the run's script, arguments, PyTorch build and kind of device, and try `samestep verify`.")
        raise typer.Exit(1)
    if found.calls[-1]["recorded"]:
        say(f"CONFIRMED: step {step} matches the record, bit for bit.")
    else:
        confirmed = len({call["step"] for call in found.calls if call["recorded"]})
        say(
            f"NOT CONFIRMED: the record has no step {step}. It confirms {confirmed} step(s) on the way there."
        )


def _show(call: Event) -> None:
    say(f"\n{call['by']} at step {call['step']}: {_result(call)}")
    if call["reason"]:
        say(f"The update was skipped: {call['reason']}.")
    rows = [
        [
            part["number"],
            f"{part['loss']:.6g}",
            "" if part["grad_norm"] is None else f"{part['grad_norm']:.6g}",
            part["largest"],
            " ".join(map(str, part["samples"])),
        ]
        for part in call["parts"]
    ]
    show_table(["micro-batch", "loss", "gradient norm", "largest in", "samples"], rows)


def _result(entry: Event) -> str:
    return "loss {loss:.9g}, gradient norm {grad_norm:.9g}, fingerprint {fingerprint}".format_map(entry)


def register(app: typer.Typer) -> None:
    app.command(context_settings=TAKES_A_SCRIPT)(replay)
