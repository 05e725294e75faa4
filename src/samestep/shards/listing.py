"""From what the user names to a list of shards, with their counts if a file gives them."""

import glob
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from samestep.arguments import location, whole
from samestep.shards.braces import expand
from samestep.shards.errors import MissingShardError, ShardError
from samestep.shards.origin import Origin, retried
from samestep.urls import SUFFIXES, folder_of, inside, is_remote, public, shown

Location = str | os.PathLike[str]
Counts = Location | Mapping[str, Any] | Iterable[int]

_MOST_COUNTS_BYTES = 2**28


def list_shards(
    urls: Location | Iterable[Location], counts: Counts | None, origin: Origin
) -> tuple[list[str], list[int] | None]:
    """Local shards come back as absolute paths. Given counts and no glob, no shard is looked at."""
    several = isinstance(urls, Iterable) and not isinstance(urls, str | bytes | os.PathLike)
    patterns = [_normal(location("urls", url)) for url in (urls if several else [urls])]  # type: ignore[union-attr]
    if not isinstance(counts, os.PathLike | Iterable | None):
        raise TypeError(f"counts must be a list, a mapping by name or a JSON file, not {counts!r:.80}.")
    if counts is None and len(patterns) == 1 and public(patterns[0]).endswith(".json"):
        counts, patterns = patterns[0], [folder_of(patterns[0])]
    if isinstance(counts, str | os.PathLike):
        counts = _read_json(_normal(counts), origin)
    if isinstance(counts, Mapping):
        counts = _by_name(counts)
        if len(patterns) == 1 and _is_root(patterns[0]):
            return [inside(patterns[0], name) for name in counts], list(counts.values())
    elif counts is not None:
        counts = [whole("A shard's count", count, 0) for count in counts]
    names = list(expand(patterns))
    # Names that each have a count are shards, and their store is spared a question about each.
    ask = not (isinstance(counts, list) and len(counts) == len(names) > 1)
    shards = [shard for name in names for shard in _matches(name, origin, ask_store=ask)]
    if not shards:
        raise ShardError("The list of shards is empty. Check the path or pattern that made it.")
    if isinstance(counts, Mapping):
        return shards, [_count_of(shard, counts) for shard in shards]
    if counts is not None and len(counts) != len(shards):
        raise ShardError(f"There are {len(shards)} shards but {len(counts)} counts. Give one for each.")
    return shards, counts


def names_for_counts(shards: list[str]) -> list[str]:
    """Each shard's path from the folder that holds them all."""
    paths = [public(shard) for shard in shards]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (commonpath breaks URLs)
    names = [path[start:] for path in paths]
    if len(set(names)) < len(names):
        raise ShardError(f"The shard {Counter(paths).most_common(1)[0][0]} is listed twice.")
    return names


def counts_beside(shards: list[str], origin: Origin) -> dict[str, int]:
    """What the `counts.json` in a local shard's own folder, or in the one that holds all, says of it."""
    found: dict[str, int] = {}
    folders = sorted({os.path.dirname(shard) for shard in shards if not is_remote(shard)})
    for folder in dict.fromkeys([os.path.commonpath(folders), *folders] if folders else []):
        with suppress(ValueError, TypeError):  # There is none, or it is about something else.
            if isinstance(counts := _read_json(f"{folder}/counts.json", origin), dict):
                found |= {f"{folder}/{name}": count for name, count in _by_name(counts).items()}
    return found


def _normal(place: Location) -> str:
    url = os.fspath(place).removeprefix("file://")
    if url.startswith("pipe:"):
        raise ShardError(
            "samestep does not run 'pipe:' commands. Give the URL itself, such as s3://bucket/a.tar."
        )
    return url if is_remote(url) else os.path.abspath(os.path.expanduser(url))


def _is_root(pattern: str) -> bool:
    if not is_remote(pattern) and os.path.exists(pattern):
        return os.path.isdir(pattern)
    return not public(pattern).endswith(SUFFIXES) and not any(mark in public(pattern) for mark in "{*?[")


def _matches(name: str, origin: Origin, *, ask_store: bool = False) -> list[str]:
    """Sorted, since hosts list a folder in different orders."""
    remote = is_remote(name)
    is_glob = glob.has_magic(public(name)) and (remote or not os.path.exists(name))
    if is_glob and remote:
        filesystem, path = origin.filesystem(name)
        found = [filesystem.unstrip_protocol(match) for match in retried(name, lambda: filesystem.glob(path))]
    elif is_glob:
        found = [match for match in glob.glob(name, recursive=True) if os.path.isfile(match)]
    elif name.endswith("/") or (
        (ask_store or not remote) and not name.endswith(SUFFIXES) and origin.is_folder(name)
    ):
        everything = f"{(name if remote else glob.escape(name)).rstrip('/')}/**"
        found = [match for match in _matches(everything, origin) if match.endswith(SUFFIXES)]
    else:
        return [name]
    if not found:
        raise MissingShardError(f"No shard matches {shown(name)}. Check the path.")
    return sorted(found)


def _read_json(url: str, origin: Origin) -> Any:
    def read() -> bytes:
        with origin.open(url) as file:
            text = b""
            while len(text) <= _MOST_COUNTS_BYTES and (more := file.read(2**24)):
                text += more
            return text

    if len(text := retried(url, read)) > _MOST_COUNTS_BYTES:
        raise ShardError(f"The counts file {shown(url)} is larger than 256 MiB, which is the limit.")
    try:
        counts = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ShardError(f"The counts file {shown(url)} is not valid JSON: {error}") from None
    if not isinstance(counts, dict | list):
        raise ShardError(f"The counts file {shown(url)} must map each shard's name to its number of samples.")
    return counts


def _by_name(counts: Mapping[str, Any]) -> dict[str, int]:
    """Takes {name: count}, or mindone's {part: {tar: count}}."""
    flat = {}
    for name, value in counts.items():
        if not isinstance(value, Mapping):
            flat[str(name)] = value
        elif all(str(tar).isdecimal() for tar in value):
            flat.update({f"part_{name}/{int(tar):05d}.tar": count for tar, count in value.items()})
        else:
            raise ShardError(
                f"The counts of part {name!r} must be keyed by tar number, as in num_samples.json."
            )
    if not flat:
        raise ShardError("The counts list no shard.")
    # A name may carry its own signature.
    return {
        name: whole(f"The count of the shard {name.partition('?')[0]!r}", n, 0) for name, n in flat.items()
    }


def _count_of(shard: str, counts: Mapping[str, int]) -> int:
    name = public(shard)
    while name and name not in counts:
        name = name.partition("/")[2]
    if not name:
        raise ShardError(
            f"The counts have no entry for the shard {shown(shard)}. Write them again with "
            "`samestep shards index --write-counts`."
        )
    return counts[name]
