"""What a step's micro-batches hold, which `get_batch_samples` finds before any pass runs."""

import math
from typing import Any, NamedTuple

import torch
import transformers

from samestep.hf.forward import Forwards
from samestep.hf.world import as_ranks
from samestep.loading.batch import Batch, MicroBatch, local_batch_of
from samestep.overrides import overriding
from samestep.runtime.run import Context

_CALL = "counting a batch"
_NOT_ONE = (
    "get_batch_samples made {} micro-batches of one. samestep.hf calls it on each micro-batch alone, and "
    "needs one back."
)


class Counts(NamedTuple):
    micro_batches: int
    # What the loss is a mean over, if the Trainer counts it.
    items: float | None
    flos: float
    tokens: int
    # The first micro-batch that has some of the items.
    counted: int | None


class Counter:
    def __init__(self, trainer: Any, context: Context) -> None:
        self._trainer, self._context = trainer, context
        # A subclass's may run the model and draw, as GKD's does.
        is_stock = type(trainer).get_batch_samples is transformers.Trainer.get_batch_samples
        self._forwards = None if is_stock else Forwards(trainer, context)

    def __call__(self, batch: Batch) -> Counts:
        """Over all processes. A joint call."""
        local_batch, own = local_batch_of(batch), []
        with as_ranks(self._trainer.args, accumulation=local_batch.micro_batches):
            if self._forwards is None:  # From the data on the host, so that nothing waits for the device.
                own = [self._count(part, torch.device("cpu")) for part in local_batch.parts]
            else:
                with self._forwards.in_turns(_CALL, local_batch.parts) as parts:
                    for part in parts:
                        local_batch.give(part)
                        with self._forwards.keyed("batch samples", batch.step, part.number):
                            own.append(self._count(part, self._context.device))
        counts = [count for each in self._context.group.gather(_CALL, own) for count in each]
        items = [count.items for count in counts if count.items is not None]
        return Counts(
            len(counts),
            math.fsum(items) if len(items) == len(counts) else None,
            math.fsum(count.flos for count in counts),
            sum(count.tokens for count in counts),
            min((count.counted for count in counts if count.counted is not None), default=None),
        )

    def _count(self, part: MicroBatch, device: torch.device) -> Counts:
        trainer = self._trainer
        samples, items = trainer.get_batch_samples(iter([part.data]), 1, device)
        if len(samples) != 1:
            raise RuntimeError(_NOT_ONE.format(len(samples)))
        part.data = samples[0]
        with overriding(trainer.state, num_input_tokens_seen=0):
            trainer._track_num_input_tokens(part.data)
            tokens = trainer.state.num_input_tokens_seen
        items = None if items is None else float(items)
        return Counts(1, items, trainer.floating_point_ops(part.data), tokens, part.number if items else None)
