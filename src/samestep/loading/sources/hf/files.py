"""The start of a pipeline: one part's share of its files."""

import copy
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, count, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
from datasets.iterable_dataset import ArrowExamplesIterable, ExamplesIterable
from datasets.packaged_modules.json.json import Json
from datasets.packaged_modules.parquet.parquet import Parquet
from datasets.utils.sharding import _split_gen_kwargs

from samestep.loading.sources.hf.base import ExactStep, StepKey
from samestep.loading.sources.hf.json_lines import json_tables
from samestep.order.permutation import Permutation
from samestep.runtime.rng.streams import Streams

# Tables are handed on in slices, since later steps seek inside one row by row.
_SLICE, _BLOCK = 1024, 64
_ALL = range(sys.maxsize)


class PartShare(NamedTuple):
    part: int
    parts: int

    def of(self, count: int) -> Iterator[tuple[int, range]]:
        """Each of `count` things in a line has `parts` slots. The part takes an even stretch of them."""
        start, stop = self.part * count, (self.part + 1) * count
        for thing in range(start // self.parts, -(-stop // self.parts)):
            first = thing * self.parts
            yield thing, range(max(start - first, 0), min(stop - first, self.parts))


class Files(ExactStep):
    """Whole files where there are enough, but for Parquet, which is cut between row groups.

    With too few files, the parts that share one all read it, and take its rows by turns. Any other step can
    be shared in that way too, as a single file.
    """

    def __init__(
        self, original: Any, share: PartShare, key: StepKey, *, skip: int = 0, seed: int | None = None
    ) -> None:
        """With a `seed`, the files come in another order in each epoch."""
        super().__init__(original)
        self._share, self._key, self._skip, self._seed = share, key, skip, seed
        self._tables = original.generate_tables_fn if type(original) is ArrowExamplesIterable else None
        self._builder: Any = getattr(self._tables, "__self__", None)
        self._is_source = is_source(original)
        self._row_groups = lru_cache(1)(self._read_row_groups)
        self._files = _split_gen_kwargs(original.kwargs, original.num_shards) if self._is_source else [{}]

    def start(self) -> dict[str, Any]:
        return {"file": 0, "row": 0, "table": {"row": 0, "byte": 0}}

    def read(self, state: dict[str, Any], *, arrow: bool) -> Iterator[Any]:
        files = self._after_skipping()
        if self._seed is not None and (epoch := self._key.place[0]):
            order = Permutation(len(files), self._seed, "files", epoch)[np.arange(len(files))]
            files = [files[place] for place in order]
        for place, slots in islice(self._share.of(len(files)), state["file"], None):
            file, skipped = files[place]
            rows, slots = self._rows(file, slots, len(files))
            rows = range(max(rows.start, skipped, state["row"]), rows.stop)
            for first, block in self._slices(file, rows, state["table"], arrow=arrow):
                numbers = np.arange(first, first + len(block))
                own = np.flatnonzero(
                    (numbers % self._share.parts - slots.start) % self._share.parts < len(slots)
                )
                if not isinstance(block, list) and len(own) < len(block):
                    block = block.take(own)
                elif len(own) < len(block):
                    block = [block[at] for at in own]
                if arrow and len(own):
                    state["row"] = int(numbers[-1]) + 1
                    yield block
                elif len(own):
                    examples = block if isinstance(block, list) else block.to_pylist()
                    for state["row"], example in zip((numbers[own] + 1).tolist(), examples, strict=True):
                        yield example
            state.update(self.start(), file=state["file"] + 1)

    def _after_skipping(self) -> list[tuple[int, int]]:
        """The files that are left, each with the rows to skip in it."""
        left = self._skip
        for file in range(len(self._files)):
            slices = self._slices(file, range(left and left + 1), self.start()["table"], arrow=False)
            rows = sum(len(block) for _, block in slices)
            if rows > left or not left:
                return [(file, left), *((later, 0) for later in range(file + 1, len(self._files)))]
            left -= rows
        return []

    def _rows(self, file: int, slots: range, files: int) -> tuple[range, range]:
        """The rows of a file that hold these slots' samples, and which of every `parts` rows those are."""
        parts = self._share.parts
        if len(slots) < parts:
            starts = self._row_groups(file)
            if starts and (files >= parts or len(starts) > parts):
                low, high = (starts[slot * (len(starts) - 1) // parts] for slot in (slots.start, slots.stop))
                return range(low, high), range(parts)
            if files >= parts:
                return _ALL if slots.stop == parts else range(0), range(parts)
        return _ALL, slots

    def _slices(
        self, file: int, rows: range, table: dict[str, int], *, arrow: bool
    ) -> Iterator[tuple[int, Any]]:
        """Each with its first row. Where they end does not depend on where `rows` starts."""
        if not rows:
            return
        first, blocks = self._open(file, rows, table, arrow=arrow)
        for block in blocks:
            for at in range(max(0, rows.start - first) // _SLICE * _SLICE, len(block), _SLICE):
                low, high = max(at, rows.start - first), min(at + _SLICE, len(block), rows.stop - first)
                if low < high:
                    yield first + low, block[low:high]
            first += len(block)
            if first >= rows.stop:
                return

    def _open(
        self, file: int, rows: range, table: dict[str, int], *, arrow: bool
    ) -> tuple[int, Iterator[Any]]:
        """Tables or lists of examples, that hold at least these rows, and the number of their first."""
        options = self._files[file]
        if self._tables is None:
            return 0, self._keyed(file, arrow=arrow and not self._is_source)
        if type(self._builder) is Json:
            return table["row"], json_tables(self._tables, options, table)
        if rows == _ALL or not (starts := self._row_groups(file)):
            return 0, (each for _, each in self._tables(**options))
        first = bisect_right(starts, rows.start) - 1
        groups = tuple(range(first, min(bisect_left(starts, rows.stop), len(starts) - 1)))
        if not groups:
            return rows.start, iter(())
        # The library cuts tables to the size of the first row group that it reads.
        builder = copy.copy(self._builder)
        builder.config = copy.copy(builder.config)
        builder.config.batch_size = builder.config.batch_size or starts[1]
        tables = builder._generate_tables(**{**options, "row_groups_list": [groups]})
        return starts[first], (each for _, each in tables)

    def _keyed(self, file: int, *, arrow: bool) -> Iterator[Any]:
        """The user's code runs here. It draws alike for all parts that share the file, and on a resume."""
        key, step = self._key, self.original
        if self._is_source:
            items = _lazily(step.generate_examples_fn, self._files[file])
        else:
            step._init_state_dict()
            items = step.iter_arrow() if arrow else iter(step)
        for number in count():
            with Streams(key.seed) as streams:
                epoch, _, *position = key.position(file, number)
                streams.key("stream file", epoch, *position)
                block = [item for _, item in islice(items, 1 if arrow else _BLOCK)]
            if not block:
                return
            yield block[0] if arrow else block

    def _read_row_groups(self, file: int) -> list[int]:
        """The row at which each starts, and the last one ends. Empty unless all of a Parquet file is read."""
        builder, options = self._builder, self._files[file]
        # Not a subclass, as a dataset card makes: cutting its files would change the order of stored runs.
        if type(builder) is not Parquet or options["row_groups_list"] != [None]:
            return []
        if builder.config.filters is not None or builder.config.on_bad_files != "error":
            return []
        # The library gives each builder's module an `open` that knows its URLs and credentials.
        opener = getattr(sys.modules[Parquet.__module__], "open", open)
        with opener(options["files"][0], "rb") as opened:
            facts = pq.read_metadata(opened)
        return [0, *accumulate(facts.row_group(group).num_rows for group in range(facts.num_row_groups))]


def is_source(step: Any) -> bool:
    return type(step) in (ExamplesIterable, ArrowExamplesIterable)


def _lazily(function: Any, options: dict[str, Any]) -> Iterator[Any]:
    yield from function(**options)
