"""`Packed`: documents packed into rows of one length."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from samestep.arguments import whole_number
from samestep.loading.isolation import isolated
from samestep.loading.sources.fingerprints import fingerprints_in
from samestep.loading.sources.host_arrays import once_per_host
from samestep.loading.sources.members import is_from_datasets
from samestep.loading.sources.refusals import check_dataset
from samestep.order.grouping import checked_lengths
from samestep.order.mixture import Mixture
from samestep.order.packing import Packing, pack
from samestep.order.permutation import Indices
from samestep.order.seeds import fingerprint

_IGNORED = -100
_FIELDS = ("input_ids", "labels", "attention_mask")
_WHOLE = slice(None)
_LONGEST_ROW = 2**24
# With lengths at hand, fewer documents than this are planned sooner than a plan is shared.
_SHARED_FROM = 10**6


class Packed:
    """A map-style dataset of rows of `length` tokens, each holding whole documents where they fit.

    A row is a dict of the int64 tensors `input_ids`, `position_ids` and `labels`. Positions start again at
    each document, and the label of its first token, and of padding, is -100. A document longer than a row is
    split. Call a transformers model as `model(**rows, use_cache=False)`: given a cache or an attention mask,
    it lets each document see those before it.

    Args:
        dataset: Map-style. A document is a sequence of tokens, or a dict with `input_ids` and, to leave some
            tokens out of the loss, `labels`.
        length: Tokens in a row.
        lengths: Each document's tokens. Without it, every document is read once on each host.

    Attributes:
        dataset: The documents.
        length: Tokens in a row.
    """

    def __init__(self, dataset: Any, length: int, *, lengths: ArrayLike | None = None) -> None:
        _check_documents(dataset)
        self.dataset, self.length = dataset, whole_number("length", length, 1)
        if self.length > _LONGEST_ROW:
            raise ValueError(f"length is {length}, and the limit is {_LONGEST_ROW}.")
        given = None if lengths is None else _whole_lengths(lengths, len(dataset))
        plan = partial(_plan, dataset, self.length, given)
        is_quick = given is not None or type(dataset) in (list, tuple, np.ndarray, torch.Tensor)
        if is_quick and len(dataset) < _SHARED_FROM:
            self._packing = plan()
        else:
            about = list(fingerprints_in(dataset)) if given is None else fingerprint(given.tobytes())
            key = repr((type(dataset).__name__, len(dataset), self.length, about))
            self._packing = Packing(*once_per_host(key, plan))
        if _is_table(dataset):
            columns = [name for name in _FIELDS if name in dataset.column_names]
            self._document = partial(_table_row, dataset.with_format("arrow", columns=columns or None))
        else:
            self._document = partial(operator.getitem, dataset)
        if not self._packing.rows:
            raise ValueError("Packed has no tokens to pack: every document is empty.")

    @property
    def fill(self) -> float:
        """The share of all rows' tokens that is not padding."""
        return int(self._packing.lengths.sum(dtype=np.int64)) / (len(self) * self.length)

    def __len__(self) -> int:
        return self._packing.rows

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Index {index} is outside the {len(self)} packed rows.")
        tokens, positions = np.zeros(self.length, np.int64), np.empty(self.length, np.int64)
        labels, at = np.full(self.length, _IGNORED, np.int64), 0
        for number, start, stop in self._packing.pieces(operator.index(index) % len(self), self.length):
            document, targets = _read(self._document, number, slice(start, stop))
            if len(document) != (planned := self._packing.lengths[number]):
                raise ValueError(
                    f"Document {number} has {len(document)} tokens, and its row was planned for {planned}. "
                    "Give Packed the true lengths, and documents whose lengths do not change."
                )
            end = at + stop - start
            tokens[at:end], positions[at:end] = _tokens(document[start:stop], number), np.arange(end - at)
            # Models shift labels by one, so the first would be predicted from the document before.
            labels[at + 1 : end], at = _tokens(targets[start + 1 : stop], number, "labels"), end
        positions[at:] = np.arange(self.length - at)
        row = {"input_ids": tokens, "position_ids": positions, "labels": labels}
        return {name: torch.from_numpy(values) for name, values in row.items()}

    def __repr__(self) -> str:
        return f"Packed({len(self._packing.lengths)} documents in {len(self)} rows of {self.length})"


