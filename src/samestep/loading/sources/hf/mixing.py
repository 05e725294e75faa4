"""Shuffling and interleaving that resume exactly.

The library's own leave their buffers out of their state, and read on threads, whose random draws have no
order. These hold one block of their input at a time, and a resume reads that block again.
"""

import copy
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import RandomlyCyclingMultiSourcesExamplesIterable

from samestep.loading.sources.hf.base import ExactStep, StepKey
from samestep.order.permutation import Permutation
from samestep.order.seeds import derive_seed

_INTERLEAVED_BLOCK = 64


def seed_of(step: Any) -> int:
    return int(copy.deepcopy(step.generator.bit_generator).random_raw())


class _Blocks:
    """A step's output, as tables or lists of at least `size` rows. `block` is empty at the end."""

    def __init__(self, source: Any, state: dict[str, Any], size: int, *, arrow: bool) -> None:
        self._source, self.state, self._size, self._arrow = source, state, size, arrow
        self.block: Any = []
        self._is_last = True
        if not state["ended"]:
            self._open()

    @staticmethod
    def start() -> dict[str, Any]:
        return {"source": None, "block": 0, "offset": 0, "ended": False}

    def advance(self) -> None:
        if self._is_last:
            self.block = []
            self.state.update(source=None, offset=0, ended=True)
        else:
            self.state.update(source=self._source.state_dict(), block=self.state["block"] + 1, offset=0)
            self._read()

    def restart(self) -> None:
        self.state.update(self.start())
        self._open()

    def _open(self) -> None:
        self._source._init_state_dict()
        if self.state["source"] is not None:
            self._source.load_state_dict(self.state["source"])
        self._items = self._source.iter_arrow() if self._arrow else iter(self._source)
        self._read()

    def _read(self) -> None:
        items, rows, self._is_last = [], 0, True
        for _, item in self._items:
            items.append(item)
            rows += len(item) if self._arrow else 1
            if rows >= self._size:
                self._is_last = False
                break
        tables = [item for item in items if len(item)] if self._arrow else None
        self.block = pa.concat_tables(tables, promote_options="permissive") if tables else items[:rows]


class InBlocks(ExactStep):
    """Hands on the examples of a step whose state is exact only after every `size` of them."""

    iter_arrow = None

    def __init__(self, original: Any, size: int) -> None:
        super().__init__(original)
        self._size = size

    def start(self) -> dict[str, Any]:
        return _Blocks.start()

    def read(self, state: dict[str, Any], *, arrow: bool) -> Iterator[Any]:
        blocks = _Blocks(self.original, state, self._size, arrow=False)
        while blocks.block:
            for example in blocks.block[state["offset"] :]:
                state["offset"] += 1
                yield example
            blocks.advance()


class Shuffle(ExactStep):
    def __init__(self, original: Any, source: Any, key: StepKey) -> None:
        super().__init__(original)
        self._source, self._key, self._seed = source, key, seed_of(original)

    def start(self) -> dict[str, Any]:
        return _Blocks.start()

    def read(self, state: dict[str, Any], *, arrow: bool) -> Iterator[Any]:
        blocks = _Blocks(self._source, state, self.original.buffer_size, arrow=arrow)
        while size := len(block := blocks.block):
            shuffle = Permutation(size, self._seed, "buffer", *self._key.position(state["block"]))
            places = shuffle[np.arange(state["offset"], size)]
            if arrow and len(places):
                state["offset"] = size
                yield block.take(places)
            for place in [] if arrow else places.tolist():
                state["offset"] += 1
                yield block[place]
            blocks.advance()


class Interleave(ExactStep):
    """Takes turns, and ends, as `interleave_datasets` does."""

    def __init__(self, original: Any, key: StepKey, *, is_last: bool) -> None:
        """Only the last part may stop in the middle of a round of turns, as the whole would do once."""
        super().__init__(original)
        self.sources: list[Any] = []
        self._is_random = type(original) is RandomlyCyclingMultiSourcesExamplesIterable
        self._key, self._ends_rounds = key, not (is_last or self._is_random)

    def rounds(self, source: int) -> int:
        return int(self._state_dict["rounds"][source])

    def start(self) -> dict[str, Any]:
        return {
            "turn": 0,
            "rounds": [0] * len(self.sources),
            "blocks": [_Blocks.start() for _ in self.sources],
        }

    def read(self, state: dict[str, Any], *, arrow: bool) -> Iterator[Any]:
        strategy, rounds = self.original.stopping_strategy, state["rounds"]
        if self._is_over(state):
            return
        inputs = [
            _Blocks(source, blocks, _INTERLEAVED_BLOCK, arrow=arrow)
            for source, blocks in zip(self.sources, state["blocks"], strict=True)
        ]
        for chosen in self._choices(state["turn"]):
            state["turn"] += 1
            blocks = inputs[chosen]
            at, block = blocks.state["offset"], blocks.block
            blocks.state["offset"] += 1
            if at + 1 >= len(block):
                blocks.advance()
            if not len(blocks.block):
                rounds[chosen] += 1
                if strategy == "all_exhausted" and len(block):
                    blocks.restart()
            if len(block):
                yield block.slice(at, 1) if arrow else block[at]
            if self._is_over(state):
                return

    def _is_over(self, state: dict[str, Any]) -> bool:
        if self.original.stopping_strategy != "first_exhausted":
            return all(state["rounds"])
        return any(state["rounds"]) and not (self._ends_rounds and state["turn"] % len(self.sources))

    def _choices(self, first: int) -> Iterator[int]:
        sources = len(self.sources)
        if not self._is_random:
            return (turn % sources for turn in count(first))
        weights = self.original.probabilities
        ends = np.cumsum([1] * sources if weights is None else weights, dtype=np.float64)
        ends, seed = ends / ends[-1], seed_of(self.original)
        draws = (derive_seed(seed, "interleave", *self._key.position(turn)) >> 11 for turn in count(first))
        return (int(np.searchsorted(ends, draw / 2**53, side="right")) for draw in draws)
