"""A model's weights as one plain safetensors file, which needs no samestep to read."""

import json
import os
import posixpath
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import fsspec
import safetensors.torch
import torch
from torch import Tensor, nn

from samestep.checkpoint.format.parts import DTYPES
from samestep.checkpoint.store.folder import Folder
from samestep.errors import CheckpointError
from samestep.runtime.comm.joint_work import all_or_none
from samestep.runtime.run import require_context
from samestep.step.digest import as_bytes
from samestep.step.dtensors import is_sharded, local, own_rows, whole
from samestep.step.sharding.pretrained import Pretrained

_CODES = DTYPES | {torch.complex64: "C64"}
_SAVING = "saving sharded weights"
_LONGEST_HEADER = 10**8  # The format's own limit.


class Header(NamedTuple):
    names: set[str]
    facts: dict[str, str]


def save_weights(state: Mapping[str, Any], location: str | os.PathLike[str], **facts: str) -> None:
    """Replace the file at a path or URL in one go. A tied weight is stored under each of its names."""
    stream_weights(state, state.__getitem__, location, **facts)


def stream_weights(
    forms: Mapping[str, Tensor], read: Callable[[str], Tensor], location: str | os.PathLike[str], **facts: str
) -> None:
    """As `save_weights`, holding one tensor at a time, which the library's writer cannot.

    The tensors of `forms` give only the types and shapes. `facts` become the file's metadata.
    """
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **facts}}
    size = 0
    for name in _in_file_order(forms):
        if (form := forms[name]).dtype not in _CODES:
            raise CheckpointError(f"{name!r} is of {form.dtype}, which a safetensors file does not hold.")
        offsets = [size, size := size + form.numel() * form.dtype.itemsize]
        entries[name] = {"dtype": _CODES[form.dtype], "shape": form.shape, "data_offsets": offsets}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    folder, name = _split(location)
    with folder.publishing(name) as path, path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in _in_file_order(forms):
            file.write(as_bytes(read(name).detach().to_dense()).cpu().numpy().data)


def save_sharded_weights(state: Mapping[str, Any], location: str | os.PathLike[str], **facts: str) -> None:
    """A joint call, in which rank 0 writes the file as it gathers each tensor. A failure raises on all."""
    group = require_context(_SAVING).group

    def write() -> None:
        gathered = (whole(state[name], _SAVING, to=0) for name in _in_file_order(state))
        try:
            if group.rank == 0:
                stream_weights(state, lambda _: next(gathered), location, **facts)
        finally:
            for _ in gathered:  # The others cannot know of a failure before the end.
                pass

    doing = f"Saving {os.fspath(location)} failed"
    all_or_none(CheckpointError, partial(group.gather, _SAVING), doing, write)


def load_sharded_weights(model: nn.Module, location: str | os.PathLike[str]) -> None:
    """From a local file or folder, of which each process reads its rows. What it lacks stays as it is."""
    files = Pretrained(location, model)
    for name, tensor in model.state_dict().items():
        if name in files:
            local(tensor).copy_(files.read(name, tensor, own_rows(tensor) if is_sharded(tensor) else None))


def load_weights(location: str | os.PathLike[str]) -> dict[str, Tensor]:
    folder, name = _split(location)
    return safetensors.torch.load(folder.read(name))


def read_header(location: str | os.PathLike[str]) -> Header | None:
    """None if there is no such file. One in another format has no names and no facts."""
    folder, name = _split(location)
    try:
        with folder.open(name) as file:
            entries = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)))
        facts = {key: str(value) for key, value in entries.pop("__metadata__", {}).items()}
        return Header(set(entries), facts)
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


def _in_file_order(forms: Mapping[str, Any]) -> list[str]:
    """Wider types go first, which aligns every tensor without the gaps that the format forbids."""
    _check_named_tensors(forms)
    return sorted(forms, key=lambda name: -forms[name].dtype.itemsize)


def _check_named_tensors(state: Mapping[str, object]) -> None:
    for name, value in state.items():
        if not isinstance(value, Tensor) or not isinstance(name, str):
            raise CheckpointError(
                f"{name!r} is a {type(value).__name__}, and a plain safetensors file holds only named "
                "tensors."
            )


def _split(location: str | os.PathLike[str]) -> tuple[Folder, str]:
    parent, name = posixpath.split(os.fspath(location))
    return Folder(parent or "."), name
