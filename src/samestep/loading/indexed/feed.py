"""Feeds a loader from a map-style dataset, in any order."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from samestep.loading.feed import Delivery, Feed, Probe
from samestep.loading.fetch.fetch import Fetcher, Task
from samestep.loading.fetch.step_info import StepInfos
from samestep.loading.indexed.orders import sources_in
from samestep.loading.sources.members import is_remote
from samestep.loading.workers.pool import Workers
from samestep.order.order import Draw, Order, Planned, Position
from samestep.order.permutation import Indices
from samestep.order.seeds import fingerprint
from samestep.shards.ahead import Ahead
from samestep.shards.dataset import needs_staging


class IndexedFeed(Feed):
    def __init__(
        self,
        dataset: Any,
        order: Order,
        own: range,
        fetcher: Fetcher,
        infos: StepInfos,
        worker_options: dict[str, Any],
    ) -> None:
        self._order, self._fetcher, self._infos = order, fetcher, infos
        self._latest: tuple[Draw, Task] | None = None
        # Not methods: a cycle through `self` would keep the workers alive after the loader.
        self._own = [own]
        self._step: Callable[[int], tuple[Draw, list[Task]]] = partial(_step, order, self._own, infos)
        self._workers = None
        if worker_options:
            # Kept from when workers were sent them, since a plan is slow to step back.
            ahead = worker_options["num_workers"] * worker_options["prefetch_factor"]
            self._step = lru_cache(2 * ahead + 2)(self._step)
            self._workers = Workers(fetcher, partial(_tasks, self._step), **worker_options)
        sources = sources_in(dataset)
        self._is_remote, remote = is_remote(dataset), any(map(needs_staging, sources))
        self._ahead = Ahead(sources, order.plan, own) if remote and isinstance(order, Planned) else None
        self.can_move = self._ahead is None  # A host downloads only the shards of its own micro-batches.

    def take(self, own: range) -> None:
        if own != self._own[0]:
            self._own[0] = own
            if self._workers is not None:
                self._step.cache_clear()  # type: ignore[attr-defined]
                self._workers.drop_fetched()

    def load(self, position: Position, last_step: float, last_epoch: float) -> Delivery:
        step, reach = position.step, self._order.seek(position)
        length, epochs = self._order.steps_per_epoch(), self._fetcher.epochs
        if epochs.listeners:
            # Here too, before any worker reads. A dataset may keep its epoch in memory that they share, so
            # none runs on into the next epoch.
            epochs.tell(position.epoch)
            reach = min(reach, position.epoch_step + length)
        draw, tasks = self._step(step)
        self._latest = (draw, tasks[0]) if tasks else self._latest
        until = min(last_step, last_epoch * length)
        if self._workers is not None:
            # Workers run on into the next loop, unless that could download shards which no loop reads.
            # They also fork before any staging thread starts.
            self._workers.seek(step, reach if self._ahead is None else min(reach, until))
        if self._ahead is not None:
            self._ahead.advance(step, until)
        if self._workers is None:
            parts = [self._fetcher[task] for task in tasks]
        else:
            parts = self._workers.take(len(tasks))
        return Delivery(parts, draw.size, draw.epoch, draw.after)

    def steps_per_epoch(self) -> int:
        return self._order.steps_per_epoch()

    def save(self, position: Position) -> dict[str, Any]:
        return self._order.save(position)

    def restore(self, state: Mapping[str, Any]) -> Position:
        return self._order.restore(state)

    def refresh(self) -> None:
        if self._workers is not None:
            self._workers.restart()

    def first_probe(self, position: Position) -> Probe | None:
        if self._is_remote:
            return None
        self._order.seek(position)
        draw = self._order.draw(position.step, range(1))
        return _probe(draw, position.step, 0, draw.parts[0]) if len(draw.parts[0]) else None

    def latest_probe(self) -> Probe | None:
        return None if self._latest is None else _probe(self._latest[0], *self._latest[1][:3])

    def probe(self, *probes: Probe) -> str:
        tasks = []
        for each in probes:
            self._fetcher.epochs.tell(each["epoch"])
            info = self._infos.at(each["step"], each["epoch"], each["consumed"])
            tasks.append(Task(each["step"], each["number"], np.array(each["indices"]), info, is_probe=True))
        parts = (
            list(map(self._fetcher.__getitem__, tasks))
            if self._workers is None
            else self._workers.fetch(tasks)
        )
        return fingerprint(*(part.data.encode() for part in parts))


def _probe(draw: Draw, step: int, number: int, indices: Indices) -> Probe:
    return {
        "step": step,
        "number": number,
        "indices": indices.tolist(),
        "epoch": draw.epoch,
        "consumed": draw.consumed,
    }


def _step(order: Order, shares: list[range], infos: StepInfos, step: int) -> tuple[Draw, list[Task]]:
    draw = order.draw(step, own := shares[0])
    info = infos.at(step, draw.epoch, draw.consumed)
    parts = zip(own, draw.parts, strict=True)
    return draw, [Task(step, number, indices, info) for number, indices in parts if len(indices)]


def _tasks(step_of: Callable[[int], tuple[Draw, list[Task]]], step: int) -> list[Task]:
    return step_of(step)[1]
