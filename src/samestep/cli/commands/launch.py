"""`samestep launch`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer


def launch(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Followed by its arguments.")],
    processes: Annotated[int, typer.Option("--processes", "-n", min=1, help="Processes to start.")] = 1,
) -> None:
    """Run a script on several processes of this host, under PyTorch's elastic agent."""
    agent = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.execv(sys.executable, [*agent, *rendezvous, "--", str(script), *context.args])


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})(launch)
