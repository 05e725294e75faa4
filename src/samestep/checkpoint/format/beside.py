"""Weights that a checkpoint leaves to other safetensors files in its folder, such as `save_pretrained`'s.

They are found by their bytes, since those files may rename a tensor, or split it as a layer's experts are.
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.checkpoint.format.manifest import BESIDE
from samestep.checkpoint.store.folder import Slot
from samestep.storage import Storage
from samestep.weights.layout import DTYPES, TensorFile, as_bytes

_HEAD_BYTES = 16
# A file's path in the folder, and a tensor's name in it.
_Place = tuple[str, str]


class Beside(NamedTuple):
    """One process's finds: by tensor, its `shape` and the `places` of its runs of values."""

    root: Path
    tensors: dict[str, dict[str, Any]]


def find_beside(root: Path, tensors: Mapping[str, Tensor]) -> Beside:
    with ExitStack() as opened:
        paths = (path.relative_to(root).as_posix() for path in sorted(root.rglob("*.safetensors")))
        paths = (path for path in paths if Slot.parse(path.partition("/")[0]) is None)
        files = {
            p: TensorFile(opened.enter_context((root / p).open("rb")))
            for p in filter(BESIDE.fullmatch, paths)
        }
        by_head: dict[tuple[str, bytes], list[tuple[int, _Place]]] = {}
        for path, file in files.items():
            for key, entry in file.entries.items():
                if (size := entry["data_offsets"][1] - entry["data_offsets"][0]) >= _HEAD_BYTES:
                    by_head.setdefault((entry["dtype"], file.head(key, _HEAD_BYTES)), []).append(
                        (size, (path, key))
                    )
        for alike in by_head.values():
            alike.sort(reverse=True)

        def places_of(tensor: Tensor) -> list[_Place]:
            rest, places = as_bytes(tensor.detach().cpu()), list[_Place]()
            while len(rest):
                head = DTYPES[tensor.dtype], rest[:_HEAD_BYTES].numpy().tobytes()
                for size, (path, key) in by_head.get(head, ()):
                    if size <= len(rest) and torch.equal(as_bytes(files[path].read(key)), rest[:size]):
                        break
                else:
                    return []
                rest = rest[size:]
                places.append((path, key))
            return places

        found = {name: (list(tensor.shape), places_of(tensor)) for name, tensor in tensors.items()}
    return Beside(
        root, {n: {"shape": shape, "places": places} for n, (shape, places) in found.items() if places}
    )


def describe(finds: Iterable[Beside | None]) -> dict[str, Any]:
    """The manifest's field."""
    known = list(filter(None, finds))
    if not (tensors := {name: entry for each in known for name, entry in each.tensors.items()}):
        return {}
    paths = sorted({path for entry in tensors.values() for path, _ in entry["places"]})
    sums = map(Storage(known[0].root).measure, paths)
    files = {path: {"bytes": size, "sha256": text} for path, (size, text) in zip(paths, sums, strict=True)}
    return {"files": files, "tensors": tensors}
