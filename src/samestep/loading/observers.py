"""A way to look at fetches, for the checks on data code. Observers change no micro-batch."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from samestep.loading.batch import MicroBatch


class Fetch(Protocol):
    """The making of one micro-batch."""

    def __call__(self) -> MicroBatch: ...

    def repeatable(self) -> Callable[[bool], MicroBatch] | None:
        """Before the call: what makes it again, or if asked a variant of it. None if nothing can."""


class DataObserver:
    """One for each process or worker that makes a loader's micro-batches."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        """`roots` are the dataset and the functions, by name."""
        self.roots = roots

    def on_fetch(self, fetch: Fetch) -> MicroBatch:
        """Calls `fetch` and returns its result, to which it may add notes."""
        return fetch()

    def on_probe(self, fetch: Fetch) -> MicroBatch:
        """The same, for a fetch that the loop never gets."""
        return fetch()


def default_observer(roots: Mapping[str, Any]) -> DataObserver:
    observer: DataObserver = importlib.import_module("samestep.diagnose.data").Refetcher(roots)
    return observer
