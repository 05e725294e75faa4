"""Turns state into JSON and named tensors, and back. Loading builds only the types listed here."""

import base64
import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.errors import CheckpointError
from samestep.weights.layout import DTYPES

MAX_DEPTH = 64
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
# Types that their text describes exactly.
_TEXTS = {"float": float, "complex": complex, "path": Path, "device": torch.device}
_PATH = type(Path())
# JSON's decimal digits have a limit in Python, and its strings join two surrogates into one character.
_LARGEST_BITS = 2000
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
# Numbers, text and times only. NumPy would take the bytes of an array of objects for pointers.
_NUMPY_DTYPE = re.compile(r"[<>|][biufcSUmM][0-9]+(\[\w+\])?")
_OF_MASKED = {"data", "mask", "fill_value", "hard_mask"}
_TORCH_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class Encoder:
    """Collects `tensors` by path. They are the live ones, and a tied one appears once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[tuple[object, ...], str] = {}

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        kind = type(value)
        if kind is int and value.bit_length() > _LARGEST_BITS:
            return {"$": "int", "text": hex(value)}
        if kind is str and _SURROGATE_PAIR.search(value):
            return {"$": "str", "code_points": list(map(ord, value))}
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
            encoded = self._tensor(value.detach(), path)
            if kind is nn.Parameter or (value.requires_grad and value.is_leaf):
                encoded |= {"parameter": kind is nn.Parameter, "requires_grad": value.requires_grad}
            return encoded
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, path)
        if kind is bytes:
            return {"$": "bytes", "text": base64.b64encode(value).decode()}
        if kind in (float, complex, torch.device, torch.dtype, _PATH):
            return {"$": "path" if kind is _PATH else kind.__name__, "text": str(value)}
        raise _refusal(path, f"a {kind.__name__}")

    def _mapping(self, value: Any, path: str, depth: int) -> Any:
        if type(value) is dict and "$" not in value and all(map(_is_plain_key, value)):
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

    def _numpy(self, value: Any, path: str) -> Any:
        kind, dtype = type(value), value.dtype
        if value is np.ma.masked:
            return {"$": "masked", "data": None}
        if kind is np.ma.MaskedArray:
            parts = {"data": value.data, "mask": value.mask}
            if value.fill_value != np.ma.default_fill_value(value):  # Which need not fit the type.
                parts["fill_value"] = value.fill_value
            encoded = {name: self._numpy(part, f"{path}/{name}") for name, part in parts.items()}
            return {"$": "masked", **encoded, "hard_mask": value.hardmask}
        if kind is np.matrix:
            return self._numpy(value.view(np.ndarray), path) | {"matrix": True}
        # Other packages' types, such as float8, have no code that NumPy could read back.
        known = dtype.kind in "biufcSUmM" and dtype.isbuiltin != 2
        if not known or kind not in (np.ndarray, np.memmap, dtype.type):
            raise _refusal(path, f"a {kind.__name__} of {dtype}")
        raw = torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8))
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"$": "numpy", "name": self._name(raw, path), "dtype": dtype.str, "shape": shape}

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_complex() and tensor.layout == torch.strided and not tensor.is_nested:
            return {"$": "as_complex", "real": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        if tensor.is_sparse:
            indices, values = (self._tensor(part, path) for part in (tensor._indices(), tensor._values()))
            facts = {"shape": list(tensor.shape), "coalesced": tensor.is_coalesced()}
            return {"$": "sparse", "indices": indices, "values": values, **facts}
        if tensor.dtype not in DTYPES or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
            raise _refusal(path, f"a {tensor.dtype} tensor with layout {tensor.layout} on {tensor.device}")
        encoded: dict[str, Any] = {"$": "tensor", "name": self._name(tensor, path)}
        return encoded if tensor.is_cpu else encoded | {"on_device": True}

    def _name(self, tensor: Tensor, path: str) -> str:
        memory = (
            tensor.device,
            tensor.data_ptr(),
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            tensor.is_neg(),
        )
        if memory not in self._names or not tensor.numel():
            name = path if path not in self.tensors else f"{path}~{len(self.tensors)}"
            self._names[memory], self.tensors[name] = name, tensor
        return self._names[memory]


def decode(encoded: Any, read: Callable[[str], Tensor], device: torch.device) -> Any:
    """Tensors that were on an accelerator go to `device`."""
    try:
        return _decode(encoded, read, device)
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise CheckpointError(
            f"The checkpoint holds a value that is not as samestep writes it: {error!r:.200}"
        ) from error


def _decode(encoded: Any, read: Callable[[str], Tensor], device: torch.device) -> Any:
    def inner(value: Any) -> Any:
        return _decode(value, read, device)

    if isinstance(encoded, list):
        return list(map(inner, encoded))
    if not isinstance(encoded, dict):
        return encoded
    match encoded.get("$"):
        case None:
            return {key: inner(value) for key, value in encoded.items()}
        case "tensor" | "as_complex" | "sparse":
            tensor = _decode_tensor(encoded, read, device)
            if encoded.get("parameter"):
                return nn.Parameter(tensor, encoded["requires_grad"])
            return tensor.detach().requires_grad_() if encoded.get("requires_grad") else tensor
        case "numpy":
            return _decode_numpy(encoded, read(encoded["name"]).numpy())
        case "masked" if encoded["data"] is None:
            return np.ma.masked
        case "masked":
            return np.ma.MaskedArray(**{name: inner(encoded[name]) for name in _OF_MASKED & encoded.keys()})
        case "int":
            return int(encoded["text"], 16)
        case "str":
            return "".join(map(chr, encoded["code_points"]))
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


def _decode_tensor(encoded: Any, read: Callable[[str], Tensor], device: torch.device) -> Tensor:
    if encoded["$"] == "tensor":
        return read(encoded["name"]).to(device if encoded.get("on_device") else "cpu")
    if encoded["$"] == "as_complex":
        return torch.view_as_complex(_decode_tensor(encoded["real"], read, device))
    indices, values = (_decode_tensor(encoded[part], read, device) for part in ("indices", "values"))
    return torch.sparse_coo_tensor(
        indices, values, encoded["shape"], check_invariants=True, is_coalesced=encoded.get("coalesced")
    )


def _decode_numpy(encoded: Any, raw: Any) -> Any:
    if not _NUMPY_DTYPE.fullmatch(encoded["dtype"]):
        raise ValueError(f"an array of dtype {encoded['dtype']}")
    dtype, shape = np.dtype(encoded["dtype"]), encoded["shape"]
    if shape is None and dtype.kind in "SU":  # An array's element would lose its trailing zeros.
        data = raw.tobytes()[: dtype.itemsize]
        codec = "utf-32-be" if dtype.str[0] == ">" else "utf-32-le"
        return np.bytes_(data) if dtype.kind == "S" else np.str_(data.decode(codec, "surrogatepass"))
    array = np.ndarray(shape or (), dtype, raw)
    return array[()] if shape is None else array.view(np.matrix) if encoded.get("matrix") else array


def _is_plain_key(key: object) -> bool:
    return type(key) is str and not _SURROGATE_PAIR.search(key)


def _refusal(path: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot save {path}: it is {what}, and checkpoints hold no pickle. Have state_dict return tensors, "
        "arrays, numbers, strings and bytes, in dicts, lists, tuples or sets."
    )