def describe_packed(dataset: Packed) -> str:
    return f"{dataset!r}, lengths {fingerprint(dataset._packing.lengths.tobytes())}"


def _check_documents(dataset: Any) -> None:
    check_dataset(dataset, "Packed")
    if isinstance(dataset, torch.utils.data.IterableDataset) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise TypeError(
            f"Packed plans all rows at once, so it needs a dataset with __len__ and __getitem__, not a "
            f"{type(dataset).__name__}. Pack a stream a thousand documents at a time, by calling Packed in "
            "stream.map(..., batched=True)."
        )
    if isinstance(dataset, Mixture):
        raise TypeError("Packed would see only a Mixture's first epoch. Pack each source, and mix those.")
    if not len(dataset):
        raise ValueError("The dataset is empty. Check its path and any filter applied to it.")


def _whole_lengths(lengths: ArrayLike, documents: int) -> Indices:
    given = checked_lengths(lengths, documents, "documents")
    whole = given.astype(np.int64, copy=False)
    if given.dtype.kind == "f" and (whole != given).any():
        raise ValueError("Packed's lengths count tokens, so they must be whole numbers.")
    return whole


def _plan(dataset: Any, length: int, lengths: Indices | None) -> Packing:
    return pack(_measure(dataset) if lengths is None else lengths, length)


def _is_table(dataset: Any) -> bool:
    """A Hugging Face `Dataset` with no transform."""
    return is_from_datasets(dataset, "Dataset") and dataset.format["type"] != "custom"


def _measure(dataset: Any) -> Indices:
    document = partial(operator.getitem, dataset)
    with isolated(0) as streams:
        streams.key("measure")
        if not _is_table(dataset):
            return np.fromiter((len(_read(document, n)[0]) for n in range(len(dataset))), np.int64)
        _read(document, 0)  # Explains a table of other columns.
    import pyarrow.compute as pc

    tables = dataset.select_columns("input_ids").with_format("arrow").iter(2**16)
    counts = [pc.list_value_length(table["input_ids"]).fill_null(0).to_numpy() for table in tables]
    return np.concatenate(counts).astype(np.int64)


def _table_row(table: Any, number: int) -> dict[str, Any]:
    """As views of Arrow's memory, or each piece of a long document would copy all of it."""
    row = table[number]
    cells = {name: row[name][0] for name in row.column_names}
    return {
        name: cell.as_py()
        if getattr(cell, "values", None) is None
        else cell.values.to_numpy(zero_copy_only=False)
        for name, cell in cells.items()
    }


def _read(document_at: Callable[[int], Any], number: int, piece: slice = _WHOLE) -> tuple[Any, Any]:
    """A document's tokens and labels, as it holds them. Padding is looked for at its ends and in `piece`."""
    document = document_at(number)
    fields = document if isinstance(document, Mapping) else {"input_ids": document}
    if "input_ids" not in fields:
        raise TypeError(f"Document {number} has no input_ids, only {list(fields)}. Tokenize it first.")
    tokens = fields["input_ids"]
    labels = tokens if fields.get("labels") is None else fields["labels"]
    for name, values in (("tokens", tokens), ("labels", labels)):
        is_sequence = hasattr(values, "__len__") and getattr(values, "ndim", 1) == 1
        _tokens(values[:1] if is_sequence and not isinstance(values, str) else values, number, name)
    if len(labels) != len(tokens):
        raise ValueError(
            f"Document {number} has {len(tokens)} tokens and {len(labels)} labels. Give one label for each "
            "token, unshifted, with -100 for those to leave out."
        )
    mask = fields.get("attention_mask")
    if mask is not None and (0 in mask[:1] or 0 in mask[-1:] or 0 in mask[piece]):
        raise ValueError(f"Document {number} is padded, and Packed would train on that. Use padding=False.")
    return tokens, labels


def _tokens(values: Any, number: int, name: str = "tokens") -> Indices:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"The {name} of document {number} must be a flat sequence of whole numbers, not {values!r:.60}. "
            "Tokenize each document by itself."
        )
    return array
