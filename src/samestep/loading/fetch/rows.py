"""How many samples a micro-batch holds once `collate_fn` or `post_process` has had it.

A mean loss is weighted by that number. It follows from the one micro-batch alone, since anything learnt from
earlier ones would follow the process. Rows are not samples: pairs are stacked, and texts are packed. So it
departs from the samples given only where the result's rows can be seen to be some of them, or their repeats.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samestep.nested import children, is_container

_ARRAYS = (torch.Tensor, np.ndarray)
_DEEPEST, _MOST_FIELDS = 4, 8
# One field's value in each sample.
_Field = list[NDArray[Any]]


def is_empty(data: Any) -> bool:
    return all(leaf is None or _rows(leaf) == 0 for leaf in _leaves(data))


def after_collation(samples: Sequence[Any], data: Any) -> int:
    """None among the samples stands for one that could not be read."""
    kept = [sample for sample in samples if sample is not None] or list(samples)
    if (listed := _listed(kept, data)) is not None:
        return listed
    for count in (len(kept), len(samples)):
        if count in _lengths(data):
            return count
    return _samples_in(data, len(kept), zip(*map(_leaves, kept), strict=False))


def columns_of(data: Any, count: int) -> list[Any]:
    """What has a row for each sample. Take them before `post_process`, which may change `data` in place."""
    return [leaf for leaf in _leaves(data) if _rows(leaf) == count]


def after_processing(columns: list[Any], count: int, data: Any) -> int:
    return count if not columns or count in _lengths(data) else _samples_in(data, count, map(list, columns))


def _samples_in(data: Any, count: int, columns: Iterable[Sequence[Any]]) -> int:
    """`columns` has each field's value in each sample."""
    arrays = (_array(leaf) for leaf in _leaves(data))
    results = [array for array in arrays if array is not None and array.ndim]
    rows = {len(result) for result in results}
    if not results or (isinstance(data, list) and len(data) == count and len(rows) > 1):
        return count  # The latter is a list with an array for each sample.
    given = [field for column in columns if (field := _arrays(column))]
    if min(rows) > count:
        repeats = (
            given and len(rows) == 1 and all(any(_repeats(f, result) for result in results) for f in given)
        )
        return rows.pop() if repeats else count
    pairs = [(field, result) for result in results for field in given]
    if any(len(result) == 1 and result.size == _size(field) for field, result in pairs):
        return count
    fewer = [(field, result) for field, result in pairs if len(result) < count]
    for field, result in fewer:
        if result.ndim > 1 and all(value.shape == result.shape[1:] for value in field):
            return len(result)
    if any(_is_time_first(*pair) for pair in pairs):
        return count
    for field, result in fewer:
        if _is_padded(field, result) or (len(rows) == 1 and _is_chosen(field, result)):
            return len(result)
    return count


def _repeats(field: _Field, result: NDArray[Any]) -> bool:
    """Whether each row is one sample's value, as it is."""
    if any(value.shape != result.shape[1:] for value in field):
        return False
    values = {value.astype(result.dtype).tobytes() for value in field}
    return all(row.tobytes() in values for row in result)


def _is_time_first(field: _Field, result: NDArray[Any]) -> bool:
    return result.shape[1:2] == (len(field),) and _are_sequences(field, result.swapaxes(0, 1)[:4])


def _is_padded(field: _Field, result: NDArray[Any]) -> bool:
    """Packed rows, too, can start with one sequence. They leave none out."""
    return _are_sequences(field, result) and not _holds_all(field, result)


def _are_sequences(field: _Field, result: NDArray[Any]) -> bool:
    """Whether each row is one sequence, cut short or padded at one end."""
    if result.ndim < 2 or not all(value.ndim and value.shape[1:] == result.shape[2:] for value in field):
        return False
    values = deque(value for value in field if value.size)
    for row in result:
        # From the last match on, since rows mostly keep the samples' order.
        found = (at for at, v in enumerate(values) if _pads(row, v) or _pads(row[::-1], v[::-1]))
        if (at := next(found, None)) is None:
            return False
        values.rotate(-at)
    return True


def _pads(row: NDArray[Any], value: NDArray[Any]) -> bool:
    rest = row[len(value) :]
    return np.array_equal(row[: len(value)], value[: len(row)]) and bool((rest == rest[:1]).all())


def _is_chosen(field: _Field, result: NDArray[Any]) -> bool:
    """Whether each row is one sample's number, such as its label."""
    if result.size != len(result) or any(value.ndim for value in field):
        return False
    return bool(np.isin(result, np.array(field).astype(result.dtype)).all())


def _size(field: _Field) -> int:
    return sum(value.size for value in field)


def _holds_all(field: _Field, result: NDArray[Any]) -> bool:
    """By the samples' own values, which padding does not stand in for."""
    filler = result[:, -1].min() if result.size else 0
    return any((value != filler).any() for value in field) and not _missing(field, result)


def _missing(field: _Field, result: NDArray[Any]) -> int:
    """How many of the samples' values the result lacks."""
    values, given = np.unique(np.concatenate([value.ravel() for value in field]), return_counts=True)
    held = np.sort(result, axis=None)
    found = np.searchsorted(held, values, side="right") - np.searchsorted(held, values)
    return int(np.maximum(given - found, 0).sum())


def _listed(samples: list[Any], data: Any) -> int | None:
    """The length of a list of the samples themselves, or of one of their arrays each."""
    for group in (data, *children(data)):
        if isinstance(group, list | tuple) and group:
            own = {id(sample) for sample in samples}
            if all(id(item) in own for item in group):
                return len(group)
            if group is not data and isinstance(group[0], _ARRAYS) and len(group) <= len(samples):
                own = {id(child) for sample in samples for child in children(sample)}
                if all(id(item) in own for item in group):
                    return len(group)
    return None


def _lengths(data: Any, depth: int = 0) -> Iterator[int]:
    """Of everything that could have a row for each sample."""
    if (rows := _rows(data)) is not None:
        yield rows
    elif depth < _DEEPEST:
        inner = children(data)
        if isinstance(data, list | tuple):
            # A few arrays side by side are the micro-batch's fields.
            if depth or len(data) > _MOST_FIELDS or not any(isinstance(child, _ARRAYS) for child in data):
                yield len(data)
            inner = inner[:_MOST_FIELDS]
        for child in inner:
            yield from _lengths(child, depth + 1)


def _rows(value: Any) -> int | None:
    if not (isinstance(value, _ARRAYS) and value.ndim):
        return None
    return value.size(0) if isinstance(value, torch.Tensor) else len(value)  # A nested tensor has no shape.


def _leaves(data: Any, depth: int = 0) -> Iterator[Any]:
    """A list of numbers is one leaf."""
    numbers = isinstance(data, list) and data and isinstance(data[0], Number)
    if numbers or depth == _DEEPEST or not is_container(data):
        yield data
    else:
        for child in children(data):
            yield from _leaves(child, depth + 1)


def _arrays(values: Sequence[Any]) -> _Field:
    """Empty unless all are numbers."""
    arrays = [array for array in map(_array, values) if array is not None]
    return arrays if len(arrays) == len(values) else []


def _array(value: Any) -> NDArray[Any] | None:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_meta or value.is_complex():
            return None
        is_known = not value.is_floating_point() or value.dtype in (torch.float32, torch.float64)
        return (value if is_known else value.float()).numpy(force=True)
    if not isinstance(value, np.ndarray | Number | list):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):  # A list that only starts with a number.
        return None
    return array if array.dtype.kind in "biuf" else None
