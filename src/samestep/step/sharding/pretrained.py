"""Reads rows of a model's tensors from safetensors files, as Hugging Face writes them."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

_INDEX = "model.safetensors.index.json"


class Pretrained:
    """`location` is a file, an index of several, or a folder that has either."""

    def __init__(self, location: str | os.PathLike[str], model: nn.Module) -> None:
        self.location = Path(location)
        self._prefix = f"{getattr(model, 'base_model_prefix', '')}."
        self._homes: dict[str, Path] = {}
        try:
            for path in _files(self.location):
                with safe_open(path, "pt") as file:
                    self._homes |= dict.fromkeys(file.keys(), path)
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"shard cannot read weights={str(location)!r}: {error}. Give it a safetensors file, or the "
                "folder that save_pretrained or snapshot_download wrote."
            ) from error

    def find(self, names: Sequence[str]) -> str | None:
        """The files' key for a tensor that has these names in the model."""
        return next((key for name in names for key in self._spellings(name) if key in self._homes), None)

    def read(self, key: str, like: Tensor, rows: slice | None) -> Tensor:
        # Opened anew each time, since a mapping keeps every page that was read through it.
        with safe_open(self._homes[key], "pt") as file:
            stored = file.get_slice(key)
            if (shape := tuple(stored.get_shape())) != like.shape:
                raise ValueError(
                    f"{key} has the shape {shape} in {self._homes[key]}, and {tuple(like.shape)} in the "
                    "model. Build the model from the configuration that was saved with those weights."
                )
            if rows is not None and rows.start == rows.stop:
                return torch.empty((0, *shape[1:]), dtype=like.dtype, device="cpu")
            values: Tensor = file.get_tensor(key) if rows is None else stored[rows]
            return values.to(like.dtype, copy=True)

    def _spellings(self, name: str) -> Iterator[str]:
        """Files may hold a model with or without its head, and peft puts its wrappers into the names."""
        yield name
        bare = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
        yield from (bare, bare.removeprefix(self._prefix), self._prefix + bare)


def _files(location: Path) -> list[Path]:
    if location.is_dir():
        location /= _INDEX if (location / _INDEX).exists() else "model.safetensors"
    if location.suffix != ".json":
        return [location]
    names = json.loads(location.read_bytes())["weight_map"]
    return [location.parent / name for name in sorted(set(dict(names).values()))]
