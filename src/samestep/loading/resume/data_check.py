"""Tells whether a resumed loader has the data that its checkpoint was trained on.

Fingerprints decide. A few samples, the probes, clear an attribute that has changed and is no data. Equal
samples alone would miss a small edit, so they clear only an attribute that fetching writes to, or one that
has changed at the very places of those samples.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from samestep.loading.feed import Feed
from samestep.loading.feeds import Feeds
from samestep.loading.fetch.epochs import EpochSetter
from samestep.loading.indexed.orders import is_mixture
from samestep.loading.sources.fingerprints import digest, fields_of, fingerprints_in, is_attribute, spread
from samestep.loading.sources.members import is_remote
from samestep.loading.sources.refusals import is_stream

_SAMPLES = 16


class DataCheck:
    """What a loader gives its checkpoints, and checks on a resume.

    Attributes:
        fingerprints: Of what the dataset held, by name. None until a checkpoint has asked for them.
        probes: What a resume needs besides them.
    """

    def __init__(self, feeds: Feeds) -> None:
        self._feeds, self._dataset = feeds, feeds.spec.dataset
        self.fingerprints: dict[str, str] | None = None
        self.probes: Mapping[str, Any] = {}

    def take_fingerprints(self, *, has_begun: bool) -> dict[str, str]:
        """Only the first call looks at the data."""
        if self.fingerprints is None:
            changes = self._feeds.changes
            self.fingerprints = {} if is_stream(self._dataset) else dict(fingerprints_in(self._dataset))
            if (sampling := self._feeds.spec.sampling) is not None:
                with changes:
                    self.fingerprints[f"the {sampling.name}'s first epoch"] = sampling.epoch(0).fingerprint
            if not has_begun:
                changes.forget()
        return self.fingerprints

    def before_step_0(self) -> None:
        """Takes no probes if there is no attribute to clear, or if samples may follow the epoch."""
        if not self.fingerprints:
            return
        dataset, feed = self._dataset, self._feeds.training
        names, self.probes = list(filter(is_attribute, self.fingerprints)), {}
        if not names or is_remote(dataset) or is_mixture(dataset) or EpochSetter(dataset, 0).listeners:
            return
        with self._feeds.changes:
            self._feeds.changes.refresh(feed)
            before = {name: then for name, then in fingerprints_in(dataset) if name in names}
            entries = _entries(dataset, names)
            self.probes = {"entries": entries, "samples": _samples(dataset, feed), "before": before}

    def after_batch(self) -> None:
        """The first shows which attributes fetching writes to, since a probe leaves tallies as they were."""
        if "before" in (taken := self.probes):
            now = dict(fingerprints_in(self._dataset))
            written = [name for name, then in taken["before"].items() if now.get(name) != then]
            self.probes = {"entries": taken["entries"], "samples": taken["samples"], "written": written}

    def changed(self, then: Mapping[str, str], probes: Mapping[str, Any]) -> list[str]:
        """The fingerprints that show other data than a checkpoint's."""
        assert self.fingerprints is not None
        changed = [name for name, now in self.fingerprints.items() if then.get(name, now) != now]
        # The resumed run's checkpoints have its own fingerprints.
        self.probes = {**probes, "entries": _entries(self._dataset, probes["entries"])} if probes else {}
        if changed and probes:
            with self._feeds.changes:
                changed = [] if self._is_no_data(changed, probes) else changed
                self._feeds.training.refresh()  # The script may have more to set up before workers start.
        return changed

    def _is_no_data(self, changed: Collection[str], probes: Mapping[str, Any]) -> bool:
        now = _entries(self._dataset, changed)
        for name in set(changed).difference(probes.get("written", ())):
            pairs = list(zip(probes["entries"].get(name, ()), now.get(name, ()), strict=False))
            if not pairs or 2 * sum(then != entry for then, entry in pairs) < len(pairs):
                return False
        return bool(_samples(self._dataset, self._feeds.training) == probes["samples"])


def _samples(dataset: Any, feed: Feed) -> str:
    task = {"step": 0, "number": 0, "epoch": 0, "consumed": 0}
    return feed.probe(*({**task, "indices": [index]} for index in spread(len(dataset), _SAMPLES)))


def _entries(dataset: Any, names: Collection[str]) -> dict[str, list[str]]:
    """Of the attributes that have one entry for each sample."""
    places = spread(len(dataset), _SAMPLES)
    while type(dataset) is Subset:
        dataset, places = dataset.dataset, [int(dataset.indices[place]) for place in places]
    return {
        name: [digest([value[place]], movable=True) for place in places]
        for attribute, value in fields_of(dataset)
        if (name := f"the attribute {attribute!r} of the dataset") in names
        and isinstance(value, list | tuple | np.ndarray | Tensor)
        and getattr(value, "ndim", None) != 0
        and len(value) == len(dataset)
    }
