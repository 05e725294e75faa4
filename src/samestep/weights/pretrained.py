"""Reads rows of a model's tensors from safetensors files, as Hugging Face writes them."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from samestep.weights.conversions import Conversions

_INDEX = "model.safetensors.index.json"
# What peft's wrappers put into a name.
_PEFT = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


class Pretrained:
    """`location` is a file, an index of several, or a folder that has either."""

    def __init__(self, location: str | os.PathLike[str], model: nn.Module) -> None:
        self.location, self._model = Path(location), model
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

    def rows_of(
        self, names: Mapping[Tensor, list[str]], rows: Mapping[Tensor, slice], *, convert: bool = True
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each of the model's tensors that the files have, its `rows`, or all of it if it has none."""
        by_name: dict[str, list[Tensor]] = {}
        for tensor, own in names.items():
            for name in map(_bare, own):
                by_name.setdefault(name, []).append(tensor)
        conversions = Conversions(self._model if convert else None, by_name, self._homes, self._whole)
        left = dict(names)
        for name, whole in conversions.merged():
            for tensor in by_name.get(name, ()):
                left.pop(tensor, None)
                yield tensor, self._cut(name, whole, whole.shape, tensor, rows.get(tensor))
        for tensor, own in left.items():
            if key := next(filter(None, map(conversions.keys.get, self._spellings(own))), None):
                yield tensor, self.read(key, tensor, rows.get(tensor))

    def read(self, key: str, like: Tensor, rows: slice | None) -> Tensor:
        # Opened anew each time, since a mapping keeps every page that was read through it.
        with safe_open(self._homes[key], "pt") as file:
            stored = file.get_slice(key)
            return self._cut(key, stored, stored.get_shape(), like, rows)

    def _whole(self, key: str) -> Tensor:
        with safe_open(self._homes[key], "pt") as file:
            whole: Tensor = file.get_tensor(key)
            return whole

    def _cut(self, key: str, stored: Any, shape: Sequence[int], like: Tensor, rows: slice | None) -> Tensor:
        if tuple(shape) != like.shape:
            raise ValueError(
                f"{key} has the shape {tuple(shape)} in {self.location}, and {tuple(like.shape)} in the "
                "model. Build the model from the configuration that was saved with those weights."
            )
        if rows is not None and rows.start == rows.stop:
            return torch.empty((0, *shape[1:]), dtype=like.dtype, device="cpu")
        values: Tensor = stored[... if rows is None else rows]
        return values.to(like.dtype, copy=True)

    def _spellings(self, names: Sequence[str]) -> Iterator[str]:
        """Files may hold a model with or without its head."""
        prefix = f"{getattr(self._model, 'base_model_prefix', '')}."
        for name in names:
            yield from (name, bare := _bare(name), bare.removeprefix(prefix), prefix + bare)
            if hasattr(self._model, "prompt_encoder"):  # peft wraps a model once less for prompt tuning.
                yield name.removeprefix("base_model.")


def _bare(name: str) -> str:
    return _PEFT.sub("", name)


def _files(location: Path) -> list[Path]:
    if location.is_dir():
        single, index = location / "model.safetensors", location / _INDEX
        # As from_pretrained does. Times cannot choose, since a copy changes them, but they raise a doubt.
        location = index if index.exists() and not single.exists() else single
        is_doubtful = location == single and index.exists() and index.stat().st_mtime > single.stat().st_mtime
        if is_doubtful and _differ(single, [path for path in _files(index) if path.exists()]):
            raise ValueError(f"{single.name} and the newer {_INDEX} hold different weights. Name one of them")
    if location.suffix != ".json":
        return [location]
    names = json.loads(location.read_bytes())["weight_map"]
    return [location.parent / name for name in sorted(set(dict(names).values()))]


def _differ(single: Path, parts: list[Path]) -> bool:
    """By the first row of each tensor."""
    with safe_open(single, "pt") as one:
        for path in parts:
            with safe_open(path, "pt") as other:
                for key in set(one.keys()).intersection(other.keys()):
                    both = one.get_slice(key), other.get_slice(key)
                    rows = [each[:1] if each.get_shape() else each[...] for each in both]
                    if not torch.equal(rows[0].to(rows[1].dtype), rows[1]):
                        return True
    return False
