"""How fast training runs, and where its time goes."""

import os
from collections import deque

import torch

from samestep.arguments import location, stated_flag, whole
from samestep.checkpoint.redirect import output_path
from samestep.loading.throughput import Throughput
from samestep.step.losses.result import losses_of
from samestep.trainer.hook import Hook, Priority
from samestep.trainer.loop import TrainerLoop


class IterTimerHook(Hook):
    """Adds speeds to `trainer.scalars`. They leave out evaluation and saving. Every trainer has one.

    The names are `samples_per_second`, `tokens_per_second` where `loss_fn` returns a `Loss`, `step_seconds`,
    and `data_wait`, the share of that time in which this process waited for its batch.

    Args:
        window: The latest steps that the figures cover.
    """

    # Before evaluation, and before the hooks that read its figures.
    priority = Priority.HIGH

    def __init__(self, window: int = 20) -> None:
        self._steps: deque[tuple[Throughput, float]] = deque(maxlen=whole("window", window, 1))

    def before_run(self, trainer: TrainerLoop) -> None:
        self._since = trainer.loader.throughput

    _between_steps = before_run

    def after_train_iter(self, trainer: TrainerLoop) -> None:
        assert trainer.result is not None
        self._steps.append((trainer.loader.throughput - self._since, trainer.result.count))
        seconds = sum(step.seconds for step, _ in self._steps)
        scalars = trainer.scalars
        scalars["samples_per_second"] = sum(step.samples for step, _ in self._steps) / seconds
        if any(not loss.is_mean for loss in losses_of(trainer.result).values()):
            scalars["tokens_per_second"] = sum(count for _, count in self._steps) / seconds
        scalars["step_seconds"] = seconds / len(self._steps)
        scalars["data_wait"] = sum(step.waiting for step, _ in self._steps) / seconds


class ProfilerHook(Hook):
    """Records a few steps with PyTorch's profiler, as one Chrome trace for each process.

    Args:
        out_dir: Gets `rank<N>.<time>.pt.trace.json`, which Perfetto opens.
        wait: The steps of each `fit` that pass first. The last of them warms the profiler up.
        steps: The steps to record.
        record_shapes: Record operators' input shapes.
        profile_memory: Record allocations.
        with_stack: Record Python's stacks.
    """

    priority = Priority.VERY_LOW

    def __init__(
        self,
        out_dir: str | os.PathLike[str],
        wait: int = 5,
        steps: int = 3,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
    ) -> None:
        self.out_dir = location("out_dir", out_dir)
        self.wait, self.steps = whole("wait", wait, 1), whole("steps", steps, 1)
        details = {"record_shapes": record_shapes, "profile_memory": profile_memory, "with_stack": with_stack}
        self._details = {name: stated_flag(name, value) for name, value in details.items()}

    def before_run(self, trainer: TrainerLoop) -> None:
        folder = os.path.expanduser(output_path(self.out_dir))
        os.makedirs(folder, exist_ok=True)
        profile = torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=self.wait - 1, warmup=1, active=self.steps, repeat=1),
            on_trace_ready=torch.profiler.tensorboard_trace_handler(folder, f"rank{trainer.run.rank}"),
            **self._details,  # type: ignore[arg-type]
        )
        self._profile = trainer._cleanup.enter_context(profile)

    def _between_steps(self, trainer: TrainerLoop) -> None:
        self._profile.step()
