"""`samestep launch`."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from samestep.cli.display import TAKES_A_SCRIPT, reporting
from samestep.launchers.placement import MICRO_BATCHES, LaunchError


def launch(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Followed by its arguments.")],
    processes: Annotated[
        int, typer.Option("--processes", "-n", "--nproc-per-node", min=1, help="Processes on this host.")
    ] = 1,
    max_restarts: Annotated[
        int | None,
        typer.Option(min=0, help="Times to start again after a failure: 0, or with --nnodes no limit."),
    ] = None,
    nnodes: Annotated[
        str | None, typer.Option(metavar="MIN:MAX", help="The hosts of the job, each with a launcher.")
    ] = None,
    rdzv_endpoint: Annotated[
        str | None, typer.Option(help="Where they meet: HOST:PORT, or a folder that all hosts see.")
    ] = None,
    rdzv_id: Annotated[str | None, typer.Option(help="Tells the job from others that meet there.")] = None,
    rdzv_backend: Annotated[str, typer.Option(hidden=True)] = "c10d",
    local_addr: Annotated[str | None, typer.Option(help="Where the other hosts reach this one.")] = None,
    micro_batches: Annotated[
        int | None, typer.Option(min=1, help="For a script on another library's loop that states none.")
    ] = None,
) -> None:
    """Run a script on several processes, of this host or of hosts that come and go.

    SIGTERM, SIGUSR1 and Ctrl-C go on to the processes. Status 75 means that they saved and stopped.
    """
    with reporting(LaunchError):
        fewest, most = _hosts(nnodes or "1")
        if rdzv_backend != "c10d":
            raise LaunchError("The only --rdzv-backend is c10d. --rdzv-endpoint may also be a folder.")
        if most > 1 and not rdzv_endpoint:
            raise LaunchError("--nnodes needs --rdzv-endpoint: HOST:PORT, or a folder that all hosts see.")
        if rdzv_endpoint and not (rdzv_id := rdzv_id or os.environ.get("SLURM_JOB_ID")):
            raise LaunchError("--rdzv-endpoint needs --rdzv-id, a name that only this job's hosts have.")
        if micro_batches is not None:
            os.environ[MICRO_BATCHES] = str(micro_batches)
        from samestep.launch import start
        from samestep.launch.planning import Rules

        rules = Rules(fewest, most, max_restarts if nnodes else max_restarts or 0, bool(rdzv_endpoint))
        command = [str(script), *context.args]
        status = start.launch(command, processes, rules, rdzv_endpoint or None, rdzv_id, local_addr)
    raise typer.Exit(status)


def _hosts(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", text)
    if match is None or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise LaunchError(f"--nnodes is a number or MIN:MAX, from 1 up, such as 2:8. It is not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def register(app: typer.Typer) -> None:
    app.command(context_settings=TAKES_A_SCRIPT)(launch)
