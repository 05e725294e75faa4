"""Reads the list of hooks from a JSON, YAML or TOML file."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from samestep.configs import parse_json, parse_toml, parse_yaml, read_file

_READERS = {".json": parse_json, ".toml": parse_toml, ".yaml": parse_yaml, ".yml": parse_yaml}


def read_config(location: str | os.PathLike[str]) -> Any:
    path = Path(location).expanduser()
    if (read := _READERS.get(path.suffix.lower())) is None:
        raise ValueError(
            f"A file of hooks must end in {', '.join(_READERS)}, unlike {str(location)!r}. To name one hook, "
            'write [{"type": name}].'
        )
    return read_file(path, read, 1, f"Cannot read {location}")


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
