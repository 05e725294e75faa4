"""`Step`: one update from one batch."""

import math
import time
import weakref
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import nn, optim

from samestep.arguments import one_of, whole_number
from samestep.loading.batch import Batch, portion_of
from samestep.runtime.determinism import explain_nondeterminism
from samestep.runtime.heap import Heap
from samestep.runtime.run import require_context
from samestep.runtime.streams import Streams
from samestep.step import checks, observers
from samestep.step.digest import digest_tensors
from samestep.step.exchange.broadcast import broadcast_model
from samestep.step.optim.optimizers import Optimizers
from samestep.step.optim.owned import is_known_to_shard
from samestep.step.overflow import explain_overflow
from samestep.step.parts import StepParts
from samestep.step.passes.buffers import Buffers
from samestep.step.passes.forward import Forward, LossFunction
from samestep.step.passes.graph import compile_loss
from samestep.step.passes.loss import mean_factor
from samestep.step.passes.precision import Precision
from samestep.step.reduce.exact import ExactReduction, Reduction
from samestep.step.result import StepResult, Summed
from samestep.step.state import StepState

_SAME_SCRIPT = "Build the same {} on every process, whatever its rank."
_numbers = count()
_live_steps: "weakref.WeakSet[Step]" = weakref.WeakSet()


