"""Small summaries of values, from which to tell later whether and how they changed."""

import itertools
import operator
import zlib
from collections import deque
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.runtime.checksum import checksum

# Of a larger array, about this many values are looked at.
_SAMPLED = 2**16
_ENDS = 4
_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(range(0))), type(iter(())))


class Mark(NamedTuple):
    """A count has its number as `size`. An array or a list has its shape or length there."""

    kind: Literal["nothing", "count", "values", "other"]
    size: Any = None
    content: object = None


NOTHING = Mark("nothing")


def mark(value: Any, depth: int = 0) -> Mark:
    kind = type(value)
    if value is None:
        return NOTHING
    if issubclass(kind, int | np.integer):
        return Mark("count", int(value))
    if issubclass(kind, float | np.floating):
        return Mark("values", (), float(value).hex())
    if is_plain_tensor(value):
        if value.numel() == 1 and not (value.is_floating_point() or value.is_complex()):
            return Mark("count", int(value))
        return Mark("values", tuple(value.shape), _tensor_content(value))
    if kind is np.ndarray and not value.dtype.hasobject:
        sample = value.flat[:: value.size // _SAMPLED + 1]
        return Mark("values", value.shape, zlib.crc32(sample.tobytes()))
    if kind is itertools.count and (text := repr(value)[len("count(") : -1].partition(",")[0]).isdigit():
        return Mark("count", int(text))
    if kind in _ITERATORS:
        return Mark("count", operator.length_hint(value))
    if kind in (list, deque, tuple) and depth < 2:
        ends = [*itertools.islice(value, _ENDS), *itertools.islice(reversed(value), _ENDS)]
        marks = tuple(mark(item, depth + 1) for item in ends)
        # A tuple of whole numbers is a shape, which caches keep as their key.
        if kind is not tuple or any(item.kind == "values" for item in marks):
            return Mark("values", (len(value),), marks)
    return Mark("other")


def is_plain_tensor(value: object) -> bool:
    """One whose bits can be read as they lie."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def _tensor_content(tensor: Tensor) -> object:
    if tensor.numel() <= _SAMPLED:
        return int(checksum(tensor))
    places = torch.arange(0, tensor.numel(), tensor.numel() // _SAMPLED + 1, device=tensor.device)
    sample = tensor.detach()[torch.unravel_index(places, tensor.shape)]
    # A write to a few rows may miss the sample, but it counts as a version.
    return int(checksum(sample)), 0 if tensor.is_inference() else tensor._version
