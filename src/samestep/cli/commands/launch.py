"""`samestep launch`."""

from pathlib import Path
from typing import Annotated

import typer

from samestep.cli.display import TAKES_A_SCRIPT


def launch(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Followed by its arguments.")],
    processes: Annotated[int, typer.Option("--processes", "-n", min=1, help="Processes to start.")] = 1,
    max_restarts: Annotated[int, typer.Option(min=0, help="Times to start again after a failure.")] = 0,
) -> None:
    """Run a script on several processes of this host, under PyTorch's elastic agent.

    SIGTERM, SIGUSR1 and Ctrl-C go on to the processes. Status 75 means that they saved and stopped.
    """
    from samestep.launch import agent

    raise typer.Exit(agent.launch(["--", str(script), *context.args], processes, max_restarts))


def register(app: typer.Typer) -> None:
    app.command(context_settings=TAKES_A_SCRIPT)(launch)