class Step:
    """Trains a model on a `Loader`'s batches, to the same bits on any number of processes.

    Every process builds it and calls it. The model moves to the run's device, takes rank 0's weights and
    stays unwrapped.

    Args:
        model: Holds every parameter that the optimizers have.
        optimizer: One that needs no closure, or a list of them.
        loss_fn: `loss_fn(model, micro_batch)` returns the mean over the samples or a `Loss`, alone or as
            `(loss, metrics)` with a dict of the same.
        scheduler: One or a list, advanced after each applied update.
        clip_norm: The largest global gradient norm to apply.
        precision: "fp32", or "bf16" or "fp16" for autocast.
        scaler: Scales the loss. With "fp16" the default is `Scaler()`.
        max_skips: The run stops at this many non-finite gradients in a row.
        shard_optimizer: Whether only a parameter's owner updates it. The default is to, for the optimizers
            of `torch.optim`. True vouches that no parameter's update depends on another or on chance.
        reduction: "exact", or "ddp" for the real DistributedDataParallel, which gives up equal bits.
        ddp_options: Arguments for DistributedDataParallel, such as `find_unused_parameters`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer | Sequence[optim.Optimizer],
        loss_fn: LossFunction,
        *,
        scheduler: Any = None,
        clip_norm: float | None = None,
        precision: str = "fp32",
        scaler: Any = None,
        max_skips: int = 50,
        shard_optimizer: bool | None = None,
        reduction: str = "exact",
        **ddp_options: Any,
    ) -> None:
        self._context = context = require_context("Step")
        self._group, device = context.group, context.device
        optimizers, schedulers = checks.as_list(optimizer), checks.as_list(scheduler)
        checks.check_model(model, one_of("reduction", reduction, ("exact", "ddp")))
        checks.warn_if_compiled(model, loss_fn)
        checks.check_optimizers(optimizers)
        checks.check_schedulers(schedulers)
        checks.check_options(loss_fn, clip_norm, reduction, ddp_options)
        self.model, self.optimizer, self.loss_fn, self.scheduler = model, optimizer, loss_fn, scheduler
        self.clip_norm = clip_norm
        self.scaler = checks.choose_scaler(scaler, precision)
        self._precision = Precision(precision, device)
        self._max_skips = whole_number("max_skips", max_skips, 1)
        self._loss_fn = compile_loss(loss_fn) if context.settings.mode == "graph" else loss_fn

        if shard_optimizer is None:
            shard_optimizer = all(map(is_known_to_shard, optimizers))
        model.to(device)
        self._optimizers = Optimizers(model, optimizers, self._group, sharded=shard_optimizer)
        self._state = StepState(model, self._optimizers, schedulers, self.scaler)
        self._buffers, self._observers = Buffers(model.modules()), list(observers.for_every_step)
        self._parts = StepParts(
            context,
            next(_numbers),
            model,
            self._optimizers,
            self._state,
            self._precision,
            self._buffers,
            self._observers,
        )
        facts = {
            "precision": precision,
            "clip_norm": clip_norm,
            "reduction": reduction,
            **self._parts.identity(),
        }
        self._group.agree("Step()", facts, _SAME_SCRIPT.format("model and Step"))
        broadcast_model(self._group, "Step()", model)

        self._streams = Streams(context.settings.seed, device)
        self._heap = Heap(holds_gradients=device.type == "cpu")
        self._bystanders = Buffers(())
        self._narrow = self.scaler is not None or any(p.dtype == torch.float16 for p in model.parameters())
        self._prepared_for: tuple[object, ...] = ()
        self._agreed_loader: Mapping[str, object] | None = None
        self._watch_other_steps()
        if reduction == "ddp":
            self._parts.use_ddp(ddp_options)

    def __call__(self, batch: Batch) -> StepResult:
        """Run the batch's micro-batches, sum their gradients and, if the sum is finite, update."""
        reduction = self._prepare(batch)
        activity = self._group.activity
        started = time.perf_counter() - activity.seconds_waiting
        for observer in self._observers:
            observer.before_step(self, batch)
        with self._streams, torch.set_grad_enabled(True):
            forward = self._forward(batch)
            summed = self._sum_gradients(reduction, forward)
            factor = mean_factor(summed.losses, summed.count, batch.size) / forward.scale
            norm = summed.norm * factor

            # All decide alike, since they decide on summed values.
            overflowed = not math.isfinite(norm)
            if not summed.count:
                reason = "the batch has nothing to count"
            elif overflowed:
                reason = self._explain_overflow(reduction, forward, summed)
            else:
                reason = None
                activity.phase = "update"
                if not self._optimizers.sharded:
                    self._streams.key(
                        "update", batch.step, portion_of(batch).uses
                    )  # An unknown optimizer may draw.
                reduction.update(factor * self._clipping(norm), forward)
            if summed.count:
                self._state.advance(overflowed=overflowed)
        portion_of(batch).uses += 1
        activity.seconds_computing += time.perf_counter() - activity.seconds_waiting - started
        return self._conclude(batch, summed.result(batch.step, norm, reason))

    @property
    def updates(self) -> int:
        """The updates applied so far. Skipped steps do not count."""
        return self._state.updates

    def state_dict(self) -> dict[str, Any]:
        """The whole state, gathered from its owners, so every process must call it.

        `Checkpoints` saves the same without gathering it.
        """
        return self._state.gathered(self._group)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, taken on any number of processes."""
        self._state.load(state, state["optimizer_state"])

    def _prepare(self, batch: Batch) -> Reduction:
        """Agree on the data and lay out the buffers: at the first step, and when either changes."""
        if not isinstance(batch, Batch):
            raise TypeError(
                f"Step takes a whole batch from samestep.Loader, not {type(batch).__name__}. Write "
                "`for batch in loader: step(batch)`."
            )
        self._group.activity.step = batch.step
        if portion_of(batch).identity != self._agreed_loader:
            self._group.agree(
                "a loader's first step", portion_of(batch).identity, _SAME_SCRIPT.format("dataset and Loader")
            )
            self._agreed_loader = portion_of(batch).identity
        self._optimizers.refresh()
        if self._prepared_for != (wanted := (self._optimizers.pieces, portion_of(batch).micro_batches)):
            trained = checks.trained_parameters(self._optimizers)
            self._group.agree("choosing what trains", trained, "Freeze the same parameters on every process.")
            device = self._context.device
            self._reduction: Reduction = self._parts.ddp or ExactReduction(
                self.model,
                self._optimizers,
                self._buffers,
                self._group,
                device,
                portion_of(batch).micro_batches,
            )
            self._prepared_for = wanted
        return self._reduction

    def _forward(self, batch: Batch) -> Forward:
        return Forward(
            batch,
            self._loss_fn,
            self._precision,
            self._streams,
            self._buffers,
            self._bystanders,
            self._group.activity,
            self._observers,
            scale=1.0 if self.scaler is None else self.scaler.get_scale(),
            narrow=self._narrow,
        )

    def _sum_gradients(self, reduction: Reduction, forward: Forward) -> Summed:
        call = f"step {forward.batch.step}" + (
            f" of Step {self._parts.number + 1}" if self._parts.number else ""
        )
        try:
            return reduction.sum_gradients(call, forward)
        except RuntimeError as error:
            explain_nondeterminism(error)
            raise
        finally:
            forward.reset_buffers()

    def _clipping(self, norm: float) -> float:
        """The same rule as `torch.nn.utils.clip_grad_norm_`."""
        return 1.0 if self.clip_norm is None else min(1.0, self.clip_norm / (norm + 1e-6))

    def _explain_overflow(self, reduction: Reduction, forward: Forward, summed: Summed) -> str:
        def again(observer: observers.Observer) -> None:
            forward.observers = [observer]
            self._sum_gradients(reduction, forward)

        return explain_overflow(summed, self._optimizers, self._group, None if self._parts.ddp else again)

    def _conclude(self, batch: Batch, result: StepResult) -> StepResult:
        if self._context.settings.debug:
            tensors = self.model.state_dict().items()
            digests = {
                name: digest_tensors([(name, t)])[:12] for name, t in tensors if isinstance(t, torch.Tensor)
            }
            remedy = f"By step {batch.step}, something outside Step changed it on some processes only."
            self._group.agree("comparing weights", digests, remedy)
        self._heap.release_holes()
        self._group.activity.phase = "user code"
        for observer in self._observers:
            observer.after_step(self, batch, result)
        if result.skipped and result.count and self._state.skips_in_a_row >= self._max_skips:
            raise FloatingPointError(
                f"{self._state.skips_in_a_row} steps in a row were skipped. At step {batch.step}, "
                f"{result.reason}. Check those samples and the learning rate, or raise Step(max_skips=...)."
            )
        return result

    def _watch_other_steps(self) -> None:
        """A GAN's generator runs the discriminator too, whose buffers would then follow the process count."""
        _live_steps.add(self)
        modules = {module for step in _live_steps for module in step.model.modules() if module._buffers}
        for step in _live_steps:
            step._bystanders = Buffers(modules.difference(step.model.modules()))


def parts_of(step: Step) -> StepParts:
    return step._parts
