"""torchmetrics' state, a micro-batch at a time. It is added up in their order, on every process."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean


class MetricState(NamedTuple):
    updates: int
    values: dict[str, Any]


def state_of(metric: Metric) -> MetricState:
    return MetricState(metric.update_count, metric.metric_state)


def put(metric: Metric, state: MetricState) -> None:
    vars(metric).update(state.values)
    metric._update_count, metric._computed = state.updates, None


def empty(metric: Metric) -> MetricState:
    defaults = metric._defaults.items()
    values: dict[str, Any] = {
        name: [] if isinstance(each, list) else each.to(metric.device, copy=True) for name, each in defaults
    }
    return MetricState(0, values)


def added(metric: Metric, states: Iterable[MetricState]) -> MetricState:
    """As it would add those of as many processes."""
    total, *others = [state for state in states if state.updates] or [empty(metric)]
    for state in others:
        counts = total.updates, state.updates
        values = {
            name: _add(metric, name, (value, state.values[name]), counts)
            for name, value in total.values.items()
        }
        total = MetricState(sum(counts), values)
    return total


def stop_syncing(values: Iterable[Any]) -> None:
    """For the metrics among or inside them. Every process has their whole state, also after the run."""
    for value in values:
        for metric in value.modules() if isinstance(value, nn.Module) else ():
            if isinstance(metric, Metric):
                metric.distributed_available_fn = bool  # Which says False, and pickles without samestep.


def _add(metric: Metric, name: str, pair: Sequence[Any], counts: Sequence[int]) -> Any:
    (first, second), reduce = pair, metric._reductions[name]
    if isinstance(first, list):
        return [*first, *second]
    if reduce is dim_zero_cat:
        return dim_zero_cat([first, second])
    if reduce is dim_zero_mean:
        return (first * counts[0] + second * counts[1]) / sum(counts)
    if reduce is None:  # Its `compute` takes a row for each process.
        default: Tensor = metric._defaults[name]  # type: ignore[assignment]
        return torch.cat([each.reshape(-1, *default.shape) for each in pair])
    return reduce(torch.stack([first, second]))  # type: ignore[operator]
