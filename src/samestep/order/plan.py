"""Which samples make up each micro-batch of each step."""

from itertools import pairwise

import numpy as np

from samestep.arguments import whole_number
from samestep.order.permutation import MAX_LENGTH, Indices, Permutation

# NumPy's cost is per call, so small batches are shuffled many steps at a time.
_BLOCK_SAMPLES = 4096


class Plan:
    """The sample order of a run. An epoch holds each sample once, with no padding.

    Time and memory depend on neither `length` nor the step.

    Args:
        length: The number of samples, at most 2**62.
        batch_size: Samples in a step, over all processes.
        micro_batches: The parts that a step's batch is cut into.
        seed: Chooses every epoch's shuffle.
        shuffle: False keeps the dataset's order.
        drop_last: Leave out an epoch's last batch if it is short.
    """

    def __init__(
        self,
        length: int,
        *,
        batch_size: int,
        micro_batches: int,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
    ) -> None:
        self.length = whole_number("length", length, 0)
        self.batch_size, self.micro_batches = checked_batch(batch_size, micro_batches)
        self.seed = whole_number("seed", seed)
        self.shuffle = bool(shuffle)
        self.drop_last = bool(drop_last)
        self._check_sizes()
        full, rest = divmod(self.length, self.batch_size)
        self.steps_per_epoch = full + (rest > 0 and not drop_last)
        self._epoch_samples = min(self.length, self.steps_per_epoch * self.batch_size)
        self._block: tuple[tuple[int, int], Indices] | None = None

    def indices(self, step: int) -> list[Indices]:
        """One index array per micro-batch. Steps count from 0 across epochs."""
        return self._parts(whole_number("step", step, 0), range(self.micro_batches))

    def _size(self, step: int) -> int:
        """The step's samples over all micro-batches."""
        return min(self.batch_size, self._epoch_samples - step % self.steps_per_epoch * self.batch_size)

    def _samples_before(self, step: int) -> int:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        return epoch * self._epoch_samples + step_in_epoch * self.batch_size

    def _parts(self, step: int, numbers: range) -> list[Indices]:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        block_size = max(1, _BLOCK_SAMPLES // self.batch_size) * self.batch_size
        block, start = divmod(step_in_epoch * self.batch_size, block_size)
        cached = self._block
        if cached is None or cached[0] != (epoch, block):
            stop = min((block + 1) * block_size, self._epoch_samples)
            cached = self._block = (epoch, block), self._samples(epoch, block * block_size, stop)
        samples = cached[1][start : start + self.batch_size].copy()
        return cut(samples, self.batch_size, self.micro_batches)[numbers.start : numbers.stop]

    def _samples(self, epoch: int, start: int, stop: int) -> Indices:
        """The samples at these positions of an epoch. Other orders override this."""
        positions = np.arange(start, stop, dtype=np.int64)
        return Permutation(self.length, self.seed, "shuffle", epoch)[positions] if self.shuffle else positions

    def _check_sizes(self) -> None:
        if self.length == 0:
            raise ValueError("The dataset is empty. Check its path and any filter applied to it.")
        if self.length > MAX_LENGTH:
            raise ValueError(f"The dataset has {self.length} samples, and the limit is 2**62.")
        if self.drop_last and self.length < self.batch_size:
            raise ValueError(
                f"drop_last=True leaves no batch: the dataset has {self.length} samples and "
                f"batch_size={self.batch_size}. Lower batch_size or set drop_last=False."
            )


def checked_batch(batch_size: int, micro_batches: int) -> tuple[int, int]:
    batch_size = whole_number("batch_size", batch_size, 1)
    micro_batches = whole_number("micro_batches", micro_batches, 1)
    if micro_batches > batch_size:
        raise ValueError(
            f"micro_batches={micro_batches} is more than batch_size={batch_size}, which counts "
            "a step's samples over all processes. Raise batch_size or lower micro_batches."
        )
    return batch_size, micro_batches


def cut(samples: Indices, batch_size: int, micro_batches: int) -> list[Indices]:
    """A step's samples as `micro_batches` even runs, the longer ones first.

    A short batch leaves its last micro-batches empty rather than give each a single sample, which
    BatchNorm refuses. No micro-batch is longer than in a full batch.
    """
    count = len(samples)
    longest = -(-batch_size // micro_batches)
    parts = micro_batches
    if count < batch_size:
        parts = min(micro_batches, max(1, count // 2, -(-count // longest)))
    size, longer = divmod(count, parts)
    bounds = [min(count, part * size + min(part, longer)) for part in range(micro_batches + 1)]
    return [samples[start:stop] for start, stop in pairwise(bounds)]


def share(position: int, processes: int, micro_batches: int) -> range:
    """The micro-batches that the process at this position computes."""
    return range(-(-position * micro_batches // processes), -(-(position + 1) * micro_batches // processes))
