"""Shards on stores and file systems that lack something: validators, lasting URLs, flock."""

import errno
import fcntl
import json
import socket
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import samestep as ss
from samestep import hooks
from samestep.checkpoint.convert.inspection import locate
from samestep.checkpoint.store.folder import Folder
from samestep.shards import disk, origin
from samestep.shards.dataset import head_digest
from samestep.shards.errors import ShardError
from samestep.urls import folder_of, public, shown, unsigned
from support.processes import Job
from support.servers import FileServer, s3  # noqa: F401
from support.shards import sample, write_shards, write_tar

SAMPLES = list(map(sample, range(6)))


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    write_shards(tmp_path / "served", [2, 4])
    (tmp_path / "served/counts.json").write_text(json.dumps({"00.tar": 2, "01.tar": 4}))
    with FileServer(tmp_path / "served") as server:
        yield server


@pytest.mark.parametrize("counts", [None, [1]])
def test_without_validators_each_run_fetches_a_shard_once(server, tmp_path, counts, caplog):
    server.validators = False
    for run, key in enumerate("ab", 1):
        write_tar(server.folder / "s.tar", [(f"{key}.x", key.encode())])
        shards = ss.TarShards(f"{server.url}/s.tar", counts=counts)
        assert shards[0] == {"__key__": key, "x": key.encode()}
        assert len([*ss.Loader(shards, batch_size=1, micro_batches=1, collate_fn=list).repeat(epochs=2)]) == 2
        assert server.downloads() == {"/s.tar": run}
    assert len(list(tmp_path.glob("cache/staged/*"))) == 1
    assert caplog.text.count("sends no ETag or time") == 1


class Hub(MemoryFileSystem):
    """Describes a file as huggingface_hub's file system does."""

    protocol = "hub"
    _strip_protocol = classmethod(lambda cls, path: "/" + path.removeprefix("hub://").lstrip("/"))

    def info(self, path, **_):
        data = self.cat_file(path)
        return {"name": path, "size": len(data), "type": "file", "blob_id": str(hash(data)), "lfs": None}


def test_the_hubs_blob_id_tells_a_changed_shard_from_an_unchanged_one(tmp_path):
    fsspec.register_implementation("hub", Hub, clobber=True)
    copies = []
    for key in "aab":
        Hub().pipe_file("/s.tar", write_tar(tmp_path / "s.tar", [(f"{key}.x", b"")]).read_bytes())
        assert ss.TarShards("hub://s.tar", cache=tmp_path / "cache")[0]["__key__"] == key
        copies += tmp_path.glob("cache/staged/*")
    assert copies[0] == copies[1] != copies[2]


def test_signatures_come_and_go_and_the_copy_stays(server):
    server.queries = {"sig=1/a", "sig=2"}
    first = ss.TarShards(f"{server.url}/counts.json?sig=1/a")
    assert first[0] == SAMPLES[0]
    assert list(ss.TarShards(f"{server.url}/{{00..01}}.tar?sig=2")) == SAMPLES
    assert server.downloads() == {"/counts.json": 1, "/00.tar": 1, "/01.tar": 1}
    server.queries = set()
    assert list(first) == list(ss.TarShards(f"{server.url}/{{00..01}}.tar?sig=2")) == SAMPLES
    with pytest.raises(ValueError, match=r"02\.tar \(HTTP status 403\)\. Its signature may have expired"):
        ss.TarShards(f"{server.url}/02.tar?sig=2")


def test_only_signatures_are_left_out_of_a_shards_identity():
    for query in ("X-Amz-Date=1&X-Amz-Signature=2", "sv=1&se=2&sig=3", "Expires=1&Signature=2", "token=1"):
        assert unsigned(f"https://h/a.tar?versionId=7&{query}") == "https://h/a.tar?versionId=7"
    for url in ("https://h/get?token=1", "https://h/a.tar?sp=1", "https://h/get?file=a.tar", "s3://b/?sig=1"):
        assert unsigned(url) == url
    assert folder_of("https://h/d/counts.json?X-Amz-Signature=1") == "https://h/d"


def test_a_remote_mark_is_the_local_one_and_stages_nothing(server, tmp_path):
    def mark(**options):
        return head_digest(ss.TarShards(f"{server.url}/{{00..01}}.tar", **options))

    counted = mark(counts=[2, 4])
    assert not list(tmp_path.glob("cache/staged/*"))
    assert counted == mark() == head_digest(ss.TarShards(server.folder))
    write_shards(server.folder, [2, 4], size=65)
    assert mark(counts=[2, 4]) not in (counted, None)


