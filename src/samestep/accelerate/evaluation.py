"""A prepared loader that is not trained on. Its batches are dealt in turn, so they are gathered in order."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from types import FrameType
from typing import Any

from accelerate.utils import send_to_device
from torch import Tensor

from samestep.accelerate.gathering import detached
from samestep.diagnose.checks.undo import snapshot_of
from samestep.frameworks.data import EvaluationBatch, Source, evaluation_batches
from samestep.frameworks.gather import gather_nested
from samestep.nested import map_leaves
from samestep.runtime.comm.collectives import collectives_so_far
from samestep.runtime.objects.members import names_in, variables_of_frame
from samestep.runtime.objects.snapshot import Snapshot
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

    def tallies_of(self, frame: FrameType) -> Snapshot | None:
        """Before a filler's turn. PyTorch's and Accelerate's own gathers need equal shapes after the loop."""
        names = names_in(frame.f_code)
        needs_shapes = "gather" in names.globals or any(name.startswith("all_gather") for name in names.code)
        if not self.is_filler or self.is_first or needs_shapes:
            return None
        self._collectives = collectives_so_far()
        return snapshot_of(reachable(variables_of_frame(frame)), frame)

    def take_back(self, tallies: Snapshot) -> bool:
        """After it. What it has gathered, the other processes have too."""
        if is_alone := not self.has_gathered and collectives_so_far() == self._collectives:
            tallies.restore()
        return is_alone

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
