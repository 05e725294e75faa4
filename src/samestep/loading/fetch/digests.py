"""Short names for all the values in a micro-batch, by which two fetches are compared."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.loading.isolation import is_out_of_reach
from samestep.loading.sources.fingerprints import HOSTS_OWN, without_folder
from samestep.nested import is_container, named_children
from samestep.order.seeds import fingerprint
from samestep.runtime.devices.checksum import checksum, is_plain_tensor
from samestep.runtime.objects.members import attributes
from samestep.runtime.objects.walk import MAX_DEPTH

_HOSTS_OWN = {f"[{key!r}]" for key in HOSTS_OWN}


def values_in(data: Any, ignored: Collection[int] = ()) -> dict[str, object]:
    """By path, and by bits, so that NaN equals itself. What has no value that can be read is left out.

    Args:
        ignored: The ids of objects that a sample may refer to and that are not its own, such as its dataset.
    """
    return dict(_values("", data, set(ignored), 0))


def digest_of(data: Any, ignored: Collection[int] = ()) -> str:
    return fingerprint(repr(sorted(values_in(data, ignored).items())).encode())


def _values(path: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, object]]:
    if is_out_of_reach(value):
        return
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested and is_plain_tensor(value := _bare(value)):
            yield path, (tuple(value.shape), str(value.dtype), int(checksum(value)))
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OU":
        yield path, (value.shape, str(value.dtype), zlib.crc32(value.tobytes()))
    elif isinstance(value, str):
        yield path, without_folder(value)
    elif isinstance(value, bytes):
        yield path, zlib.crc32(value)
    elif value is None or isinstance(value, int | float):
        yield path, repr(value)
    elif type(value) is list and set(map(type, value)) <= {int, float}:
        yield path, zlib.crc32(repr(value).encode())
    elif str(type(value).__module__).startswith("PIL.") and hasattr(value, "tobytes"):
        yield path, zlib.crc32(value.tobytes())
    elif depth < MAX_DEPTH:
        for name, child in _children(value, seen):
            yield from _values(path + name, child, seen, depth + 1)


def _bare(tensor: Tensor) -> Tensor:
    """Such as torchvision's images. A subclass that wraps other tensors has no bits of its own."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor if is_wrapper else tensor.as_subclass(Tensor)


def _children(value: Any, seen: set[int]) -> Iterable[tuple[str, Any]]:
    if isinstance(value, np.ndarray):
        value = list(value.flat)
    if not isinstance(value, Mapping | list | tuple):
        if id(value) in seen:
            return ()
        seen.add(id(value))
    if is_container(value):
        return (pair for pair in named_children(value) if pair[0] not in _HOSTS_OWN)
    return ((f".{name}", item) for name, item in attributes(value).items())
