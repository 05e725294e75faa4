import json
import os
import pickle
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

import samestep as ss
from samestep.shards import cache as cache_module
from samestep.shards import index as index_module
from samestep.shards.headers import any_members, plain_members
from support.shards import sample, write_shards, write_tar

MINDONE = Path(__file__).parents[1] / "data/num_samples.json"
FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SAMESTEP_CACHE", str(folder))
    return folder


def read_by_webdataset(paths):
    samples = webdataset.WebDataset(list(map(str, paths)), shardshuffle=False)
    return [{k: v for k, v in each.items() if k not in ("__url__", "__local_path__")} for each in samples]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("format", ["USTAR_FORMAT", "GNU_FORMAT", "PAX_FORMAT"])
def test_what_webdataset_wrote_reads_as_in_webdataset(tmp_path, suffix, format):
    keys = ["plain", "a folder/v1.2/größe", "long/" * 25 + "name", "./dotted", *map(str, range(9))]
    with webdataset.ShardWriter(f"{tmp_path}/%03d{suffix}", maxcount=5, format=format, verbose=0) as writer:
        for n, key in enumerate(keys):
            writer.write(
                {"__key__": key, "cls": n, "Seg.PNG": os.urandom(n * 256), "json": {"n": n}, "txt": key}
            )
    samples = list(ss.TarShards(f"{tmp_path}/{{000..002}}{suffix}"))
    assert samples == read_by_webdataset(sorted(tmp_path.iterdir()))
    assert [each["__key__"] for each in samples] == keys


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_what_the_tar_command_wrote_reads_as_in_webdataset(tmp_path, format):
    for name in ("d/a.jpg", "d/a.txt", "d/" + "b" * 120 + ".jpg", "d/README", "__meta__/c.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "d/link.jpg").symlink_to("a.jpg")
    command = ["tar", f"--format={format}", "--sort=name", "-cf", "s.tar", "d", "__meta__"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with pytest.raises(ValueError, match=r"s\.tar has 1 symbolic link.*'d/link\.jpg'"):
        ss.TarShards(tmp_path / "s.tar")
    samples = list(ss.TarShards(tmp_path / "s.tar", counts=[2]))
    assert len(samples) == 2
    assert samples == read_by_webdataset([tmp_path / "s.tar"])


def test_members_need_not_be_adjacent_and_macos_litter_is_no_sample(tmp_path):
    members = [
        ("b.x", b"1"),
        ("a.x", b"2"),
        ("d/._a.x", b"?"),
        (".DS_Store", b"?"),
        ("a.y", b""),
        ("b.y", b"4"),
    ]
    assert list(ss.TarShards(write_tar(tmp_path / "s.tar", members))) == [
        {"__key__": "b", "x": b"1", "y": b"4"},
        {"__key__": "a", "x": b"2", "y": b""},
    ]


@given(
    st.lists(st.tuples(st.text("ab./é", min_size=1, max_size=40), st.none() | st.binary(max_size=1100))),
    st.sampled_from(FORMATS),
    st.sampled_from([0, 1.5]),
    st.none() | st.integers(0, 4000),
)
def test_the_quick_scan_agrees_with_tarfile_or_declines(members, format, mtime, damage):
    with tempfile.TemporaryDirectory() as folder:
        path = write_tar(Path(folder, "s.tar"), members, format, mtime=mtime)
        with path.open("r+b") as file:
            if damage is not None:
                os.pwrite(file.fileno(), b"7", damage)
            quick = plain_members(file)
            if quick is None:
                assert damage is not None or any("é" in name for name, _ in members)
            else:
                assert quick == any_members(file, path.stat().st_size, "s").members


def test_every_way_to_name_shards_gives_the_same_dataset(tmp_path):
    paths = write_shards(tmp_path, [3, 0, 4])
    patterns = [f"{tmp_path}/*.tar", f"{tmp_path}/{{00..02}}.tar", f"file://{tmp_path}/0{{0,1,2}}.tar"]
    for urls in (tmp_path, paths, [paths[0], f"{tmp_path}/0[12].tar"], *patterns):
        assert list(ss.TarShards(urls)) == list(map(sample, range(7)))


def test_indexing_from_the_end_past_it_and_after_pickling(tmp_path):
    shards = ss.TarShards(write_shards(tmp_path, [3, 4]))
    assert shards[-1] == pickle.loads(pickle.dumps(shards))[6] == sample(6)
    with pytest.raises(IndexError, match="outside the shards' 7 samples"):
        shards[7]


def test_open_files_are_bounded_and_idle_ones_close(tmp_path, monkeypatch):
    write_shards(tmp_path, [1] * 300)
    before = len(os.listdir("/dev/fd"))
    shards = ss.TarShards(tmp_path)
    assert len({each["__key__"] for each in shards}) == 300
    assert len(os.listdir("/dev/fd")) - before <= 256
    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 62)
    shards[0]
    assert len(os.listdir("/dev/fd")) - before <= 1


def test_the_index_is_built_once_and_again_when_the_shard_or_the_format_changes(tmp_path, cache, monkeypatch):
    scans = []
    monkeypatch.setattr(cache_module, "scan", lambda *args: scans.append(1) or index_module.scan(*args))

    def keys():
        return [each["__key__"] for each in ss.TarShards(path)], len(scans)

    path = write_tar(tmp_path / "s.tar", [("a.x", b"1")])
    assert keys() == keys() == (["a"], 1)
    assert list(tmp_path.iterdir()) == [path]
    before = path.stat()
    os.utime(write_tar(path, [("b.x", b"1")]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert keys() == (["b"], 2)
    next(cache.glob("index/*")).write_bytes(b"damaged")
    assert keys() == (["b"], 3)
    monkeypatch.setattr(index_module, "VERSION", "another")
    assert keys() == (["b"], 4)


def test_mindones_counts_give_the_length_without_any_shard(tmp_path):
    shards = ss.TarShards(tmp_path, counts=MINDONE)
    assert len(shards) == 103
    with pytest.raises(FileNotFoundError, match=r"part_10/00000\.tar"):
        shards[66]
    parts = json.loads(MINDONE.read_text())
    counts = {f"part_{part}/{int(tar):05d}.tar": n for part, tars in parts.items() for tar, n in tars.items()}
    write_shards(tmp_path, counts.values(), names=list(counts))
    (tmp_path / "num_samples.json").write_text(json.dumps(parts), encoding="utf-8-sig")
    assert list(shards) == list(ss.TarShards(tmp_path / "num_samples.json")) == list(map(sample, range(103)))
    assert len(ss.TarShards(["a.tar", "b.tar"], counts=[12.0, 1e3])) == 1012
    assert len(ss.TarShards(f"{tmp_path}/part_2/*.tar", counts=MINDONE)) == 24


def test_a_wrong_count_names_the_shard(tmp_path):
    shards = ss.TarShards(write_shards(tmp_path, [3, 4]), counts=[3, 5])
    with pytest.raises(
        ValueError, match=r"01\.tar holds 4 samples \(the last is '000006'\), but its count is 5"
    ):
        shards[3]


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (0, "is truncated, or is not a tar file"),
        (1540, "truncated inside the member '000000.cls'"),
        (2048, "truncated or damaged after the member '000000.cls'"),
        (2100, "truncated or damaged after the member '000000.cls'"),
    ],
)
def test_a_truncated_shard_names_the_member(tmp_path, keep, message):
    os.truncate(write_shards(tmp_path, [3, 3])[0], keep)
    with pytest.raises(ValueError, match=f"00.tar .*{message}"):
        ss.TarShards(tmp_path)


def test_a_damaged_header_is_not_taken_for_the_end(tmp_path):
    with write_shards(tmp_path, [3])[0].open("r+b") as file:
        os.pwrite(file.fileno(), b"X", 2048)
    with pytest.raises(ValueError, match=r"damaged after the member '000000\.cls'"):
        ss.TarShards(tmp_path)


def test_a_truncated_gzip_names_the_member(tmp_path):
    path = write_tar(tmp_path / "s.tgz", [("a.x", b"1"), ("b.x", os.urandom(10**5))])
    os.truncate(path, 50_000)
    with pytest.raises(ValueError, match=r"s\.tgz is truncated inside the member 'b\.x'"):
        ss.TarShards(path)


def test_a_shard_cut_while_in_use_names_the_member(tmp_path):
    shards = ss.TarShards(write_shards(tmp_path, [3]))
    shards[0]
    os.truncate(tmp_path / "00.tar", 2048)
    with pytest.raises(ValueError, match=r"'000002\.bin' from the shard .*00\.tar"):
        shards[2]


def test_a_duplicate_member_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"s\.tar has a duplicate member 'a\.JPG'"):
        ss.TarShards(write_tar(tmp_path / "s.tar", [("a.jpg", b"1"), ("b.jpg", b"2"), ("a.JPG", b"3")]))


