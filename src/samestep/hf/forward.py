"""Runs a Trainer's code on one batch outside a step's passes: to evaluate it, or to generate from it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any, TypeVar

from samestep.runtime.objects.walk import reachable
from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import Context
from samestep.step.meet.ranks import Ranks
from samestep.step.passes.buffers import Buffers
from samestep.step.sharding.model import sharded_of

T = TypeVar("T")


class Forwards:
    def __init__(self, trainer: Any, context: Context) -> None:
        self._trainer, self._streams = trainer, Streams(context.settings.seed, context.device)
        self._buffers = Buffers(trainer.model)
        self._buffers.include_training_state()
        self._ranks = Ranks(context)
        self._ranks.find(reachable({"model": trainer.model, "trainer": trainer}, services=True), trains=False)

    def in_turns(self, call: str, batches: Sequence[T]) -> AbstractContextManager[Iterable[T]]:
        """A joint call. A process that has no batch still lends its part of a sharded model."""
        if (sharded := sharded_of(self._trainer.model)) is None:
            return nullcontext(batches)
        # Or Seq2SeqTrainer has `generate` wait for the other processes at each token.
        getattr(self._trainer, "_gen_kwargs", {})["synced_gpus"] = False
        return closing(sharded.in_turns(call, batches))

    @contextmanager
    def keyed(self, purpose: str, *position: int, ranks: int = 1) -> Iterator[None]:
        """As `Ranks.alone`, on the random streams of this position, and leaving the buffers as they were."""
        start = self._buffers.snapshot()
        with self._streams, self._ranks.alone(ranks):
            self._streams.key(purpose, *position)
            try:
                yield
            finally:
                self._buffers.restore(start)
                self._buffers.end_trial()
