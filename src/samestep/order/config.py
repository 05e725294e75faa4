"""Reads nested configs, and names the key at fault."""

import os
from collections.abc import Collection, Mapping
from typing import Any, Self

from samestep.arguments import one_of, suggest, whole
from samestep.configs import parse_hjson, read_file
from samestep.text import printable


class Section:
    """One mapping of a config, which knows where in the config it is."""

    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"{path or 'The config'} must be a mapping of keys to values, not {values!r:.80}."
            )
        self.values: Mapping[str, Any] = values
        self._path = path

    @classmethod
    def load(cls, config: Mapping[str, Any] | str | os.PathLike[str]) -> Self:
        if not isinstance(config, str | os.PathLike):
            return cls(config)
        return cls(read_file(config, parse_hjson, 16, f"{config} is not valid JSON"))

    def name(self, key: str) -> str:
        return printable(f"{self._path}.{key}" if self._path else str(key))

    def allow(self, *keys: str) -> Self:
        for key in self.values:
            if key not in keys:
                raise ValueError(f"Unknown config key {self.name(key)!r}. {suggest(key, keys)}")
        return self

    def require(self, key: str) -> Any:
        if key not in self.values:
            raise ValueError(f"The config lacks the key {self.name(key)!r}. Add it.")
        return self.values[key]

    def section(self, key: str) -> "Section":
        return Section(self.require(key), self.name(key))

    def choice(self, key: str, choices: Collection[str]) -> str:
        return one_of(self.name(key), str(self.require(key)), choices)

    def whole(self, key: str, minimum: int | None = None) -> int:
        return whole(self.name(key), self.require(key), minimum)

    def wholes(self, key: str) -> list[int]:
        values = self.require(key)
        if not isinstance(values, list | tuple):
            raise TypeError(f"{self.name(key)} must be a list of whole numbers, not {values!r}.")
        return [whole(f"{self.name(key)}[{place}]", value) for place, value in enumerate(values)]
