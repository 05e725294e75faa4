"""Evaluation in which each sample counts once, and which leaves training's course untouched."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep.loading.batch import Batch, MicroBatch, local_batch_of
from samestep.loading.loader import Loader, evaluation_batches, identity_of
from samestep.runtime.devices.hints import explain
from samestep.runtime.objects.walk import reachable
from samestep.runtime.rng.generators import OwnGenerators
from samestep.runtime.rng.seeding import current_seed
from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import require_context
from samestep.step.losses.batch_loss import BatchLoss, Encoded, WholeBatch
from samestep.step.losses.loss import Term, means, read_metrics, split_output, to_host
from samestep.step.meet.ranks import Ranks
from samestep.step.passes.buffers import Buffers
from samestep.step.passes.graph import compiling_each_shape, is_compiled
from samestep.step.passes.packed_rows import keeping_documents_apart
from samestep.step.passes.precision import Precision
from samestep.step.sharding.refusals import checked_sharding


def evaluate(
    model: nn.Module, loader: Loader, fn: Callable[[Any, Any], Any] | BatchLoss, *, precision: str = "fp32"
) -> dict[str, float]:
    """The mean of each metric over the whole dataset, the same on any number of processes.

    Every process calls it. It ignores the loader's position and `drop_last`, and runs the model in
    eval mode without gradients.

    Args:
        model: The model that `fn` gets.
        loader: Its samples.
        fn: `fn(model, micro_batch)` returns a dict of means over the micro-batch, or of `Loss` values.
            A `BatchLoss` gives its metrics, and its loss as "loss", each a mean over the batches.
        precision: "fp32", or "bf16" or "fp16" for autocast.
    """
    evaluation = Evaluation(model, loader, precision)
    for batch in evaluation.batches():
        evaluation.count(batch, fn)
    return evaluation.means()


class Evaluation:
    """One pass over a loader, a batch at a time. Building it, and `means`, are joint calls."""

    def __init__(self, model: nn.Module, loader: Loader, precision: str = "fp32") -> None:
        context = require_context("evaluate")
        if not isinstance(loader, Loader):
            raise TypeError(
                f"evaluate needs a samestep.Loader, not {type(loader).__name__}. Give it the dataset."
            )
        self._sharded = checked_sharding(model)
        self._model = model if self._sharded else model.to(context.device)
        self._loader, self._group = loader, context.group
        self._precision = Precision(precision, context.device)
        self._streams = Streams(
            self._group.gather("evaluate", current_seed(context.settings.seed))[0], context.device
        )
        self._hooks, self._is_compiled = keeping_documents_apart(model.modules()), False
        self._context, self._buffers = context, Buffers(model)
        self._buffers.include_training_state()
        self._ranks = Ranks(context)
        self._looked_at: dict[int, object] = {}
        self._metrics: list[tuple[tuple[int, int], dict[str, Term]]] = []
        self._group.agree(
            "evaluate", identity_of(loader), "Build the same dataset and Loader on every process."
        )

    def batches(self) -> Iterator[Batch]:
        return evaluation_batches(self._loader)

    def outputs(self, batch: Batch, fn: Callable[[Any, Any], Any]) -> list[tuple[MicroBatch, Any]]:
        """`fn` of each of this process's micro-batches."""
        self._group.activity.phase = "evaluate"
        parts = local_batch_of(batch).parts
        outputs = self._run(fn, batch, parts, "evaluate")
        return list(zip(parts, outputs, strict=True))

    def count(self, batch: Batch, fn: Callable[[Any, Any], Any] | BatchLoss) -> None:
        if isinstance(fn, BatchLoss):
            self._count_whole(batch, fn)
            return
        for part, output in self.outputs(batch, fn):
            metrics = read_metrics(output, part.count)
            self._metrics.append(((batch.step, part.number), to_host(metrics)))

    def means(self) -> dict[str, float]:
        everyone = [entry for own in self._group.gather("evaluate", self._metrics) for entry in own]
        self._group.activity.phase = "user code"
        self._context.promise.settle()
        return means(metrics for _, metrics in sorted(everyone, key=lambda entry: entry[0]))

    def _count_whole(self, batch: Batch, fn: BatchLoss) -> None:
        own = [Encoded.read(part, output) for part, output in self.outputs(batch, fn.encode)]
        whole = WholeBatch(self._group, self._context.device, "evaluate", own)
        if whole.size:
            joined = MicroBatch(0, np.arange(whole.size), whole.outputs())
            (output,) = self._run(fn.loss, batch, [joined], "evaluate batch loss")
            loss, given = split_output(output)
            metrics = read_metrics(loss if isinstance(loss, Mapping) else {"loss": loss, **given}, whole.size)
            if self._group.rank == 0:
                self._metrics.append(((batch.step, 0), to_host(metrics)))

    def _run(
        self, fn: Callable[[Any, Any], Any], batch: Batch, inputs: list[MicroBatch], purpose: str
    ) -> list[Any]:
        if id(fn) not in self._looked_at:
            objects = reachable({"model": self._model, "fn": fn}, services=True)
            self._streams.own = own if (own := OwnGenerators(objects)).generators else None
            self._ranks.find(objects, trains=False)
            self._is_compiled |= any(map(is_compiled, objects.values()))
            # Such as a teacher's, which evaluation would leave to follow the number of processes.
            modules = (value for value in objects.values() if issubclass(type(value), nn.Module))
            self._buffers.include_others(module for module in modules if "running_mean" in module._buffers)
            self._looked_at[id(fn)] = fn
        outputs, start = [], self._buffers.snapshot()
        turns = closing(self._sharded.in_turns(purpose, inputs)) if self._sharded else nullcontext(inputs)
        compiling = compiling_each_shape(self._context.promise) if self._is_compiled else nullcontext()
        with self._streams, self._hooks, compiling, torch.no_grad(), _eval_mode(self._model), turns as taken:
            for part in taken:
                if part in local_batch_of(batch).parts:
                    local_batch_of(batch).lend(part)
                self._streams.key(purpose, batch.step, part.number)
                try:
                    with self._ranks.alone(), self._precision.autocast():
                        outputs.append(fn(self._model, part.data))
                except RuntimeError as error:
                    explain(error)
                    raise
                finally:
                    self._buffers.restore(start)
        if outputs:
            self._buffers.end_trial()
        return outputs


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        # Through `train`, which a module may override; parents come first, so each child has the last word.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)
