"""Lists the files in an uncompressed tar, from its headers alone."""

import os
import re
import tarfile
from typing import IO

import numpy as np

from samestep.shards.errors import ShardError

# The name, the offset of the data, and its size, which is -1 for a sparse file.
Member = tuple[str, int, int]

# Open a file with this buffer, so that one read holds the headers of several small members.
BUFFER_BYTES = 2**15
_BLOCK = tarfile.BLOCKSIZE
_END_MARKER = bytes(_BLOCK)
_FILE, _FOLDER, _PAX = b"05x"
_ONLY_TIMES = re.compile(rb"(?:\d+ [acm]time=[\d.]+\n)*+")
_OCTAL = 8 ** np.arange(5, -1, -1)
_CHECKED_AT_ONCE = 4096


def list_members(file: IO[bytes], shard: str) -> list[Member]:
    size = file.seek(0, os.SEEK_END)
    return plain_members(file) or any_members(file, size, shard)


def plain_members(file: IO[bytes]) -> list[Member] | None:
    """Many times faster than tarfile, and a batch may be waiting. None for anything unusual or damaged."""
    members: list[Member] = []
    headers, extras, read, seek = [], [], file.read, file.seek
    at = seek(0)
    try:
        while (header := read(_BLOCK)) != _END_MARKER:
            size, kind = int(header[124:135], 8), header[156]
            headers.append(header)
            at += _BLOCK
            if kind == _FILE and size >= 0:
                members.append((header[: header.index(0)].decode("utf-8", "surrogateescape"), at, size))
            elif kind == _PAX and 0 < size < _BLOCK:
                extras.append(read(size))
            elif kind != _FOLDER or size:
                return None
            at = seek(at + size + -size % _BLOCK)
            if len(headers) == _CHECKED_AT_ONCE:
                if not _are_plain(headers, extras):
                    return None
                headers, extras = [], []
        return members if _are_plain(headers, extras) else None
    except (ValueError, IndexError):
        return None


def _are_plain(headers: list[bytes], extras: list[bytes]) -> bool:
    rows = np.frombuffer(b"".join(headers), np.uint8).reshape(-1, _BLOCK)
    sums = rows.sum(1, dtype=np.uint32) - rows[:, 148:156].sum(1, dtype=np.uint32) + 8 * ord(" ")
    intact = sums == (rows[:, 148:154] - ord("0")) @ _OCTAL
    # The name and the size end within their fields, and the name has no prefix.
    short = (rows[:, 99] == 0) & (rows[:, 135] <= ord(" ")) & (rows[:, 345] == 0)
    return bool((intact & short).all() and _ONLY_TIMES.fullmatch(b"".join(extras)))


def any_members(file: IO[bytes], size: int, shard: str) -> list[Member]:
    """tarfile takes a damaged header for the archive's end, so the end is checked too."""
    file.seek(0)
    members: list[Member] = []
    last = None
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            for entry in archive:
                last = entry.name
                if entry.size < 0 or archive.offset > size:
                    raise ShardError(
                        f"The shard {shard} is truncated inside the member {last!r}, at {size} bytes. "
                        "Copy it again."
                    )
                if entry.isreg():
                    members.append((last, entry.offset_data, -1 if entry.issparse() else entry.size))
            file.seek(archive.offset)
            if file.read(_BLOCK) == _END_MARKER:
                return members
    except ShardError:
        raise
    except (tarfile.TarError, ValueError, RecursionError, OverflowError, MemoryError):
        pass
    if last is None:
        raise ShardError(
            f"The shard {shard} is truncated, or is not a tar file, plain or gzipped. Copy it again."
        )
    raise ShardError(f"The shard {shard} is truncated or damaged after the member {last!r}. Copy it again.")
