"""Reads the file of an offline wandb run, for which its client has no function.

After a 7-byte header it is a LevelDB log: blocks of 32 KiB, which hold the fragments of protobuf records.
"""

import struct
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

_MAGIC, _HEADER_BYTES, _BLOCK = b":W&B", 7, 32 * 1024
# Its checksum, length and kind.
_FRAGMENT = struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4


def last_step_in(path: Path) -> int:
    """-1 if it has none."""
    return max((row.step.num for row in history_in(path)), default=-1)


def history_in(path: Path) -> Iterator[Any]:
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    data = b""
    for kind, fragment in _fragments(path):
        data = fragment if kind in (_WHOLE, _FIRST) else data + fragment
        if kind in (_WHOLE, _LAST) and (record := Record.FromString(data)).HasField("history"):
            yield record.history


def _fragments(path: Path) -> Iterator[tuple[int, bytes]]:
    """Up to where a kill cut the file."""
    with path.open("rb") as file:
        for number, block in enumerate(iter(partial(file.read, _BLOCK), b"")):
            if not number and not block.startswith(_MAGIC):
                raise ValueError(f"{str(path)!r} is not in the format of wandb 0.32. Upgrade samestep.")
            at = 0 if number else _HEADER_BYTES
            while at + _FRAGMENT.size <= len(block):
                checksum, length, kind = _FRAGMENT.unpack_from(block, at)
                start, at = at + _FRAGMENT.size, at + _FRAGMENT.size + length
                if checksum != zlib.crc32(block[start - 1 : at]):
                    return
                yield kind, block[start:at]
