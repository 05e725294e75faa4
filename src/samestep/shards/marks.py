"""A digest of a shard's first members, which tells it from other data without reading it all."""

import gzip
import io
import tarfile
import zlib
from contextlib import suppress
from itertools import islice
from typing import IO

from samestep.order.seeds import fingerprint

GZIP_MAGIC = b"\x1f\x8b"
_MEMBERS = 64
_DATA_BYTES = 2**18
# Holds that much data with any format's headers.
_HEAD_BYTES = 2**19


def mark_of(file: IO[bytes]) -> str | None:
    """Of names and data alone, so times, owners, the tar format and gzip do not show. None if damaged."""
    file.seek(0)
    compressed = file.read(2) == GZIP_MAGIC
    file.seek(0)
    with suppress(tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error, ValueError, OverflowError):
        head = (gzip.GzipFile(fileobj=file) if compressed else file).read(_HEAD_BYTES)
        pieces, room = [], _DATA_BYTES
        with tarfile.open(fileobj=io.BytesIO(head), mode="r:", encoding="utf-8") as archive:
            for entry in islice(filter(tarfile.TarInfo.isreg, archive), _MEMBERS):
                data = head[entry.offset_data : entry.offset_data + min(entry.size, room)]
                pieces += [ascii((entry.name, entry.size)).encode(), data]
                if not (room := room - len(data)):
                    break
        return fingerprint(*pieces)
    return None
