"""The order that a sampler or batch sampler gives. Its epochs may differ in length."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from samestep.loading.indexed.sampling import Sampling
from samestep.loading.job import Job
from samestep.order.grouping import Grouping
from samestep.order.order import Draw, Position
from samestep.order.permutation import Indices
from samestep.order.plan import cut
from samestep.runtime.comm.errors import JobError, who_has_what


class _Epoch(NamedTuple):
    # Its first step, with its fingerprint.
    start: Position
    samples: Indices
    # Where each batch starts, and the last one ends.
    bounds: Indices
    # Where each micro-batch ends, if the sampler says.
    ends: Indices | None = None

    @property
    def stop(self) -> int:
        return self.start.step + len(self.bounds) - 1


class SampledOrder:
    def __init__(
        self,
        sampling: Sampling,
        job: Job,
        grouping: Grouping | None,
        *,
        batch_size: int | None,
        micro_batches: int,
        drop_last: bool,
    ) -> None:
        self._sampling, self._job, self._grouping = sampling, job, grouping
        self._batch_size, self._micro_batches, self._drop_last = batch_size, micro_batches, drop_last
        self._epoch: _Epoch | None = None

    def steps_per_epoch(self) -> int:
        return len((self._epoch or self._open(Position())).bounds) - 1

    def seek(self, position: Position) -> float:
        """A joint call, when it begins an epoch."""
        epoch = self._epoch
        if epoch is None or (epoch.start.epoch, epoch.start.step) != (position.epoch, position.epoch_step):
            self._sampling.begin(position.epoch)
            epoch = self._open(position)
            self._agree(epoch.start)
            self._epoch = epoch
        if position.fingerprint not in ("", epoch.start.fingerprint):
            sampling = self._sampling
            problem = (
                f"The {sampling.name} ({sampling.kind}) gives other samples for epoch {position.epoch} than "
                f"before the resume at step {position.step}, so samples may be repeated or missed. Build it "
                "as before, seed any generator that it owns, and let nothing else change either."
            )
            self._job.promise.refuse("sampler-state", problem)
        if position.step >= epoch.stop:
            raise ValueError(
                f"The loader is at step {position.step}, but the {self._sampling.name} now ends epoch "
                f"{position.epoch} at step {epoch.stop}. Resume with the {self._sampling.name} and the "
                "batch_size that the run had."
            )
        return epoch.stop

    def draw(self, step: int, numbers: range) -> Draw:
        assert self._epoch is not None
        start, samples, bounds, ends = self._epoch
        low, high = bounds[step - start.step :][:2].tolist()
        batch, consumed = samples[low:high].copy(), start.epoch_samples + high
        if ends is not None:
            given = ends[(step - start.step) * self._micro_batches :][: self._micro_batches]
            parts = np.split(batch, np.pad(given - low, (0, self._micro_batches - len(given)), "edge")[:-1])
        elif self._grouping is None:
            parts = cut(batch, self._batch_size or len(batch), self._micro_batches)
        else:
            parts = self._grouping.cut(batch)
        after = start._replace(step=step + 1)
        if step + 1 == self._epoch.stop:
            after = Position(step + 1, start.epoch + 1, step + 1, consumed)
        return Draw(parts[numbers.start : numbers.stop], len(batch), start.epoch, consumed, after)

    def save(self, position: Position) -> dict[str, Any]:
        has_state = self._sampling.has_state and position.epoch > 0
        return position.saved() | ({"sampler_has_state": True} if has_state else {})

    def restore(self, state: Mapping[str, Any]) -> Position:
        position = Position.restored(state)
        self._sampling.has_state |= bool(state.get("sampler_has_state"))
        # From a step alone, the epochs before it must be drawn to learn their lengths.
        while "epoch" not in state and position.step >= (epoch := self._open(position)).stop:
            samples = position.epoch_samples + len(epoch.samples)
            position = Position(position.step, position.epoch + 1, epoch.stop, samples)
        return position

    def _open(self, position: Position) -> _Epoch:
        samples, ends, fingerprint = self._sampling.epoch(position.epoch)
        start = position._replace(step=position.epoch_step, fingerprint=fingerprint)
        if ends is not None and self._sampling.is_cut:
            starts = np.concatenate([[0], ends[:-1]])[:: self._micro_batches]
            return _Epoch(start, samples, np.append(starts, ends[-1]), ends)
        if ends is not None:
            return _Epoch(start, samples, np.concatenate([[0], ends]))
        assert self._batch_size is not None
        if self._drop_last and len(samples) < self._batch_size:
            raise ValueError(
                f"drop_last=True leaves no batch: the sampler gave {len(samples)} samples and "
                f"batch_size={self._batch_size}. Lower batch_size or set drop_last=False."
            )
        count = len(samples) - len(samples) % self._batch_size * self._drop_last
        samples = samples[:count].copy()
        at = 0
        while self._grouping is not None and at < count:
            stop = self._grouping.window(at, count).stop
            samples[at:stop], at = self._grouping.regroup(samples[at:stop], position.epoch, at), stop
        return _Epoch(start, samples, np.append(np.arange(0, count, self._batch_size), count))

    def _agree(self, start: Position) -> None:
        name = self._sampling.name
        if len(set(drawn := self._job.gather(f"drawing from the {name}", start.fingerprint))) > 1:
            raise JobError(
                f"The {name} ({self._sampling.kind}) gave the processes different samples for epoch "
                f"{start.epoch} ({who_has_what(drawn)}). Each must draw the whole epoch alike: do not split "
                "by rank, which the loader does itself, and give any generator that it owns one seed."
            )
