"""Shards and curricula at scale. It needs Linux, webdataset, aiohttp and 1 GB of temporary space.

python benchmarks/data.py [reads] [start] [seek] [hosts]
"""

import json
import os
import re
import statistics
import sys
import tarfile
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np

import samestep as ss

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.processes import run_on
from support.servers import FileServer


def write_shards(folder, counts, **fields):
    import webdataset

    paths = [str(folder / f"{shard:03d}.tar") for shard in range(len(counts))]
    for shard, (path, count) in enumerate(zip(paths, counts, strict=True)):
        with webdataset.TarWriter(path) as writer:
            for number in range(count):
                writer.write({"__key__": f"{shard:05d}{number:04d}", **fields})
    return paths


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def consume(samples):
    for _ in samples:
        pass


def reads(folder):
    """Random reads of 4 KiB samples, beside WebDataset's sequential ones. All come from the page cache."""
    import webdataset

    paths = write_shards(folder, [2500] * 8, bin=os.urandom(4096))
    shards = ss.TarShards(paths, cache=folder / "cache")
    order = np.random.default_rng(0).permutation(len(shards)).tolist()
    places = []
    for path in paths:
        with tarfile.open(path) as archive:
            descriptor = os.open(path, os.O_RDONLY)
            places += [(descriptor, member.size, member.offset_data) for member in archive]
    contenders = {
        "WebDataset, in sequence": lambda: consume(webdataset.WebDataset(paths, shardshuffle=False)),
        "TarShards, at random": lambda: consume(shards[index] for index in order),
        "Bare `pread`, at random": lambda: consume(os.pread(*places[index]) for index in order),
    }
    rounds = [[len(order) / seconds(work) for work in contenders.values()] for _ in range(7)]
    rates = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
    yield "Reads of 4 KiB", "Samples a second", "Ratio"
    for name, rate in zip(contenders, rates, strict=True):
        yield name, f"{rate:,.0f}", f"{rate / rates[0]:.1f}"


def start(folder):
    """The first batch from 34,000 shards. Each is a link to one file, and is indexed by itself."""
    parts, tars, count = 68, 500, 8824
    (shard,) = write_shards(folder, [count], bin=os.urandom(4096))
    for part in range(parts):
        (folder / f"part_{part}").mkdir()
        for tar in range(tars):
            (folder / f"part_{part}/{tar:05d}.tar").symlink_to(shard)
    counts = {part: dict.fromkeys(range(tars), count) for part in range(parts)}
    (folder / "num_samples.json").write_text(json.dumps(counts))
    yield f"{parts * tars:,} shards, {parts * tars * count:,} samples", "Seconds", "MiB over the imports"
    for name, reading in {
        "The first batch's indices, from the counts": False,
        "The first batch, indexing its 32 shards": True,
        "The same, with those indexes in the cache": True,
    }.items():
        elapsed, memory = run_on(1, first_batch, folder, reading)[0]
        yield name, f"{elapsed:.2f}", f"{memory:.0f}"


def first_batch(folder, reading):
    def mebibytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    from samestep.loading.indexed.orders import order_for

    import_module("samestep.loading.loader")
    before, started = mebibytes("VmRSS"), time.perf_counter()
    shards = ss.TarShards(folder / "num_samples.json", cache=folder / "cache")
    loader = ss.Loader(shards, batch_size=256, micro_batches=8, collate_fn=list)
    batch = next(iter(loader)) if reading else order_for(loader._feeds.spec).draw(0, range(8)).parts
    assert sum(map(len, batch)) == 256
    return time.perf_counter() - started, mebibytes("VmHWM") - before


def seek(folder):
    """From a curriculum's index files on disk to the batch of a given step."""
    from samestep.order.ranking import Ranking, index_prefixes

    length, levels = 10**8, 1000
    (folder / "length").mkdir()
    order = np.arange(length, dtype=np.int32).reshape(-1, levels).T.ravel()  # Sample i scores i % levels.
    ends = np.arange(1, levels + 1) * (length // levels)
    Ranking(order, np.arange(levels), ends).write(*index_prefixes(folder / "length"))
    import_module("samestep.loading.loader")

    def resume(step):
        curriculum = ss.Curriculum(ss.Schedule.linear(8, levels, steps=10**6), folder / "length")
        loader = ss.Loader(range(length), batch_size=1024, micro_batches=8, curriculum=curriculum)
        loader.load_state_dict({"step": step})
        batch = next(iter(loader))
        assert all((part % levels).max() <= batch.difficulties["difficulty"] for part in batch)

    yield f"A curriculum over {length:,} samples and {levels:,} difficulties", "Seconds"
    for step in (0, 500_000, 10**9):
        yield f"Open it and load step {step:,}", f"{seconds(lambda step=step: resume(step)):.3f}"


def hosts(folder):
    """Four processes as two hosts, each with its own cache, reading from one HTTP server."""
    counts = np.random.default_rng(0).integers(50, 150, 64).tolist()
    total = sum(map(os.path.getsize, write_shards(folder, counts, bin=os.urandom(4096))))
    yield "Two hosts, 64 uneven shards", "Host a fetched", "Host b fetched"
    for name, epochs, sticky in (("One epoch", 1, False), ("Three epochs, `sticky=True`", 3, True)):
        with FileServer(folder) as server, tempfile.TemporaryDirectory() as cache:
            options = {"hosts": "abab", "env": {"NO_PROXY": "127.0.0.1"}}
            read = run_on(4, read_epochs, server.url, cache, counts, epochs, sticky, **options)
        assert sum(read) == epochs * sum(counts)
        sent = [sum(size for path, size in server.sent.items() if f"@{host}" in path) for host in "ab"]
        yield name, *(f"{size / total:.1%}" for size in sent)


def read_epochs(url, cache, counts, epochs, sticky):
    with ss.init(device="cpu"):
        host = os.environ["SAMESTEP_HOST"]
        urls = f"{url}/@{host}/{{000..063}}.tar"
        shards = ss.TarShards(urls, counts=counts, cache=Path(cache, host), sticky=sticky)
        loader = ss.Loader(shards, batch_size=64, micro_batches=8, num_workers=1, collate_fn=len)
        return sum(sum(batch) for batch in loader.repeat(epochs=epochs))


def main(*names):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    benchmarks = {benchmark.__name__: benchmark for benchmark in (reads, start, seek, hosts)}
    for name in names or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            header, *rows = benchmarks[name](Path(folder))
        for row in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(row)} |")
        print(flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
