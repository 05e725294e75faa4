"""A model's weights as one plain safetensors file, which needs no samestep to read."""

import os
import posixpath
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from samestep.checkpoint.errors import CheckpointError
from samestep.checkpoint.folder import Folder


def save_weights(state: Mapping[str, object], location: str | os.PathLike[str]) -> None:
    """Replace the file at a path or URL in one go. A tied weight is stored under each of its names."""
    tensors, storages = {}, set()
    for name, value in state.items():
        if not isinstance(value, Tensor) or not isinstance(name, str):
            raise CheckpointError(
                f"{name!r} is a {type(value).__name__}, and a plain safetensors file holds only named "
                "tensors."
            )
        tensor = value.detach().to_dense().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    folder, name = _split(location)
    with folder.publishing(name) as path:
        path.touch()
        mode = path.stat().st_mode  # What the umask allows. The library would let only the owner read it.
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
        path.chmod(mode)


def load_weights(location: str | os.PathLike[str]) -> dict[str, Tensor]:
    folder, name = _split(location)
    return safetensors.torch.load(folder.read(name))


def _split(location: str | os.PathLike[str]) -> tuple[Folder, str]:
    parent, name = posixpath.split(os.fspath(location))
    return Folder(parent or "."), name
