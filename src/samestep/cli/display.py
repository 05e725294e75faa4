"""Printing for the commands. Whatever comes from a user's files or script is shown as plain text."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from samestep.text import printable_lines

# For a command whose arguments end with a script and that script's own arguments.
TAKES_A_SCRIPT = {"allow_extra_args": True, "allow_interspersed_args": False}
InPlace = Annotated[bool, typer.Option("--in-place", help="Let the script's own writes reach your files.")]


def say(text: object = "", *, error: bool = False) -> None:
    typer.echo(printable_lines(text), err=error)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable_lines(cell)) for cell in row))
    # In a pipe, a row stays on one line for grep.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


@contextmanager
def reporting(*kinds: type[Exception]) -> Iterator[None]:
    """End the command with status 1 and the message of such an error, without a traceback."""
    try:
        yield
    except kinds as error:
        say(error, error=True)
        raise typer.Exit(1) from None
