"""ModelScope's `DDPHook`."""

import inspect
import os
from contextlib import suppress
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samestep.arguments import suggest
from samestep.launchers.detect import detect
from samestep.launchers.placement import LaunchError
from samestep.step.step import parts_of
from samestep.trainer.hook import Hook, Priority
from samestep.trainer.loop import TrainerLoop


class DDPHook(Hook):
    """Trains through the real DistributedDataParallel, as `Step(reduction="ddp")` does.

    That gives up equal bits across process counts. Without this hook, training is distributed all the same.

    Args:
        launcher: "pytorch", "mpi", "slurm" or another name that `init` takes. `init` has already joined the
            processes and put the model on the local rank's device, so this only has to match.
        **options: For DistributedDataParallel. `find_unused_parameters` is true unless you say otherwise.

    Attributes:
        wrapped: The wrapper, from the first `fit` or `evaluate` on. A world of one has the bare model.
    """

    # Before a checkpoint is loaded, since wrapping decides who holds the optimizer's state.
    priority = Priority.HIGHEST

    def __init__(self, launcher: str = "auto", **options: Any) -> None:
        self.launcher = str(launcher)
        with suppress(LaunchError):
            detect({}, self.launcher)  # Refuses an unknown name.
        valid = {*inspect.signature(DistributedDataParallel).parameters, "launcher"} - {"module"}
        for name in options.keys() - valid:
            raise TypeError(f"DDPHook has no argument {name!r}. {suggest(name, valid)}")
        self._options = {"find_unused_parameters": True, **options}
        self.wrapped: nn.Module | None = None

    def after_init(self, trainer: TrainerLoop) -> None:
        run = trainer.run
        if self.launcher == "auto" or run.world_size == 1:
            return
        placement = detect(os.environ, self.launcher)
        if (placement.rank, placement.world_size) != (run.rank, run.world_size):
            raise ValueError(
                f"DDPHook names the launcher {self.launcher!r}, but init found {run.launcher!r}. Pass the "
                "same to both."
            )

    def before_run(self, trainer: TrainerLoop) -> None:
        self.wrapped = parts_of(trainer.step).use_ddp(self._options).model

    before_val = before_run
