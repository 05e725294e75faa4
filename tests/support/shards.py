"""Small tar shards for tests."""

import io
import tarfile


def write_tar(path, members, format=tarfile.USTAR_FORMAT, **header):
    """`members` are (name, bytes), or (name, None) for a folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix.endswith("gz") else "w", format=format) as archive:
        for name, data in members:
            entry = tarfile.TarInfo(name).replace(**header)
            entry.type, entry.size = (tarfile.DIRTYPE, 0) if data is None else (tarfile.REGTYPE, len(data))
            archive.addfile(entry, io.BytesIO(data or b""))
    return path


def sample(number, size=64):
    return {"__key__": f"{number:06d}", "bin": bytes([number % 256]) * size, "cls": b"%d" % (number % 4)}


def write_shards(folder, counts, suffix=".tar", size=64, names=None):
    """`sample(0)`, `sample(1)` and so on, in `00.tar`, `01.tar` and so on."""
    paths, start = [], 0
    for shard, count in enumerate(counts):
        samples = [sample(number, size) for number in range(start, start + count)]
        members = [
            (f"{each['__key__']}.{field}", each[field]) for each in samples for field in ("bin", "cls")
        ]
        paths.append(write_tar(folder / (names[shard] if names else f"{shard:02d}{suffix}"), members))
        start += count
    return paths
