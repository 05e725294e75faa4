"""`Hook` and `Priority`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any


class Priority(IntEnum):
    """Lower runs first, in `before_` and `after_` stages alike. Ties keep the order of the list."""

    HIGHEST = 0
    VERY_HIGH = 10
    HIGH = 30
    ABOVE_NORMAL = 40
    NORMAL = 50
    BELOW_NORMAL = 60
    LOW = 70
    VERY_LOW = 90
    LOWEST = 100


class Hook:
    """Code that a `Trainer` calls, on every process. Override the stages that you need.

    Each gets the trainer, which you may annotate as `samestep.Trainer`.

    Attributes:
        priority: A `Priority`, its name in any case, or a whole number from 0 to 100.
    """

    priority: Priority | str | int = Priority.NORMAL

    def after_init(self, trainer: Any) -> None:
        """The trainer is built."""

    def before_run(self, trainer: Any) -> None:
        """`fit` starts, afresh or from a checkpoint."""

    def after_run(self, trainer: Any) -> None:
        """`fit` has finished or was asked to stop. The last checkpoint is saved, and logs are closed."""

    def before_train_epoch(self, trainer: Any) -> None:
        """Before an epoch's first step. A resume in mid-epoch does not repeat it."""
        self.before_epoch(trainer)

    def after_train_epoch(self, trainer: Any) -> None:
        """After an epoch's last step. An unfinished epoch has none."""
        self.after_epoch(trainer)

    def before_train_iter(self, trainer: Any) -> None:
        """`trainer.batch` is loaded."""
        self.before_iter(trainer)

    def after_train_iter(self, trainer: Any) -> None:
        """The step is done, and `trainer.result` and `trainer.scalars` describe it."""
        self.after_iter(trainer)

    def before_val(self, trainer: Any) -> None:
        """An evaluation starts, inside `fit` or alone."""

    def after_val(self, trainer: Any) -> None:
        """`trainer.metrics` is complete."""

    def before_val_epoch(self, trainer: Any) -> None:
        """Before the pass over `val_loader`."""
        self.before_epoch(trainer)

    def after_val_epoch(self, trainer: Any) -> None:
        """`trainer.metrics` holds the means. Add metrics of your own here."""
        self.after_epoch(trainer)

    def before_val_iter(self, trainer: Any) -> None:
        """`trainer.batch` is a batch of `val_loader`."""
        self.before_iter(trainer)

    def after_val_iter(self, trainer: Any) -> None:
        """That batch is counted."""
        self.after_iter(trainer)

    def before_epoch(self, trainer: Any) -> None:
        """Stands in for `before_train_epoch` and `before_val_epoch`, where they are not overridden."""

    def after_epoch(self, trainer: Any) -> None:
        """Stands in for `after_train_epoch` and `after_val_epoch`."""

    def before_iter(self, trainer: Any) -> None:
        """Stands in for `before_train_iter` and `before_val_iter`."""

    def after_iter(self, trainer: Any) -> None:
        """Stands in for `after_train_iter` and `after_val_iter`."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs. Checkpoints keep rank 0's."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back a `state_dict`. It is called on every process."""

    @staticmethod
    def every_n_iters(trainer: Any, n: int) -> bool:
        """Whether this is the run's n-th step, 2n-th, and so on. Never, if n is not positive."""
        return n > 0 and not (trainer.iter + 1) % n

    @staticmethod
    def every_n_inner_iters(trainer: Any, n: int) -> bool:
        """The same, counted within the epoch."""
        return n > 0 and not (trainer.inner_iter + 1) % n

    @staticmethod
    def every_n_epochs(trainer: Any, n: int) -> bool:
        """The same for epochs."""
        return n > 0 and not (trainer.epoch + 1) % n

    @staticmethod
    def end_of_epoch(trainer: Any) -> bool:
        """Whether this step ends its epoch."""
        return bool(trainer.loader.epoch > trainer.epoch)

    @staticmethod
    def is_last_iter(trainer: Any) -> bool:
        """Whether this step is the last that `fit` was asked for."""
        return bool(trainer._is_finished())

    @staticmethod
    def is_last_epoch(trainer: Any) -> bool:
        """Whether this epoch is the last that `fit(epochs=...)` was asked for."""
        return bool(trainer.epoch + 1 == trainer.max_epochs)

    def _check(self, trainer: Any) -> None:
        """Refuse, before `fit` changes anything, what would fail later."""

    def _between_steps(self, trainer: Any) -> None:
        """Every stage of a step, and of the epoch that it ends, is over: the one place to save."""

    def _evaluated_weights(self) -> AbstractContextManager[object]:
        """Encloses each evaluation and prediction."""
        return nullcontext()
