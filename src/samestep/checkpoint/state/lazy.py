"""A mapping whose values are worked out each time that they are read."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any


class LazyMapping(Mapping[str, Any]):
    def __init__(self, keys: Collection[str], value_of: Callable[[str], Any]) -> None:
        self._keys, self._value_of = keys, value_of

    def __getitem__(self, key: str) -> Any:
        return self._value_of(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
