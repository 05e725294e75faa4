"""From a loader's arguments to the way through the dataset that training takes, or that evaluation does."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from samestep.loading.feed import Feed
from samestep.loading.fetch.fetch import Fetcher, Recipe
from samestep.loading.fetch.step_info import Stages
from samestep.loading.indexed.feed import IndexedFeed
from samestep.loading.indexed.orders import Request, describe, indexed_by_order, order_for
from samestep.loading.sources.refusals import is_stream
from samestep.loading.sources.split import SplitStream, describe_split
from samestep.loading.streams.split import SplitFeed, Turns
from samestep.loading.streams.whole import Steps, StreamFeed
from samestep.order.curriculum import Curriculum, metrics_of
from samestep.order.grouping import describe_lengths
from samestep.order.plan import share


class Course(NamedTuple):
    feed: Feed
    stages: Stages


@dataclass(frozen=True)
class Courses:
    request: Request
    curriculum: Curriculum | None
    recipe: Recipe
    worker_options: dict[str, Any]
    # Training's. The other courses keep the request's, which is the same before and after training begins.
    seed: int

    @cached_property
    def training(self) -> Course:
        return self._open(replace(self.request, seed=self.seed), Stages(self.curriculum, training=True))

    @cached_property
    def evaluation(self) -> Course:
        """Takes each sample once. A sampler may choose which, but not to weight them."""
        return self._once(replace(self.request, drop_last=False))

    @cached_property
    def whole(self) -> Course:
        """As `evaluation`, but every process gets each batch in one piece."""
        around = self.request.around._replace(position=0, processes=1, gather=lambda _, value: [value])
        return self._once(replace(self.request, around=around, micro_batches=1))

    def _once(self, request: Request) -> Course:
        request = replace(request, filters=[])
        if (sampling := request.sampling) is not None and sampling.replaces:
            ends = sampling.epoch(0).ends
            # A batch sampler's smallest batch is what fits whichever samples it holds.
            sizes = [] if ends is None else (ends - [0, *ends[:-1]]).tolist()
            size = request.batch_size or max(request.micro_batches, min(sizes[:-1] or sizes))
            request = replace(request, sampling=None, batch_size=size, shuffle=False)
        return self._open(request, Stages(self.curriculum, training=False))

    def identity(self) -> dict[str, object]:
        request, dataset = self.request, self.request.dataset
        facts: dict[str, object] = {
            "seed": request.seed,
            "dataset length": "a stream" if is_stream(dataset) else len(dataset),
            "batch_size": request.batch_size,
            "micro_batches": request.micro_batches,
            "shuffle": request.shuffle,
            "drop_last": request.drop_last,
            **(
                {"dataset": describe_split(dataset)}
                if isinstance(dataset, SplitStream)
                else describe(dataset)
            ),
            **{f"curriculum {metric.name}": metric.describe() for metric in metrics_of(self.curriculum)},
        }
        if request.sampling is not None:
            facts[request.sampling.name] = "given"  # What it draws is compared, so its class may be renamed.
        if request.lengths is not None:
            facts["lengths"] = describe_lengths(request.lengths)
        return facts

    def _open(self, request: Request, stages: Stages) -> Course:
        dataset, around, workers = request.dataset, request.around, self.worker_options
        recipe = self.recipe._replace(seed=request.seed)
        own = share(around.position, around.processes, request.micro_batches)
        if not is_stream(dataset):
            fetcher = Fetcher(indexed_by_order(dataset), recipe)
            return Course(IndexedFeed(dataset, order_for(request), own, fetcher, stages, workers), stages)
        assert request.batch_size is not None
        sizes = request.batch_size, request.micro_batches
        if isinstance(dataset, SplitStream):
            turns = Turns(dataset, *sizes, own, recipe, stages)
            return Course(SplitFeed(turns, workers, around, drop_last=request.drop_last), stages)
        steps = Steps(dataset, *sizes, request.drop_last, own, recipe, stages)
        return Course(StreamFeed(steps, workers, around), stages)
