"""Where each sample's members lie in a tar file, under WebDataset's rules for keys and fields."""

import json
import re
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from samestep.files import whole_file
from samestep.shards.errors import ShardError
from samestep.shards.headers import list_members

VERSION = "1"
MAX_MEMBER_BYTES = 2 * 10**9  # What one read can return.
_METADATA_FOLDER = re.compile(r"__[^/]*__($|/)")


class Summary(NamedTuple):
    """What an index says of its shard, which is read without the tables."""

    # The shard's size and time or entity tag when it was indexed.
    stamp: str
    samples: int
    compressed: bool

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if the file is missing, damaged or of another version, since it can be built again."""
        try:
            with safe_open(path, "np") as file:
                facts = file.metadata() or {}
        except (FileNotFoundError, SafetensorError):
            return None
        return cls(*json.loads(facts["summary"])) if facts.get("version") == VERSION else None


class Index(NamedTuple):
    fields: list[str]
    # Sample i has the members `first_members[i]` to `first_members[i + 1]`, and likewise its key's bytes.
    first_members: NDArray[np.int64]
    key_starts: NDArray[np.int64]
    keys: NDArray[np.uint8]
    # The place in `fields`, the offset and the size of each member, in one flat array.
    members: NDArray[np.int64]

    @classmethod
    def read(cls, path: Path) -> Self:
        with safe_open(path, "np") as file:
            return cls(json.loads(file.metadata()["fields"]), *map(file.get_tensor, cls._fields[1:]))

    def write(self, path: Path, summary: Summary) -> None:
        facts = {"version": VERSION, "summary": json.dumps(summary), "fields": json.dumps(self.fields)}
        tables: dict[str, Any] = dict(zip(self._fields[1:], self[1:], strict=True))
        with whole_file(path) as file:
            file.write(save(tables, facts))

    @property
    def samples(self) -> int:
        return len(self.first_members) - 1

    def key(self, sample: int) -> str:
        encoded = self.keys[self.key_starts[sample] : self.key_starts[sample + 1]].tobytes()
        return encoded.decode(errors="surrogateescape")


def split_name(name: str) -> tuple[str, str] | None:
    """A member's key and field, which part at the first dot of its base name. None if it is no sample's."""
    folder, slash, base = name.rpartition("/")
    stem, dot, field = base.partition(".")
    if not stem or not dot or (name[0] == "_" and _METADATA_FOLDER.match(name)):
        return None
    return folder + slash + stem, field.lower()


def scan(file: IO[bytes], shard: str) -> Index:
    """Index an uncompressed tar file from its headers. Samples keep the order of their first members."""
    keys: dict[str, int] = {}
    fields: dict[str, int] = {}
    rows: list[int] = []
    names = []
    for name, offset, size in list_members(file, shard):
        if (parts := split_name(name)) is not None:
            rows += (
                keys.setdefault(parts[0], len(keys)),
                fields.setdefault(parts[1], len(fields)),
                offset,
                size,
            )
            names.append(name)
    table = np.array(rows, np.int64).reshape(-1, 4)
    samples, kinds, _, sizes = table.T
    repeated = np.ones(len(table), bool)
    repeated[np.unique(samples * len(fields) + kinds, return_index=True)[1]] = False
    for row in np.flatnonzero(repeated | (kinds == fields.get("__key__", -1)))[:1]:
        raise ShardError(
            f"The shard {shard} has a duplicate member {names[row]!r}: its sample already has the field "
            f"{list(fields)[kinds[row]]!r}. Write the shard again with unique names."
        )
    for row in np.flatnonzero((sizes < 0) | (sizes > MAX_MEMBER_BYTES))[:1]:
        raise ShardError(
            f"The member {names[row]!r} of the shard {shard} is sparse or above the limit of 2 GB. "
            "Write the shard again without it, or without tar's --sparse."
        )
    encoded = [key.encode("utf-8", "surrogateescape") for key in keys]
    return Index(
        list(fields),
        np.append(0, np.cumsum(np.bincount(samples))),
        np.array([0, *accumulate(map(len, encoded))], np.int64),
        np.frombuffer(b"".join(encoded), np.uint8),
        table[np.argsort(samples, kind="stable"), 1:].reshape(-1),
    )
