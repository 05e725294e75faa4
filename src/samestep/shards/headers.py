"""Lists the files in an uncompressed tar, from its headers alone."""

import os
import re
import tarfile
from typing import IO

import numpy as np

from samestep.shards.errors import ShardError

# The name, the offset of the data, and its size, which is -1 for a sparse file.
Member = tuple[str, int, int]

_BLOCK = tarfile.BLOCKSIZE
_END_MARKER = bytes(_BLOCK)
_FILE, _FOLDER, _PAX = b"05x"
_ONLY_TIMES = re.compile(rb"(\d+ [acm]time=[\d.]+\n)+")
_OCTAL = 8 ** np.arange(5, -1, -1)
_CHECKED_AT_ONCE = 4096


def list_members(file: IO[bytes], shard: str) -> list[Member]:
    size = file.seek(0, os.SEEK_END)
    return plain_members(file.fileno()) or any_members(file, size, shard)


def plain_members(descriptor: int) -> list[Member] | None:
    """Many times faster than tarfile, and a batch may be waiting. None for anything unusual or damaged."""
    members: list[Member] = []
    headers, at, read = [], 0, os.pread
    while (header := read(descriptor, _BLOCK, at)) != _END_MARKER:
        try:
            size, kind, has_prefix = int(header[124:135], 8), header[156], header[345]
        except (ValueError, IndexError):
            return None
        if has_prefix or size < 0 or len(header) < _BLOCK:
            return None
        at += _BLOCK
        if kind == _FILE:
            members.append((header[:100].partition(b"\0")[0].decode("utf-8", "surrogateescape"), at, size))
        elif kind == _PAX and size < _BLOCK:
            if not _ONLY_TIMES.fullmatch(read(descriptor, size, at)):
                return None
        elif kind != _FOLDER or size:
            return None
        at += size + -size % _BLOCK
        headers.append(header)
        if len(headers) == _CHECKED_AT_ONCE and not _drain_intact(headers):
            return None
    return members if _drain_intact(headers) else None


def _drain_intact(headers: list[bytes]) -> bool:
    """Empty the list, and say whether every checksum was right and every size had 11 digits."""
    rows = np.frombuffer(b"".join(headers), np.uint8).reshape(-1, _BLOCK)
    headers.clear()
    sums = rows.sum(1, dtype=np.int32) - rows[:, 148:156].sum(1, dtype=np.int32) + 8 * ord(" ")
    return bool((sums == (rows[:, 148:154] - ord("0")) @ _OCTAL).all() and (rows[:, 135] <= ord(" ")).all())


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
