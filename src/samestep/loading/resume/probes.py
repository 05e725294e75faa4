"""A few samples, by which a resume tells an attribute that is no data from data that has changed.

Equal samples alone would miss a small edit. So they clear only an attribute that fetching writes to, or one
that has changed at the very places of those samples.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from samestep.loading.feed import Feed
from samestep.loading.fetch.epochs import Epochs
from samestep.loading.indexed.orders import indexed_by_order
from samestep.loading.sources.fingerprints import digest, holdings, marks_in, spread
from samestep.loading.sources.members import is_remote

_SAMPLES = 16


def take(dataset: Any, feed: Feed, marks: Mapping[str, str]) -> dict[str, Any]:
    """Empty if there is no attribute to clear, or if samples may follow the epoch."""
    names = [name for name in marks if name.startswith("the attribute")]
    if not names or is_remote(dataset) or indexed_by_order(dataset) is not dataset:
        return {}
    if Epochs(dataset, 0).listeners:
        return {}
    before = {name: mark for name, mark in marks_in(dataset) if name in names}
    return {"entries": _entries(dataset, names), "samples": _samples(dataset, feed), "before": before}


def completed(taken: Mapping[str, Any], dataset: Any) -> dict[str, Any]:
    """After the first batch, since a probe leaves tallies as they were."""
    after = dict(marks_in(dataset))
    written = [name for name, mark in taken["before"].items() if after.get(name) != mark]
    return {"entries": taken["entries"], "samples": taken["samples"], "written": written}


def renewed(saved: Mapping[str, Any], dataset: Any) -> dict[str, Any]:
    """For the resumed run's checkpoints, which have its own marks."""
    return {**saved, "entries": _entries(dataset, saved["entries"])} if saved else {}


def clears(saved: Mapping[str, Any], changed: Collection[str], dataset: Any, feed: Feed) -> bool:
    now = _entries(dataset, changed)
    for name in set(changed).difference(saved.get("written", ())):
        pairs = list(zip(saved["entries"].get(name, ()), now.get(name, ()), strict=False))
        if not pairs or 2 * sum(then != entry for then, entry in pairs) < len(pairs):
            return False
    return bool(_samples(dataset, feed) == saved["samples"])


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
        for attribute, value in holdings(dataset)
        if (name := f"the attribute {attribute!r} of the dataset") in names
        and isinstance(value, list | tuple | np.ndarray | Tensor)
        and getattr(value, "ndim", None) != 0
        and len(value) == len(dataset)
    }
