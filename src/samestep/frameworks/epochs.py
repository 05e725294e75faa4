"""A `Loader` behind a DataLoader's habits: each loop over it begins an epoch, and only use moves it on."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from samestep.frameworks.data import Source, training_loader
from samestep.loading.batch import Batch, MicroBatch, local_batch_of
from samestep.loading.loader import (
    changed_data,
    fingerprints_of,
    history_of,
    identity_of,
    probes_of,
    state_at,
)
from samestep.order.seeds import derive_seed
from samestep.runtime.run import Context
from samestep.step.meet.ranks import is_short


class Epochs:
    """
    Attributes:
        goes_on: The next loop continues the epoch, as after a resume.
    """

    def __init__(self, context: Context, source: Source, micro_batches: int, seed: int, number: int) -> None:
        """`number` tells it from the script's other loaders, which shuffle in other ways."""
        own_seed = derive_seed(seed, "loader", number) if number else seed
        self._context, self._loader = context, training_loader(source, micro_batches, own_seed)
        self._marks = fingerprints_of(self._loader)
        # Around the last batch that was used.
        self._before = self._after = history_of(self._loader).latest
        self.goes_on = False
        # The steps after which the script last left an epoch for the next.
        self._cut_at: int | None = None
        self._scripts_epoch: int | None = None
        self._spare = MicroBatch(0, np.zeros(0, np.int64), None)

    @property
    def steps_into_epoch(self) -> int:
        return self._after.position.step - self._after.position.epoch_step

    @property
    def is_used(self) -> bool:
        return self._after.position.step > 0

    def enter(self, scripts_epoch: int | None) -> None:
        """A resumed script that has counted on to its next epoch had left the saved one for good."""
        if (
            scripts_epoch is not None
            and self._scripts_epoch is not None
            and scripts_epoch > self._scripts_epoch
        ):
            self.goes_on = False
        self._scripts_epoch = scripts_epoch

    def batches(self, earliest_epoch: int = 0) -> Iterator[Batch]:
        """The rest of an epoch, from the last batch that was used."""
        loader, position = self._loader, self._after.position
        epoch = position.epoch
        if not self.goes_on:
            epoch = max(earliest_epoch, epoch + bool(self.steps_into_epoch))
        if epoch != position.epoch:
            self._cut_at = self.steps_into_epoch or None
            self._seek({"step": position.step, "epoch": epoch, "epoch_step": position.step})
        elif history_of(loader).latest.order() != self._after.order():
            self._seek(state_at(loader, self._after))
        return loader.repeat(epochs=epoch + 1)

    def share(self, batch: Batch) -> "Share":
        """A joint call."""
        share = Share(self._context, batch, self._spare)
        self._spare = share.first
        return share

    def use(self, batch: Batch) -> None:
        after = local_batch_of(batch).after
        assert after is not None
        if after is not self._after:
            self._before, self._after, self.goes_on = self._after, after, False

    def skip(self, steps: int) -> None:
        """The next loop begins so far into its epoch."""
        self.batches()
        start = self._after.position
        self._seek({"step": start.step + steps, "epoch": start.epoch, "epoch_step": start.step})
        self.goes_on = True

    def state_dict(self, *, repeats_last: bool = False) -> dict[str, Any]:
        return {
            "position": state_at(self._loader, self._before if repeats_last else self._after),
            "identity": dict(identity_of(self._loader)),
            "cut_at": self._cut_at,
            "scripts_epoch": self._scripts_epoch,
            "marks": self._marks,
            "witness": dict(probes_of(self._loader)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        then, now, position = state["identity"], identity_of(self._loader), state["position"]
        changes = [(fact, then.get(fact), now.get(fact)) for fact in {**then, **now}]
        if not (changes := [change for change in changes if change[1] != change[2]]):
            self._seek(position)
            names = changed_data(self._loader, state["marks"], state["witness"])
            changes = [(name, state["marks"][name], self._marks[name]) for name in names]
        if changes:
            listed = "; ".join(f"{fact} was {before} and is now {after}" for fact, before, after in changes)
            self._context.promise.refuse(
                "changed-data",
                f"The data or the batch is not that of the saved run: {listed}. Undo the change, or load "
                "only the weights. With this cause allowed, the epoch begins again.",
            )
            self._seek({"step": position["step"], "epoch": position["epoch"], "epoch_step": position["step"]})
        self._cut_at, self._scripts_epoch = state["cut_at"], state.get("scripts_epoch")
        self.goes_on = self.steps_into_epoch != self._cut_at

    def _seek(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)
        self._before = self._after = history_of(self._loader).latest


class Share:
    """This process's part of a batch, and what it knows of the others'. Building it is a joint call.

    Attributes:
        parts: Its micro-batches that have samples, by number.
        count: Such micro-batches on all processes.
        first: A short batch's first, or else its own. If the collate_fn has left it none, an `earlier` one.
    """

    def __init__(self, context: Context, batch: Batch, earlier: MicroBatch) -> None:
        self.batch, self._local = batch, local_batch_of(batch)
        self.parts = {part.number: part for part in self._local.parts}
        self.count, self.first = self._local.micro_batches, next(iter(self._local.parts), earlier)
        if is_short(batch):
            own = len(self.parts), copy.deepcopy(self.parts.get(0))
            counts, firsts = zip(*context.group.gather("a short batch", own), strict=True)
            self.count, self.first = sum(counts), next(filter(None, firsts), self.first)

    def spare(self) -> MicroBatch:
        """To stand in for a micro-batch that a short batch lacks: a copy of its first."""
        return copy.deepcopy(self.first)

    def data(self, number: int | None) -> Any:
        """On the device."""
        part = self.parts[number] if number in self.parts else self.spare()
        return self._local.give(part)