@pytest.mark.parametrize(
    ("url", "loops"),
    [
        ("http://{host}/00.tar?X-Amz-Credential=a%2Fb&X-Amz-Signature=hunter%32", True),
        ("http://{host}/00.tar", True),
        ("simplecache::http://me:hunter2@{host}/absent.tar", False),
        ("simplecache::http://me:hunter2@{host}/00.tar?sig=hunter2", True),
        ("http://hunter2@{host}/absent.tar", False),
        ("unheard-of://me:hunter2@{host}/00.tar", False),
        ("ftp://me:hunter2/hunter2@{host}/00.tar{{", False),
    ],
)
def test_no_secret_is_in_a_log_or_an_error(server, monkeypatch, caplog, url, loops):
    monkeypatch.setattr(origin, "_PAUSES", (0,))
    server.redirect = loops and "/00.tar?Signature=hunter2"
    with pytest.raises(ShardError, match=r"(00|absent)\.tar") as caught:
        ss.TarShards(url.format(host=server.url.removeprefix("http://")))
    assert ("Trying again" in caplog.text) == loops
    assert "hunter" not in caplog.text + "".join(traceback.format_exception(caught.value))


def test_other_readers_show_no_secret_either(monkeypatch):
    url = "http://127.0.0.1/run?sig=hunter22"

    def redirected(_):
        raise RuntimeError(f"too many redirects for {url}")

    monkeypatch.setattr(Folder, "slots", redirected)
    for read in (lambda: ss.TokenWindows(url, 4), lambda: hooks.JsonLinesHook(url), lambda: locate(url)):
        with pytest.raises((FileNotFoundError, ValueError, ss.CheckpointError)) as caught:
            read()
        assert "hunter22" not in "".join(traceback.format_exception(caught.value))
    assert shown("https://u:hun?ter22@host/a") == "https://host/a"


def test_only_secrets_are_left_out_of_a_url():
    for url in ("abfs://box@account/a.tar", "http://h:80/@me/a.tar", "http://[::1]:80/@me", "s3://b/a?.tar"):
        assert public(url) == url
    assert public("zip://a.tar::s3://key:se/c@ret@bucket/b@2.zip") == "zip://a.tar::s3://key@bucket/b@2.zip"


def test_the_cache_is_no_more_open_than_its_sources(server, tmp_path):
    def modes(source, cache):
        assert ss.TarShards(source, cache=tmp_path / cache)[0] == SAMPLES[0]
        files = [*tmp_path.glob(f"{cache}/index/*"), *tmp_path.glob(f"{cache}/staged/*")]
        return [path.stat().st_mode & 0o777 for path in files]

    usual = (server.folder / "00.tar").stat().st_mode & 0o777
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        (path,) = write_shards(Path(folder), [2], ".tgz")
        assert modes(path, "closed folder") == [0o600] * 2
        path.parent.chmod(0o755)
        path.chmod(0o644)
        assert modes(path, "open") == modes(f"{server.url}/00.tar", "open store") == [usual] * 2
        path.chmod(0o600)
        assert modes(path, "open") == modes(f"{server.url}/00.tar?sig=1", "signed") == [0o600] * 2
    for password in "ab":  # Not part of the copy's name, from which it could be guessed.
        assert modes(server.url.replace("//", f"//me:{password}@") + "/00.tar", "login") == [0o600] * 2


def test_s3_folders_need_no_slash_and_presigned_urls_work(s3, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    for path in write_shards(tmp_path / "local", [2, 4]):
        s3.client.upload_file(path, s3.bucket, f"v1.2/{path.name}")
    s3.client.upload_file(path, s3.bucket, "bare")
    assert list(ss.TarShards(f"{s3.url}/v1.2")) == list(ss.TarShards(s3.url, counts=[2, 4])) == SAMPLES
    assert list(ss.TarShards(f"{s3.url}/bare")) == SAMPLES[2:]
    for seconds in (100, 200):
        url = s3.client.generate_presigned_url("get_object", {"Bucket": s3.bucket, "Key": "bare"}, seconds)
        assert list(ss.TarShards(url, cache=tmp_path / "signed")) == SAMPLES[2:]
    assert len(list(tmp_path.glob("signed/staged/*"))) == 1


def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def read_on_another_host(url, silence):
    fcntl.flock, socket.gethostname = no_flock, lambda: "elsewhere"
    pytest.MonkeyPatch().setattr(disk, "_SILENCE_SECONDS", silence)
    return ss.TarShards(url)[0]


@pytest.mark.parametrize(
    ("wanted", "silence"),
    [(0, 1.0), (1, 1.0), pytest.param(0, disk._SILENCE_SECONDS, marks=pytest.mark.slow)],
    ids=["the same shard", "its room", "the real lease"],
)
def test_without_flock_a_dead_host_blocks_nobody_and_a_live_one_does(server, monkeypatch, wanted, silence):
    server.stall.add("00.tar")
    with (
        Job(1, read_on_another_host, f"{server.url}/00.tar", silence) as dying,
        ThreadPoolExecutor(1) as pool,
    ):
        assert server.stalled.wait(120)
        monkeypatch.setattr(fcntl, "flock", no_flock)
        monkeypatch.setattr(disk, "_SILENCE_SECONDS", silence)
        read = pool.submit(lambda: ss.TarShards(f"{server.url}/0{wanted}.tar", budget=15_000)[0])
        with pytest.raises(TimeoutError):
            read.result(2)
        dying.processes[0].kill()
        assert read.result(60) == SAMPLES[2 * wanted]
