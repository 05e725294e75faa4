"""`Mixture`: several datasets, drawn by weight."""

import math
import operator
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

import numpy as np

from samestep.arguments import whole_number
from samestep.order.blend import Blend, passes
from samestep.order.permutation import Indices, Permutation
from samestep.order.plan import Plan
from samestep.text import printable

_FINEST_RATIO = 10**12


class Mixture:
    """Datasets drawn in exact proportions. Each is read without replacement, and again when it runs out.

    A `Loader` shuffles each source by itself, and carries on through it from one epoch to the next.
    `mixture[i]` is the first epoch without shuffling.

    Args:
        datasets: Map-style datasets, in a list or by name.
        weights: Their relative shares of the samples, in a list or by name. The default is their lengths.
        length: Samples in an epoch. The default is the sum of the datasets' lengths.
    """

    _weights: list[int]
    _sources: "Sources"

    def __init__(
        self,
        datasets: Iterable[Any] | Mapping[str, Any],
        weights: Iterable[float] | Mapping[str, float] | None = None,
        *,
        length: int | None = None,
    ) -> None:
        named = dict(datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets))
        for name, dataset in named.items():
            if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
                raise TypeError(
                    f"Mixture needs datasets with __len__ and __getitem__, and source {name!r} is a "
                    f"{type(dataset).__name__}. Mix streams inside one IterableDataset."
                )
        shares = _shares(named, [len(dataset) for dataset in named.values()] if weights is None else weights)
        leaves: list[tuple[str, Any, Fraction]] = []
        for (name, dataset), share in zip(named.items(), shares, strict=True):
            if isinstance(dataset, Mixture):
                inner = zip(dataset._sources.names, dataset._sources.datasets, dataset._weights, strict=True)
                leaves += [(f"{name}/{n}", d, share * w / sum(dataset._weights)) for n, d, w in inner]
            elif share and not len(dataset):
                raise ValueError(f"Mixture source {name!r} is empty. Remove it, or give it the weight 0.")
            else:
                leaves.append((str(name), dataset, share))
        names, members, shares = map(list, zip(*(leaf for leaf in leaves if leaf[2]), strict=True))
        scale = math.lcm(*(share.denominator for share in shares))
        whole = [int(share * scale) for share in shares]
        self._weights = [weight // math.gcd(*whole) for weight in whole]
        self._sources = Sources(names, members)
        self._blend = Blend(self._weights)
        self._length = len(self._sources) if length is None else whole_number("length", length, 1)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        position = range(self._length)[operator.index(index)]
        source, draw = next((s, d) for s, slots, d in self._blend.deal(position, position + 1) if len(slots))
        return self._sources.datasets[source][draw % self._sources.lengths[source]]


class Sources:
    """A mixture's datasets end to end. These are the indices that its plans give."""

    def __init__(self, names: list[str], datasets: list[Any]) -> None:
        self.names = names
        self.datasets = datasets
        self.starts = [0, *accumulate(map(len, datasets))]
        self.lengths = [stop - start for start, stop in pairwise(self.starts)]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Any:
        source = bisect_right(self.starts, index) - 1
        inner = index - self.starts[source]
        try:
            return self.datasets[source][inner]
        except Exception as error:
            error.add_note(
                f"In the mixture, this is index {inner} of source {printable(self.names[source])}."
            )
            raise


class MixturePlan(Plan):
    """Epochs are cuts of one endless blend, so the proportions never drift and no sample is passed over."""

    def __init__(self, mixture: Mixture, **options: Any) -> None:
        super().__init__(len(mixture), **options)
        self._blend = mixture._blend
        self._starts, self._lengths = mixture._sources.starts, mixture._sources.lengths

    def _samples(self, epoch: int, start: int, stop: int) -> Indices:
        samples = np.empty(stop - start, dtype=np.int64)
        before = epoch * self._epoch_samples
        for source, slots, draw in self._blend.deal(before + start, before + stop):
            if len(slots):
                runs = passes(draw, draw + len(slots), self._lengths[source])
                samples[slots] = np.concatenate([self._draws(source, *run) for run in runs])
        return samples

    def _draws(self, source: int, number: int, start: int, stop: int) -> Indices:
        positions = np.arange(start, stop, dtype=np.int64)
        if self.shuffle:
            positions = Permutation(self._lengths[source], self.seed, "mixture", source, number)[positions]
        return positions + self._starts[source]


def _shares(named: Mapping[Any, Any], weights: Iterable[float] | Mapping[str, float]) -> list[Fraction]:
    if isinstance(weights, Mapping) and weights.keys() != named.keys():
        raise ValueError(f"Mixture has the datasets {list(named)} but weights for {list(weights)}.")
    values: Sequence[Any] = [weights[n] for n in named] if isinstance(weights, Mapping) else list(weights)
    if len(values) != len(named):
        raise ValueError(f"Mixture has {len(named)} datasets but {len(values)} weights. Give one for each.")
    for name, value in zip(named, values, strict=True):
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise ValueError(
                f"The weight of Mixture source {name!r} must be a number from 0 up, not {value!r}."
            )
    if not any(values):
        raise ValueError("Mixture needs at least one dataset with samples and a weight above 0.")
    # The nearest simple ratio, so that 0.1 and 0.7 are 1 to 7 whatever their rounding.
    exact = [Fraction(float(value)) for value in values]
    return [(weight / max(exact)).limit_denominator(_FINEST_RATIO) for weight in exact]


def sources_of(mixture: Mixture) -> Sources:
    return mixture._sources


def weights_of(mixture: Mixture) -> list[int]:
    """Whole numbers, one for each of `sources_of`."""
    return mixture._weights
