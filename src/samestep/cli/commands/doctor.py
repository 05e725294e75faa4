"""`samestep doctor`."""

import warnings
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from samestep.cli.display import reporting, say, show_table

if TYPE_CHECKING:
    from samestep.diagnose.doctor.checkup import Checkup
    from samestep.diagnose.doctor.trial import TrainingTrial


def doctor(
    device: Annotated[str, typer.Option(help="As for init.")] = "auto",
    launcher: Annotated[str, typer.Option(help="As for init.")] = "auto",
    threads: Annotated[int, typer.Option(min=1, help="As for init.")] = 1,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the other processes.")] = 120,
    train: Annotated[
        bool, typer.Option("--train", help="Also train a small transformer, and compare bits and speed.")
    ] = False,
    folder: Annotated[str, typer.Option(help="For --train's checkpoint. All hosts must see it.")] = ".",
) -> None:
    """Check a cluster. Start it as you would a script: `srun samestep doctor`.

    Exits with 1 if the job cannot start, or if its processes could give different bits.
    """
    from samestep.diagnose.doctor.checkup import examine
    from samestep.runtime.comm.errors import JobError
    from samestep.runtime.promise import PromiseError, PromiseWarning
    from samestep.runtime.start import init

    reported = ["different-hardware"]
    start = partial(init, device=device, launcher=launcher, threads=threads, timeout=timeout, allow=reported)
    with (
        reporting(ValueError, JobError, PromiseError),
        warnings.catch_warnings(action="ignore", category=PromiseWarning),
    ):
        run = start()
    with run:
        checkup = examine(run)
        if run.is_main:
            _show(checkup)
        run.barrier()  # A launcher ends rank 0 as soon as another exits with 1.
    agrees = True
    if train:
        from samestep.diagnose.doctor.trial import try_training
        from samestep.errors import CheckpointError

        with reporting(CheckpointError, JobError):
            agrees = try_training(start, run.device, run.world_size, folder, _show_trial).agrees
    raise typer.Exit(0 if agrees and not checkup.problems else 1)


def _show_trial(trial: "TrainingTrial") -> None:
    from samestep.diagnose.doctor.trial import RESUMED_AT, STEPS
    from samestep.runtime.comm.errors import who_has_what

    def shown(digests: list[str]) -> str:
        return digests[0][:16] if len(set(digests)) == 1 else who_has_what([each[:16] for each in digests])

    count = len(trial.together)
    say(
        f"\nA transformer of {trial.parameters / 1e6:.1f}M parameters, in {trial.precision}, after {STEPS} "
        f"steps of {trial.micro_batches} micro-batches:"
    )
    say(f"  on one device: {shown(trial.alone)}")
    say(f"  on {count} device{'s' * (count > 1)}, resumed at step {RESUMED_AT}: {shown(trial.together)}")
    peer = "DDP" if count > 1 else "a plain loop"
    say(
        f"A step takes {1000 * trial.ours:.1f} ms, and {1000 * trial.ddp:.1f} ms with {peer}: samestep has "
        f"{trial.ddp / trial.ours:.2f}x its speed."
    )
    if trial.agrees:
        say("The digests agree: the promise holds here.")
    elif len(set(trial.alone)) > 1:
        say("Problem: The digests differ between single devices. Take the odd ones out of the job.")
    else:
        say("Problem: The digests differ, so the promise does not hold here. Please report this output.")


def _show(checkup: "Checkup") -> None:
    from samestep.diagnose.doctor.checkup import MESSAGE_BYTES

    versions = [name for name in checkup.facts[0].build if name != "device"]
    rows = (
        [
            each.rank,
            each.host,
            f"{each.device} ({each.build['device']})",
            *(each.build[name] for name in versions),
            each.threads,
            each.cores,
            each.interface,
            "" if each.shared_memory is None else decimal(each.shared_memory),
        ]
        for each in checkup.facts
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
