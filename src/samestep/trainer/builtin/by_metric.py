"""Hooks that act on a metric."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import lr_scheduler

from samestep.arguments import number, one_of, stated_flag, suggest, whole
from samestep.overrides import overriding
from samestep.runtime.run import context_of
from samestep.step.evaluate import Evaluation
from samestep.step.step import parts_of
from samestep.step.validation import as_list
from samestep.text import printable
from samestep.trainer.hook import Hook, Priority
from samestep.trainer.loop import TrainerLoop

# The words in a metric's name that say which way is better.
_WORDS = {
    "min": r"\w*loss\w*|err(or)?s?|r?msl?e|s?map?e|nll|perplexity|ppl|[wc]er|bp[bc]|fid|lpips",
    "max": r"acc(uracy)?\d*|f1|auc|auroc|auprc|precision|recall|m?ap\d*|m?iou|dice|bleu\d?|rouge\w*|r2"
    r"|psnr|ssim|ndcg|mrr|mcc|pearsonr?|spearmanr?|rewards?",
}
_REVERSING = "neg|negative|minus|inv|inverse|drop|gap|diff|delta"


class MetricHook(Hook):
    """Sees one metric of each evaluation that `fit` makes."""

    def __init__(self, metric_key: str, rule: str | None) -> None:
        if not isinstance(metric_key, str):
            raise TypeError(f"metric_key must be a metric's name, not {metric_key!r}.")
        self.metric_key = metric_key
        self.rule = self._usual_rule() if rule is None else one_of("rule", str(rule), ("min", "max"))
        self.best: float | None = None
        self._checked = False

    def after_val(self, trainer: TrainerLoop) -> None:
        if trainer._in_loop:
            self._see(trainer, self._read(trainer, trainer.metrics))

    def _usual_rule(self) -> str:
        words = re.findall("[a-z0-9]+", self.metric_key.lower())
        rules = [rule for rule, known in _WORDS.items() if any(re.fullmatch(known, word) for word in words)]
        if len(rules) == 2 and any("loss" in word for word in words):  # Such as "dice_loss".
            rules = ["min"]
        if len(rules) != 1 or any(re.fullmatch(_REVERSING, word) for word in words):
            raise ValueError(
                f"{type(self).__name__} cannot tell whether a lower or a higher {self.metric_key!r} is "
                "better. Pass rule='min' or rule='max'."
            )
        return rules[0]

    def _see(self, trainer: TrainerLoop, value: float) -> None:
        raise NotImplementedError

    def _improves(self, value: float, by_more_than: float = 0.0) -> bool:
        if self.best is None or not math.isfinite(value):
            return math.isfinite(value)
        return (value - self.best if self.rule == "max" else self.best - value) > by_more_than

    def _read(self, trainer: TrainerLoop, metrics: Mapping[str, float]) -> float:
        """Rank 0's value, since a hook may have added it there alone."""
        known = context_of(trainer.run).group.gather("reading a metric", dict(metrics))[0]
        if self.metric_key not in known:
            raise ValueError(
                f"{type(self).__name__} watches the unknown metric {self.metric_key!r}. "
                f"{suggest(self.metric_key, known)}"
            )
        return float(known[self.metric_key])

    def _check(self, trainer: TrainerLoop) -> None:
        """One batch shows most names. Only a whole evaluation shows those that hooks add."""
        if trainer.val_loader is None:
            raise ValueError(f"{type(self).__name__} needs metrics. Pass Trainer(val_loader=...).")
        if self._checked:
            return
        trial = Evaluation(trainer.model, trainer.val_loader, parts_of(trainer.step).precision.name)
        trial.count(next(trial.batches()), trainer._val_fn)
        if self.metric_key not in trial.means():
            with overriding(trainer, metrics=trainer.metrics):
                self._read(trainer, trainer.evaluate())
        self._checked = True

    def _goal(self) -> str:
        return f"{self.rule} {self.metric_key}"

    def state_dict(self) -> dict[str, Any]:
        return {"watched": self._goal(), "best": self.best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # Another metric's record would be nonsense for this one.
        if state["watched"] == self._goal():
            vars(self).update(
                {name: state[name] for name in (state.keys() & self.state_dict()) - {"watched"}}
            )


class EarlyStopHook(MetricHook):
    """Stops when a metric no longer improves. A run that it has stopped stays stopped when resumed.

    Args:
        metric_key: The metric's name.
        rule: "min" or "max". Only a well-known name, such as "loss", "mse" or "accuracy", needs none.
        patience: The evaluations in a row without a gain that stop the run.
        min_delta: A gain must be larger than this.
        check_finite: Stop at once at inf or NaN.
    """

    priority = Priority.VERY_LOW

    def __init__(
        self,
        metric_key: str = "loss",
        rule: str | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
        check_finite: bool = True,
    ) -> None:
        super().__init__(metric_key, rule)
        self.patience = whole("patience", patience, 1)
        self.min_delta = number("min_delta", min_delta, 0)
        self.check_finite = stated_flag("check_finite", check_finite)
        self.misses, self.finite = 0, True

    def before_run(self, trainer: TrainerLoop) -> None:
        self._stop_if_due(trainer)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"misses": self.misses, "finite": self.finite}

    def _see(self, trainer: TrainerLoop, value: float) -> None:
        self.finite = math.isfinite(value)
        self.best, self.misses = (
            (value, 0) if self._improves(value, self.min_delta) else (self.best, self.misses + 1)
        )
        self._stop_if_due(trainer)

    def _stop_if_due(self, trainer: TrainerLoop) -> None:
        if self.check_finite and not self.finite:
            trainer.stop(f"{printable(self.metric_key)} is not finite")
        elif self.misses >= self.patience:
            trainer.stop(f"{printable(self.metric_key)} did not improve in {self.misses} evaluation(s)")


