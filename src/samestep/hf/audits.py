"""A Trainer under `samestep verify` and `samestep replay`, which decide what is saved and resumed."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from samestep.checkpoint import redirect
from samestep.checkpoint.checkpoints import Checkpoints
from samestep.checkpoint.save.step_record import record_folder
from samestep.checkpoint.store.folder import Folder
from samestep.checkpoint.store.options import Options
from samestep.hf.folders import checkpoints_in
from samestep.hf.resuming import micro_batches_of


def start_of_replay(output_dir: str, resumed: str | None) -> str | None:
    """The newest checkpoint that is not past the step, unless the run began at one from elsewhere."""
    assert redirect.replayed is not None
    own = checkpoints_in(Path(output_dir))
    if earlier := [str(path) for step, path in own.items() if step <= redirect.replayed]:
        return earlier[-1]
    return (
        None if resumed is None or Path(resumed).parent.resolve() == Path(output_dir).resolve() else resumed
    )


def saved_micro_batches(output_dir: str, resumed: str | None) -> int | None:
    """For a replay from the start, the run's later checkpoints tell."""
    if resumed is None and redirect.replayed is not None:
        resumed = next(map(str, checkpoints_in(Path(output_dir)).values()), None)
    return micro_batches_of(resumed)


def attach(trainer: Any, stateful: tuple[Any, ...], cleanup: ExitStack) -> Checkpoints | None:
    """Returns the checkpoints that `verify` uses in place of the Trainer's."""
    if redirect.on_open is None:
        return None
    if redirect.replayed is None:
        return cleanup.enter_context(Checkpoints(trainer.args.output_dir, *stateful, signals=()))
    options = Options(record_folder(Folder(trainer._real_output_dir)), None, None, None, True, (), ())
    redirect.on_open(
        redirect.Opened(options, {"Step": stateful[0]}, trainer.state.global_step or None, lambda: None)
    )
    return None
