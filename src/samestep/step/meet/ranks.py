"""Which rank each of a step's micro-batches is, and what a Step has learnt of its passes' collectives."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from samestep import migrations
from samestep.loading.batch import Batch, local_batch_of
from samestep.overrides import overriding
from samestep.runtime.run import Context
from samestep.step.meet.activations import Activations
from samestep.step.meet.calls import Call, Meeting
from samestep.step.meet.kept_ranks import KeptRanks
from samestep.step.meet.process_group import View
from samestep.step.meet.switches import Switches
from samestep.step.meet.turns import ThreadSettings
from samestep.step.meet.world import World

_ALONE = (
    "{} was built with world_size=1 in a job of {} processes. On one process that is the job's size, and the "
    "module then spans all micro-batches, so the weights would follow the number of processes. Pass it "
    "rank=run.rank and world_size=run.world_size. To keep it to one micro-batch, allow this cause."
)


class Ranks:
    """Lives as long as its Step or evaluation.

    Attributes:
        size: Of the step under way.
        is_shown: False where passes see the real processes, as under `reduction="ddp"`.
        can_meet: A function runs the passes, and no loop.
        has_met: Some pass has called a collective.
        may_meet: The step keeps other joint calls out of backward, and its processes stay until all have met.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._world = context, World.of(context)
        self.kept = KeptRanks(context.group.rank, context.group.size)
        self.size, self.is_shown, self.may_meet = 1, True, False
        self._numbers: dict[int, int] | None = None
        self._modules: list[weakref.ref[nn.Module]] = []
        self.activations, self.can_meet = Activations(), False
        # As the step under way began, if this process has several of its micro-batches.
        self.thread_settings: ThreadSettings | None = None
        self.switches: Switches | None = None
        self._outer: list[View | None] = []
        self._is_new, self.has_met = True, False
        # Whether passes gather rows of their samples. None until a step has shown it.
        self._needs_equal: bool | None = None
        self._follows_size_one = True

    def find(self, objects: Mapping[str, Any], *, trains: bool = True) -> None:
        """Among all that passes can reach."""
        self._modules = [weakref.ref(v) for v in objects.values() if issubclass(type(v), nn.Module)]
        self.activations = Activations(objects.values() if self.can_meet else ())
        context = self._context
        follows_one = self._follows_size_one and not context.promise.allows("kept-rank")
        if (alone := self.kept.find(objects, follows_one=follows_one)) and trains and self.is_shown:
            context.promise.note("kept-rank", _ALONE.format(alone[0], context.group.size))

    def modules(self) -> list[nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def begin(self, call: str, batch: Batch) -> None:
        """A joint call. In a short batch, the micro-batches that have samples are the ranks."""
        local_batch, self._numbers = local_batch_of(batch), None
        self.size, self.may_meet = local_batch.micro_batches, self.is_shown and (self._is_new or self.has_met)
        if not (self.is_shown and is_short(batch)):
            return
        own = {part.number: part.count for part in local_batch.parts}
        counts = {number: n for each in self._context.group.gather(call, own) for number, n in each.items()}
        if self._needs_equal and len(set(counts.values())) > 1:
            counts = self._even_out(batch, counts)
        self._numbers = {number: rank for rank, number in enumerate(sorted(counts))}
        self.may_meet |= len(counts) < self.size
        self.size = max(len(counts), 1)

    def note_settings(self) -> None:
        """Before the first of several passes that are likely to meet."""
        self.thread_settings = ThreadSettings(self._context.device)
        self.switches = Switches(self.modules())

    def note_settings_late(self) -> None:
        """Inside a pass that meets where none did. An autocast around the step is as in the first step."""
        earlier, self.thread_settings = self.thread_settings, ThreadSettings(self._context.device)
        self.thread_settings.autocasts, self.switches = earlier.autocasts if earlier else {}, Switches(())

    def end(self) -> None:
        self._is_new, self.switches = False, None

    def rank_of(self, number: int) -> int:
        return number if self._numbers is None else self._numbers[number]

    def __enter__(self) -> None:
        if self.is_shown:
            self._outer.append(self._world.group.view)
            self._world.show(self.size)

    def __exit__(self, *_: object) -> None:
        if self.is_shown:
            self._world.group.view = self._outer.pop()
            self._world.hide()

    def enter(self, view: View) -> None:
        if self.is_shown:
            self._world.group.view = view
            self.kept.enter(view.rank, view.size)

    def leave(self) -> None:
        if self.is_shown:
            self._world.group.view = None
            self.kept.leave()

    @contextmanager
    def alone(self, ranks: int = 1) -> Iterator[None]:
        """For a pass that is the only rank, or that finds its own calls on all of so many."""
        with overriding(self, size=ranks), self:
            self.enter(View(0, ranks, partial(_meet_nobody, ranks=ranks)))
            try:
                yield
            finally:
                self.leave()

    def see(self, meeting: Meeting) -> None:
        """On every process."""
        self.has_met = True
        if self._needs_equal is None and any(call.moves_rows for call in meeting.calls):
            self._needs_equal = len({call.samples for call in meeting.calls}) == 1

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": {"needs_equal": self._needs_equal, "follows_size_one": self._follows_size_one}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved, self._is_new, self.has_met = migrations.step_ranks(state), True, False
        self._needs_equal, self._follows_size_one = saved["needs_equal"], bool(saved["follows_size_one"])

    def _even_out(self, batch: Batch, counts: dict[int, int]) -> dict[int, int]:
        """Whole micro-batches go, since only the collator knows which part of its data is one sample's."""
        local_batch, sizes = local_batch_of(batch), list(counts.values())
        size = max(sorted(set(sizes)), key=lambda size: size * sizes.count(size))
        kept = {number: count for number, count in counts.items() if count == size}
        local_batch.parts = [part for part in local_batch.parts if part.number in kept]
        self._context.run.log.info(
            "samestep: step %d leaves out %d of its %d samples, since its passes gather equal rows.",
            *(batch.step, sum(counts.values()) - size * len(kept), sum(counts.values())),
        )
        batch.size = size * len(kept)
        return kept


def _meet_nobody(call: Call, ranks: int = 1) -> Meeting:
    return Meeting([call._replace(tensors=list(map(copied, call.tensors))) for _ in range(ranks)])


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """For a meeting, which outlasts the call."""
    return tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)


ALONE = View(0, 1, _meet_nobody)


def is_short(batch: Batch) -> bool:
    """Alike on all processes."""
    local_batch = local_batch_of(batch)
    if local_batch.batch_size is not None:
        return batch.size < local_batch.batch_size
    ends_epoch = local_batch.after is not None and local_batch.after.position.epoch != batch.epoch
    return ends_epoch or batch.size < local_batch.micro_batches