class PlateauLrSchedulerHook(MetricHook):
    """Lowers the learning rate by `torch.optim.lr_scheduler.ReduceLROnPlateau`, beside any other scheduler.

    Args:
        metric_key: The metric's name.
        rule: "min" or "max". Only a well-known name, such as "loss", "mse" or "accuracy", needs none.
        factor: Multiplies the rate.
        patience: The evaluations without a gain that pass before the next one lowers it.
        threshold: A gain must be larger than this share of the best value.
        cooldown: Evaluations that do not count after a reduction.
        min_lr: The lowest rate that a reduction gives.
    """

    priority = Priority.LOW

    def __init__(
        self,
        metric_key: str = "loss",
        rule: str | None = None,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(metric_key, rule)
        self._options: dict[str, Any] = {
            "mode": self.rule,
            "factor": number("factor", factor, 0, 1),
            "patience": whole("patience", patience, 0),
            "threshold": number("threshold", threshold, 0),
            "cooldown": whole("cooldown", cooldown, 0),
            "min_lr": number("min_lr", min_lr, 0),
        }
        self.progress: dict[str, float] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"watched": self._goal(), "progress": dict(self.progress)}

    def _check(self, trainer: TrainerLoop) -> None:
        for scheduler in _schedulers(trainer.step.scheduler):
            if isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR):
                raise ValueError(
                    f"{type(scheduler).__name__} would undo each reduction of PlateauLrSchedulerHook. Use "
                    "one or the other."
                )
        super()._check(trainer)

    def _see(self, trainer: TrainerLoop, value: float) -> None:
        progress = self.progress
        for optimizer in as_list(trainer.step.optimizer):
            before = [float(group["lr"]) for group in optimizer.param_groups]
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, **self._options)
            vars(plateau).update(progress)
            plateau.step(value)
            self.progress = {
                key: vars(plateau)[key] for key in ("best", "num_bad_epochs", "cooldown_counter")
            }
            # Schedulers such as LambdaLR compute each rate anew from a base, so the base falls too.
            for scheduler in _schedulers(trainer.step.scheduler):
                if hasattr(scheduler, "base_lrs") and scheduler.optimizer is optimizer:
                    scheduler.base_lrs = [
                        base * (float(group["lr"]) / old) if old else base
                        for base, group, old in zip(
                            scheduler.base_lrs, optimizer.param_groups, before, strict=False
                        )
                    ]


def _schedulers(schedulers: Any) -> Iterator[Any]:
    """With those inside SequentialLR and ChainedScheduler."""
    for scheduler in as_list(schedulers):
        yield scheduler
        if isinstance(scheduler, lr_scheduler.SequentialLR | lr_scheduler.ChainedScheduler):
            yield from _schedulers(list(scheduler._schedulers))
