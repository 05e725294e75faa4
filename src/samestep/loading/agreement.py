"""Refuses processes that hold different data, before a step trains on any."""

import weakref
from typing import NamedTuple

from samestep.loading.feeds import Feeds
from samestep.loading.indexed.orders import indexed_by_order
from samestep.loading.sources.fingerprints import fingerprints_in, is_attribute
from samestep.loading.sources.members import is_remote
from samestep.loading.sources.refusals import is_stream
from samestep.order.order import Position
from samestep.runtime.comm.errors import who_has_what
from samestep.runtime.run import active_context

_SURVEYED = 256


class _Summary(NamedTuple):
    """What one process found as its loader began."""

    seed: int
    fingerprints: dict[str, str]
    # Of the first step's micro-batch 0, which every process made. Empty if that cannot be done.
    fetched: str


class Agreement:
    """Built before the first batch is read, and checked when a `Step` first takes one."""

    def __init__(self, feeds: Feeds, position: Position, fingerprints: dict[str, str] | None) -> None:
        # Batches hold this object, and must not keep the workers alive.
        self._job, self._feeds = feeds.spec.job, weakref.ref(feeds)
        self._is_reached = self._job.processes == 1 or active_context() is None
        if self._is_reached:
            return
        dataset, feed = feeds.spec.dataset, feeds.training
        if not (fingerprints or is_stream(dataset) or is_remote(dataset)):
            fingerprints = dict(fingerprints_in(dataset))
        with feeds.changes:
            feeds.changes.refresh(feed)
            self._probe = feed.first_probe(position)
            fetched = "" if self._probe is None else feed.probe(self._probe)
        self._own = _Summary(feeds.seed, fingerprints or {}, fetched)

    def check(self) -> None:
        """A joint call, until it has once returned."""
        if self._is_reached:
            return
        everyone = self._job.gather("comparing the data", self._own)
        self._job.promise.settle()  # Data that does not repeat in one process explains itself better.
        if (found := self._difference(everyone)) is not None:
            self._job.promise.refuse(*found)
        self._is_reached = True

    def _difference(self, everyone: list[_Summary]) -> tuple[str, str] | None:
        seeds, prints, fetched = zip(*everyone, strict=True)
        if len(set(seeds)) > 1:
            return "different-data", (
                f"The processes' loaders began with different seeds ({who_has_what(seeds)}), since some have "
                "another loader or a seed_everything that the rest lack. Pass Loader(seed=...)."
            )
        shared = (name for name in prints[0] if all(name in each for each in prints))
        names = [name for name in shared if len({each[name] for each in prints}) > 1]
        # An attribute may be a buffer or a cache, so only what the dataset gives is evidence.
        name = next((name for name in names if not is_attribute(name)), None)
        if name is None and names and (len(set(fetched)) > 1 or self._surveys_differ()):
            name = names[0]
        if name is not None:
            return "different-data", (
                f"The processes hold different data: they differ in {name} "
                f"({who_has_what([each[name] for each in prints])}). Call samestep.init() before "
                "random_split and whatever else draws to build the dataset, with one seed on every process, "
                "and sort the result of os.listdir or a set."
            )
        if len(set(fetched)) > 1:
            return "rank-in-data", (
                f"Each process made the same micro-batch, and they differ ({who_has_what(fetched)}). The "
                "data code follows the rank or an unseeded generator, or the processes read other files. The "
                "loader shares out the samples and keys the global generators, so draw from those."
            )
        return None

    def _surveys_differ(self) -> bool:
        return len(set(self._job.gather("comparing the data", self._survey())) - {""}) > 1

    def _survey(self) -> str:
        """A digest of samples from all over the dataset."""
        if (feeds := self._feeds()) is None or self._probe is None:
            return ""
        length = len(indexed_by_order(feeds.spec.dataset))
        indices = range(0, length, length // _SURVEYED + 1)
        with feeds.changes:
            return feeds.training.probe(*({**self._probe, "indices": [index]} for index in indices))