def test_members_are_never_written_by_their_own_paths(tmp_path, cache):
    members = [("../../outside.txt", b"1"), (f"{tmp_path}/absolute.txt", b"2")]
    path = write_tar(tmp_path / "s.tar.gz", members, tarfile.PAX_FORMAT)
    assert [each["txt"] for each in ss.TarShards(path)] == [b"1", b"2"]
    assert not [*tmp_path.rglob("*.txt"), *cache.parent.glob("*.txt"), *cache.rglob("*.txt")]


def test_a_compressed_shard_has_a_size_limit(tmp_path, cache):
    path = write_tar(tmp_path / "s.tar.gz", [("a.x", bytes(5 * 10**6))])
    with pytest.raises(ValueError, match=r"s\.tar\.gz unpacks to more than 2,000,000 bytes"):
        ss.TarShards(path, max_unpacked="2MB")
    assert not list(cache.glob("staged/*"))


def test_a_failed_transform_names_the_key(tmp_path):
    shards = ss.TarShards(write_shards(tmp_path, [3]), transform=lambda item: 1 / int(item["cls"]))
    assert shards[2] == 0.5
    with pytest.raises(ValueError, match=r"sample '000000' of the shard .*00\.tar: ZeroDivisionError"):
        shards[0]


@pytest.mark.parametrize(
    ("urls", "options", "message"),
    [
        ("{00..02}.tar", {}, r"There is no file .*02\.tar"),
        ("*.tgz", {}, "No shard matches"),
        ([], {}, "list of shards is empty"),
        ("{00..01.tar", {}, "braces .* do not pair up"),
        ("pipe:cat 00.tar", {}, "does not run 'pipe:' commands"),
        ("nowhere://a/b.tar", {}, "Cannot open nowhere://a/b.tar"),
        ("*.tar", {"counts": [1]}, "2 shards but 1 counts"),
        ("*.tar", {"counts": {"00.tar": 1}}, r"no entry for the shard .*01\.tar"),
        ("*.tar", {"counts": {"00.tar": -1}}, r"count of the shard '00\.tar' must be at least 0"),
        ("*.tar", {"counts": "00.tar"}, "is not valid JSON"),
        ("*.tar", {"budget": "plenty"}, "budget must be a number of bytes"),
        ("*.tar", {"cache": "00.tar/cache"}, "Set cache, or SAMESTEP_CACHE, to a writable folder"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, monkeypatch, urls, options, message):
    write_shards(tmp_path, [1, 1])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        ss.TarShards(urls, **options)
