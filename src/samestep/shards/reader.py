"""Reads the samples of one open shard."""

import os
import time
from contextlib import suppress
from typing import IO, Any

from samestep.shards.errors import ShardError
from samestep.shards.index import Index

_RENEW_SECONDS = 1.0
_IDLE_SECONDS = 60.0


class Reader:
    """Positional reads, so that threads and forked workers can share the descriptor."""

    def __init__(self, file: IO[bytes], index: Index, shard: str, staged: bool) -> None:
        self._file, self._descriptor = file, file.fileno()
        self._shard, self._staged = shard, staged
        self._fields, self._keys = index.fields, index.keys.tobytes()
        # A memoryview gives Python's own integers, several times faster than an array does.
        self._first_members, self._key_starts = index.first_members.data, index.key_starts.data
        self._members = index.members.data
        self._renew_at = time.monotonic() + _RENEW_SECONDS

    def __del__(self) -> None:
        self._file.close()

    def read(self, number: int) -> dict[str, Any]:
        key = self._keys[self._key_starts[number] : self._key_starts[number + 1]]
        sample: dict[str, Any] = {"__key__": key.decode("utf-8", "surrogateescape")}
        members = self._members
        for at in range(3 * self._first_members[number], 3 * self._first_members[number + 1], 3):
            field, size = self._fields[members[at]], members[at + 2]
            try:
                sample[field] = data = os.pread(self._descriptor, size, members[at + 1])
                if len(data) < size:
                    raise OSError("it was truncated while in use")
            except OSError as error:
                member = f"{sample['__key__']}.{field}"
                raise ShardError(
                    f"Could not read {member!r} from the shard {self._shard}: {error}."
                ) from None
        if time.monotonic() > self._renew_at:
            self._renew_at = time.monotonic() + _RENEW_SECONDS
            if self._staged:
                with suppress(OSError):
                    os.utime(self._descriptor)  # Tells eviction that it is in use.
        return sample

    def is_stale(self) -> bool:
        """Whether it keeps an index in memory, or an evicted shard's disk space, for no use."""
        idle = time.monotonic() - self._renew_at
        return idle > _IDLE_SECONDS or (idle > 0 and self._staged and not os.fstat(self._descriptor).st_nlink)
