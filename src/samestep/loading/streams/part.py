"""Reads one part of a `SplitStream` through one epoch, a micro-batch at a time."""

import logging
import pickle
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from samestep.loading.fetch.fetch import Recipe
from samestep.loading.isolation import isolated
from samestep.loading.sources.fingerprints import digest
from samestep.loading.sources.split import SplitStream, open_part

# A state is taken after each micro-batch, but a large one only as often as keeps to this many bytes each.
_STATE_BYTES = 64 * 1024

_log = logging.getLogger("samestep")


class Cursor(NamedTuple):
    """Where a part stands."""

    read: int = 0
    ended: bool = False
    # Of the next sample.
    fingerprint: str = ""
    # The source's own, pickled for its way from the worker, and the samples read when it was taken.
    state: bytes | None = None
    state_read: int = 0


class PartReader:
    """Reads one micro-batch ahead, to know whether the part goes on.

    Attributes:
        cursor: After the latest micro-batch taken.
        coming: The next micro-batch's samples.
        is_other: Whether the part is not the one that the first cursor came from.
    """

    def __init__(
        self,
        stream: SplitStream,
        part: int,
        parts: int,
        width: int,
        epoch: int,
        recipe: Recipe,
        cursor: Cursor,
    ) -> None:
        self._stream, self._part, self._parts, self._width = stream, part, parts, width
        self._epoch, self._recipe = epoch, recipe
        self.cursor, self.is_other = cursor, False
        self.coming: list[Any] = []
        if cursor.ended:
            return
        self._seek()
        if cursor.state is not None and self._differs():
            _log.warning(
                "samestep: part %d of the stream did not go on from its state_dict as it did before, so it "
                "is read again from its start.",
                part,
            )
            self.cursor = cursor._replace(state=None, state_read=0)
            self._seek()
        self.is_other = self._differs()

    def take(self) -> list[Any]:
        samples, (read, _, _, state, state_read) = self.coming, self.cursor
        read += len(samples)
        self.coming = []
        # A source that has ended is left alone: it may have set its state back for the next epoch.
        if len(samples) == self._width:
            due = (read - state_read) * _STATE_BYTES >= len(state or b"") * self._width
            if self._stateful is not None and due:
                state, state_read = pickle.dumps(self._stateful.state_dict()), read
            self.coming = self._read(read, self._width)
        self.cursor = (
            Cursor(read, False, self._fingerprint(), state, state_read) if self.coming else Cursor(read, True)
        )
        return samples

    def _seek(self) -> None:
        cursor = self.cursor
        with isolated(self._recipe.seed, self._recipe.device) as streams:
            streams.key("part", self._epoch, self._part)
            source: Any = open_part(self._stream, self._part, self._parts, self._epoch, self._recipe.seed)
            # The state may be the iterable's, to be loaded before a pass begins, or its iterator's.
            self._stateful: Any = source if _has_state(source) else None
            if self._stateful is not None and cursor.state is not None:
                self._stateful.load_state_dict(pickle.loads(cursor.state))
            self._samples: Iterator[Any] = iter(source)
            if self._stateful is None and _has_state(self._samples):
                self._stateful = self._samples
                if cursor.state is not None:
                    self._stateful.load_state_dict(pickle.loads(cursor.state))
        for read in range(0 if self._stateful is None else cursor.state_read, cursor.read, self._width):
            self._read(read, min(self._width, cursor.read - read))
        self.coming = self._read(cursor.read, self._width)

    def _read(self, read: int, count: int) -> list[Any]:
        with isolated(self._recipe.seed, self._recipe.device) as streams:
            streams.key("part", self._epoch, self._part, read)
            try:
                return list(islice(self._samples, count))
            except Exception as error:
                error.add_note(f"Part {self._part} of the stream raised this, {read} samples into its epoch.")
                raise

    def _fingerprint(self) -> str:
        return digest(self.coming[:1], movable=True)

    def _differs(self) -> bool:
        return self.cursor.fingerprint not in ("", self._fingerprint())


def _has_state(source: Any) -> bool:
    return all(callable(getattr(source, name, None)) for name in ("state_dict", "load_state_dict"))
