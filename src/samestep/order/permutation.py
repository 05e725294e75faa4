"""A keyed shuffle that can be read at any position. Its values are part of the checkpoint format."""

import math

import numpy as np
from numpy.typing import NDArray

from samestep.order.seeds import derive_bytes

Indices = NDArray[np.int64]
_Words = NDArray[np.uint64]

MAX_LENGTH = 2**62
_ROUNDS = 8
# A Feistel network over few values favours some orders, so short ranges sort their hashes.
_SORT_UP_TO = 4096


class Permutation:
    """A shuffle of `range(length)`, chosen by a seed, a purpose and a position such as the epoch."""

    def __init__(self, length: int, seed: int, purpose: str, *position: int) -> None:
        self.length = length
        self._keys = _keys(seed, purpose, *position)

    def __getitem__(self, positions: Indices) -> Indices:
        """The values at these positions, each of which is in `range(length)`."""
        if self.length <= _SORT_UP_TO:
            hashes = _mix(_mix(np.arange(self.length, dtype=np.uint64) + self._keys[0]) ^ self._keys[1])
            return np.argsort(hashes).astype(np.int64)[positions]
        side = np.uint64(math.isqrt(self.length - 1) + 1)
        values = _feistel(positions.astype(np.uint64), side, self._keys)
        # The network shuffles a square just above `length`; following a value's cycle leads back inside.
        while (outside := values >= np.uint64(self.length)).any():
            values[outside] = _feistel(values[outside], side, self._keys)
        return values.astype(np.int64)


def shuffle_within(
    offsets: Indices, lengths: Indices, groups: Indices, seed: int, purpose: str, *position: int
) -> Indices:
    """Each offset under its group's own shuffle of `range(length)`, for many groups in one pass."""
    keys = _keys(seed, purpose, *position)[:, None] ^ _mix(groups.astype(np.uint64))
    limits = lengths.astype(np.uint64)
    sides = np.sqrt(lengths).astype(np.uint64)
    sides += sides * sides < limits
    values = _feistel(offsets.astype(np.uint64), sides, keys)
    while (outside := values >= limits).any():
        values[outside] = _feistel(values[outside], sides[outside], keys[:, outside])
    return values.astype(np.int64)


def _keys(seed: int, purpose: str, *position: int) -> _Words:
    return np.frombuffer(derive_bytes(8 * _ROUNDS, seed, purpose, *position), dtype="<u8")


def _feistel(values: _Words, side: np.uint64 | _Words, keys: _Words) -> _Words:
    left, right = np.divmod(values, side)
    for key in keys:
        left, right = right, (left + _mix(right + key) % side) % side
    return np.asarray(left * side + right, dtype=np.uint64)


def _mix(words: _Words) -> _Words:
    """SplitMix64's finaliser: a bijection in which every input bit reaches every output bit."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
