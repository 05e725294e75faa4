import os
import time
from contextlib import suppress

import pytest

import samestep as ss
from samestep.shards import origin
from samestep.shards.disk import Disk
from support.processes import Job, run_on
from support.servers import CuttingProxy, FileServer, s3  # noqa: F401
from support.shards import sample, write_shards

COUNTS = [10, 14, 6, 10] * 4
SAMPLES = list(map(sample, range(sum(COUNTS))))


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(origin, "_PAUSES", (0, 0, 0))
    write_shards(tmp_path / "served", COUNTS)
    with FileServer(tmp_path / "served") as server:
        yield server


def remote(url, **options):
    return ss.TarShards(f"{url}/{{00..15}}.tar", **{"counts": COUNTS, **options})


def loader_over(shards, **options):
    return ss.Loader(shards, **{"batch_size": 8, "micro_batches": 4, "collate_fn": list, **options})


def keys_of(batches):
    return [each["__key__"] for batch in batches for part in batch for each in part]


def staged_bytes(cache):
    total = 0
    for path in cache.glob("staged/*"):
        with suppress(FileNotFoundError):  # A download that gives up removes its file without the lock.
            total += path.stat().st_size
    return total


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_counts_fetch_nothing_and_a_sample_fetches_only_its_shard(server):
    shards = remote(server.url)
    assert (len(shards), server.requests) == (160, [])
    assert shards[11] == sample(11)
    assert server.downloads() == {"/01.tar": 1}


def test_without_counts_each_shard_is_fetched_once_across_runs(server):
    assert list(remote(server.url, counts=None)) == list(remote(server.url, counts=None)) == SAMPLES
    assert list(server.downloads().values()) == [1] * 16


def test_a_changed_shard_is_fetched_again(server, tmp_path):
    assert remote(server.url)[0] == sample(0)
    write_shards(server.folder, [10], size=65)
    assert remote(server.url)[0] == sample(0, 65)
    assert len(list(tmp_path.glob("cache/staged/*"))) == 1


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_dropped_connections_are_retried(server, suffix):
    write_shards(server.folder, [10], suffix)
    server.drop[f"00{suffix}"] = 3
    assert list(ss.TarShards(f"{server.url}/00{suffix}")) == SAMPLES[:10]
    assert server.downloads() == {f"/00{suffix}": 4}


def test_a_download_that_keeps_failing_leaves_nothing_and_is_never_skipped(server, tmp_path):
    server.drop["00.tar"] = 100
    shards = ss.TarShards(f"{server.url}/00.tar?signature=secret", counts=[10])
    with pytest.raises(ValueError, match=r"Could not read http://127\.0\.0\.1:\d+/00\.tar ") as caught:
        next(iter(loader_over(shards, on_error="skip")))
    assert "secret" not in str(caught.value)
    wait_for(lambda: not list(tmp_path.glob("cache/staged/*")))


def test_a_missing_shard_is_named_without_retries(server):
    with pytest.raises(FileNotFoundError, match=r"There is no file .*/absent\.tar"):
        ss.TarShards(f"{server.url}/absent.tar")
    assert len(server.requests) <= 2


@pytest.mark.parametrize("shuffle", [True, False])
def test_shards_are_staged_ahead_of_need(server, tmp_path, shuffle):
    read = keys_of([next(iter(loader := loader_over(remote(server.url, window=1), shuffle=shuffle)))])
    wait_for(lambda: len(list(tmp_path.glob("cache/staged/*.tar"))) >= (7 if shuffle else 3))
    assert len(server.downloads()) <= (8 if shuffle else 3)
    assert len({*read, *keys_of(loader)}) == 160
    assert set(server.downloads().values()) == {1}


def test_the_budget_holds_and_does_not_change_the_order(server, tmp_path):
    budget, seen = 150_000, []
    assert sum(path.stat().st_size for path in server.folder.iterdir()) > 3 * budget
    for batch in loader_over(remote(server.url, budget=budget, window=1), micro_batches=2).repeat(epochs=2):
        seen += keys_of([batch])
        with Disk(tmp_path / "cache", None).lock("budget"):
            assert staged_bytes(tmp_path / "cache") <= budget
    assert seen == keys_of(
        loader_over(ss.TarShards(server.folder, window=1), micro_batches=2).repeat(epochs=2)
    )


