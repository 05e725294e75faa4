"""Lists the files in an uncompressed tar, from its headers alone."""

import os
import re
import tarfile
from dataclasses import dataclass, field
from posixpath import normpath
from typing import IO

import numpy as np

from samestep.shards import padding
from samestep.shards.errors import ShardError

# The name, the offset of the data, and its size, for which these may stand.
Member = tuple[str, int, int]
SPARSE, DANGLING, SYMBOLIC = -1, -2, -3

# Open a file with this buffer, so that one read holds the headers of several small members.
BUFFER_BYTES = 2**15
_BLOCK = tarfile.BLOCKSIZE
_END_MARKER = bytes(_BLOCK)
_FILE, _FOLDER, _PAX = b"05x"
_ONLY_TIMES = re.compile(rb"(?:\d+ [acm]time=[\d.]+\n)*+")
_OCTAL = 8 ** np.arange(5, -1, -1)
_CHECKED_AT_ONCE = 4096


@dataclass
class Listing:
    members: list[Member] = field(default_factory=list)
    # What may be damage, though a writer could have made it. It follows "The shard NAME".
    doubt: str | None = None


def list_members(file: IO[bytes], shard: str) -> Listing:
    size = file.seek(0, os.SEEK_END)
    return Listing(members) if (members := plain_members(file)) else any_members(file, size, shard)


def plain_members(file: IO[bytes]) -> list[Member] | None:
    """Many times faster than tarfile, and a batch may be waiting. None for anything unusual or damaged."""
    members: list[Member] = []
    headers, extras, read, seek = [], [], file.read, file.seek
    at, kind = seek(0), _FILE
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
        rest = read(padding.USUAL_ZEROS)
        ends = kind != _PAX and _BLOCK + len(rest) <= padding.USUAL_ZEROS and not rest.strip(b"\0")
        return members if ends and _are_plain(headers, extras) else None
    except (ValueError, IndexError):
        return None


def _are_plain(headers: list[bytes], extras: list[bytes]) -> bool:
    rows = np.frombuffer(b"".join(headers), np.uint8).reshape(-1, _BLOCK)
    sums = rows.sum(1, dtype=np.uint32) - rows[:, 148:156].sum(1, dtype=np.uint32) + 8 * ord(" ")
    intact = sums == (rows[:, 148:154] - ord("0")) @ _OCTAL
    # The name and the size end within their fields, and the name has no prefix.
    short = (rows[:, 99] == 0) & (rows[:, 135] <= ord(" ")) & (rows[:, 345] == 0)
    return bool((intact & short).all() and _ONLY_TIMES.fullmatch(b"".join(extras)))


def any_members(file: IO[bytes], size: int, shard: str) -> Listing:
    """tarfile takes a damaged header, or any zeros, for the end, so what follows is checked too."""
    walk, start, archives = _Walk(file, size, shard), 0, 1
    while True:
        end = walk.archive(start)
        following = padding.end_of_zeros(file, end)
        length, zeros = following - start, following - end
        if zeros < _BLOCK:
            raise walk.damage()
        if following == size and archives == 1 and zeros <= padding.USUAL_ZEROS:
            break
        if following == size and archives == 1 and padding.fills_a_large_record(length, zeros):
            walk.listing.doubt = (
                f"ends in {zeros:,} zero bytes: either it was written in large records, or its end is lost."
            )
            break
        if not padding.is_usual(length, zeros):
            raise walk.damage(f": {zeros:,} bytes are zeros, from byte {end:,} on")
        if following == size:
            break
        if size - following < _BLOCK:
            walk.listing.doubt = f"has {size - following} bytes after its end, which are not read."
            break
        start, archives = following, archives + 1
        walk.listing.doubt = (
            f"is read as {archives} concatenated archives. If it was written as one, zeros have replaced "
            "some of its members."
        )
    return walk.listing


class _Walk:
    """Through the archives of one file."""

    def __init__(self, file: IO[bytes], size: int, shard: str) -> None:
        self._file, self._size, self._shard = file, size, shard
        self._data: dict[str, tuple[int, int]] = {}
        self.listing = Listing()
        self.last: str | None = None

    def archive(self, start: int) -> int:
        """List its members, and return where the last one ends."""
        self._file.seek(start)
        try:
            with tarfile.open(fileobj=self._file, mode="r:", encoding="utf-8") as archive:
                for entry in archive:
                    self.last = entry.name
                    if entry.size < 0 or archive.offset > self._size:
                        raise ShardError(
                            f"The shard {self._shard} is truncated inside the member {self.last!r}, at "
                            f"{self._size} bytes. Copy it again."
                        )
                    self._add(entry)
                return archive.offset
        except ShardError:
            raise
        except (tarfile.TarError, ValueError, RecursionError, OverflowError, MemoryError):
            raise self.damage() from None

    def damage(self, detail: str = "") -> ShardError:
        fault = f"is truncated or damaged after the member {self.last!r}"
        if self.last is None:
            fault = "is truncated, or is not a tar file, plain or gzipped"
        return ShardError(f"The shard {self._shard} {fault}{detail}. Copy it again.")

    def _add(self, entry: tarfile.TarInfo) -> None:
        name = normpath(entry.name)
        if entry.isreg():
            data = entry.offset_data, SPARSE if entry.issparse() else entry.size
        elif entry.issym():
            data = 0, SYMBOLIC
        # tar stores a file that it is given twice as a link to itself.
        elif entry.islnk() and (target := normpath(entry.linkname)) != name:
            data = self._data.get(target, (0, DANGLING))
        else:
            return
        self._data[name] = data
        self.listing.members.append((entry.name, *data))
