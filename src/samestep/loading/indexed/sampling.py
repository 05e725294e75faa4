"""Runs a PyTorch sampler or batch sampler, an epoch at a time."""

import operator
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from samestep.loading.fetch.epochs import EpochSetter
from samestep.loading.isolation import isolated
from samestep.loading.state.data_objects import DataObjects
from samestep.order.permutation import Indices
from samestep.order.seeds import fingerprint
from samestep.runtime.objects.snapshot import Snapshot

# An epoch may be this many times the dataset, or this many samples, or what the sampler's `len` says.
_MOST_PASSES, _ALWAYS_ALLOWED, _MOST_SAMPLES = 16, 2**22, 2**32
# Earlier epochs of a sampler with state are kept up to this size, since it cannot draw them again.
_KEPT_SAMPLES = 2**23
# Some samplers sort their first epoch, and shuffle in place from the second.
_TRIAL_EPOCHS = 2
_RANKS = ("rank", "global_rank", "process_index")
_SPLITS = ("num_replicas", "world_size", "num_processes")


class SamplerEpoch(NamedTuple):
    """One epoch of a sampler."""

    samples: Indices
    # Where a batch sampler's batches end.
    ends: Indices | None
    fingerprint: str


class InMicroBatches:
    """A batch sampler whose batches are micro-batches: a step takes the next few, as they are."""

    def __init__(self, batch_sampler: Any) -> None:
        self.batch_sampler = batch_sampler

    def __iter__(self) -> Iterator[Any]:
        yield from self.batch_sampler

    def __len__(self) -> int:
        return operator.length_hint(self.batch_sampler)


