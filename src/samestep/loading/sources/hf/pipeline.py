"""Rebuilds a stream's pipeline for one part. The split happens at its files, so no step runs twice."""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import datasets
from datasets import iterable_dataset as hf

from samestep.loading.sources.hf.base import StepKey
from samestep.loading.sources.hf.files import Files, PartShare, is_source
from samestep.loading.sources.hf.mixing import InBlocks, Interleave, Shuffle, seed_of
from samestep.order.seeds import fingerprint
from samestep.runtime.rng.streams import Streams

# By class and never by name, so that one that the library drops raises at once.
_MAPS = (hf.MappedExamplesIterable, hf.FilteredExamplesIterable)
_REBATCH, _FORMAT = hf.RebatchedArrowExamplesIterable, hf.FormattedExamplesIterable
_ROW_BY_ROW = (hf.SelectColumnsIterable, _FORMAT, _REBATCH)
_INTERLEAVES = (hf.CyclingMultiSourcesExamplesIterable, hf.RandomlyCyclingMultiSourcesExamplesIterable)
_SHUFFLE, _CHAIN = hf.BufferShuffledExamplesIterable, hf.VerticallyConcatenatedMultiSourcesExamplesIterable
_REPEAT, _SKIP, _TAKE = hf.RepeatExamplesIterable, hf.SkipExamplesIterable, hf.TakeExamplesIterable
_RANDOM = (_SHUFFLE, hf.RandomlyCyclingMultiSourcesExamplesIterable)
_SHUFFLES_FILES = getattr(hf, "InterleavedShardsExamplesIterable", None)  # datasets 5.0 has none.
_SPLIT_WITH_INPUT = (*_ROW_BY_ROW, *_INTERLEAVES, _SHUFFLE, _SHUFFLES_FILES, _CHAIN, _REPEAT)
# Every part may read this many samples without its being worth a warning.
_FEW = 100_000
_CONVERTED = 32


def resumable_share(dataset: Any, part: int, parts: int, seed: int, place: tuple[int, int]) -> Any:
    """An `IterableDataset` whose `state_dict` is exact. `place` is the epoch and the part."""
    last = _last_step(dataset)
    rebuilt = _Rebuilder(keys_calls=_replays_maps(last)).rebuild(
        last, PartShare(part, parts), StepKey(seed, place)
    )
    if rebuilt.iter_arrow and not dataset._formatting and dataset.features not in (None, rebuilt.features):
        # As the library would, but for its converting each row by itself, which takes most of its time.
        tables = _REBATCH(rebuilt, _CONVERTED)
        examples = _FORMAT(tables, None, dataset.features, dataset._token_per_repo_id)
        rebuilt = InBlocks(examples, _CONVERTED)
    share = datasets.IterableDataset(
        rebuilt, dataset.info, formatting=dataset._formatting, token_per_repo_id=dataset._token_per_repo_id
    )
    share._ex_iterable = rebuilt  # The constructor keeps a copy, and keys refer to the step itself.
    return share


def describe(dataset: Any) -> str:
    """What decides the order, other than the files' contents."""
    steps = list(_steps(_last_step(dataset)))
    files = sum(step.num_shards for step in steps if is_source(step))
    random = [(seed_of(s), s.buffer_size if type(s) is _SHUFFLE else 0) for s in steps if type(s) in _RANDOM]
    return f"{files} files" + (f", shuffled as {fingerprint(repr(random).encode())}" if random else "")


def unsplit_steps(dataset: Any) -> Iterator[str]:
    """Those that every part must run whole, at some cost."""
    pending = [_last_step(dataset)]
    while pending:
        if _splits(step := pending.pop()):
            pending += _inputs(step)
        elif (kind := type(step)) is not _TAKE or step.n > _FEW:
            names = {_SKIP: "skip() after other steps", _TAKE: "take()"}
            yield "a step with_indices" if kind in _MAPS else names.get(kind, kind.__name__)


