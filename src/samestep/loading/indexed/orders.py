"""Chooses the order over a map-style dataset.

To add an order, write a `Plan` in `samestep.order` that overrides `_samples`, or an `Order` if the step alone
does not decide its samples. Then, here, add a maker to `_MAKERS`, and put what decides the order into
`OrderSpec.identity`, only where it is set: earlier checkpoints lack it. Workers and resuming follow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.loading.indexed.sampled import SampledOrder
from samestep.loading.indexed.sampling import Sampling
from samestep.loading.job import Job
from samestep.loading.sources.packed import Packed, describe_packed
from samestep.loading.sources.refusals import is_stream
from samestep.loading.sources.split import SplitStream, describe_split
from samestep.order.curriculum import Metric
from samestep.order.grouping import GroupedPlan, Grouping, Lengths, describe_lengths
from samestep.order.lanes import LanePlan, ShardLayout
from samestep.order.mixture import Mixture, MixturePlan, sources_of, weights_of
from samestep.order.order import Order, Planned
from samestep.order.plan import Plan
from samestep.order.pool import PoolPlan
from samestep.shards.dataset import TarShards, describe_shards, layout_of
from samestep.shards.tokens import TokenWindows, describe_tokens


@dataclass(frozen=True)
class OrderSpec:
    """Those of a loader's arguments that choose the samples."""

    dataset: Any
    job: Job
    # None with a batch sampler.
    batch_size: int | None
    micro_batches: int
    seed: int
    shuffle: bool
    drop_last: bool
    # The curriculum's metrics that filter samples.
    filters: list[Metric]
    sampling: Sampling | None
    lengths: Lengths | None

    def plan_options(self) -> dict[str, Any]:
        return {n: getattr(self, n) for n in ("batch_size", "micro_batches", "seed", "shuffle", "drop_last")}

    def identity(self) -> dict[str, object]:
        """Checkpoints store these names, and refuse a resume under other values."""
        facts: dict[str, object] = {
            "seed": self.seed,
            "dataset length": "a stream" if is_stream(self.dataset) else len(self.dataset),
            **self.plan_options(),
            **describe(self.dataset),
        }
        if self.sampling is not None:
            facts[self.sampling.name] = "given"  # What it draws is compared, so its class may be renamed.
        if self.lengths is not None:
            facts["lengths"] = describe_lengths(self.lengths)
        return facts


def order_for(spec: OrderSpec) -> Order:
    return next(order for make in _MAKERS if (order := make(spec)) is not None)


def _pooled(spec: OrderSpec) -> Order | None:
    if not spec.filters:
        return None
    if spec.sampling is not None or spec.lengths is not None:
        raise ValueError(
            "A curriculum that filters samples chooses each step's samples, and so does "
            f"{spec.sampling.name if spec.sampling else 'lengths'}=. Keep one of them, or use a "
            "curriculum that only truncates."
        )
    if is_mixture(spec.dataset):
        raise ValueError(
            "A curriculum that filters samples would change a Mixture's proportions. Join the datasets "
            "with ConcatDataset, or use a curriculum that only truncates."
        )
    if not spec.shuffle:
        raise ValueError("A curriculum that filters samples draws them at random. Remove shuffle=False.")
    return Planned(PoolPlan(len(spec.dataset), spec.filters, **spec.plan_options()))


def _sampled(spec: OrderSpec) -> Order | None:
    if (sampling := spec.sampling) is None:
        return None
    if isinstance(spec.dataset, Mixture):
        raise ValueError(
            f"A Mixture chooses its own samples, so it takes no {sampling.name}. Join the datasets with "
            "ConcatDataset, and weight them in the sampler."
        )
    size, parts, grouping = spec.batch_size, spec.micro_batches, None
    if spec.lengths is not None and size is not None:
        grouping = Grouping(spec.lengths, size, parts, spec.seed, shuffle=spec.shuffle)
    return SampledOrder(
        sampling, spec.job, grouping, batch_size=size, micro_batches=parts, drop_last=spec.drop_last
    )


def _in_lanes(spec: OrderSpec) -> Order | None:
    dataset, sources = spec.dataset, sources_in(spec.dataset)
    layouts = list(map(layout_of, sources))
    if not (spec.shuffle and any(layouts)):
        return None
    if spec.lengths is not None:
        raise ValueError(
            "lengths= groups samples from any shard, so a host could not keep to its own shards. Allow that "
            "with TarShards(..., window=None)."
        )
    filled = [layout or ShardLayout(np.array([len(s)])) for layout, s in zip(layouts, sources, strict=True)]
    weights = weights_of(dataset) if is_mixture(dataset) else None
    return Planned(LanePlan(len(dataset), filled, weights, **spec.plan_options()))


def _plain(spec: OrderSpec) -> Order:
    dataset, options = spec.dataset, spec.plan_options()
    plan = MixturePlan(dataset, **options) if is_mixture(dataset) else Plan(len(dataset), **options)
    return Planned(plan if spec.lengths is None else GroupedPlan(plan, spec.lengths, **options))


# The first to return an order wins. What the user asked for comes before what the dataset suggests.
_MAKERS: list[Callable[[OrderSpec], Order | None]] = [_pooled, _sampled, _in_lanes, _plain]


def describe(dataset: Any) -> dict[str, object]:
    """What, beyond its length, decides the samples that this dataset gives."""
    if isinstance(dataset, SplitStream):
        return {"dataset": describe_split(dataset)}
    if isinstance(dataset, TarShards):
        return {"dataset": describe_shards(dataset)}
    if isinstance(dataset, TokenWindows):
        return {"dataset": describe_tokens(dataset)}
    if isinstance(dataset, Packed):
        return {"dataset": describe_packed(dataset)}
    if not is_mixture(dataset):
        return {}
    facts: dict[str, object] = {"mixture weights": ":".join(map(str, weights_of(dataset)))}
    for number, source in enumerate(sources_in(dataset)):
        facts[f"mixture source {number}"] = describe(source).get("dataset", f"{len(source)} samples")
    return facts


def is_mixture(dataset: Any) -> bool:
    return type(dataset) is Mixture  # A subclass may transform its samples.


def indexed_by_order(dataset: Any) -> Any:
    """What an order's indices point into."""
    return sources_of(dataset) if is_mixture(dataset) else dataset


def sources_in(dataset: Any) -> list[Any]:
    return list(sources_of(dataset).datasets) if is_mixture(dataset) else [dataset]
