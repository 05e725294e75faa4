"""Nested batches and states: mappings, lists, tuples and dataclasses, at any depth and of any subclass."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Size, Tensor


def is_container(data: Any) -> bool:
    return isinstance(data, list | tuple | Mapping) or (is_dataclass(data) and not isinstance(data, type))


def children(data: Any) -> Sequence[Any]:
    """Empty for what is no container."""
    if isinstance(data, list | tuple):
        return data
    if isinstance(data, Mapping):
        return list(data.values())
    return [getattr(data, field.name, None) for field in fields(data)] if is_container(data) else ()


def named_children(data: Any) -> Iterator[tuple[str, Any]]:
    """A container's, each with its part of a path: `[0]`, `['key']` or `.field`."""
    if isinstance(data, list | tuple):
        names = [f"[{at}]" for at in range(len(data))]
    elif isinstance(data, Mapping):  # The text of any other key may hold an address.
        names = [f"[{key if type(key) in (str, int) else at!r}]" for at, key in enumerate(data)]
    else:
        names = [f".{field.name}" for field in fields(data)]
    return zip(names, children(data), strict=False)


def with_children(data: Any, new: list[Any]) -> Any:
    """A container of `data`'s class, with its attributes. A subclass's constructor may take anything."""
    kind: Any = type(data)
    if kind in (list, tuple, Size) or hasattr(kind, "n_fields"):  # The last as `torch.max` returns.
        return kind(new)
    if isinstance(data, list | tuple):
        rebuilt = tuple.__new__(kind, new) if isinstance(data, tuple) else list.__new__(kind)
        if isinstance(rebuilt, list):
            list.extend(rebuilt, new)
        # An attribute may be another name for an item.
        replacing = dict(zip(map(id, data), new, strict=True))
        for name, value in getattr(data, "__dict__", {}).items():
            vars(rebuilt)[name] = replacing.get(id(value), value)
        return rebuilt
    if kind is dict or (isinstance(data, Mapping) and not isinstance(data, MutableMapping)):
        return dict(zip(data, new, strict=True))
    copied = copy.copy(data)  # It keeps what Hugging Face's BatchEncoding holds beside its items.
    if isinstance(data, Mapping):
        for key, value in zip(data, new, strict=True):
            copied[key] = value
    else:
        for field, value in zip(fields(data), new, strict=True):
            object.__setattr__(copied, field.name, value)
    return copied


def map_leaves(
    data: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool], *, as_dicts: bool = False
) -> Any:
    """Rebuild `data` around `change(leaf)`. What is neither a leaf nor a container stays as it is.

    With `as_dicts`, every mapping becomes a plain dict.
    """
    if is_leaf(data):
        return change(data)
    if not is_container(data):
        return data
    new = [map_leaves(child, change, is_leaf, as_dicts=as_dicts) for child in children(data)]
    return with_children(dict(data) if as_dicts and isinstance(data, Mapping) else data, new)


def map_tensors(data: Any, change: Callable[[Any], Any]) -> Any:
    """The leaves are tensors, and what else has a `to` method, as a PackedSequence or a graph batch does."""
    return map_leaves(data, change, _is_movable)


def tensors_in(data: Any) -> Iterator[Tensor]:
    if isinstance(data, Tensor):
        yield data
    else:
        for child in children(data):
            yield from tensors_in(child)


def _is_movable(data: Any) -> bool:
    return isinstance(data, Tensor) or (not isinstance(data, Mapping) and callable(getattr(data, "to", None)))
