"""Tells the zeros that end a tar archive from zeros that have replaced members.

Two blocks of zeros end an archive, and most writers then fill up a record of 10 KiB.
"""

import tarfile
from typing import IO

_MARKER = 2 * tarfile.BLOCKSIZE
# More zeros than this are not from a writer's default settings.
USUAL_ZEROS = _MARKER + tarfile.RECORDSIZE - 1


def end_of_zeros(file: IO[bytes], start: int) -> int:
    """Where the first block with other bytes starts, or else the file's size."""
    at = file.seek(start)
    while chunk := file.read(2**16):
        if rest := chunk.lstrip(b"\0"):
            at += len(chunk) - len(rest)
            return at - at % tarfile.BLOCKSIZE
        at += len(chunk)
    return at


def is_usual(length: int, zeros: int) -> bool:
    """Whether a writer's defaults give an archive of this length that ends in so many zeros."""
    return zeros == _MARKER or (_MARKER < zeros <= USUAL_ZEROS and length % tarfile.RECORDSIZE == 0)


def fills_a_large_record(length: int, zeros: int) -> bool:
    """As `tar -b 128` leaves it, and other powers of two."""
    return zeros < _MARKER + (length & -length)