class Sampling:
    """Gives each epoch as a plain loop would have drawn it, under global generators keyed by the epoch.

    A sampler that changes as it draws, as one with its own generator does, is taken through every epoch.

    Attributes:
        has_state: Whether it has been seen to change so. A checkpoint keeps this.
    """

    def __init__(self, sampler: Any, dataset: Any, seed: int, *, batched: bool) -> None:
        self.name = "batch_sampler" if batched else "sampler"
        self.is_cut = isinstance(sampler, InMicroBatches)
        self.kind = type(sampler.batch_sampler if self.is_cut else sampler).__name__
        self._sampler, self._batched, self._seed, self._length = sampler, batched, seed, len(dataset)
        self._layers = list(_layers(sampler))
        self._check()
        self._dataset, self._epochs = dataset, EpochSetter(dataset, seed)
        self._drawn: dict[int, SamplerEpoch] = {}
        self._next = self._kept = 0
        self.has_state = False
        # The latest epoch drawn, unless it has begun, and the sampler's state after it.
        self._early: tuple[int, Snapshot] | None = None
        # Before the first epoch was drawn, until one has begun, if the sampler can be taken back.
        self._unused: Snapshot | None = None

    @property
    def replaces(self) -> bool:
        """Whether it may draw a sample twice in an epoch."""
        samples = self.epoch(0).samples
        stated = any(getattr(layer, "replacement", None) is True for layer in self._layers)
        return stated or len(np.unique(samples)) < len(samples)

    def reseed(self, seed: int) -> None:
        """Forgets a first epoch that was drawn early, if the sampler can be taken back to before it."""
        self._seed, self._epochs = seed, EpochSetter(self._dataset, seed)
        if self._unused is not None:
            if self.has_state:
                self._unused.restore()
            self._drawn, self._next, self._kept, self._early = {}, 0, 0, None

    def begin(self, number: int) -> None:
        """An epoch drawn early, as for `len(loader)`, is drawn again if the sampler has changed since."""
        early = self._early
        if early is not None and early[0] == number and early[1].changes():
            self._draw(number)
        self.epoch(number)
        self._early = self._unused = None

    def epoch(self, number: int) -> SamplerEpoch:
        while number not in self._drawn:
            # The first epochs show whether those between can be left out.
            following = self._next if self.has_state or self._next < _TRIAL_EPOCHS else number
            self._draw(min(following, number))
        return self._drawn[number]

    def only(self, number: int) -> SamplerEpoch:
        """That epoch, from the sampler as it is now."""
        self._draw(number)
        return self._drawn[number]

    def _draw(self, number: int) -> None:
        self._epochs.tell(number)
        found, told = self._objects(), None
        before = found.snapshot()
        with isolated(self._seed) as streams:
            streams.key("sampler", number)
            for layer in self._layers:
                if callable(getattr(layer, "set_epoch", None)):
                    layer.set_epoch(told := number)
                    break
            drawn = self._read(number)
        left = self._objects()
        # Storing the epoch that it was told is no state, since it is told that again.
        edits = [edit for edit in before.changes() if not (type(edit.now) is int and edit.now == told)]
        self.has_state = self.has_state or bool(edits) or left.has_iterator
        self._early = number, left.snapshot()
        if not self._next:
            self._unused = None if found.has_iterator else before
        if not self.has_state or self._kept > _KEPT_SAMPLES:
            self._drawn, self._kept = {0: self._drawn[0]} if self._drawn else {}, 0
        self._drawn[number], self._next = drawn, max(self._next, number + 1)
        self._kept += len(drawn.samples)

    def _objects(self) -> DataObjects:
        dataset = None if self._dataset is self._sampler else self._dataset
        sampler = self._sampler.batch_sampler if self.is_cut else self._sampler  # Ours is not looked into.
        return DataObjects({"sampler": sampler}, without=dataset)

    def _read(self, number: int) -> SamplerEpoch:
        sizes: list[int] = []
        limit = max(_MOST_PASSES * self._length, _ALWAYS_ALLOWED)
        indices = chain.from_iterable(self._batches(sizes)) if self._batched else iter(self._sampler)
        samples = self._indices(islice(indices, limit + 1))
        if len(samples) > limit:
            stated = len(self._sampler) if hasattr(self._sampler, "__len__") else 0
            limit = stated * max(sizes, default=1)
            if len(samples) <= limit <= _MOST_SAMPLES:
                samples = np.concatenate([samples, self._indices(islice(indices, limit + 1 - len(samples)))])
            if not len(samples) <= limit <= _MOST_SAMPLES:
                raise ValueError(
                    f"The {self.name} ({self.kind}) had not ended after {len(samples) - 1:,} indices. Let it "
                    "end with the epoch, or state its true __len__. loader.repeat() runs on across epochs."
                )
        if not len(samples):
            raise ValueError(f"The {self.name} ({self.kind}) gave no sample in epoch {number}.")
        if len(outside := samples[(samples < 0) | (samples >= self._length)]):
            raise ValueError(
                f"The {self.name} ({self.kind}) gave the index {outside[0]}, and the dataset has "
                f"{self._length} samples. Build it over the whole dataset that the loader has."
            )
        ends = np.cumsum([size for size in sizes if size]) if self._batched else None
        return SamplerEpoch(
            samples, ends, fingerprint(samples.tobytes(), b"" if ends is None else ends.tobytes())
        )

    def _batches(self, sizes: list[int]) -> Iterator[list[Any]]:
        for batch in self._sampler:
            if not isinstance(batch, Iterable) or getattr(batch, "ndim", 1) == 0:
                raise TypeError(
                    f"batch_sampler must yield lists of indices, not {batch!r:.60}. Use sampler=."
                )
            sizes.append(len(indices := list(batch)))
            yield indices

    def _indices(self, values: Iterator[Any]) -> Indices:
        def whole(value: Any) -> int:
            try:
                return operator.index(value)
            except TypeError:
                hint = "" if self._batched else " For lists of indices, use batch_sampler=."
                raise TypeError(f"{self.name} gave {value!r:.60}, which is no index.{hint}") from None

        return np.fromiter(map(whole, values), np.int64)

    def _check(self) -> None:
        sampler = self._sampler
        if isinstance(sampler, Iterator | str | bytes | set | frozenset) or not isinstance(sampler, Iterable):
            raise TypeError(
                f"{self.name} must give its indices anew in each epoch, in a fixed order, which a "
                f"{self.kind} does not. Pass a torch.utils.data.Sampler or a list."
            )
        for layer in self._layers:
            own = {name.lstrip("_"): value for name, value in getattr(layer, "__dict__", {}).items()}
            for name in () if own.keys().isdisjoint(_RANKS) else _SPLITS:
                if isinstance(shares := own.get(name), int) and shares > 1:
                    raise ValueError(
                        f"The {type(layer).__name__} splits the data by rank ({name}={shares}), which the "
                        "loader does itself. Pass a sampler over the whole dataset. DistributedSampler needs "
                        "no stand-in: the loader shuffles each epoch."
                    )


def _layers(sampler: Any) -> Iterator[Any]:
    """The sampler, and those that it wraps."""
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        own = getattr(sampler, "__dict__", {})
        sampler = own.get("batch_sampler", own.get("sampler"))
