"""Feeds a loader from a map-style dataset, in the order that suits it."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from samestep.loading.feed import Delivery, Position
from samestep.loading.fetch import Fetcher, Task
from samestep.loading.stages import Stages
from samestep.loading.workers import Workers
from samestep.order.curriculum import Curriculum
from samestep.order.lanes import LanePlan, ShardLayout
from samestep.order.mixture import Mixture, MixturePlan
from samestep.order.plan import Plan
from samestep.order.pool import PoolPlan
from samestep.shards.ahead import Ahead
from samestep.shards.dataset import TarShards, describe_shards, layout_of, needs_staging
from samestep.shards.tokens import TokenWindows, describe_tokens


class IndexedFeed:
    def __init__(
        self,
        dataset: Any,
        plan: Plan,
        own: range,
        fetcher: Callable[[Any], Fetcher],
        stages: Stages,
        worker_options: dict[str, Any],
    ) -> None:
        self._plan = plan
        self._fetcher = fetcher(dataset._sources if _is_mixture(dataset) else dataset)
        # Not a method: a cycle through `self` would keep the workers alive after the loader.
        self._tasks: Callable[[int], list[Task]] = partial(_tasks, plan, own, stages)
        if worker_options:
            # Kept from when workers were sent them, since a plan is slow to step back.
            ahead = worker_options["num_workers"] * worker_options["prefetch_factor"]
            self._tasks = lru_cache(2 * ahead + 2)(self._tasks)
        self._workers = Workers(self._fetcher, self._tasks, **worker_options) if worker_options else None
        sources = _sources(dataset)
        remote = any(map(needs_staging, sources))
        self._ahead = Ahead(sources, plan, own) if remote else None

    def load(self, position: Position, until: float) -> Delivery:
        step, plan = position.step, self._plan
        tasks = self._tasks(step)
        if self._workers is not None:
            # Workers run on into the next loop, unless that could download shards which no loop reads.
            # They also fork before any staging thread starts.
            self._workers.seek(step, math.inf if self._ahead is None else until)
        if self._ahead is not None:
            self._ahead.advance(step, until)
        if self._workers is None:
            parts = [self._fetcher[task] for task in tasks]
        else:
            parts = self._workers.take(len(tasks))
        length = plan.steps_per_epoch
        return Delivery(parts, plan._size(step), step // length, Position(step + 1, (step + 1) // length))


def plan_for(dataset: Any, curriculum: Curriculum | None, **options: Any) -> Plan:
    if curriculum is not None and curriculum._filters:
        if _is_mixture(dataset):
            raise ValueError(
                "A curriculum that filters samples would change a Mixture's proportions. Join the datasets "
                "with ConcatDataset, or use a curriculum that only truncates."
            )
        if not options["shuffle"]:
            raise ValueError("A curriculum that filters samples draws them at random. Remove shuffle=False.")
        return PoolPlan(len(dataset), curriculum._filters, **options)
    sources = _sources(dataset)
    layouts = list(map(layout_of, sources))
    if options["shuffle"] and any(layouts):
        filled = [
            layout or ShardLayout(np.array([len(s)])) for layout, s in zip(layouts, sources, strict=True)
        ]
        return LanePlan(len(dataset), filled, dataset._weights if _is_mixture(dataset) else None, **options)
    return MixturePlan(dataset, **options) if _is_mixture(dataset) else Plan(len(dataset), **options)


def describe(dataset: Any) -> dict[str, object]:
    """What, beyond its length, decides the samples that this dataset gives."""
    if isinstance(dataset, TarShards):
        return {"dataset": describe_shards(dataset)}
    if isinstance(dataset, TokenWindows):
        return {"dataset": describe_tokens(dataset)}
    if not _is_mixture(dataset):
        return {}
    facts: dict[str, object] = {"mixture weights": ":".join(map(str, dataset._weights))}
    for number, source in enumerate(_sources(dataset)):
        facts[f"mixture source {number}"] = describe(source).get("dataset", f"{len(source)} samples")
    return facts


def _is_mixture(dataset: Any) -> bool:
    return type(dataset) is Mixture  # A subclass may transform its samples.


def _sources(dataset: Any) -> list[Any]:
    return list(dataset._sources.datasets) if _is_mixture(dataset) else [dataset]


def _tasks(plan: Plan, own: range, stages: Stages, step: int) -> list[Task]:
    stage = stages.at(step, step // plan.steps_per_epoch, plan._samples_before(step + 1))
    parts = zip(own, plan._parts(step, own), strict=True)
    return [Task(step, number, indices, stage) for number, indices in parts if len(indices)]
