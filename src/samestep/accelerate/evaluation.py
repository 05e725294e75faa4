"""A prepared loader that is not trained on. Its batches are dealt in turn, so they are gathered in order."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice, pairwise
from operator import itemgetter
from types import FrameType
from typing import Any

from accelerate.utils import send_to_device
from torch import Tensor

from samestep.accelerate.counters import summed_in
from samestep.accelerate.gathering import detached
from samestep.accelerate.layout import is_in_for
from samestep.diagnose.checks.undo import snapshot_of
from samestep.frameworks.data import EvaluationBatch, Source, evaluation_batches
from samestep.frameworks.gather import gather_nested
from samestep.nested import map_leaves, tensors_in
from samestep.runtime.comm.collectives import collectives_so_far
from samestep.runtime.objects.members import variables_of_frame
from samestep.runtime.objects.snapshot import undo as undo_changes
from samestep.runtime.objects.walk import reachable
from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import Context
from samestep.step.passes.buffers import Buffers


@dataclass(eq=False)
class Round:
    """One batch on each process. Where the batches run out, a process repeats one as a filler."""

    context: Context
    batch: EvaluationBatch
    batch_size: int
    is_filler: bool
    is_last: bool
    is_first: bool
    undo: ExitStack = field(default_factory=ExitStack)
    has_gathered: bool = False

    def isolate(self, seed: int, buffers: Buffers | None) -> None:
        """Until `undo` is closed, it has random streams of its batch's own, and its writes do not last."""
        self.undo.enter_context(Streams(seed, self.context.device)).key("evaluate", self.batch.number)
        if buffers is not None:
            self.undo.callback(buffers.restore, buffers.snapshot())

    def sums_of(self, frame: FrameType) -> Callable[[], bool]:
        """Before its turn. After it, the result takes back what a filler has added to the loop's sums."""
        names = summed_in(frame) if self.is_filler and not self.is_first and is_in_for(frame) else frozenset()
        if not names:
            return bool
        roots = {
            name: each
            for name, each in variables_of_frame(frame).items()
            if any(n.startswith(name) for n in names)
        }
        before, collectives = snapshot_of(reachable(roots), frame), collectives_so_far()

        def take_back() -> bool:
            if self.has_gathered or collectives_so_far() != collectives:  # The other processes have it too.
                return False
            undo_changes(change for change in before.changes() if change.name in names)
            return True

        return take_back

    def parts(self, data: Any, *, cuts_rows: bool) -> list[Any]:
        """Every real batch's `data`. With `cuts_rows`, a short batch has no more rows than samples."""
        own, self.has_gathered = detached(data), True
        if cuts_rows and self.batch.samples < self.batch_size:
            own = map_leaves(own, lambda rows: rows[: self.batch.samples], self._is_repeated)
        return list(
            chain(*gather_nested(self.context, "accelerator.gather()", [] if self.is_filler else [own]))
        )

    def _is_repeated(self, leaf: Any) -> bool:
        """As `loss.repeat(batch_size)` is."""
        return isinstance(leaf, Tensor) and leaf.dim() > 0 and len(leaf) == self.batch_size


def rounds(
    context: Context, source: Source, seed: int, epoch: int, *, moves: bool
) -> Generator[Round, None, None]:
    group = context.group
    for number, (batch, is_filler, is_last) in enumerate(_dealt(source, seed, epoch, group.rank, group.size)):
        data = send_to_device(batch.data, context.device) if moves else batch.data
        group.activity.advances += 1
        yield Round(context, batch._replace(data=data), source.batch_size, is_filler, is_last, not number)


def _dealt(
    source: Source, seed: int, epoch: int, rank: int, size: int
) -> Iterator[tuple[EvaluationBatch, bool, bool]]:
    """Each with whether it is a filler, and whether it is the last."""
    if source.batch_sampler is None or not hasattr(source.batch_sampler, "__len__"):
        batches = evaluation_batches(source, seed, slice(None), epoch)
        groups = iter(lambda: list(islice(batches, size)), [])
        for group, following in pairwise(chain(groups, [[]])):
            yield group[rank % len(group)], rank >= len(group), not following
        return
    count = source.count()
    for batch in evaluation_batches(source, seed, slice(rank, None, size), epoch):
        yield batch, False, batch.number - rank + size >= count
    if 0 < count % size <= rank:
        for batch in evaluation_batches(replace(source, workers={}), seed, slice(1), epoch):
            yield batch, True, True


def in_order(rows: Sequence[tuple[Any, list[int]]]) -> list[Any] | None:
    """Each batch's part of what processes have collected in an evaluation, if that has a row for each sample.

    Each gives its data, and the samples of its turns, which for a filler are negative.
    """
    turns = []
    for rank, (data, sizes) in enumerate(rows):
        lengths = {len(each) if each.dim() else -1 for each in tensors_in(data)}
        if lengths != {sum(map(abs, sizes))} or not sizes:
            return None
        for turn, (size, stop) in enumerate(zip(sizes, accumulate(map(abs, sizes)), strict=True)):
            cut = itemgetter(slice(stop - size, stop))
            turns += [(turn, rank, map_leaves(data, cut, lambda leaf: isinstance(leaf, Tensor)))] * (size > 0)
    return [part for *_, part in sorted(turns, key=itemgetter(0, 1))]
