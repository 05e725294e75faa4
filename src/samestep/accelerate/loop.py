"""Where the script stands: in a training step, in an evaluation, or in neither."""

from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from samestep.accelerate import folders
from samestep.accelerate.evaluation import Round
from samestep.accelerate.joins import Joins
from samestep.accelerate.layout import Layout
from samestep.accelerate.step import OpenStep
from samestep.accelerate.training import Training
from samestep.checkpoint import redirect
from samestep.frameworks import audits
from samestep.frameworks.epochs import Epochs
from samestep.frameworks.joining import scripts_seed
from samestep.loading.batch import Batch
from samestep.runtime.link import current_link
from samestep.runtime.run import Context


class Loop:
    """
    Attributes:
        step: From its first turn until the loop takes the next step's batch, or is left.
        rounds: Of the evaluations under way, the innermost last.
        evaluated: The samples of each turn of the last one that came to its end, negative for a filler.
    """

    def __init__(self, accelerator: Any, context: Context, layout: Layout) -> None:
        self.accelerator, self.context, self.layout = accelerator, context, layout
        self.training: Training | None = None
        self.step: OpenStep | None = None
        self.rounds: list[Round] = []
        self.evaluated: list[int] = []
        self.recorder = audits.Recorder()
        context.cleanup.callback(self.recorder.flush)
        self.joins = None if (link := current_link()) is None else Joins(context, link)
        self.has_begun = self._was_in_train_mode = self._is_announced = False
        self._verified: tuple[Path, int] | None = None

    @property
    def summing(self) -> OpenStep | None:
        """The step, until its gradients are summed."""
        return None if self.step is None or self.step.is_summed else self.step

    def would_train(self, *, is_first: bool) -> bool:
        """Whether a loop that begins now is taken for training. Pretrained models come in eval mode."""
        accelerator = self.accelerator
        if not torch.is_grad_enabled():
            return False
        trained = [model for model in accelerator._models if any(p.requires_grad for p in model.parameters())]
        if any(model.training for model in trained):
            return True
        return bool(accelerator._optimizers) and is_first and not self._was_in_train_mode

    def begin(self, seed: int | None = None, micro_batches: int | None = None) -> Training:
        """With the `seed` and the `micro_batches` of a saved run. A joint call."""
        self.layout.settle(micro_batches)
        if self.training is None or seed not in (None, self.training.seed):
            seed = scripts_seed(self.context) if seed is None else seed
            self.training = Training(self.accelerator, self.context, self.layout, seed, self.recorder)
        return self.training

    def before_batch(self) -> None:
        """Between two steps. A joint call."""
        self.close_step()
        training = self.begin()
        training.follow()
        if self.joins is not None:
            self.joins.between_steps(training.steps)
        if redirect.adjust is not None and not self._is_announced:
            self._announce(training)
        if self._verified is None:
            return
        folder, every = self._verified
        if training.steps == training.dry_steps > 0:
            training.dry_steps = 0
            self.accelerator.load_state(str(folder))
        elif training.steps > training.dry_steps and training.steps % every == 0:
            self.accelerator._saving.save(folder, True, {})

    def open_step(self, epochs: Epochs, batch: Batch, frame: FrameType) -> OpenStep:
        assert self.training is not None
        self.step = OpenStep(self.training, epochs, batch, frame)
        return self.step

    def backward(self, loss: torch.Tensor, options: dict[str, Any]) -> None:
        assert self.step is not None
        self.end_rounds()
        self.step.backward(loss, options)
        self.has_begun = True
        self._was_in_train_mode |= any(model.training for model in self.accelerator._models)

    def update(self, optimizer: torch.optim.Optimizer, step: Callable[[], object]) -> None:
        if self.step is None:
            step()
        else:
            self.end_rounds()
            self.step.update(optimizer, step)

    def end_rounds(self) -> None:
        """Training goes on, though the script may still hold an evaluation's iterator."""
        while self.rounds:
            self.rounds[-1].undo.close()

    def close_step(self) -> None:
        self.end_rounds()
        if (step := self.step) is not None:
            self.step, self.accelerator.sync_gradients = None, True
            step.close()

    def _announce(self, training: Training) -> None:
        """Under `verify`, the resumed run's script starts from the top, and counts its way to the save."""
        self._is_announced, self._verified, record = True, audits.verified_saves(), None
        if self._verified is None:
            record = audits.record_to_replay(folders.nearby(self.accelerator.project_dir))
        elif saved := self.context.run.broadcast(folders.read_progress(self._verified[0])):
            training.dry_steps = saved.step if saved.step > training.steps else 0
        audits.announce(training.sums.step, record, max(training.steps, training.dry_steps))
