"""Short names for what a dataset holds, which a resume compares. They stay the same when the data moves."""

import hashlib
from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from samestep.loading.sources.members import attributes_of, is_from_datasets, members_of
from samestep.order.seeds import fingerprint
from samestep.shards.dataset import TarShards, deep_digest, head_digest
from samestep.shards.tokens import TokenWindows, digest_of_tokens

# An array up to this size is read whole, and a larger one at places spread over it.
_WHOLE_BYTES = 16 * 2**20
_PROBED_VALUES = 4096
_PROBED_SAMPLES = 256
_DEEPEST, _MOST_VALUES, _MOST_COLUMNS = 16, 10**6, 64
# WebDataset adds the path of this host's copy.
HOSTS_OWN = ("__url__", "__local_path__")
_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def fingerprints_in(dataset: Any, name: str = "the dataset", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each under a phrase that names it, which checkpoints store. None of the user's code runs."""
    if (deep := deep_digest(dataset)) is not None:
        yield f"the samples of {name}", deep
    if (found := _of_data(dataset)) is not None:
        yield name, found
        return
    if isinstance(dataset, Subset):
        yield f"the indices of {name}", _of_array(_as_indices(dataset.indices))
    members = members_of(dataset) if depth < _DEEPEST else []
    for number, member in enumerate(members):
        inner = f"source {number} of {name}" if len(members) > 1 else name
        yield from fingerprints_in(member, inner, depth + 1)
    if isinstance(dataset, Subset | TarShards) or not _is_indexed(dataset):
        return
    for attribute, value in fields_of(dataset):
        # A list of another length, or a cache, may hold anything.
        holds_samples = not isinstance(value, list | tuple | range) or len(value) == len(dataset)
        is_other = "cache" not in attribute.lower() and not any(value is member for member in members)
        if holds_samples and is_other and (found := _of_data(value)) is not None:
            yield f"the attribute {attribute!r} of {name}", found


def is_attribute(name: str) -> bool:
    """Whether this fingerprint is of an attribute, which may be a buffer or a cache and no data."""
    return name.startswith("the attribute")


def fields_of(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Its attributes, and the columns of those that are dicts, as a tokenizer's output is."""
    for name, value in attributes_of(dataset).items():
        yield name, value
        if isinstance(value, dict | UserDict) and len(value) <= _MOST_COLUMNS:
            yield from ((f"{name}.{key}", item) for key, item in value.items() if isinstance(key, str))


def digest(samples: list[Any], *, movable: bool = False) -> str:
    """Of the plain values in these samples.

    With `movable`, a path counts by its last part only, and a long array or list by values spread over it.
    """
    hashed = hashlib.blake2b(digest_size=6)
    pending, seen = [(sample, 0) for sample in samples], 0
    while pending and not (movable and seen > _MOST_VALUES):
        (value, depth), seen = pending.pop(), seen + 1
        if isinstance(value, Mapping) and depth < _DEEPEST:
            pending += [(v, depth + 1) for key, v in value.items() if key not in HOSTS_OWN]
        elif isinstance(value, list | tuple) and depth < _DEEPEST:
            pending += [(item, depth + 1) for item in (_thinned(value) if movable else value)]
        elif isinstance(value, torch.Tensor) and _is_plain(value):
            flat = _thinned(value.detach().flatten()) if movable else value.detach().flatten()
            raw = flat.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            hashed.update(raw.numpy().tobytes())
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            hashed.update((_thinned(np.reshape(value, -1)) if movable else value).tobytes())
        elif isinstance(value, str) and movable:
            hashed.update(repr(without_folder(value)).encode())
        elif isinstance(value, bytes | str | int | float):
            hashed.update(value if isinstance(value, bytes) else repr(value).encode())
    return hashed.hexdigest()


def _thinned(values: Any) -> Any:
    return values[:: len(values) // _PROBED_SAMPLES + 1] if len(values) > _PROBED_SAMPLES else values


def _of_data(data: Any) -> str | None:
    if isinstance(data, TokenWindows):
        return digest_of_tokens(data)
    if isinstance(data, TarShards):
        return head_digest(data)
    if isinstance(data, TensorDataset):
        return fingerprint(*(str(_of_data(tensor)).encode() for tensor in data.tensors))
    if isinstance(data, torch.Tensor):
        return _of_array(data) if _is_plain(data) else None
    if isinstance(data, np.ndarray) and data.dtype.kind not in "OU":
        return _of_array(data)
    if isinstance(data, list | tuple | range) or (isinstance(data, np.ndarray) and data.ndim):
        probed = (data[place] for place in spread(len(data), _PROBED_SAMPLES))
        return digest([str(s) if isinstance(s, np.str_) else s for s in probed], movable=True)
    if hasattr(type(data), "iloc"):  # pandas
        return _of_data(data.iloc[spread(len(data), _PROBED_SAMPLES)].to_numpy().tolist())
    if is_from_datasets(data, "Dataset"):
        # As Arrow, which decodes nothing and leaves out any transform.
        rows = data.with_format("arrow")[spread(len(data), _PROBED_SAMPLES)] if len(data) else None
        return digest(
            [] if rows is None else rows.select(sorted(rows.column_names)).to_pylist(), movable=True
        )
    return None


def _of_array(array: Any) -> str:
    shape = tuple(array.shape)
    if array.nbytes > _WHOLE_BYTES:
        places = np.unravel_index(spread(int(np.prod(shape)), _PROBED_VALUES), shape)
        # PyTorch cannot index every unsigned type, and NumPy lacks some of its floats.
        array = (array.view(_SAME_WIDTH[array.itemsize]) if isinstance(array, torch.Tensor) else array)[
            places
        ]
    return digest([repr(shape), array])


def _as_indices(indices: Any) -> Any:
    """The same for a list, a range and a tensor."""
    if isinstance(indices, torch.Tensor):
        indices = indices.cpu().numpy()
    if len(indices) > _WHOLE_BYTES // 8:
        indices = [indices[place] for place in spread(len(indices), _PROBED_VALUES)]
    return np.asarray(indices)


def spread(length: int, count: int) -> list[int]:
    """Both ends, and places between them."""
    if length <= count:
        return list(range(length))
    return [number * (length - 1) // (count - 1) for number in range(count)]


def _is_indexed(dataset: Any) -> bool:
    return hasattr(type(dataset), "__len__") and not isinstance(dataset, IterableDataset)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def without_folder(text: str) -> str:
    """The last part of what looks like a path, and any other text whole."""
    is_path = "/" in text[:2] or len(text.split(maxsplit=1)) <= 1
    return text.rpartition("/")[2] if is_path else text
