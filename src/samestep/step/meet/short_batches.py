"""Evens out an epoch's last batch, for code that gathers rows and so needs as many on every rank."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from samestep.loading.batch import MicroBatch
from samestep.nested import children, is_container, with_children


def even_size(counts: Mapping[int, int]) -> int:
    """The size that keeps most samples, if longer micro-batches are cut to it and shorter ones left out."""
    return max(sorted(set(counts.values())), key=lambda size: size * sum(n >= size for n in counts.values()))


def shortened(part: MicroBatch, size: int) -> MicroBatch:
    if part.count == size:
        return part
    rows = None if part.rows is None else size
    return replace(
        part, indices=part.indices[:size], data=_first_rows(part.data, part.count, size), rows=rows
    )


def _first_rows(data: Any, count: int, size: int) -> Any:
    if isinstance(data, Tensor | np.ndarray):
        return data[:size] if _has_rows(data, count) else data
    if not is_container(data):
        return data
    items = children(data)
    if type(data) in (list, tuple) and len(items) == count and not any(_has_rows(x, count) for x in items):
        return data[:size]  # One item for each sample.
    return with_children(data, [_first_rows(item, count, size) for item in items])


def _has_rows(data: Any, count: int) -> bool:
    if isinstance(data, Tensor | np.ndarray):
        return data.ndim > 0 and len(data) == count
    return is_container(data) and any(_has_rows(item, count) for item in children(data))
