"""What a `Loader` takes as a dataset, and what it does not."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

_LONGEST_PATH = 4096


def is_stream(dataset: Any) -> bool:
    if isinstance(dataset, IterableDataset):
        return True
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        return False
    if hasattr(dataset, "__iter__") and not isinstance(dataset, Iterator | set | frozenset):
        return True
    raise TypeError(
        "Loader needs a dataset with __len__ and __getitem__, or one that can be iterated again in the same "
        f"order, such as an IterableDataset. A {type(dataset).__name__} is neither."
    )


def check_dataset(dataset: Any, *, speaks: bool) -> None:
    """Refuses what could never have been meant as a dataset, and warns of what seldom is."""
    kind, doubt = type(dataset).__name__, None
    if (isinstance(dataset, os.PathLike) and not hasattr(dataset, "__len__")) or _names_a_file(dataset):
        raise TypeError(
            f"Loader takes a dataset, not the path {os.fsdecode(dataset)!r:.100}. Read it first, with "
            "datasets.load_dataset, TarShards, TokenWindows or a Dataset of your own."
        )
    if isinstance(dataset, str | bytes):
        doubt = (
            f"Loader's dataset is the {kind} {dataset[:40]!r}, so each sample is one character. If it names "
            "data, load that first. To train on its characters, pass list(...) of it."
        )
    elif isinstance(dataset, DataLoader) and dataset.batch_sampler is not None:
        doubt = (
            "Loader's dataset is a DataLoader, so each sample is a whole batch, which is batched again. Give "
            "Loader the dataset itself, with the DataLoader's batch_size, sampler and collate_fn."
        )
    elif _has_names(dataset):
        raise TypeError(
            f"Loader takes one dataset, not a {kind} with the keys {list(dataset)[:5]}. Choose a split, as "
            f"in dataset[{next(iter(dataset))!r}], or make samples of columns with StackDataset(**columns)."
        )
    if doubt and speaks:
        warnings.warn(doubt, stacklevel=3)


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
