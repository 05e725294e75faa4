"""Brace patterns, which are measured before they are expanded: the library lists each range in full."""

import os
import re
from collections.abc import Iterable, Iterator

from braceexpand import braceexpand

from samestep.shards.errors import ShardError
from samestep.urls import shown

MAX_SHARDS = 1_000_000
_MOST_CHARACTERS = 2**28
_DEEPEST = 16
_LONGEST_RANGE = 100
_PIECE = re.compile(r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\}|[{,}]")


def expand(patterns: Iterable[str]) -> Iterator[str]:
    """The limits are on all the patterns together."""
    measured, shards, characters = [], 0, 0
    for pattern in patterns:
        has_braces = "{" in pattern and not os.path.exists(pattern)
        measured.append((pattern, has_braces))
        if has_braces and (shards := shards + _count(pattern)) > MAX_SHARDS:
            raise _refusal(pattern, f"name more than {MAX_SHARDS} shards, which is the limit")
    for pattern, has_braces in measured:
        try:
            for name in braceexpand(pattern, escape=False) if has_braces else (pattern,):
                if (characters := characters + has_braces * len(name)) > _MOST_CHARACTERS:
                    raise _refusal(pattern, f"give names of more than {_MOST_CHARACTERS} characters in all")
                yield name
        except ShardError:
            raise
        except ValueError:
            raise _refusal(pattern, "do not pair up") from None


def _count(pattern: str) -> int:
    """How many names it gives, or some number above the limit."""
    # For each open brace: the names of its finished alternatives, and those of the current one.
    outer: list[tuple[int, int]] = []
    finished, current = 0, 1
    for piece in _PIECE.finditer(pattern):
        if piece[1]:
            if len(piece[0]) > _LONGEST_RANGE:
                raise _refusal(pattern, f"hold a range of more than {_LONGEST_RANGE} characters")
            first, last = (ord(end) if end.isalpha() else int(end) for end in piece.group(1, 2))
            current *= abs(last - first) // (int(piece[3] or 1) or 1) + 1
        elif piece[0] == "{":
            outer.append((finished, current))
            finished, current = 0, 1
            if len(outer) > _DEEPEST:
                raise _refusal(pattern, f"nest more than {_DEEPEST} deep")
        elif outer and piece[0] == ",":
            finished, current = finished + current, 1
        elif outer:
            names, (finished, current) = finished + current, outer.pop()
            current *= names
        elif piece[0] == "}":
            raise _refusal(pattern, "do not pair up")
        if finished + current > MAX_SHARDS:
            return finished + current
    return current


def _refusal(pattern: str, fault: str) -> ShardError:
    return ShardError(f"The braces in {shown(pattern)[:200]} {fault}.")
