"""Where each sample's members lie in a tar file, under WebDataset's rules for keys and fields."""

import json
import re
import zlib
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from samestep.files import whole_file
from samestep.shards.errors import ShardError
from samestep.shards.headers import DANGLING, SYMBOLIC, list_members

VERSION = "3"
MAX_MEMBER_BYTES = 2 * 10**9  # What one read can return.
_METADATA_FOLDER = re.compile(r"__[^/]*__($|/)")


# What the library raises for a file that is missing or damaged.
_UNREADABLE = (FileNotFoundError, SafetensorError, ValueError, TypeError, AttributeError)


class Summary(NamedTuple):
    """What an index says of its shard, which is read without the tables."""

    samples: int
    # Why samples may be missing. It follows "The shard NAME".
    doubt: str | None
    # The shard's size and time or entity tag when it was indexed.
    stamp: str = ""
    indexed_at: float = 0
    compressed: bool = False
    # Of the uncompressed tar.
    size: int = 0
    # Only for a remote shard, since a local one is at hand.
    head_digest: str | None = None
    # Of all its samples.
    deep_digest: str = ""

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if the file is missing, damaged or of another version, since it can be built again."""
        try:
            with safe_open(path, "np") as file:
                facts = _checked_facts(file)
        except _UNREADABLE:
            return None
        return cls(*json.loads(facts["summary"]))


class Index(NamedTuple):
    fields: list[str]
    # Sample i has the members `first_members[i]` to `first_members[i + 1]`, and likewise its key's bytes.
    first_members: NDArray[np.int64]
    key_starts: NDArray[np.int64]
    keys: NDArray[np.uint8]
    # The place in `fields`, the offset and the size of each member, in one flat array.
    members: NDArray[np.int64]

    @classmethod
    def read(cls, path: Path, summary: Summary) -> Self | None:
        """None if the file is damaged, or is no longer that of the shard which `summary` describes."""
        try:
            with safe_open(path, "np") as file:
                facts = _checked_facts(file)
                index = cls(json.loads(facts["fields"]), *map(file.get_tensor, cls._fields[1:]))
        except _UNREADABLE:
            return None
        same_shard = Summary(*json.loads(facts["summary"])).stamp == summary.stamp
        return index if same_shard and facts["tables"] == index._checksums() else None

    def write(self, path: Path, summary: Summary, mode: int) -> None:
        facts = {"version": VERSION, "summary": json.dumps(summary), "fields": json.dumps(self.fields)}
        facts["tables"] = self._checksums()
        tables: dict[str, Any] = dict(zip(self._fields[1:], self[1:], strict=True))
        with whole_file(path, mode) as file:
            file.write(save(tables, facts | {"checksum": _checksum(facts)}))

    def _checksums(self) -> str:
        return json.dumps([(table.dtype.str, table.shape, zlib.crc32(table.data)) for table in self[1:]])

    @property
    def samples(self) -> int:
        return len(self.first_members) - 1

    def key(self, sample: int) -> str:
        encoded = self.keys[self.key_starts[sample] : self.key_starts[sample + 1]].tobytes()
        return encoded.decode(errors="surrogateescape")


def _checked_facts(file: Any) -> dict[str, str]:
    facts = dict(file.metadata() or {})
    if facts.pop("checksum", None) != _checksum(facts) or facts["version"] != VERSION:
        raise ValueError("damaged, or of another version")
    return facts


def _checksum(facts: Mapping[str, str]) -> str:
    return str(zlib.crc32(json.dumps(facts, sort_keys=True).encode()))


def split_name(name: str) -> tuple[str, str] | None:
    """A member's key and field, which part at the first dot of its base name. None if it is no sample's."""
    folder, slash, base = name.rpartition("/")
    stem, dot, field = base.partition(".")
    if not stem or not dot or (name[0] == "_" and _METADATA_FOLDER.match(name)):
        return None
    return folder + slash + stem, field.lower()


def scan(file: IO[bytes], shard: str) -> tuple[Index, Summary]:
    """Index an uncompressed tar file from its headers. Samples keep the order of their first members."""
    keys: dict[str, int] = {}
    fields: dict[str, int] = {}
    rows: list[int] = []
    names, symbolic = [], []
    listing = list_members(file, shard)
    for name, offset, size in listing.members:
        if (parts := split_name(name)) is None:
            continue
        if size == SYMBOLIC:
            symbolic.append(name)
        else:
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
    for row in np.flatnonzero(sizes == DANGLING)[:1]:
        raise ShardError(
            f"The member {names[row]!r} of the shard {shard} is a hard link to a file that the shard lacks. "
            "Write the shard again, with tar's --hard-dereference."
        )
    for row in np.flatnonzero((sizes < 0) | (sizes > MAX_MEMBER_BYTES))[:1]:
        raise ShardError(
            f"The member {names[row]!r} of the shard {shard} is sparse or above the limit of 2 GB. "
            "Write the shard again without it, or without tar's --sparse."
        )
    encoded = [key.encode("utf-8", "surrogateescape") for key in keys]
    index = Index(
        list(fields),
        np.append(0, np.cumsum(np.bincount(samples))),
        np.array([0, *accumulate(map(len, encoded))], np.int64),
        np.frombuffer(b"".join(encoded), np.uint8),
        table[np.argsort(samples, kind="stable"), 1:].reshape(-1),
    )
    doubt = listing.doubt
    if symbolic and not doubt:
        doubt = (
            f"has {len(symbolic)} symbolic link(s), such as {symbolic[0]!r}, which are not read. tar's "
            "--dereference stores their files."
        )
    return index, Summary(index.samples, doubt)
