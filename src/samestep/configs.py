"""Reads config files. Limits come before the parsers, each of which has input that takes it for ever."""

import json
import os
import tomllib
from collections import Counter
from collections.abc import Callable
from typing import Any

from samestep.text import printable_lines

_MOST_VALUES = 100_000
_DEEPEST = 64
_MOST_YAML_CHARACTERS = 2**24
_LONGEST_BARE_YAML = 2**16
_TOO_MANY = f"it holds more than {_MOST_VALUES:,} values."
_TOO_DEEP = f"it is nested more than {_DEEPEST} deep."


def read_file(path: str | os.PathLike[str], parse: Callable[[bytes], Any], mebibytes: int, fault: str) -> Any:
    """Whatever is wrong with the contents is a ValueError that starts with `fault`."""
    with open(path, "rb") as file:
        data = file.read(mebibytes * 2**20 + 1)
    try:
        if len(data) > mebibytes * 2**20:
            raise ValueError(f"it is larger than {mebibytes} MiB.")
        _check_size(config := parse(data))
    except Exception as error:  # The parsers let IndexError, TypeError and others out.
        raise ValueError(printable_lines(f"{fault}: {error}")) from None
    return config


def parse_json(data: bytes) -> Any:
    return json.loads(data, object_pairs_hook=_without_repeats)


def parse_hjson(data: bytes) -> Any:
    """JSON that may have comments and trailing commas, as DeepSpeed reads it."""
    import hjson

    # hjson's time grows with the square of a line's length.
    if sum(len(line) ** 2 for line in data.split(b"\n")) > 2**30:
        raise ValueError("its lines are too long: it may have one of 32 KiB, or 64 of 4 KiB. Break them.")
    try:
        return hjson.loads(data.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
    except IndexError:
        raise ValueError("it ends inside a comment or a string.") from None


def parse_toml(data: bytes) -> Any:
    # tomllib keeps every beginning of a dotted key, and walks the table's own for each line.
    dots = [line.count(b".") for line in data.split(b"\n")]
    if max(dots) * (sum(dots) + len(dots)) > 2**24:
        raise ValueError(f"it has a line with {max(dots):,} dots. Break it, unless {_TOO_DEEP}")
    return tomllib.loads(data.decode("utf-8-sig"))


def parse_yaml(data: bytes) -> Any:
    from ruamel.yaml import YAML, events

    # Merge keys copy what their aliases name, so the file is first measured as if all were written out.
    nodes = characters = 0
    opened: list[tuple[str | None, int, int]] = []
    anchors: dict[str | None, tuple[int, int]] = {}
    for event in YAML(typ="safe", pure=True).parse(data):
        if isinstance(event, events.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in opened):
                raise ValueError(_TOO_DEEP)
            more_nodes, more_characters = anchors.get(event.anchor, (1, 0))
            nodes, characters = nodes + more_nodes, characters + more_characters
        elif isinstance(event, events.ScalarEvent):
            if len(event.value) > _LONGEST_BARE_YAML and (event.tag or not event.style):
                raise ValueError(f"it has a value of more than {_LONGEST_BARE_YAML:,} characters. Quote it.")
            nodes, characters = nodes + 1, characters + len(event.value)
            anchors[event.anchor] = 1, len(event.value)
        elif isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, nodes, characters))
            nodes += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, nodes_before, characters_before = opened.pop()
            anchors[anchor] = nodes - nodes_before, characters - characters_before
        if len(opened) > _DEEPEST + 1:
            raise ValueError(_TOO_DEEP)
        if nodes > 2 * _MOST_VALUES + 1:  # Keys are nodes too.
            raise ValueError(_TOO_MANY)
        if characters > _MOST_YAML_CHARACTERS:
            raise ValueError("it is larger than 16 MiB with its aliases written out.")
    return YAML(typ="safe", pure=True).load(data)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """YAML and TOML refuse a repeated key too."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears twice in one object.")
    return dict(pairs)


def _check_size(config: object) -> None:
    level, count = [config], 0
    for _ in range(_DEEPEST + 1):
        below: list[object] = []
        for value in level:
            if isinstance(value, dict | list | tuple):
                below += value.values() if isinstance(value, dict) else value
            if count + len(below) > _MOST_VALUES:
                raise ValueError(_TOO_MANY)
        level, count = below, count + len(below)
    if level:
        raise ValueError(_TOO_DEEP)
