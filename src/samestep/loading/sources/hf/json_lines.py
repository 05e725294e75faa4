"""Lets the library's JSON Lines reader start at a byte, where it would parse the file from its start."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any


def json_tables(read: Any, options: dict[str, Any], start: dict[str, int]) -> Iterator[Any]:
    """The tables of `read(**options)` from `start` on, which is kept at the latest one's row and byte."""
    names, files = read.__func__.__globals__, []
    row, byte = start["row"], start["byte"]

    def opening(*arguments: Any, **more: Any) -> Any:
        files.append(file := names.get("open", open)(*arguments, **more))
        if len(files) == 1 and start["byte"]:
            file.seek(start["byte"])
        return file

    # The same code, with an `open` of ours. It reads whole lines for each table, and none ahead.
    hooked = FunctionType(read.__code__, {**names, "open": opening}, argdefs=read.__defaults__)
    for _, table in hooked(read.__self__, **options):
        if len(files) == 1 and not files[0].closed and files[0].seekable():
            start.update(row=row, byte=byte)
            row, byte = row + len(table), files[0].tell()
        yield table
