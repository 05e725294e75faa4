"""Turns state into JSON and named tensors, and back. Loading builds only the types listed here."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.checkpoint.errors import CheckpointError
from samestep.checkpoint.parts import DTYPES

MAX_DEPTH = 64
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
# Types that their text describes exactly.
_TEXTS = {"float": float, "complex": complex, "path": Path, "device": torch.device}
_TORCH_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class Encoder:
    """Collects `tensors` by path. They are the live ones, and a tied one appears once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[tuple[object, ...], str] = {}

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if depth > MAX_DEPTH:
            raise CheckpointError(
                f"Cannot save {path[:80]}...: it is nested over {MAX_DEPTH} deep, or contains itself."
            )
        if kind in (list, deque, *_COLLECTIONS.values()):
            items = [self.encode(item, f"{path}/{at}", depth + 1) for at, item in enumerate(value)]
            if kind is deque:
                return {"$": "deque", "items": items, "maxlen": value.maxlen}
            return items if kind is list else {"$": kind.__name__, "items": items}
        if kind in _MAPPINGS.values() or (
            kind is defaultdict and value.default_factory in _FACTORIES.values()
        ):
            return self._mapping(value, path, depth + 1)
        if kind in (Tensor, nn.Parameter):
            return self._tensor(value.detach(), path)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
            raw = torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8))
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"$": "numpy", "name": self._name(raw, path), "dtype": value.dtype.str, "shape": shape}
        if kind is bytes:
            return {"$": "bytes", "text": base64.b64encode(value).decode()}
        if kind in (float, complex, torch.device, torch.dtype) or isinstance(value, Path):
            return {"$": "path" if isinstance(value, Path) else kind.__name__, "text": str(value)}
        raise _refusal(path, f"a {kind.__name__}")

    def _mapping(self, value: Any, path: str, depth: int) -> Any:
        if type(value) is dict and "$" not in value and all(type(key) is str for key in value):
            return {key: self.encode(item, f"{path}/{key}", depth) for key, item in value.items()}
        items = [
            [self.encode(key, f"{path}/key", depth), self.encode(item, f"{path}/{key}", depth)]
            for key, item in value.items()
        ]
        encoded = {"$": type(value).__name__, "items": items}
        if isinstance(value, defaultdict) and value.default_factory:
            encoded["factory"] = value.default_factory.__name__
        if hasattr(value, "_metadata"):  # The modules' versions, which load_state_dict consults.
            encoded["metadata"] = self.encode(dict(value._metadata), path, depth)
        return encoded

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_complex() and not tensor.is_sparse:
            return {"$": "as_complex", "real": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        if tensor.is_sparse:
            indices, values = (self._tensor(part, path) for part in (tensor._indices(), tensor._values()))
            return {"$": "sparse", "indices": indices, "values": values, "shape": list(tensor.shape)}
        if tensor.dtype not in DTYPES or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
            raise _refusal(path, f"a {tensor.dtype} tensor with layout {tensor.layout} on {tensor.device}")
        encoded: dict[str, Any] = {"$": "tensor", "name": self._name(tensor, path)}
        return encoded if tensor.is_cpu else encoded | {"on_device": True}

    def _name(self, tensor: Tensor, path: str) -> str:
        memory = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if memory not in self._names or not tensor.numel():
            name = path if path not in self.tensors else f"{path}~{len(self.tensors)}"
            self._names[memory], self.tensors[name] = name, tensor
        return self._names[memory]


def decode(encoded: Any, read: Callable[[str], Tensor], device: torch.device) -> Any:
    """Tensors that were on an accelerator go to `device`."""

    def inner(value: Any) -> Any:
        return decode(value, read, device)

    if isinstance(encoded, list):
        return list(map(inner, encoded))
    if not isinstance(encoded, dict):
        return encoded
    match encoded.get("$"):
        case None:
            return {key: inner(value) for key, value in encoded.items()}
        case "tensor":
            return read(encoded["name"]).to(device if encoded.get("on_device") else "cpu")
        case "as_complex":
            return torch.view_as_complex(inner(encoded["real"]))
        case "sparse":
            indices, values = inner(encoded["indices"]), inner(encoded["values"])
            return torch.sparse_coo_tensor(indices, values, encoded["shape"], check_invariants=True)
        case "numpy":
            array = read(encoded["name"]).numpy().view(encoded["dtype"]).reshape(encoded["shape"] or ())
            return array[()] if encoded["shape"] is None else array
        case "deque":
            return deque(inner(encoded["items"]), encoded["maxlen"])
        case "defaultdict":
            return defaultdict(_FACTORIES[encoded["factory"]], inner(encoded["items"]))
        case "bytes":
            return base64.b64decode(encoded["text"])
        case "dtype":
            return _TORCH_DTYPES[encoded["text"]]
        case tag if tag in _TEXTS:
            return _TEXTS[tag](encoded["text"])
        case tag if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](inner(encoded["items"]))
        case tag:
            mapping = _MAPPINGS[tag](dict(inner(encoded["items"])))
            if "metadata" in encoded:
                mapping._metadata = inner(encoded["metadata"])
            return mapping


def _refusal(path: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot save {path}: it is {what}, and checkpoints hold no pickle. Have state_dict return tensors, "
        "arrays, numbers, strings and bytes, in dicts, lists, tuples or sets."
    )
