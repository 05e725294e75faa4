"""The plain loop, which calls hooks around each step."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from samestep.arguments import whole_number
from samestep.loading.batch import Batch
from samestep.loading.loader import Loader, steps_into_epoch
from samestep.overrides import overriding
from samestep.runtime.comm.joint_work import all_or_none
from samestep.runtime.run import context_of
from samestep.step.evaluate import Evaluation
from samestep.step.losses.batch_loss import BatchLoss
from samestep.step.losses.loss import split_output
from samestep.step.losses.result import StepResult
from samestep.step.predict import predict
from samestep.step.step import Step, parts_of
from samestep.step.validation import as_list
from samestep.trainer.hook import Hook
from samestep.trainer.stages import BETWEEN_STEPS, HookRunner

T = TypeVar("T")


class _Counters(NamedTuple):
    iter: int
    epoch: int
    inner_iter: int


class TrainerLoop:
    """All of `Trainer` but the choice of its hooks, so that the built-in ones can import it."""

    def __init__(
        self,
        step: Step,
        loader: Loader,
        val_loader: Loader | None,
        val_fn: Callable[[Any, Any], Any] | BatchLoss | None,
        hooks: Iterable[Hook],
    ) -> None:
        self.step, self.loader, self.val_loader = step, loader, val_loader
        self.run, self.model = parts_of(step).context.run, step.model
        self.batch: Batch | None = None
        self.result: StepResult | None = None
        self.scalars: dict[str, float] = {}
        self.metrics: dict[str, float] = {}
        self.evaluating = False
        self.max_steps: int | None = None
        self.max_epochs: int | None = None
        self.stop_reason: str | None = None
        self._val_fn = val_fn or (
            step.loss_fn if isinstance(step.loss_fn, BatchLoss) else self._loss_and_metrics
        )
        # From the first step of a `fit` to its last. Only evaluations in there are acted on, or logged.
        self._in_loop = False
        self._held: _Counters | None = None
        self._skipped = 0
        # What hooks opened for the `fit` or evaluation under way.
        self._cleanup = ExitStack()

        self._runner = HookRunner(hooks)
        self.hooks: tuple[Hook, ...] = self._runner.hooks
        self._fire("after_init")

    @property
    def iter(self) -> int:
        """The run's step, from 0. Like the other counters, it advances after its `after_` stage."""
        return self._counters().iter

    @property
    def epoch(self) -> int:
        """From 0."""
        return self._counters().epoch

    @property
    def inner_iter(self) -> int:
        """The step within the epoch, or the batch within an evaluation, from 0."""
        return self._counters().inner_iter

    def fit(self, *, epochs: int | None = None, steps: int | None = None) -> None:
        """Train until the run has had `epochs` epochs or `steps` steps in all, whichever comes first."""
        if epochs is None and steps is None:
            raise TypeError("fit needs an end: pass epochs=N or steps=N.")
        self.max_steps = None if steps is None else whole_number("steps", steps, 0)
        self.max_epochs = None if epochs is None else whole_number("epochs", epochs, 0)
        self.stop_reason = None
        context_of(self.run).group.agree(
            "fit()", {"epochs": epochs, "steps": steps}, "Call fit alike on every process."
        )
        if not self.model.training and self.run.is_main:
            warnings.warn(
                "The model is in eval mode, as from_pretrained leaves it, and fit does not change that: "
                "dropout and gradient checkpointing are off. Call model.train() first.",
                stacklevel=2,
            )
        for hook in self.hooks:
            hook._check(self)
        with ExitStack() as self._cleanup:
            self._fire("before_run")
            with overriding(self, _in_loop=True):
                self._train(self.loader.repeat(steps=steps, epochs=epochs))
        self._fire("after_run")

    def stop(self, reason: str = "a hook asked") -> None:
        """End `fit` on every process after the current step. Any one process may call it."""
        self.stop_reason = self.stop_reason or str(reason or "a hook asked")

    def evaluate(self, loader: Loader | None = None) -> dict[str, float]:
        """The metrics of the current weights, on `val_loader` or another loader. It needs no `fit`."""
        if self.evaluating:
            raise RuntimeError(
                "evaluate was called inside an evaluation. There, use predict or samestep.evaluate."
            )
        source = self._loader_or_default(loader)
        # Another loader's metrics are not those that hooks watch.
        in_loop = self._in_loop and source is self.val_loader
        inside = {"evaluating": True, "batch": self.batch, "val_loader": source, "_held": self._held}
        with (
            self._evaluated_weights() as cleanup,
            overriding(self, **inside, _in_loop=in_loop, _cleanup=cleanup),
        ):
            self._fire("before_val")
            evaluation = Evaluation(self.model, source, parts_of(self.step).precision.name)
            self._fire("before_val_epoch")
            for self.batch in evaluation.batches():
                self._held = self._counters()._replace(inner_iter=self.batch.step)
                self._fire("before_val_iter")
                evaluation.count(self.batch, self._val_fn)
                self._fire("after_val_iter")
            self.metrics = evaluation.means()
            self._fire("after_val_epoch")
            self._fire("after_val")
        return dict(self.metrics)

    def predict(self, fn: Callable[[Any, Any], Any], loader: Loader | None = None) -> Any:
        """`samestep.predict` on `val_loader` or another loader, with the weights that `evaluate` uses."""
        with self._evaluated_weights():
            return predict(
                self.model, self._loader_or_default(loader), fn, precision=parts_of(self.step).precision.name
            )

    def describe_hooks(self) -> str:
        """Each stage's hooks in running order, with their priorities."""
        return self._runner.describe()

    def state_dict(self) -> dict[str, Any]:
        """The hooks' states. The step and the loader have their own."""
        hooks = self._runner.state_dict()
        return {"version": 1, "hooks": hooks, "metrics": dict(self.metrics), "skipped": self._skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back a `state_dict`. Hooks that were added since start afresh."""
        if state["version"] != 1:
            raise ValueError(f"The trainer's state has version {state['version']!r}. Upgrade samestep.")
        self._runner.load_state_dict(state["hooks"])
        self.metrics, self._skipped = dict(state["metrics"]), state["skipped"]

    def _train(self, batches: Iterator[Batch]) -> None:
        stopping = self._agree_to_stop()
        while not stopping and not self._is_finished():
            if self.inner_iter == 0:
                self._fire("before_train_epoch")
            now = self._counters()
            self.batch = next(batches)
            with overriding(self, _held=now):
                self._fire("before_train_iter")
                self._take_step(self.batch)
                self._fire("after_train_iter")
                if self.loader.epoch > now.epoch:
                    self._held = _Counters(now.iter + 1, now.epoch, now.inner_iter + 1)
                    self._fire("after_train_epoch")
            stopping = self._agree_to_stop()
            self._fire(BETWEEN_STEPS)

    def _take_step(self, batch: Batch) -> None:
        used = {"lr": float(as_list(self.step.optimizer)[0].param_groups[0].get("lr") or 0.0)}
        if self.step.scaler is not None:
            used["loss_scale"] = self.step.scaler.get_scale()
        self.result = result = self.step(batch)
        self.scalars = {"loss": result.loss, **result.metrics, "grad_norm": result.grad_norm, **used}
        self._skipped += result.skipped
        if self._skipped:
            self.scalars["skipped"] = self._skipped

    def _agree_to_stop(self) -> bool:
        if reason := next(
            filter(None, context_of(self.run).group.gather("fit's next step", self.stop_reason)), None
        ):
            self.stop_reason = reason
        return bool(reason)

    def _is_finished(self) -> bool:
        steps, epochs = (math.inf if end is None else end for end in (self.max_steps, self.max_epochs))
        return self.loader.step >= steps or self.loader.epoch >= epochs

    def _counters(self) -> _Counters:
        """The loader moves on as it delivers a batch, so during a step the counters are held."""
        if self._held is not None:
            return self._held
        loader = self.loader
        return _Counters(loader.step, loader.epoch, steps_into_epoch(loader))

    def _fire(self, stage: str) -> None:
        self._runner.fire(stage, self)

    def _on_main(self, failure: str, work: Callable[[], T]) -> T | None:
        """Rank 0 does the work and gets its result. If it fails, every process raises."""
        result = None

        def on_main() -> None:
            nonlocal result
            result = work() if self.run.is_main else None

        gather = partial(context_of(self.run).group.gather, "a hook's file")
        all_or_none(OSError, gather, failure, on_main, worded=False)
        return result

    def _loader_or_default(self, loader: Loader | None) -> Loader:
        if (chosen := self.val_loader if loader is None else loader) is None:
            raise ValueError("There is nothing to evaluate on. Pass a loader, or Trainer(val_loader=...).")
        return chosen

    def _loss_and_metrics(self, model: Any, micro_batch: Any) -> dict[str, Any]:
        loss, metrics = split_output(self.step.loss_fn(model, micro_batch))
        return {"loss": loss, **metrics}

    @contextmanager
    def _evaluated_weights(self) -> Iterator[ExitStack]:
        with ExitStack() as cleanup:
            for hook in self.hooks:
                cleanup.enter_context(hook._evaluated_weights())
            yield cleanup
