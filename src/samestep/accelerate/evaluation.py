"""A prepared loader that is not trained on. Its batches are dealt in turn, so they are gathered in order."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import Any

from accelerate.utils import send_to_device
from torch import Tensor, nn

from samestep.accelerate.gathering import detached
from samestep.frameworks.data import EvaluationBatch, Source, evaluation_batches
from samestep.frameworks.gather import gather_nested
from samestep.nested import map_leaves
from samestep.runtime.rng.seeding import current_seed
from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import Context
from samestep.step.passes.buffers import Buffers


@dataclass
class Round:
    """One batch on each process. Where the batches run out, a process repeats one as a filler."""

    context: Context
    batch: EvaluationBatch
    batch_size: int
    is_filler: bool
    is_last: bool

    def parts(self, data: Any, *, cuts_rows: bool) -> list[Any]:
        """Every real batch's `data`. With `cuts_rows`, a short batch has no more rows than samples."""
        own = detached(data)
        if cuts_rows and self.batch.samples < self.batch_size:
            own = map_leaves(own, lambda rows: rows[: self.batch.samples], self._is_repeated)
        return list(
            chain(*gather_nested(self.context, "accelerator.gather()", [] if self.is_filler else [own]))
        )

    def _is_repeated(self, leaf: Any) -> bool:
        """As `loss.repeat(batch_size)` is."""
        return isinstance(leaf, Tensor) and leaf.dim() > 0 and len(leaf) == self.batch_size


def rounds(
    context: Context, source: Source, models: list[nn.Module], *, moves: bool
) -> Generator[Round, None, None]:
    """Each runs on random streams of its batch's own, and leaves the buffers of a model that trains alone."""
    seed, group = current_seed(context.settings.seed), context.group
    buffers = Buffers(nn.ModuleList(models)) if any(model.training for model in models) else None
    with Streams(seed, context.device) as streams:
        for batch, is_filler, is_last in _dealt(source, seed, group.rank, group.size):
            streams.key("evaluate", batch.number)
            data = send_to_device(batch.data, context.device) if moves else batch.data
            start = buffers and buffers.snapshot()
            group.activity.advances += 1
            try:
                yield Round(context, batch._replace(data=data), source.batch_size, is_filler, is_last)
            finally:
                if buffers and start:
                    buffers.restore(start)


def _dealt(source: Source, seed: int, rank: int, size: int) -> Iterator[tuple[EvaluationBatch, bool, bool]]:
    """Each with whether it is a filler, and whether it is the last."""
    if source.batch_sampler is None or not hasattr(source.batch_sampler, "__len__"):
        batches = evaluation_batches(source, seed, slice(None))
        groups = iter(lambda: list(islice(batches, size)), [])
        for group, following in pairwise(chain(groups, [[]])):
            yield group[rank % len(group)], rank >= len(group), not following
        return
    count = source.count()
    for batch in evaluation_batches(source, seed, slice(rank, None, size)):
        yield batch, False, batch.number - rank + size >= count
    if 0 < count % size <= rank:
        for batch in evaluation_batches(replace(source, workers={}), seed, slice(1)):
            yield batch, True, True
