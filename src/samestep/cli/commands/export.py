"""`samestep export`."""

import os
from functools import partial
from typing import Annotated

import typer

from samestep.cli.display import reporting, say
from samestep.errors import CheckpointError
from samestep.urls import shown


def export(
    folder: Annotated[str, typer.Argument(help="A folder or URL of checkpoints, or one checkpoint in it.")],
    output: Annotated[str, typer.Argument(help="The file to write, or a folder for it.")] = ".",
    step: Annotated[
        int | None,
        typer.Option(min=0, help="The default is the newest whole one, which replaces no newer file."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--object", help="As `inspect` names it. The default is the first Step.")
    ] = None,
    optimizer: Annotated[
        bool, typer.Option("--optimizer", help="Write the optimizer's state_dict instead, for torch.load.")
    ] = False,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a peft adapter's folder instead, for from_pretrained.")
    ] = False,
) -> None:
    """Write a checkpoint's weights as one plain safetensors file, for load_state_dict or transformers."""
    from samestep.checkpoint.convert.export import export

    if optimizer and adapter:
        raise typer.BadParameter("Export --optimizer and --adapter one at a time.")
    what = "optimizer" if optimizer else "adapter" if adapter else "weights"
    if not adapter and (os.path.isdir(output) or output.endswith("/")):
        file = "optimizer.pt" if optimizer else "model.safetensors"
        output = file if output == "." else os.path.join(output, file)
    with reporting(CheckpointError, OSError):
        slot = export(folder, output, step, name, partial(say, error=True), what)
    say(f"Wrote the {what} of step {slot.step} to {shown(output)}.")


def register(app: typer.Typer) -> None:
    app.command()(export)
