"""The datasets inside a dataset."""

from collections.abc import Callable, Iterator
from typing import Any

from samestep.order.mixture import Mixture, sources_of
from samestep.shards.dataset import needs_staging


def members_of(dataset: Any) -> list[Any]:
    """Those of a Mixture, or of Subset, ConcatDataset and any wrapper that keeps them in attributes."""
    if isinstance(dataset, Mixture):
        return list(sources_of(dataset).datasets)
    members: list[Any] = []
    for name, value in attributes_of(dataset).items():
        if name.lstrip("_") == "datasets" and isinstance(value, list | tuple | dict):
            members += value.values() if isinstance(value, dict) else value
        elif name.lstrip("_") == "dataset" or _is_dataset(value):
            members.append(value)
    return members


def outermost(dataset: Any, is_wanted: Callable[[Any], bool]) -> Iterator[Any]:
    """The dataset, or else those inside it, that are wanted. Their own members are not looked at."""
    pending, seen = [dataset], {id(dataset)}
    while pending:
        if is_wanted(current := pending.pop()):
            yield current
            continue
        for member in members_of(current)[::-1]:
            if id(member) not in seen:
                seen.add(id(member))
                pending.append(member)


def is_remote(dataset: Any) -> bool:
    """Whether reading it at will would download shards that this host may not need."""
    return any(True for _ in outermost(dataset, needs_staging))


def attributes_of(value: Any) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", {}))


def _is_dataset(value: Any) -> bool:
    # Of the type, since a proxy may answer to any name.
    kind = type(value)
    readable = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    return readable and (hasattr(kind, "set_epoch") or any("Dataset" in k.__name__ for k in kind.__mro__))


def is_from_datasets(value: Any, name: str) -> bool:
    """Whether it is of this class of Hugging Face's, without importing that."""
    return any(k.__name__ == name and k.__module__.startswith("datasets.") for k in type(value).__mro__)
