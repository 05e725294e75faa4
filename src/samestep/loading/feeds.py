"""Builds the feed that training reads the dataset through, and those for evaluation."""

from dataclasses import replace
from typing import Any

from samestep.loading.feed import Feed
from samestep.loading.fetch.fetch import Fetcher, Recipe
from samestep.loading.fetch.step_info import StepInfos
from samestep.loading.indexed.feed import IndexedFeed
from samestep.loading.indexed.orders import OrderSpec, indexed_by_order, order_for
from samestep.loading.sources.refusals import is_stream
from samestep.loading.sources.split import SplitStream
from samestep.loading.state.changes import ScriptChanges
from samestep.loading.streams.split import PartSteps, SplitFeed
from samestep.loading.streams.whole import StreamFeed, StreamSteps
from samestep.order.curriculum import Curriculum, metrics_of


class Feeds:
    """A loader's feeds.

    Attributes:
        spec: As the loader was built.
        seed: Training's. Evaluation keeps the spec's, which is the same before and after training begins.
        changes: Whatever may run the user's data code, as a feed does, goes inside `with` this.
    """

    def __init__(
        self,
        spec: OrderSpec,
        sampler: Any,
        curriculum: Curriculum | None,
        recipe: Recipe,
        worker_options: dict[str, Any],
    ) -> None:
        self.spec, self.seed = spec, spec.seed
        self._curriculum, self._recipe, self._worker_options = curriculum, recipe, worker_options
        self.training_infos = StepInfos(curriculum, training=True)
        self.evaluation_infos = StepInfos(curriculum, training=False)
        self.training = self._open(spec, self.training_infos)
        self._evaluation: Feed | None = None
        self._whole: Feed | None = None
        self.changes = ScriptChanges(recipe.roots(spec.dataset), sampler, spec.job.promise)

    def reseed(self, seed: int) -> None:
        if seed != self.seed:
            with self.changes:
                if self.spec.sampling is not None:
                    self.spec.sampling.reseed(seed)
                self.training = self._open(replace(self.spec, seed=seed), self.training_infos)
                self.seed, self._evaluation, self._whole = seed, None, None

    def evaluation(self) -> Feed:
        """Takes each sample once. A sampler may choose which, but not to weight them."""
        with self.changes:
            self._evaluation = self._evaluation or self._once(replace(self.spec, drop_last=False))
        return self._evaluation

    def whole(self) -> Feed:
        """As `evaluation`, but every process gets each batch in one piece."""
        alone = self.spec.job._replace(position=0, processes=1, gather=lambda _, value: [value])
        with self.changes:
            self._whole = self._whole or self._once(replace(self.spec, job=alone, micro_batches=1))
        return self._whole

    def identity(self) -> dict[str, object]:
        """What decides the order. Processes compare it, and so does a resume."""
        metrics = metrics_of(self._curriculum)
        return self.spec.identity() | {f"curriculum {metric.name}": metric.describe() for metric in metrics}

    def _once(self, spec: OrderSpec) -> Feed:
        spec = replace(spec, filters=[])
        if (sampling := spec.sampling) is not None and sampling.replaces:
            ends = sampling.epoch(0).ends
            # A batch sampler's smallest batch is what fits whichever samples it holds.
            sizes = [] if ends is None else (ends - [0, *ends[:-1]]).tolist()
            size = spec.batch_size or max(spec.micro_batches, min(sizes[:-1] or sizes))
            spec = replace(spec, sampling=None, batch_size=size, shuffle=False)
        return self._open(spec, self.evaluation_infos)

    def _open(self, spec: OrderSpec, infos: StepInfos) -> Feed:
        dataset, job, workers = spec.dataset, spec.job, self._worker_options
        recipe, own = self._recipe._replace(seed=spec.seed), job.share_of(spec.micro_batches)
        if not is_stream(dataset):
            fetcher = Fetcher(indexed_by_order(dataset), recipe)
            return IndexedFeed(dataset, order_for(spec), own, fetcher, infos, workers)
        assert spec.batch_size is not None
        sizes = spec.batch_size, spec.micro_batches
        if isinstance(dataset, SplitStream):
            steps = PartSteps(dataset, *sizes, own, recipe, infos)
            return SplitFeed(steps, workers, job, drop_last=spec.drop_last)
        return StreamFeed(StreamSteps(dataset, *sizes, spec.drop_last, own, recipe, infos), workers, job)
