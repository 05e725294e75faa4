"""`TokenWindows`: fixed-length windows over files of tokens."""

import glob
import hashlib
import operator
import os
import zlib
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from samestep.arguments import whole_number
from samestep.order.seeds import fingerprint
from samestep.text import printable
from samestep.urls import shown

_MOST_MAPPED = 256  # Each map holds a file descriptor.
# Files of up to this size in all are digested by every byte, and larger ones by blocks spread over them.
_DIGESTED_BYTES, _DIGESTED_BLOCKS, _BLOCK = 16 * 2**20, 256, 4096
# The same for the deep digest.
_DEEP_BYTES, _DEEP_BLOCK = 256 * 2**20, 2**18


class _File(NamedTuple):
    path: str
    dtype: np.dtype[Any]
    offset: int
    tokens: int


class TokenWindows:
    """A map-style dataset whose items are int64 arrays of `length` tokens. No window crosses files.

    Args:
        paths: A local file, a glob, or a list of them. Files are memory-mapped.
        length: Tokens in a window.
        stride: Tokens from one window's start to the next. The default is `length`. For inputs and
            targets of n tokens each, use `length=n + 1, stride=n`.
        dtype: The type of a raw file's tokens, such as "uint16". A `.npy` file states its own.
        header: Bytes to skip at the start of each raw file.
    """

    def __init__(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        length: int,
        *,
        stride: int | None = None,
        dtype: DTypeLike | None = None,
        header: int = 0,
    ) -> None:
        self._length = whole_number("length", length, 1)
        self._stride = self._length if stride is None else whole_number("stride", stride, 1)
        patterns = [paths] if isinstance(paths, str | os.PathLike) else paths
        names = [name for pattern in patterns for name in _matches(os.path.expanduser(pattern))]
        self._files = [_inspect(name, dtype, whole_number("header", header, 0)) for name in names]
        windows = (max(0, (file.tokens - self._length) // self._stride + 1) for file in self._files)
        self._starts = [0, *accumulate(windows)]
        if not self._starts[-1]:
            longest = max((file.tokens for file in self._files), default=0)
            raise ValueError(f"No token file holds a window of {length}: the longest has {longest} tokens.")
        self._maps: dict[int, NDArray[Any]] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        index = range(self._starts[-1])[operator.index(index)]
        number = bisect_right(self._starts, index) - 1
        start = (index - self._starts[number]) * self._stride
        return self._map(number)[start : start + self._length].astype(np.int64)

    @cached_property
    def _digest(self) -> str:
        sizes = [file.tokens * file.dtype.itemsize for file in self._files]
        whole, blocks = sum(sizes) <= _DIGESTED_BYTES, max(2, _DIGESTED_BLOCKS // len(sizes))
        hashed = hashlib.blake2b(digest_size=8)
        for file, size in zip(self._files, sizes, strict=True):
            last = max(0, size - _BLOCK)
            with open(file.path, "rb", buffering=0) as opened:
                for start in [0] if whole else (n * last // (blocks - 1) for n in range(blocks)):
                    hashed.update(os.pread(opened.fileno(), size if whole else _BLOCK, file.offset + start))
        return hashed.hexdigest()

    @cached_property
    def _deep_digest(self) -> str:
        sizes = [file.tokens * file.dtype.itemsize for file in self._files]
        every, checksums = -(-sum(sizes) // _DEEP_BYTES), []
        for file, size in zip(self._files, sizes, strict=True):
            checksum = 0
            with open(file.path, "rb", buffering=0) as opened:
                for start in range(0, size, every * _DEEP_BLOCK):
                    block = os.pread(opened.fileno(), min(_DEEP_BLOCK, size - start), file.offset + start)
                    checksum = zlib.crc32(block, checksum)
            checksums.append(checksum)
        return fingerprint(repr(checksums).encode())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_maps": {}}  # A map would be pickled with all its tokens.

    def _describe(self) -> str:
        sizes = fingerprint(repr([(file.tokens, file.dtype.str) for file in self._files]).encode())
        return f"{len(self._files)} token files ({sizes}), length={self._length}, stride={self._stride}"

    def _map(self, number: int) -> NDArray[Any]:
        if (tokens := self._maps.get(number)) is None:
            if len(self._maps) >= _MOST_MAPPED:
                self._maps.popitem()
            path, dtype, offset, count = self._files[number]
            tokens = self._maps[number] = np.asarray(np.memmap(path, dtype, "r", offset, (count,)))
        return tokens


def _matches(pattern: str) -> list[str]:
    names = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    if not (files := [os.path.abspath(name) for name in names if os.path.isfile(name)]):
        raise FileNotFoundError(f"No token file matches {shown(pattern)}. Check the path.")
    return files


def _inspect(path: str, dtype: DTypeLike | None, header: int) -> _File:
    if path.endswith(".npy"):
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except ValueError as error:
            raise ValueError(
                f"The token file {printable(path)} is truncated or is no array of numbers: {error}"
            ) from None
        if array.ndim != 1:
            raise ValueError(f"The token file {printable(path)} has the shape {array.shape}. Save it flat.")
        file = _File(path, array.dtype, array.offset, len(array))
    elif dtype is None:
        raise ValueError(
            f"The token file {printable(path)} does not state its type. Pass one, such as dtype='uint16'."
        )
    else:
        tokens, rest = divmod(os.path.getsize(path) - header, np.dtype(dtype).itemsize)
        if rest or tokens < 0:
            raise ValueError(
                f"The token file {printable(path)} is not a whole number of {np.dtype(dtype)} tokens "
                f"after a header of {header} bytes. It is truncated, or dtype or header is wrong."
            )
        file = _File(path, np.dtype(dtype), header, tokens)
    if file.dtype.kind not in "iu":
        raise ValueError(f"The token file {printable(path)} holds {file.dtype}, and tokens are integers.")
    return file


def describe_tokens(dataset: TokenWindows) -> str:
    return dataset._describe()


def digest_of_tokens(dataset: TokenWindows) -> str:
    """A short name for the tokens, which is the same wherever the files lie and quick to work out."""
    return dataset._digest


def deep_digest_of_tokens(dataset: TokenWindows) -> str:
    return dataset._deep_digest
