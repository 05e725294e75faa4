"""The order under a curriculum: no sample comes again until every eligible one has been drawn.

Samples that the schedules cannot tell apart form a cell, and steps with one set of difficulties form a phase.
How much of each cell a pass has used follows from the phases so far by arithmetic, so a seek reads no sample.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from samestep.order.blend import apportion, passes
from samestep.order.curriculum import Metric
from samestep.order.permutation import Indices, Permutation, shuffle_within
from samestep.order.plan import Plan
from samestep.order.ranking import Numbers
from samestep.order.seeds import derive_seed

MAX_LEVELS = 20_000


class Cells:
    """The samples, grouped by the difficulty that each metric asks of them."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self.metrics = metrics
        orders = [metric.ranking.order for metric in metrics if metric.ranking is not None]
        self.length = len(orders[0])
        for metric, order in zip(metrics, orders, strict=True):
            if len(order) != self.length:
                raise ValueError(
                    f"The metric {metrics[0].name!r} scores {self.length} samples, and {metric.name!r} "
                    f"scores {len(order)}. Analyze the same dataset for both."
                )
        cuts = [_cuts(metric, self.length) for metric in metrics]
        if len(metrics) == 1:
            self.order, ends, self._ranks = orders[0], cuts[0], cuts
        else:
            self.order, ends, self._ranks = _cross(orders, cuts)
        self.sizes = np.diff(ends, prepend=0)
        self.starts = ends - self.sizes

    def eligible(self, step: int) -> Indices:
        """The samples that each cell offers at this step, counted from 1: all of its own, or none."""
        sizes = self.sizes
        for metric, ranks in zip(self.metrics, self._ranks, strict=True):
            sizes = sizes * (ranks <= metric.admitted(metric.schedule.difficulty(step)))
        return sizes

    def require_eligible(self, step: int) -> Indices:
        sizes = self.eligible(step)
        if not sizes.any():
            reasons = "; ".join(_admission(metric, step) for metric in self.metrics)
            together = ", and none passes every metric" if len(self.metrics) > 1 else ""
            raise ValueError(
                f"The curriculum admits no sample at step {step}: {reasons}{together}. "
                "Raise the lowest difficulty."
            )
        return sizes


class _State(NamedTuple):
    """Where the draws stand at the start of a phase."""

    step: int  # From 0.
    tour: int
    used: Indices


