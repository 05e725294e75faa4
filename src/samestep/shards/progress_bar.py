"""One look for every progress bar over data."""

import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

from samestep.text import printable

T = TypeVar("T")


def tracked(items: Iterable[T], description: str, total: int, done: int = 0) -> Iterator[T]:
    """`items`, with a bar on standard error if that is a terminal. One process of a host draws it."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    if not console.is_terminal or os.environ.get("LOCAL_RANK", "0") != "0":
        yield from items
        return
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
        task = progress.add_task(escape(printable(description)), total=total, completed=done)
        for item in items:
            progress.advance(task)
            yield item
