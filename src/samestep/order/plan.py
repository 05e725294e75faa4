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
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.micro_batches = whole_number("micro_batches", micro_batches, 1)
        self.seed = whole_number("seed", seed)
        self.shuffle = bool(shuffle)
        self.drop_last = bool(drop_last)
        self._check_sizes()
        full, rest = divmod(self.length, self.batch_size)
        self.steps_per_epoch = full + (rest > 0 and not drop_last)
        self._block: tuple[tuple[int, int], Indices] | None = None

    def indices(self, step: int) -> list[Indices]:
        """One index array per micro-batch. Steps count from 0 across epochs."""
        epoch, step_in_epoch = divmod(whole_number("step", step, 0), self.steps_per_epoch)
        block, step_in_block = divmod(step_in_epoch, max(1, _BLOCK_SAMPLES // self.batch_size))
        start = step_in_block * self.batch_size
        samples = self._block_samples(epoch, block)[start : start + self.batch_size].copy()
        return cut(samples, self.batch_size, self.micro_batches)

    def _block_samples(self, epoch: int, block: int) -> Indices:
        cached = self._block
        if cached is None or cached[0] != (epoch, block):
            size = max(1, _BLOCK_SAMPLES // self.batch_size) * self.batch_size
            samples = np.arange(block * size, min((block + 1) * size, self.length), dtype=np.int64)
            if self.shuffle:
                samples = Permutation(self.length, self.seed, "shuffle", epoch)[samples]
            cached = self._block = (epoch, block), samples
        return cached[1]

    def _check_sizes(self) -> None:
        if self.length == 0:
            raise ValueError("The dataset is empty. Check its path and any filter applied to it.")
        if self.length > MAX_LENGTH:
            raise ValueError(f"The dataset has {self.length} samples, and the limit is 2**62.")
        if self.micro_batches > self.batch_size:
            raise ValueError(
                f"micro_batches={self.micro_batches} is more than batch_size={self.batch_size}, which counts "
                "a step's samples over all processes. Raise batch_size or lower micro_batches."
            )
        if self.drop_last and self.length < self.batch_size:
            raise ValueError(
                f"drop_last=True leaves no batch: the dataset has {self.length} samples and "
                f"batch_size={self.batch_size}. Lower batch_size or set drop_last=False."
            )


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
