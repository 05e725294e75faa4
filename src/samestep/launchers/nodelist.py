"""Slurm's lists of nodes, such as `gpu[01-04,07],login`."""

import re
from collections.abc import Iterator
from itertools import islice

from samestep.launchers.placement import LaunchError
from samestep.launchers.variables import MAX_PROCESSES, Variables

_MOST_NODES = 2**16
_RANGE = r"\d{1,18}(?:-\d{1,18})?"
_ENTRY = re.compile(rf"((?:[\w.-]|\[{_RANGE}(?:,{_RANGE})*+\]){{1,255}}+)(?:,|$)", re.ASCII)


def nodes_in(env: Variables, name: str) -> Iterator[str]:
    """The list's first node first, and only as far as they are asked for."""
    return islice(_nodes(env.text(name), name), _MOST_NODES)


def _nodes(text: str, name: str) -> Iterator[str]:
    at = 0
    while at < len(text):
        entry = _ENTRY.match(text, at)
        spans = re.findall(r"(?<=[\[,])(\d+)-(\d+)", entry[1]) if entry else []
        if not entry or not all(0 <= int(last) - int(first) <= MAX_PROCESSES for first, last in spans):
            raise LaunchError(f"{name}={text[:80]!r} is not a Slurm node list such as 'gpu[01-04,07]'.")
        yield from _expand("", entry[1])
        at = entry.end()


def _expand(start: str, rest: str) -> Iterator[str]:
    letters, bracket, rest = rest.partition("[")
    if not bracket:
        yield start + letters
        return
    spans, _, rest = rest.partition("]")
    for span in spans.split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            yield from _expand(f"{start}{letters}{number:0{len(first)}}", rest)