def test_a_budget_below_one_shard_is_explained(server):
    with pytest.raises(ValueError, match=r"00\.tar needs 30,720 bytes .* the budget is 1,000"):
        remote(server.url, budget="1kB")[0]


def read_first(url):
    return remote(url)[0]


def test_a_downloader_that_dies_blocks_nobody(server, tmp_path):
    server.stall.add("00.tar")
    with Job(1, read_first, server.url) as dying:
        assert server.stalled.wait(120)
        with Job(1, read_first, server.url) as waiting:
            wait_for(lambda: server.requests.count(("HEAD", "/00.tar")) >= 3)
            assert server.downloads() == {"/00.tar": 1}
            dying.processes[0].kill()
            assert waiting.wait()[0].value == sample(0)
    assert [path.suffix for path in tmp_path.glob("cache/staged/*")] == [".tar"]


def read_on_hosts(url, cache, epochs, workers, **options):
    with ss.init(device="cpu"):
        host = os.environ["SAMESTEP_HOST"]
        shards = remote(f"{url}/@{host}", cache=cache / host, **options)
        return keys_of(loader_over(shards, num_workers=workers).repeat(epochs=epochs))


@pytest.mark.parametrize(
    ("hosts", "epochs", "workers", "sticky"), [("abab", 1, 1, False), ("ab", 3, 0, True)]
)
def test_each_of_two_hosts_fetches_about_half_and_nothing_twice(
    server, tmp_path, hosts, epochs, workers, sticky
):
    read = run_on(
        len(hosts), read_on_hosts, server.url, tmp_path, epochs, workers, hosts=hosts, sticky=sticky
    )
    assert sorted(key for keys in read for key in keys) == sorted([s["__key__"] for s in SAMPLES] * epochs)
    assert set(server.downloads().values()) == {1}
    total = sum(path.stat().st_size for path in server.folder.iterdir())
    for host in "ab":
        assert sum(size for path, size in server.sent.items() if f"@{host}" in path) <= 0.6 * total


def read_with_workers(url):
    return keys_of(loader_over(ss.TarShards(url, counts=COUNTS[:3]), num_workers=2))


def test_s3_by_glob_and_from_workers(s3, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    for path in write_shards(tmp_path / "local", COUNTS[:3], ".tar.gz"):
        s3.client.upload_file(path, s3.bucket, f"data/{path.name}")
    expected = keys_of(loader_over(ss.TarShards(tmp_path / "local")))
    assert run_on(1, read_with_workers, f"{s3.url}/data/*.tar.gz") == [expected]
    assert list(ss.TarShards(f"{s3.url}/data/", cache=tmp_path / "other")) == SAMPLES[:30]
    with pytest.raises(FileNotFoundError, match=r"data/absent\.tar"):
        ss.TarShards(f"{s3.url}/data/absent.tar")


def test_dropped_s3_connections_are_retried(s3, tmp_path):  # noqa: F811
    s3.client.upload_file(*write_shards(tmp_path, [40]), s3.bucket, "00.tar")
    with CuttingProxy(s3.endpoint, after=20_000, cuts=2) as proxy:
        shards = ss.TarShards(f"{s3.url}/00.tar", cache=tmp_path, storage_options={"endpoint_url": proxy.url})
        assert (list(shards), proxy.cuts) == (SAMPLES[:40], 0)


def fork_while_staging(url):
    loaders = [loader_over(remote(url), num_workers=1, seed=seed) for seed in range(3)]
    steps = zip(*loaders, strict=True)  # The later ones fork while the first one's threads download.
    return len(set(keys_of(batch for batches in steps for batch in batches)))


def test_workers_can_start_while_another_loader_stages(server):
    assert run_on(1, fork_while_staging, server.url) == [160]
    assert set(server.downloads().values()) == {1}
