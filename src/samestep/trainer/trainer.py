"""`Trainer`: the loop, with the hooks that are listed and those that it has by default."""

from collections.abc import Callable
from typing import Any

from samestep.loading.loader import Loader
from samestep.step.losses.batch_loss import BatchLoss
from samestep.step.step import Step
from samestep.trainer.builtin.console import TextLoggerHook
from samestep.trainer.builtin.evaluation import EvaluationHook
from samestep.trainer.builtin.timing import IterTimerHook
from samestep.trainer.loop import TrainerLoop
from samestep.trainer.registry import Hooks, build_hooks


class Trainer(TrainerLoop):
    """Runs `for batch in loader: step(batch)`, to the same bits, and calls hooks around it.

    Every process builds it and makes the same calls on it, but for `stop`.

    Args:
        step: Trains on each batch.
        loader: The training data. Its position is the trainer's.
        val_loader: Evaluated after each epoch, unless `hooks` has an `EvaluationHook` that says otherwise.
        hooks: A list of `Hook`s and `{"type": ...}` entries, a dict with that list under `hooks` or
            `train.hooks`, or the path of a JSON, YAML or TOML file that holds either.
        val_fn: As `fn` in `samestep.evaluate`. The default gives the step's loss and metrics.
        progress: Add a `TextLoggerHook`, unless `hooks` has one.

    Attributes:
        run: The `Run`.
        model: The step's model.
        hooks: In running order.
        batch: The current batch, or the latest.
        result: The latest step's.
        scalars: What the loggers write for the latest step. Hooks may add to it.
        metrics: The latest evaluation's. Hooks may add to it.
        evaluating: Whether an evaluation is under way.
        max_steps: As given to `fit`.
        max_epochs: As given to `fit`.
        stop_reason: Why the latest `fit` ended early, if it did.
    """

    def __init__(
        self,
        step: Step,
        loader: Loader,
        *,
        val_loader: Loader | None = None,
        hooks: Hooks = (),
        val_fn: Callable[[Any, Any], Any] | BatchLoss | None = None,
        progress: bool = True,
    ) -> None:
        _check_parts(step, loader, val_loader, val_fn)
        listed = build_hooks(hooks)
        defaults = {EvaluationHook: val_loader is not None, IterTimerHook: True, TextLoggerHook: progress}
        for kind, wanted in defaults.items():
            if wanted and not any(isinstance(hook, kind) for hook in listed):
                listed.append(kind())
        super().__init__(step, loader, val_loader, val_fn, listed)


def _check_parts(step: object, loader: object, val_loader: object, val_fn: object) -> None:
    if not isinstance(step, Step):
        raise TypeError(
            f"Trainer takes a samestep.Step first, not {type(step).__name__}. Build one with "
            "Step(model, optimizer, loss_fn)."
        )
    if step.loss_fn is None:
        raise TypeError(
            "Trainer calls the Step, which needs a loss_fn for that: Step(model, optimizer, loss_fn)."
        )
    for name, value in {"loader": loader, "val_loader": loader if val_loader is None else val_loader}.items():
        if not isinstance(value, Loader):
            raise TypeError(
                f"{name} must be a samestep.Loader, not {type(value).__name__}. Give it the dataset."
            )
    if val_fn is not None and not (callable(val_fn) or isinstance(val_fn, BatchLoss)):
        raise TypeError(f"val_fn must be a function of (model, micro_batch), not {type(val_fn).__name__}.")
