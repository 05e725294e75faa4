"""Hydra's lists and dicts among hyperparameters. They are saved as plain ones, and the script's stay."""

import sys
from typing import Any


def plain(value: Any) -> Any:
    if "omegaconf" not in sys.modules:
        return value
    if _is_config(value):
        omegaconf = sys.modules["omegaconf"]
        try:
            return omegaconf.OmegaConf.to_container(value, resolve=True, enum_to_str=True)
        except omegaconf.errors.OmegaConfBaseException:  # An entry that the script never reads.
            return omegaconf.OmegaConf.to_container(value, enum_to_str=True)
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value


def with_configs(saved: Any, live: Any) -> Any:
    """`saved`, with the configs of `live` wherever they hold the same."""
    if "omegaconf" not in sys.modules:
        return saved
    if _is_config(live):
        return live if plain(live) == saved else saved
    if type(saved) is dict and isinstance(live, dict):
        return {key: with_configs(item, live.get(key)) for key, item in saved.items()}
    if type(saved) is type(live) in (list, tuple) and len(saved) == len(live):
        return type(saved)(map(with_configs, saved, live))
    return saved


def _is_config(value: object) -> bool:
    return isinstance(value, sys.modules["omegaconf"].Container)
