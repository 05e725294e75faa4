"""A model's weights as one plain safetensors file, at a path or URL, which needs no samestep to read."""

import os
import posixpath
from collections.abc import Callable, Mapping
from itertools import count
from typing import NamedTuple

import fsspec
from torch import Tensor

from samestep.runtime import fence
from samestep.storage import file_at
from samestep.weights.layout import FileLayout, TensorFile, as_bytes


class Header(NamedTuple):
    names: set[str]
    metadata: dict[str, str]


def save_weights(
    state: Mapping[str, Tensor],
    location: str | os.PathLike[str],
    read: Callable[[str], Tensor] | None = None,
    /,
    **metadata: str,
) -> None:
    """Replace the file in one go. A tied weight is stored under each of its names.

    With `read`, `state` gives only the types and shapes, and one tensor is held at a time.
    """
    layout, read = FileLayout(state, {"format": "pt", **metadata}), read or state.__getitem__
    folder, file_name = file_at(location)
    local = folder.local if fence.has_hosts() else None
    writing = fence.replacing(local / file_name) if local else folder.publishing(file_name)
    with writing as path, path.open("wb") as file:
        file.write(layout.header)
        for name in layout.places:
            file.write(as_bytes(read(name).detach().to_dense()).cpu().numpy().data)


def load_weights(location: str | os.PathLike[str]) -> dict[str, Tensor]:
    folder, file_name = file_at(location)
    with folder.open(file_name) as file:
        tensors = TensorFile(file)
        return {name: tensors.read(name) for name in tensors.entries}


def read_header(location: str | os.PathLike[str]) -> Header | None:
    """None if there is no such file. One in another format has no names and no metadata."""
    folder, file_name = file_at(location)
    try:
        with folder.open(file_name) as file:
            tensors = TensorFile(file)
        return Header(set(tensors.entries), tensors.metadata)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, AttributeError, RecursionError):
        return Header(set(), {})


def set_aside(location: str) -> str:
    """Rename `a.safetensors` to `a-1.safetensors`, or the next that is free, and return that name."""
    files, path = fsspec.url_to_fs(location)
    stem, suffix = posixpath.splitext(path)
    free = next(name for number in count(1) if not files.exists(name := f"{stem}-{number}{suffix}"))
    files.mv(path, free)
    return str(posixpath.basename(free))
