"""Digests of a shard, which tell it from other data without reading it all."""

import gzip
import io
import os
import tarfile
import zlib
from contextlib import suppress
from itertools import islice
from typing import IO

import numpy as np

from samestep.order.seeds import fingerprint
from samestep.shards.index import Index

GZIP_MAGIC = b"\x1f\x8b"
_MEMBERS = 64
_DATA_BYTES = 2**18
# Holds that much data with any format's headers.
_HEAD_BYTES = 2**19
# A shard with up to this much data is digested by every byte, and a larger one by members spread over it.
_WHOLE_BYTES, _SPREAD_MEMBERS, _MEMBER_BYTES = 16 * 2**20, 256, 2**14


def head_digest_of(file: IO[bytes]) -> str | None:
    """Of the first members' names and data: times, owners, format and gzip do not show. None if damaged."""
    start = io.BytesIO()
    while start.tell() < 2 * _HEAD_BYTES and (more := file.read(2 * _HEAD_BYTES - start.tell())):
        start.write(more)
    start.seek(0)
    compressed = start.getvalue().startswith(GZIP_MAGIC)
    with suppress(tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error, ValueError, OverflowError):
        head = (gzip.GzipFile(fileobj=start) if compressed else start).read(_HEAD_BYTES)
        pieces, room = [], _DATA_BYTES
        with tarfile.open(fileobj=io.BytesIO(head), mode="r:", encoding="utf-8") as archive:
            for entry in islice(filter(tarfile.TarInfo.isreg, archive), _MEMBERS):
                data = head[entry.offset_data : entry.offset_data + min(entry.size, room)]
                pieces += [ascii((entry.name, entry.size)).encode(), data]
                if not (room := room - len(data)):
                    break
        return fingerprint(*pieces)
    return None


def deep_digest_of(file: IO[bytes], index: Index) -> str:
    """Of every member's name and size, and of data from all over the uncompressed tar."""
    members = index.members.reshape(-1, 3)
    places, checksum, descriptor = members[:, 1:], 0, file.fileno()
    if places[:, 1].sum() > _WHOLE_BYTES:
        places = places[np.linspace(0, len(places) - 1, min(len(places), _SPREAD_MEMBERS)).astype(int)]
        places[:, 1] = places[:, 1].clip(max=_MEMBER_BYTES)
    for offset, size in places.tolist():
        checksum = zlib.crc32(os.pread(descriptor, size, offset), checksum)
    names = ascii(index.fields).encode(), index.keys.tobytes()
    return fingerprint(*names, members[:, ::2].astype("<i8").tobytes(), b"%d" % checksum)
