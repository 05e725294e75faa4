"""`samestep launch`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from samestep.cli.display import TAKES_A_SCRIPT
from samestep.launchers.placement import MICRO_BATCHES


def launch(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Followed by its arguments.")],
    processes: Annotated[int, typer.Option("--processes", "-n", min=1, help="Processes to start.")] = 1,
    max_restarts: Annotated[int, typer.Option(min=0, help="Times to start again after a failure.")] = 0,
    micro_batches: Annotated[
        int | None, typer.Option(min=1, help="For a samestep.hf script that states none.")
    ] = None,
) -> None:
    """Run a script on several processes of this host, under PyTorch's elastic agent.

    SIGTERM, SIGUSR1 and Ctrl-C go on to the processes. Status 75 means that they saved and stopped.
    """
    from samestep.launch import agent

    if micro_batches is not None:
        os.environ[MICRO_BATCHES] = str(micro_batches)
    raise typer.Exit(agent.launch(["--", str(script), *context.args], processes, max_restarts))


def register(app: typer.Typer) -> None:
    app.command(context_settings=TAKES_A_SCRIPT)(launch)
