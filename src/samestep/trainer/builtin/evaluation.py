"""When to evaluate."""

from samestep.arguments import stated_flag, whole
from samestep.trainer.hook import Hook
from samestep.trainer.loop import TrainerLoop


class EvaluationHook(Hook):
    """Evaluates on `val_loader`. A trainer with a `val_loader` adds one, unless it is given one.

    Args:
        interval: Epochs or steps between evaluations. 0 turns them off.
        by_epoch: False counts steps.
        start_idx: The epochs or steps before the first evaluation. The default is `interval`.
    """

    def __init__(self, interval: int = 1, by_epoch: bool = True, start_idx: int | None = None) -> None:
        self.interval = whole("interval", interval, 0)
        self.by_epoch = stated_flag("by_epoch", by_epoch)
        self.start_idx = self.interval if start_idx is None else whole("start_idx", start_idx, 0)

    def after_train_iter(self, trainer: TrainerLoop) -> None:
        if not self.by_epoch and self._is_due(trainer.iter + 1):
            trainer.evaluate()

    def after_train_epoch(self, trainer: TrainerLoop) -> None:
        if self.by_epoch and self._is_due(trainer.epoch + 1):
            trainer.evaluate()

    def _check(self, trainer: TrainerLoop) -> None:
        if self.interval and trainer.val_loader is None:
            raise ValueError("EvaluationHook needs data. Pass Trainer(val_loader=...).")

    def _is_due(self, done: int) -> bool:
        return self.interval > 0 and done >= self.start_idx and (done - self.start_idx) % self.interval == 0


def step_of_evaluation(trainer: TrainerLoop) -> int:
    """The step that the evaluation under way belongs to: a resume repeats both or neither."""
    return trainer.loader.step - 1 if Hook.end_of_epoch(trainer) else trainer.iter
