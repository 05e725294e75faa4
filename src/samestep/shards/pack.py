"""Packs a folder of files into shards. The same files and seed give the same bytes."""

import gzip
import io
import json
import os
import tarfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from samestep.files import whole_file
from samestep.order.permutation import Permutation
from samestep.shards.errors import ShardError
from samestep.shards.index import MAX_MEMBER_BYTES, split_name
from samestep.shards.parallel import on_processes

# A member's name, and the file that holds it or the bytes themselves.
_Sample = list[tuple[str, str | bytes]]


class PackResult(NamedTuple):
    counts: dict[str, int]
    # Files that belong to no sample: hidden ones, and those without an extension.
    left_out: list[str]


def pack(
    source: Path,
    target: Path,
    *,
    max_samples: int,
    max_bytes: int,
    seed: int | None,
    compress: bool = False,
    classes: bool = False,
) -> PackResult:
    """Files with one key form a sample. `seed=None` keeps name order. `counts.json` is written last."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ShardError(f"{target} is not an empty folder. Choose a new one, so that no old shard mixes in.")
    samples, left_out = _gather(source)
    if not samples:
        raise ShardError(f"{source} holds no file with an extension, so there is nothing to pack.")
    labels = _add_labels(samples) if classes else None
    keys = sorted(samples)
    if seed is not None:
        keys = [keys[place] for place in Permutation(len(keys), seed, "pack")[np.arange(len(keys))]]
    groups = _group([list(samples[key].values()) for key in keys], max_samples, max_bytes)
    target.mkdir(parents=True, exist_ok=True)
    suffix = ".tar.gz" if compress else ".tar"
    jobs = [(target / f"shard-{number:06d}{suffix}", group) for number, group in enumerate(groups)]
    on_processes(_write, jobs, "Packing shards")
    counts = {path.name: len(group) for path, group in jobs}
    if labels is not None:
        write_json(target / "classes.json", labels)
    write_json(target / "counts.json", counts)
    return PackResult(counts, left_out)


def write_json(path: Path, value: Any) -> None:
    with whole_file(path) as file:
        file.write(f"{json.dumps(value, indent=1)}\n".encode())


def _gather(source: Path) -> tuple[dict[str, dict[str, tuple[str, str | bytes]]], list[str]]:
    def stop(error: OSError) -> None:
        raise error

    samples: dict[str, dict[str, tuple[str, str | bytes]]] = {}
    left_out = []
    for folder, folders, files in os.walk(source, onerror=stop):
        inside = Path(folder).relative_to(source)
        skipped = [name for name in folders if name.startswith(".") or Path(folder, name).is_symlink()]
        left_out += [f"{(inside / name).as_posix()}/" for name in skipped]
        folders[:] = sorted(set(folders) - set(skipped))
        for file in sorted(files):
            name, path = (inside / file).as_posix(), os.path.join(folder, file)
            if (parts := split_name(name)) is None or not os.path.isfile(path):
                left_out.append(name)
                continue
            sample = samples.setdefault(parts[0], {})
            if parts[1] in sample:
                raise ShardError(f"{sample[parts[1]][0]!r} and {name!r} would be the same field. Rename one.")
            sample[parts[1]] = name, path
    return samples, left_out


def _add_labels(samples: dict[str, dict[str, tuple[str, str | bytes]]]) -> list[str]:
    names = sorted({key.partition("/")[0] for key in samples})
    labels = {name: str(number).encode() for number, name in enumerate(names)}
    for key, sample in samples.items():
        if "/" not in key or "cls" in sample:
            raise ShardError(
                f"--classes needs each sample inside a class's folder, with no .cls file: see {key!r}."
            )
        sample["cls"] = f"{key}.cls", labels[key.partition("/")[0]]
    return names


def _group(samples: list[_Sample], max_samples: int, max_bytes: int) -> list[list[_Sample]]:
    groups: list[list[_Sample]] = [[]]
    filled = 0
    for sample in samples:
        size = 0
        for name, content in sample:
            length = len(content) if isinstance(content, bytes) else os.path.getsize(content)
            if length > MAX_MEMBER_BYTES:
                raise ShardError(f"{name!r} is above the limit of 2 GB for a member. Split it.")
            size += tarfile.BLOCKSIZE * (1 + -(-length // tarfile.BLOCKSIZE))
        if groups[-1] and (len(groups[-1]) == max_samples or filled + size > max_bytes):
            groups.append([])
            filled = 0
        groups[-1].append(sample)
        filled += size
    return groups


def _write(job: tuple[Path, list[_Sample]]) -> None:
    path, samples = job
    with ExitStack() as files:
        file: Any = files.enter_context(whole_file(path))
        if path.suffix == ".gz":
            file = files.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        archive = files.enter_context(tarfile.open(fileobj=file, mode="w", encoding="utf-8"))
        for name, content in (member for sample in samples for member in sample):
            data: IO[bytes]
            with io.BytesIO(content) if isinstance(content, bytes) else open(content, "rb") as data:
                header = tarfile.TarInfo(name)
                header.size = data.seek(0, os.SEEK_END)
                data.seek(0)
                archive.addfile(header, data)
