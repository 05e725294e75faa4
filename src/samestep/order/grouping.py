"""Batches of samples of like length, so that little of a micro-batch is padding."""

import math
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.order.permutation import Indices, Permutation
from samestep.order.plan import Plan, cut
from samestep.order.seeds import fingerprint

Lengths = NDArray[np.float64]

# An epoch is sorted a window at a time, so that a seek costs the same whatever its length.
_WINDOW_STEPS, _FEWEST_STEPS, _WINDOW_SAMPLES = 1024, 64, 2**20
# Lengths are blurred by up to a sixteenth, or the same samples would meet in every epoch.
_BLUR, _BLUR_SCALE = 64, 1024
# Micro-batches differ in size only where the dearest would cost this much more than their mean.
_UNEVEN = 1.1


def checked_lengths(lengths: Any, samples: int, name: str = "samples") -> NDArray[Any]:
    try:
        array = np.asarray(lengths if hasattr(lengths, "__array__") else list(lengths))
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise TypeError(
            f"lengths must hold one number for each of the {name}, such as dataset['length'], not "
            f"{lengths!r:.60}."
        )
    if len(array) != samples:
        raise ValueError(f"lengths has {len(array)} numbers, and the dataset has {samples} {name}.")
    if len(wrong := np.flatnonzero(~((array >= 0) & (array < np.inf)))):
        raise ValueError(
            f"lengths must be finite and not negative, but number {wrong[0]} is {array[wrong[0]]}."
        )
    return array


class Grouping:
    def __init__(
        self, lengths: Lengths, batch_size: int, micro_batches: int, seed: int, *, shuffle: bool
    ) -> None:
        self._lengths, self._seed, self._shuffle = lengths, seed, shuffle
        self._batch_size, self._micro_batches = batch_size, micro_batches

    def window(self, position: int, samples: int) -> range:
        """The window that holds this position, in an epoch of so many samples. The last takes the rest."""
        steps = min(_WINDOW_STEPS, max(_FEWEST_STEPS, _WINDOW_SAMPLES // self._batch_size))
        size = steps * self._batch_size
        start = min(position // size, max(0, samples // size - 1)) * size
        return range(start, samples if start + 2 * size > samples else start + size)

    def regroup(self, samples: Indices, epoch: int, start: int) -> Indices:
        """A window's samples as batches of like length, end to end. A short batch comes last."""
        keys = self._lengths[samples]
        if self._shuffle:
            keys = keys * (_BLUR_SCALE + np.arange(len(samples)) % _BLUR)
        ranked = samples[np.argsort(-keys, kind="stable")]
        if not self._shuffle:
            return ranked
        count = -(-len(samples) // self._batch_size)
        turns = Permutation(count, self._seed, "lengths", epoch, start)[np.arange(count)]
        sizes = np.full(count, self._batch_size)
        sizes[turns[-1]] -= count * self._batch_size - len(samples)
        batches = np.split(ranked, np.cumsum(sizes)[:-1])
        return np.concatenate([batches[turn] for turn in turns])

    def cut(self, batch: Indices) -> list[Indices]:
        """Each micro-batch is a run of the sorted batch. Long and short alternate, to even out processes."""
        ranked = batch[np.argsort(-self._lengths[batch], kind="stable")]
        parts = cut(batch, self._batch_size, self._micro_batches)
        used = [number for number, part in enumerate(parts) if len(part)]
        numbers = used[::2] + used[1::2][::-1]
        sizes = _balanced(self._lengths[ranked].tolist(), [len(parts[number]) for number in numbers])
        for number, run in zip(numbers, np.split(ranked, np.cumsum(sizes)[:-1]), strict=True):
            parts[number] = run
        return parts


def _balanced(lengths: list[float], even: list[int]) -> list[int]:
    """The sizes of runs of these falling lengths. A run costs its size times its first length."""
    costs = [size * lengths[start] for size, start in zip(even, accumulate(even, initial=0), strict=False)]
    if max(costs) * len(costs) <= _UNEVEN * math.fsum(costs):
        return even
    # Not single samples, which BatchNorm refuses.
    fewest, most = min(2, *even), 2 * max(even)
    best, low, high = even, 0.0, max(costs)
    for _ in range(12):
        limit, sizes, start = (low + high) / 2, [], 0
        for later in reversed(range(len(even))):
            fits = limit / lengths[start] if lengths[start] else most
            sizes.append(max(fewest, int(min(fits, most, len(lengths) - start - later * fewest))))
            start += sizes[-1]
        best, low, high = (sizes, low, limit) if start == len(lengths) else (best, limit, high)
    return best


class GroupedPlan(Plan):
    """Each window holds the samples that another plan has there."""

    def __init__(self, base: Plan, lengths: Lengths, **options: Any) -> None:
        super().__init__(base.length, **options)
        self._base = base
        self._grouping = Grouping(
            lengths, self.batch_size, self.micro_batches, self.seed, shuffle=self.shuffle
        )

    def _parts(self, step: int, numbers: range) -> list[Indices]:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        start = step_in_epoch * self.batch_size
        window = self._grouping.window(start, self._epoch_samples)
        if self._block is None or self._block[0] != (epoch, window.start):
            samples = self._base._samples(epoch, window.start, window.stop)
            self._block = (epoch, window.start), self._grouping.regroup(samples, epoch, window.start)
        batch = self._block[1][start - window.start :][: self.batch_size]
        return self._grouping.cut(batch)[numbers.start : numbers.stop]


def describe_lengths(lengths: Lengths) -> str:
    return f"{len(lengths)} numbers ({fingerprint(lengths.astype('<f8', copy=False).tobytes())})"