class _Rebuilder:
    def __init__(self, *, keys_calls: bool) -> None:
        self._keys_calls = keys_calls

    def rebuild(self, step: Any, share: PartShare, key: StepKey, seed: int | None = None) -> Any:
        """`seed` is that of a later shuffle."""
        kind = type(step)
        if not _splits(step):
            return Files(_copied(step), share, key)
        if is_source(step):
            return Files(step, share, key, seed=seed)
        if kind is _SKIP:
            return Files(step.ex_iterable, share, key, skip=step.n, seed=seed)
        if kind is _SHUFFLES_FILES:  # A batch draws on one file for each part as it is.
            return self.rebuild(step.ex_iterable, share, key, seed)
        if kind is _SHUFFLE:
            return Shuffle(
                step, self.rebuild(_unbatched(step.ex_iterable), share, key.below(0), seed_of(step)), key
            )
        if kind in _INTERLEAVES:
            mixed = Interleave(step, key, is_last=share.part == share.parts - 1)
            for number, source in enumerate(step.ex_iterables):
                below = key.below(number, partial(mixed.rounds, number))
                mixed.sources.append(self.rebuild(_unbatched(source), share, below, seed))
            return mixed
        rebuilt = copy.copy(step)
        if kind is _CHAIN:
            chained = _chained(step.ex_iterables, share)
            rebuilt.ex_iterables = [
                self.rebuild(step.ex_iterables[n], s, key.below(n), seed) for n, s in chained
            ]
            return rebuilt
        rounds = (lambda: rebuilt._state_dict["repeat_index"]) if kind is _REPEAT else None
        rebuilt.ex_iterable = self.rebuild(step.ex_iterable, share, key.below(0, rounds), seed)
        if kind in _MAPS and self._keys_calls and not _is_librarys(step):
            rebuilt.function, rebuilt.with_indices = _keyed(step.function, key), True
        return rebuilt


def _keyed(function: Callable[..., Any], key: StepKey) -> Callable[..., Any]:
    streams = Streams(key.seed)

    def keyed(*arguments: Any, **options: Any) -> Any:
        *given, index = arguments
        streams.key("stream map", *key.position(index[0] if isinstance(index, list) else index))
        return function(*given, **options)

    return keyed


def _replays_maps(step: Any, *, replayed: bool = False) -> bool:
    """Whether a resume runs some map again on samples that were delivered. It must then draw as it did."""
    kind = type(step)
    if kind in _MAPS and (replayed or step.batched):
        return True
    replayed |= kind in (_SHUFFLE, *_INTERLEAVES)
    return _splits(step) and any(_replays_maps(source, replayed=replayed) for source in _inputs(step))


def _chained(sources: list[Any], share: PartShare) -> list[tuple[int, PartShare]]:
    """A shuffle turns a chain into one source for each file, and those are dealt out whole."""
    if len(sources) >= share.parts and all(source.num_shards == 1 for source in sources):
        return [(n, PartShare(0, 1)) for n, slots in share.of(len(sources)) if slots.stop == share.parts]
    return [(number, share) for number in range(len(sources))]


def _splits(step: Any) -> bool:
    """Whether the step gives the same samples if its input is split. An unknown step may not."""
    kind = type(step)
    if kind in _MAPS:
        return not step.with_indices or step.is_batch_accumulate_arrow_table_function
    if kind is _SKIP:
        return is_source(step.ex_iterable)
    return is_source(step) or kind in _SPLIT_WITH_INPUT


def _is_librarys(step: Any) -> bool:
    """A map whose function the library calls in a way of its own."""
    return bool(step.with_indices or inspect.iscoroutinefunction(step.function))


def _unbatched(step: Any) -> Any:
    """Blocks take tables of any size."""
    only_rebatches = type(step) is _REBATCH and not (step.drop_last_batch or step.force_convert_to_arrow)
    return _unbatched(step.ex_iterable) if only_rebatches or type(step) is _SHUFFLES_FILES else step


def _last_step(dataset: Any) -> Any:
    if dataset._distributed is not None:
        raise ValueError(
            "The stream is already split by rank, which SplitStream does itself, by micro-batch. Remove "
            "split_dataset_by_node."
        )
    return dataset._ex_iterable


def _copied(step: Any) -> Any:
    """Steps hold their own position, so parts cannot share them."""
    copied = copy.copy(step)
    if hasattr(step, "ex_iterable"):
        copied.ex_iterable = _copied(step.ex_iterable)
    elif hasattr(step, "ex_iterables"):
        copied.ex_iterables = list(map(_copied, step.ex_iterables))
    return copied


def _steps(step: Any) -> Iterator[Any]:
    yield step
    for source in _inputs(step):
        yield from _steps(source)


def _inputs(step: Any) -> list[Any]:
    return [step.ex_iterable] if hasattr(step, "ex_iterable") else list(getattr(step, "ex_iterables", ()))
