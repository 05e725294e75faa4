"""Reads the list of hooks from a JSON, YAML or TOML file."""

import json
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

_MOST_BYTES = 2**20
_MOST_VALUES = 100_000
_DEEPEST = 64

_READERS: dict[str, Callable[[bytes], Any]] = {
    ".json": lambda data: json.loads(data, object_pairs_hook=_without_repeats),
    ".toml": lambda data: tomllib.loads(data.decode("utf-8-sig")),
    ".yaml": lambda data: YAML(typ="safe", pure=True).load(data),
}
_READERS[".yml"] = _READERS[".yaml"]


def read_config(location: str | os.PathLike[str]) -> Any:
    path = Path(location).expanduser()
    if (read := _READERS.get(path.suffix.lower())) is None:
        raise ValueError(
            f"A file of hooks must end in {', '.join(_READERS)}, unlike {str(location)!r}. To name one hook, "
            'write [{"type": name}].'
        )
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    try:
        if len(data) > _MOST_BYTES:
            raise ValueError("it is larger than 1 MiB.")
        _check_size(config := read(data))
    except (ValueError, YAMLError, RecursionError) as error:
        raise ValueError(f"Cannot read {location}: {error}") from None
    return config


def hook_entries(config: object, origin: str) -> Iterable[object]:
    """A list as it is, one entry, or the list under `hooks` or, as in ModelScope, under `train.hooks`."""
    if isinstance(config, Mapping):
        train = config.get("train")
        holders = [part for part in (config, train) if isinstance(part, Mapping) and "hooks" in part]
        if len(holders) > 1:
            raise ValueError(f"The config{origin} has both hooks and train.hooks. Join them in one list.")
        if not holders and "type" not in config:
            raise ValueError(
                f"The config{origin} has neither hooks nor train.hooks. Its keys are {list(config)!r:.200}."
            )
        config = holders[0]["hooks"] if holders else [config]
    if isinstance(config, str | Mapping) or not isinstance(config, Iterable):
        raise TypeError(f'The hooks{origin} must be a list of {{"type": ...}} entries, not {config!r:.200}.')
    return config


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """YAML and TOML refuse a repeated key too."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} appears twice in one object.")
        values[key] = value
    return values


def _check_size(config: object) -> None:
    """YAML's aliases can make a small file endless."""
    level, count = [config], 0
    for _ in range(_DEEPEST + 1):
        below: list[object] = []
        for value in level:
            below += (
                value.values()
                if isinstance(value, dict)
                else value
                if isinstance(value, list | tuple)
                else ()
            )
            if count + len(below) > _MOST_VALUES:
                raise ValueError(f"it holds more than {_MOST_VALUES:,} values.")
        level, count = below, count + len(below)
    if level:
        raise ValueError(f"it is nested more than {_DEEPEST} deep.")
