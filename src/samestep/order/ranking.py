"""Samples in order of a metric, and the index files of DeepSpeed's DataAnalyzer that hold them."""

import struct
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from samestep.files import whole_file
from samestep.order.permutation import Indices
from samestep.text import printable

Numbers = NDArray[Any]

_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, rows, documents.
_MAGIC = b"MMIDIDX\0\0"
_TYPES = dict(enumerate(map(np.dtype, ("u1", "i1", "<i2", "<i4", "<i8", "<u2", "<u4", "<u8")), start=1))


class Ranking(NamedTuple):
    # Sample indices, easiest first.
    order: Numbers
    # The metric's distinct values, ascending, and the samples at or below each. Percentiles need neither.
    values: Numbers | None = None
    ends: Indices | None = None

    @classmethod
    def of(cls, scores: ArrayLike) -> Self:
        scores = np.asarray(scores)
        if scores.ndim != 1 or not len(scores) or scores.dtype.kind not in "biuf":
            raise ValueError(
                f"A curriculum needs one number for each sample, not {scores.dtype} of shape {scores.shape}."
            )
        order = np.argsort(scores, kind="stable")
        ordered = scores[order]
        if np.isnan(ordered[-1]):
            raise ValueError(f"The curriculum's value for sample {order[-1]} is NaN. Give it a number.")
        ends = np.append(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, len(scores))
        return cls(order, ordered[ends - 1], ends)

    @classmethod
    def read(cls, samples_prefix: str, values_prefix: str | None) -> Self:
        """Maps the files, so that time and memory do not follow the number of samples."""
        order, lengths = read_rows(samples_prefix)
        if values_prefix is None:
            return cls(order)
        values, _ = read_rows(values_prefix)
        if len(values) != len(lengths):
            raise ValueError(
                f"{printable(samples_prefix)} has {len(lengths)} rows, but {printable(values_prefix)} has "
                f"{len(values)} values. A difficulty by value needs the index_to_sample and index_to_metric "
                "of one analysis, not the percentile_merged file."
            )
        if (values[1:] <= values[:-1]).any():
            raise ValueError(
                f"The values in {printable(values_prefix)} do not rise. Is it an index_to_metric file?"
            )
        return cls(order, values, np.cumsum(lengths, dtype=np.int64))

    def write(self, samples_prefix: str, values_prefix: str) -> None:
        assert self.values is not None and self.ends is not None
        write_rows(samples_prefix, self.order, np.diff(self.ends, prepend=0))
        write_rows(values_prefix, self.values, np.ones(len(self.values), np.int32))


def index_prefixes(folder: Path) -> tuple[str, str]:
    """Where an analysis keeps a metric's samples and values, in the folder named after the metric."""
    start = folder / folder.absolute().name
    return f"{start}_index_to_sample", f"{start}_index_to_metric"


def read_rows(prefix: str) -> tuple[Numbers, Numbers]:
    """The rows of `prefix.bin` end to end, and their lengths from `prefix.idx`."""
    index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    for path in (index, data):
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no index file {printable(str(path))}. Give its path without .idx or .bin, or "
                "write it with `samestep curriculum analyze`."
            )
    with index.open("rb") as file:
        magic, version, code, rows, _ = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
    if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
        raise ValueError(
            f"{printable(str(index))} is not a DataAnalyzer index of version 1. Run the analysis again."
        )
    if not rows or index.stat().st_size < _HEADER.size + 12 * rows:
        raise ValueError(f"{printable(str(index))} is empty or truncated. Run the analysis again.")
    lengths = np.fromfile(index, "<i4", rows, offset=_HEADER.size)
    size, expected = data.stat().st_size, int(lengths.sum(dtype=np.int64)) * _TYPES[code].itemsize
    if size != expected or not size or lengths.min() < 0:
        raise ValueError(
            f"{printable(str(data))} has {size} bytes, and {printable(str(index))} lists {expected}. Run the "
            "analysis again."
        )
    return np.asarray(np.memmap(data, _TYPES[code], "r")), lengths


def write_rows(prefix: str, data: Numbers, lengths: Numbers) -> None:
    if lengths.max() >= 2**31:
        raise ValueError(
            "The index format holds at most 2**31 - 1 samples with one value. Use a finer metric."
        )
    low, high = int(data.min()), int(data.max())
    # Signed, since PyTorch, which DeepSpeed reads these with, has few unsigned operations.
    code = next(c for c in (3, 4, 5) if np.iinfo(_TYPES[c]).min <= low and high <= np.iinfo(_TYPES[c]).max)
    starts = (np.cumsum(lengths, dtype=np.int64) - lengths) * _TYPES[code].itemsize
    header = np.frombuffer(_HEADER.pack(_MAGIC, 1, code, len(lengths), 2), np.uint8)
    documents = np.array([0, len(lengths)], "<i8")
    write_arrays(Path(f"{prefix}.bin"), data.astype(_TYPES[code], copy=False))
    write_arrays(Path(f"{prefix}.idx"), header, lengths.astype("<i4"), starts.astype("<i8"), documents)


def write_arrays(path: Path, *arrays: Numbers) -> None:
    """Their bytes end to end. The file appears whole or not at all."""
    with whole_file(path) as file:
        for array in arrays:
            file.write(np.ascontiguousarray(array).data)