class PoolPlan(Plan):
    """Every batch is full. An epoch has as many steps as it would have without the curriculum."""

    def __init__(self, length: int, metrics: Sequence[Metric], **options: Any) -> None:
        super().__init__(length, **options)
        self._epoch_samples = self.steps_per_epoch * self.batch_size
        self._cells = Cells(metrics)
        if self._cells.length != length:
            raise ValueError(
                f"The curriculum's metric {metrics[0].name!r} scores {self._cells.length} samples, and the "
                f"dataset has {length}. Analyze the dataset that you train on."
            )
        for step in {1, *(metric.schedule._lowest()[0] for metric in metrics)}:
            self._cells.require_eligible(step)
        self._state = self._start = _State(0, 0, np.zeros_like(self._cells.sizes))

    def _samples(self, epoch: int, start: int, stop: int) -> Indices:
        before = epoch * self._epoch_samples
        places = np.concatenate(list(self._places(before + start, before + stop)))
        samples: Indices = self._cells.order[places].astype(np.int64)
        if samples.min() < 0 or samples.max() >= self.length:
            raise ValueError(
                "The curriculum's index lists samples outside the dataset. Run the analysis again."
            )
        return samples

    def _places(self, start: int, stop: int) -> Iterator[Indices]:
        state = self._state if self._state.step * self.batch_size <= start else self._start
        while True:
            self._state = state
            first = state.step * self.batch_size
            sizes = self._cells.require_eligible(state.step + 1)
            end = min(metric.schedule._next_change(state.step + 1) for metric in self._cells.metrics) - 1
            draws = (end - state.step) * self.batch_size
            if start < first + draws:
                yield from self._phase(
                    state, sizes, draws, max(0, start - first), int(min(stop - first, draws))
                )
            if stop <= first + draws:
                return
            state = self._after(state, sizes, int(end))

    def _phase(self, state: _State, sizes: Indices, draws: float, start: int, stop: int) -> Iterator[Indices]:
        """Draws `start` to `stop` of a phase: the rest of the pass under way, and then new passes."""
        rest = np.maximum(sizes - state.used, 0)
        left, pool = int(rest.sum()), int(sizes.sum())
        if start < left:
            takes = self._takes(state.step, state.tour, rest, min(draws, left))
            yield self._draw(state.step, state.tour, state.used, takes, start, min(stop, left))
        for number, low, high in passes(max(0, start - left), stop - left, pool):
            tour = state.tour + 1 + number
            takes = self._takes(state.step, tour, sizes, min(draws - left - number * pool, pool))
            yield self._draw(state.step, tour, self._start.used, takes, low, high)

    def _after(self, state: _State, sizes: Indices, end: int) -> _State:
        draws = (end - state.step) * self.batch_size
        rest = np.maximum(sizes - state.used, 0)
        left = int(rest.sum())
        if draws <= left:
            return _State(end, state.tour, state.used + self._takes(state.step, state.tour, rest, draws))
        whole, last = divmod(draws - left - 1, int(sizes.sum()))
        tour = state.tour + 1 + whole
        return _State(end, tour, self._takes(state.step, tour, sizes, last + 1))

    def _takes(self, step: int, tour: int, offered: Indices, draws: float) -> Indices:
        return apportion(int(draws), offered, derive_seed(self.seed, "cells", step, tour))

    def _draw(self, step: int, tour: int, used: Indices, takes: Indices, start: int, stop: int) -> Indices:
        ends = np.cumsum(takes)
        mixed = Permutation(int(ends[-1]), self.seed, "phase", step, tour)[
            np.arange(start, stop, dtype=np.int64)
        ]
        cells = np.searchsorted(ends, mixed, side="right")
        offsets = used[cells] + mixed - (ends[cells] - takes[cells])
        offsets = shuffle_within(offsets, self._cells.sizes[cells], cells, self.seed, "cell", tour)
        places: Indices = self._cells.starts[cells] + offsets
        return places


def _cuts(metric: Metric, length: int) -> Indices:
    """The places in a metric's ranking at which its schedule can stop, and the end."""
    levels = metric.schedule._levels(MAX_LEVELS)
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"The schedule of {metric.name!r} has more than {MAX_LEVELS} difficulties, which is the limit "
            "for a metric that filters. Raise difficulty_step or multiple_of, or filter by percentile."
        )
    return np.array(sorted({*map(metric.admitted, levels), length} - {0}), dtype=np.int64)


def _cross(orders: list[Numbers], cuts: list[Indices]) -> tuple[Numbers, Indices, list[Indices]]:
    """The samples sorted by cell, where each cell ends, and each cell's cut under each metric."""
    shape = [len(places) for places in cuts]
    codes = np.zeros(len(orders[0]), np.min_scalar_type(math.prod(shape)))
    for order, places in zip(orders, cuts, strict=True):
        codes *= len(places)
        codes[order] += np.repeat(np.arange(len(places), dtype=codes.dtype), np.diff(places, prepend=0))
    order = np.argsort(codes, kind="stable")
    codes.sort(kind="stable")
    ends = np.append(np.flatnonzero(codes[1:] != codes[:-1]) + 1, len(codes))
    levels = np.unravel_index(codes[ends - 1].astype(np.int64), shape)
    return order, ends, [places[level] for places, level in zip(cuts, levels, strict=True)]


def _admission(metric: Metric, step: int) -> str:
    assert metric.ranking is not None
    difficulty = metric.schedule.difficulty(step)
    text = f"{metric.name!r} admits {metric.admitted(difficulty)} at difficulty {difficulty}"
    if metric.by == "value" and metric.ranking.values is not None:
        return f"{text} (its lowest value is {metric.ranking.values[0]})"
    return f"{text} (of {len(metric.ranking.order)} samples in {metric.schedule.maximum} equal parts)"
