"""`samestep doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from samestep.cli.display import reporting, say, show_table

if TYPE_CHECKING:
    from samestep.runtime.checkup import Checkup


def doctor(
    device: Annotated[str, typer.Option(help="As for init.")] = "auto",
    launcher: Annotated[str, typer.Option(help="As for init.")] = "auto",
    threads: Annotated[int, typer.Option(min=1, help="As for init.")] = 1,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the other processes.")] = 120,
) -> None:
    """Check a cluster. Start it as you would a script: `srun samestep doctor`.

    Exits with 1 if the job cannot start, or if its processes could give different bits.
    """
    from samestep.runtime.checkup import examine
    from samestep.runtime.disagreement import JobError
    from samestep.runtime.start import init

    with reporting(ValueError, JobError):
        run = init(device=device, launcher=launcher, threads=threads, timeout=timeout)
    with run:
        checkup = examine(run)
        if run.is_main:
            _show(checkup)
        run.barrier()  # A launcher ends rank 0 as soon as another exits with 1.
    raise typer.Exit(1 if checkup.problems else 0)


def _show(checkup: "Checkup") -> None:
    from samestep.runtime.checkup import MESSAGE_BYTES

    versions = [name for name in checkup.charts[0].build if name != "device"]
    rows = (
        [
            chart.rank,
            chart.host,
            f"{chart.device} ({chart.build['device']})",
            *(chart.build[name] for name in versions),
            chart.threads,
            chart.cores,
            chart.interface,
            "" if chart.shared_memory is None else decimal(chart.shared_memory),
        ]
        for chart in checkup.charts
    )
    show_table(["rank", "host", "device", *versions, "threads", "cores", "interface", "free shm"], rows)
    say()
    if checkup.barrier is not None and checkup.message is not None:
        say(
            f"A barrier takes {1000 * checkup.barrier:.2f} ms. Sending {decimal(MESSAGE_BYTES)} to the next "
            f"rank takes {1000 * checkup.message:.1f} ms ({decimal(int(MESSAGE_BYTES / checkup.message))}/s)."
        )
    for problem in checkup.problems:
        say(f"Problem: {problem}")
    for advice in checkup.advice:
        say(f"Advice: {advice}")
    if not checkup.problems:
        say("Nothing found that would break a run or change its bits.")


def register(app: typer.Typer) -> None:
    app.command()(doctor)
