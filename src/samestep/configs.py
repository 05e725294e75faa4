"""Reads config files. Limits come before the parsers, each of which has input that takes it for ever."""

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from typing import Any

from samestep.text import printable_lines

_MOST_VALUES = 100_000
_DEEPEST = 64
_MOST_YAML_CHARACTERS = 2**24
_LONGEST_BARE_YAML = 2**16
_MOST_HJSON_BYTES = 2**18
_LONGEST_HJSON_LINE = 4096
_TOO_MANY = f"it holds more than {_MOST_VALUES:,} values."
_TOO_DEEP = f"it is nested more than {_DEEPEST} deep."

_TOML_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?)"""
# Strings of several lines, comments, and the keys and values that are left.
_TOML_TOKEN = re.compile(
    r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    rf"|#.*|(?P<dotted>{_TOML_PART}(?:[ \t]*+\.[ \t]*+{_TOML_PART})*+)"
)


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

    try:
        return parse_json(data)  # Which needs neither limit, and reads NaN and UTF-16.
    except json.JSONDecodeError as error:
        # hjson's time grows with the square of a line's length.
        if len(data) > _MOST_HJSON_BYTES or any(
            len(line) > _LONGEST_HJSON_LINE for line in data.split(b"\n")
        ):
            raise ValueError(
                f"{error}. Comments and trailing commas are read in files of up to 256 KiB, with lines of up "
                f"to {_LONGEST_HJSON_LINE:,} bytes."
            ) from None
    try:
        return hjson.loads(data.decode(json.detect_encoding(data)), object_pairs_hook=_without_repeats)
    except IndexError:
        raise ValueError("it ends inside a comment or a string.") from None


def parse_toml(data: bytes) -> Any:
    text = data.decode("utf-8-sig")
    # tomllib keeps every beginning of a dotted key.
    for token in _TOML_TOKEN.finditer(text):
        dotted = token["dotted"] or ""
        if dotted.count(".") >= _DEEPEST and len(re.findall(_TOML_PART, dotted)) > _DEEPEST:
            raise ValueError(_TOO_DEEP)
    return tomllib.loads(text)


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
