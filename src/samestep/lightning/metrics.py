"""torchmetrics' state, a micro-batch at a time. It is added up in their order, on every process."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torchmetrics.metric
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean

from samestep.overrides import overriding
from samestep.runtime.objects.walk import MAX_ITEMS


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


def stop_syncing(metrics: Iterable[Metric]) -> None:
    """Every process has their whole state, also after the run."""
    for metric in metrics:
        vars(metric)["distributed_available_fn"] = bool  # Which says False, and pickles without samestep.


def building_without_syncing() -> AbstractContextManager[Any]:
    """For those that a hook builds, and drops again."""
    return overriding(torchmetrics.metric, jit_distributed_available=bool)


def inside(name: str, value: Any, depth: int = 3) -> Iterator[tuple[str, nn.Module]]:
    """Metrics and their parts, also in plain lists and dicts."""
    if isinstance(value, Metric | nn.ModuleDict | nn.ModuleList):
        yield from value.named_modules(prefix=name)
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= MAX_ITEMS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from inside(f"{name}.{key}", item, depth - 1)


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
