"""`samestep export`."""

import os
from functools import partial
from typing import Annotated

import typer

from samestep.checkpoint.errors import CheckpointError
from samestep.cli.display import reporting, say


def export(
    folder: Annotated[str, typer.Argument(help="A folder or URL of checkpoints, or one checkpoint in it.")],
    output: Annotated[
        str, typer.Argument(help="The file to write, or a folder for it.")
    ] = "model.safetensors",
    step: Annotated[int | None, typer.Option(min=0, help="The default is the newest whole one.")] = None,
    name: Annotated[
        str | None, typer.Option("--object", help="As `inspect` names it. The default is the first Step.")
    ] = None,
) -> None:
    """Write a checkpoint's weights as one plain safetensors file, for load_state_dict or transformers."""
    from safetensors import SafetensorError

    from samestep.checkpoint.export import export

    if os.path.isdir(output) or output.endswith("/"):
        output = os.path.join(output, "model.safetensors")
    with reporting(CheckpointError, OSError, SafetensorError):
        slot = export(folder, output, step, name, partial(say, error=True))
    say(f"Wrote the weights of step {slot.step} to {output}.")


def register(app: typer.Typer) -> None:
    app.command()(export)
