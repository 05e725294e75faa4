"""Scores every sample of a dataset, into the index files that DeepSpeed's DataAnalyzer writes."""

import operator
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from samestep.loading.isolation import isolated
from samestep.order.permutation import Indices
from samestep.order.ranking import Ranking, index_prefixes, write_arrays, write_rows
from samestep.order.seeds import fingerprint
from samestep.shards.parallel import on_processes
from samestep.text import PrintableError

Metrics = Mapping[str, Callable[[Any], Any]]

_MOST_CHUNKS, _LEAST_CHUNK = 10_000, 256
_PROBED_CHUNKS, _PROBED_SAMPLES = 8, 4


class AnalysisError(PrintableError, ValueError):
    """The analysis cannot go on, through no exception in the user's own code."""


def analyze(dataset: Any, metrics: Metrics, folder: Path, workers: int | None) -> dict[str, Ranking]:
    """Write `folder/NAME/NAME_*` for each metric. Finished chunks are kept, so that a rerun resumes."""
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        raise AnalysisError(
            f"The analysis needs a map-style dataset with samples, not this {type(dataset).__name__}."
        )
    for name in metrics:
        if not re.fullmatch(r"\w[\w-]*", name):
            raise AnalysisError(
                f"A metric's name becomes a folder's, so {name!r} will not do. Write NAME=file.py:f."
            )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", blocking=False):
            chunks = _Scorer(dataset, metrics, folder)
            scores = chunks.complete(workers)
            rankings = {name: _write(folder / name, row) for name, row in zip(metrics, scores, strict=True)}
            shutil.rmtree(chunks.folder)
    except Timeout:
        raise AnalysisError(f"Another analysis is writing to {folder}. Wait for it to end.") from None
    return rankings


class _Scorer:
    def __init__(self, dataset: Any, metrics: Metrics, folder: Path) -> None:
        self._dataset, self._metrics, self._length = dataset, metrics, len(dataset)
        self._size = max(_LEAST_CHUNK, -(-self._length // _MOST_CHUNKS))
        self.folder = folder / f".scores-{fingerprint(repr((1, self._length, *metrics)).encode())}"

    def complete(self, workers: int | None) -> Indices:
        """A row of scores for each metric."""
        self.folder.mkdir(exist_ok=True)
        starts = range(0, self._length, self._size)
        done = [start for start in starts if self._path(start).exists()]
        for start in done[:: max(1, len(done) // _PROBED_CHUNKS)]:
            probe = self._score(start, _PROBED_SAMPLES)
            if not np.array_equal(probe, self._load(start)[: len(probe)]):
                raise AnalysisError(
                    f"The dataset or a metric has changed since the analysis was interrupted. Delete "
                    f"{self.folder} to start again."
                )
        on_processes(self._save, sorted(set(starts).difference(done)), "Scoring samples", workers, len(done))
        return np.concatenate([self._load(start) for start in starts]).T

    def _path(self, start: int) -> Path:
        return self.folder / f"{start}.bin"

    def _load(self, start: int) -> Indices:
        return np.fromfile(self._path(start), "<i8").reshape(-1, len(self._metrics))

    def _save(self, start: int) -> None:
        write_arrays(self._path(start), self._score(start, self._size))

    def _score(self, start: int, count: int) -> Indices:
        rows = []
        with isolated(0) as streams:
            streams.key("analysis", start)  # So that augmentation scores the same on any worker.
            for index in range(start, min(start + count, self._length)):
                try:
                    sample = self._dataset[index]
                    values = [metric(sample) for metric in self._metrics.values()]
                except Exception as error:
                    error.add_note(f"This was raised while scoring the sample at index {index}.")
                    raise
                rows.append([_whole(n, value, index) for n, value in zip(self._metrics, values, strict=True)])
        return np.array(rows, "<i8")


def _whole(name: str, value: Any, index: int) -> int:
    try:
        return int(np.int64(operator.index(value)))
    except (TypeError, OverflowError):
        raise AnalysisError(
            f"The metric {name!r} gave {value!r:.80} for the sample at index {index}, and the index files "
            "hold 64-bit whole numbers. Scale and round it, as in round(100 * value)."
        ) from None


def _write(folder: Path, scores: Indices) -> Ranking:
    folder.mkdir(exist_ok=True)
    write_rows(str(folder / f"{folder.name}_sample_to_metric"), scores, np.ones(len(scores), np.int32))
    ranking = Ranking.of(scores)
    ranking.write(*index_prefixes(folder))
    return ranking
