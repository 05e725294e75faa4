"""What a `Loader` takes as a dataset and as options, and what it does not."""

import os
import re
import signal
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from samestep.arguments import whole_number
from samestep.loading.sources.split import SplitStream
from samestep.order.curriculum import Curriculum
from samestep.order.plan import checked_batch
from samestep.runtime.link import current_link

_LONGEST_PATH = 4096


def is_stream(dataset: Any) -> bool:
    if isinstance(dataset, IterableDataset | SplitStream):
        return True
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        return False
    if hasattr(dataset, "__iter__") and not isinstance(dataset, Iterator | set | frozenset):
        return True
    raise TypeError(
        "Loader needs a dataset with __len__ and __getitem__, or one that can be iterated again in the same "
        f"order, such as an IterableDataset. A {type(dataset).__name__} is neither."
    )


def check_dataset(dataset: Any, taker: str) -> None:
    """Refuses what was not meant as a dataset."""
    kind = type(dataset).__name__
    if (isinstance(dataset, os.PathLike) and not hasattr(dataset, "__len__")) or _names_a_file(dataset):
        raise TypeError(
            f"{taker} takes a dataset, not the path {os.fsdecode(dataset)!r:.100}. Read it first, with "
            "datasets.load_dataset, TarShards, TokenWindows or a Dataset of your own."
        )
    if isinstance(dataset, str | bytes):
        raise TypeError(
            f"{taker}'s dataset is the {kind} {dataset[:40]!r}, so each sample is one character. If it names "
            "data, load that first. To train on its characters, pass list(...) of it."
        )
    if isinstance(dataset, DataLoader) and dataset.batch_sampler is not None:
        raise TypeError(
            "Loader's dataset is a DataLoader, so each sample is a whole batch, which is batched again. Give "
            "Loader the dataset itself, with the DataLoader's batch_size, sampler and collate_fn."
        )
    if _has_names(dataset):
        raise TypeError(
            f"{taker} takes one dataset, not a {kind} with the keys {list(dataset)[:5]}. Choose a split, as "
            f"in dataset[{next(iter(dataset))!r}], or make samples of columns with StackDataset(**columns)."
        )


def checked_sizes(
    batch_size: int | None, micro_batches: int, drop_last: bool, given: list[str]
) -> tuple[int | None, int]:
    """`given` names those of `sampler`, `batch_sampler` and `lengths` that the loader has."""
    if "batch_sampler" not in given:
        if batch_size is None:
            raise TypeError("Loader needs batch_size, the samples in a step over all processes.")
        return checked_batch(batch_size, micro_batches)
    others = [*given, *["batch_size"] * (batch_size is not None), *["drop_last"] * drop_last]
    if others := [name for name in others if name != "batch_sampler"]:
        raise ValueError(f"batch_sampler makes each step's whole batch, so leave out {' and '.join(others)}.")
    return None, whole_number("micro_batches", micro_batches, 1)


def check_processes(processes: int, micro_batches: int) -> None:
    if (link := current_link()) is not None and link.round.has_hosts:
        link.tell("limit", processes=micro_batches)
        if processes > micro_batches:
            signal.pause()  # The launchers start fewer.
    if processes > micro_batches:
        raise ValueError(
            f"{processes} processes are more than micro_batches={micro_batches}, and each needs one. Start "
            f"at most {micro_batches} processes, or raise micro_batches (which changes the bits)."
        )


def check_types(curriculum: object, **functions: object) -> None:
    if not isinstance(curriculum, Curriculum | None):
        raise TypeError(
            f"curriculum must be a Curriculum, not {type(curriculum).__name__}. Build one with "
            "Curriculum(schedule, ...) or Curriculum.from_config(config)."
        )
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r:.60}.")


def check_stream(given: list[str], *, filters: bool, skips: bool) -> None:
    if given:
        raise ValueError(
            f"{given[0]}= needs a map-style dataset, since a stream cannot be read by index. Load it without "
            "streaming=True, or choose and group its samples inside the stream."
        )
    if filters:
        raise ValueError("A curriculum that filters samples needs a map-style dataset, not a stream.")
    if skips:
        raise ValueError(
            "on_error='skip' needs a map-style dataset, since a stream that raises cannot go on. Catch "
            "the error inside the stream."
        )


def _names_a_file(text: Any) -> bool:
    if not isinstance(text, str | bytes) or len(text) > _LONGEST_PATH:
        return False
    return os.path.exists(text) or bool(
        re.fullmatch(r"\S*(/\S*|\.[A-Za-z]\w*)", repr(text).lstrip("b")[1:-1])
    )


def _has_names(dataset: Any) -> bool:
    """A subclass that indexes in its own way may well take numbers."""
    if not isinstance(dataset, Mapping) or not dataset:
        return False
    stock = type(dataset).__module__.partition(".")[0] in (
        "builtins",
        "collections",
        "datasets",
        "transformers",
    )
    return stock and isinstance(next(iter(dataset)), str) and 0 not in dataset
