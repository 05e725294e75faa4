"""`RepeatingLoader`: an endless iterator over any iterable."""

from collections.abc import Iterable, Iterator
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class RepeatingLoader(Generic[T]):
    """Starts a new pass whenever `source` ends, first telling its sampler or dataset the epoch.

    Attributes:
        epoch: The pass under way, from 0.
    """

    def __init__(self, source: Iterable[T]) -> None:
        self.epoch = 0
        self._source = source
        self._pass: Iterator[T] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._pass is not None:
            for item in self._pass:
                return item
            self.epoch += 1
        self._set_epoch()
        started = iter(self._source)
        for item in started:
            self._pass = started
            return item
        name = type(self._source).__name__
        if self._pass is None:
            raise ValueError(f"Cannot repeat an empty {name}. Check the dataset, batch_size and drop_last.")
        raise ValueError(
            f"Cannot repeat this {name}: it is one-shot, and gave nothing on pass {self.epoch + 1}. Pass "
            "something that can be iterated again, such as a list or a DataLoader, not a generator."
        )

    def _set_epoch(self) -> None:
        batch_sampler = getattr(self._source, "batch_sampler", None)
        listeners = [
            self._source,
            getattr(self._source, "dataset", None),
            getattr(self._source, "sampler", None),
            batch_sampler,
            getattr(batch_sampler, "sampler", None),
        ]
        for listener in {id(listener): listener for listener in listeners}.values():
            if listener is not None and hasattr(listener, "set_epoch"):
                listener.set_epoch(self.epoch)
