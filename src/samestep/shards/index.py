"""Where each sample's members lie in a tar file, under WebDataset's rules for keys and fields."""

import json
import os
import re
import tarfile
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from samestep.shards.errors import ShardError

VERSION = "1"
MAX_MEMBER_BYTES = 2 * 10**9  # What one read can return.
_METADATA_FOLDER = re.compile(r"__[^/]*__($|/)")
_END_MARKER = bytes(tarfile.BLOCKSIZE)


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
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            file.write(save(tables, facts))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)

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
    if not stem or not dot or _METADATA_FOLDER.match(name):
        return None
    return folder + slash + stem, field.lower()


def scan(file: IO[bytes], shard: str) -> Index:
    """Index an uncompressed tar file from its headers. Samples keep the order of their first members."""
    samples: dict[str, dict[str, tuple[int, int]]] = {}
    for member in _members(file, shard):
        if not member.isreg() or (parts := split_name(member.name)) is None:
            continue
        key, field = parts
        sample = samples.setdefault(key, {})
        if field in sample or field == "__key__":
            raise ShardError(
                f"The shard {shard} has a duplicate member {member.name!r}: sample {key!r} already has "
                f"the field {field!r}. Write the shard again with unique names."
            )
        if member.issparse() or member.size > MAX_MEMBER_BYTES:
            raise ShardError(
                f"The member {member.name!r} of the shard {shard} is sparse or above the limit of 2 GB. "
                "Write the shard again without it, or without tar's --sparse."
            )
        sample[field] = member.offset_data, member.size
    fields: dict[str, int] = {}
    members = [(fields.setdefault(f, len(fields)), *span) for s in samples.values() for f, span in s.items()]
    keys = [key.encode(errors="surrogateescape") for key in samples]
    return Index(
        list(fields),
        np.array([0, *accumulate(map(len, samples.values()))], np.int64),
        np.array([0, *accumulate(map(len, keys))], np.int64),
        np.frombuffer(b"".join(keys), np.uint8),
        np.array(members, np.int64).reshape(-1),
    )


def _members(file: IO[bytes], shard: str) -> list[tarfile.TarInfo]:
    """Every header. tarfile takes a damaged one for the archive's end, so the end is checked too."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    members: list[tarfile.TarInfo] = []
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            for member in archive:
                members.append(member)
                if member.size < 0 or archive.offset > size:
                    raise ShardError(
                        f"The shard {shard} is truncated inside the member {member.name!r}, "
                        f"at {size} bytes. Copy it again."
                    )
            file.seek(archive.offset)
            if file.read(len(_END_MARKER)) == _END_MARKER:
                return members
    except ShardError:
        raise
    except (tarfile.TarError, ValueError, RecursionError, OverflowError, MemoryError):
        pass
    if not members:
        raise ShardError(
            f"The shard {shard} is truncated, or is not a tar file, plain or gzipped. Copy it again."
        )
    raise ShardError(
        f"The shard {shard} is truncated or damaged after the member {members[-1].name!r}. Copy it again."
    )
