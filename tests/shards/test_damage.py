"""Damaged shards and indexes are never read as less data, or as other data."""

import gzip
import json
import os
import subprocess
import tarfile

import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import samestep as ss
from samestep.cli.main import app
from samestep.shards import braces
from samestep.shards.dataset import catalog_of, deep_digest, head_digest
from samestep.shards.errors import ShardError
from samestep.shards.index import Index, Summary
from support.limits import output_under_caps
from support.shards import sample, write_shards, write_tar


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SAMESTEP_CACHE", str(folder))
    return folder


def tar_of(folder, numbers, format=tarfile.USTAR_FORMAT):
    members = [(f"{number:06d}.txt", b"%d" % number) for number in numbers]
    return write_tar(folder / "plain.tar", members, format).read_bytes()


def stored(path, data):
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


@pytest.mark.parametrize("name", ["s.tar", "s.tar.gz"])
def test_any_zeroed_page_is_refused(tmp_path, name):
    whole = tar_of(tmp_path, range(200))
    for start in range(0, 200 * 1024 - 4096, 4096):
        stored(tmp_path / name, whole[:start] + bytes(4096) + whole[start + 4096 :])
        with pytest.raises(ShardError, match=r"s\.tar.* (is truncated|zeros have replaced)"):
            ss.TarShards(tmp_path / name)


@pytest.mark.parametrize("length", [512, 1024, 4096])
def test_zeros_in_place_of_any_header_are_refused(tmp_path, length):
    whole = tar_of(tmp_path, range(45))
    for start in range(0, 40 * 1024, 1024):
        stored(tmp_path / "s.tar", whole[:start] + bytes(length) + whole[start + length :])
        with pytest.raises(ShardError, match=r"s\.tar"):
            ss.TarShards(tmp_path / "s.tar")


@pytest.mark.parametrize("name", ["s.tar", "s.tar.gz"])
@pytest.mark.parametrize("kept", [0, 100 * 1024, 100 * 1024 + 512, 195 * 1024])
def test_a_zeroed_tail_is_refused(tmp_path, name, kept):
    whole = tar_of(tmp_path, range(200))
    with pytest.raises(ShardError, match="bytes are zeros"):
        ss.TarShards(stored(tmp_path / name, whole[:kept].ljust(len(whole), b"\0")))


def test_the_counts_beside_a_shard_show_that_its_last_members_are_lost(tmp_path):
    whole = tar_of(tmp_path, range(18))
    (tmp_path / "counts.json").write_text('{"s.tar": 18}')
    assert len(ss.TarShards(stored(tmp_path / "s.tar", whole))) == 18
    with pytest.raises(ShardError, match=r"holds 16 samples, and the counts\.json beside it says 18"):
        ss.TarShards(stored(tmp_path / "s.tar", whole[: 16 * 1024] + bytes(4096)))


def test_large_records_are_read_on_the_users_word(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    subprocess.run(["tar", "-b", "128", "-cf", "s.tar", "a.txt"], cwd=tmp_path, check=True)
    with pytest.raises(ShardError, match="written in large records, or its end is lost"):
        ss.TarShards(tmp_path / "s.tar")
    command = ["shards", "index", str(tmp_path), "--write-counts", str(tmp_path / "counts.json")]
    assert [CliRunner().invoke(app, command + more).exit_code for more in ([], ["--accept"])] == [1, 0]
    assert len(ss.TarShards(tmp_path / "s.tar")) == 1


def test_the_counts_in_the_folder_that_holds_all_shards_accept_one(tmp_path):
    whole = tar_of(tmp_path, range(3))
    for name, tail in ("x", b"\n"), ("y", b""):
        (tmp_path / name).mkdir()
        stored(tmp_path / name / "s.tar", whole + tail)
    (tmp_path / "counts.json").write_text('{"x/s.tar": 3, "y/s.tar": 3}')
    assert len(ss.TarShards(tmp_path / "*/s.tar")) == 6


def test_bytes_after_the_end_are_refused(tmp_path):
    whole = tar_of(tmp_path, range(3))
    with pytest.raises(ShardError, match="has 1 bytes after its end"):
        ss.TarShards(stored(tmp_path / "s.tar", whole + b"\n"))
    with pytest.raises(ShardError, match=r"damaged after the member '000002\.txt'"):
        ss.TarShards(stored(tmp_path / "s.tar", whole + b"X" + whole[1:]))


@pytest.mark.parametrize("form", ["plain", "gzipped", "gzipped apart", "unpadded"])
def test_concatenated_archives_all_count(tmp_path, form):
    halves = [tar_of(tmp_path, range(100)), tar_of(tmp_path, range(100, 200), tarfile.PAX_FORMAT)]
    if form == "unpadded":
        halves = [half[: 101 * 1024] for half in halves]
    path = tmp_path / "s.tar"
    joined = b"".join(map(gzip.compress, halves) if form == "gzipped apart" else halves)
    path.write_bytes(gzip.compress(joined) if form == "gzipped" else joined)
    with pytest.raises(ShardError, match="is read as 2 concatenated archives"):
        ss.TarShards(path)
    assert [int(each["txt"]) for each in ss.TarShards(path, counts=[200])] == list(range(200))
    with pytest.raises(ShardError, match=r"its count is 100\. It is read as 2 concatenated"):
        ss.TarShards(path, counts=[100])[0]


@pytest.mark.parametrize("name", ["s.tar", "s.tgz"])
def test_hard_links_are_samples(tmp_path, name):
    for key in "abc":
        (tmp_path / f"{key}.cls").write_text(key)
    (tmp_path / "blob").write_text("shared")
    for link in ("a.jpg", "d.jpg", "e.jpg"):
        os.link(tmp_path / "blob", tmp_path / link)
    members = ["./blob", "a.cls", "a.jpg", "b.cls", "c.cls", "d.jpg", "e.jpg", "c.cls"]
    subprocess.run(["tar", "-caf", name, *members], cwd=tmp_path, check=True)
    shards = ss.TarShards(tmp_path / name)
    assert [(each["__key__"], each.get("jpg")) for each in shards] == [
        (key, b"shared" if key in "ade" else None) for key in "abcde"
    ]


def test_a_run_begun_on_fewer_samples_is_refused_with_the_way_out(tmp_path, run):
    def resume():
        loader = ss.Loader(ss.TarShards(tmp_path / "s.tar"), batch_size=2, micro_batches=1)
        ss.Checkpoints(tmp_path / "run", loader).close()

    first = tar_of(tmp_path, range(10))
    stored(tmp_path / "s.tar", first)  # 0.1.0 read only the first archive.
    resume()
    stored(tmp_path / "s.tar", first + tar_of(tmp_path, range(10, 15)))
    refusal = r"length was 10 and is now 15.* use a new folder\. .*allow_changes="
    (tmp_path / "counts.json").write_text('{"s.tar": 15}')
    with pytest.raises((RuntimeError, ss.PromiseError), match=refusal):
        resume()


def test_a_hard_link_without_its_file_is_refused(tmp_path):
    with tarfile.open(tmp_path / "s.tar", "w") as archive:
        (link := tarfile.TarInfo("a.jpg").replace(linkname="gone.jpg")).type = tarfile.LNKTYPE
        archive.addfile(link)
    with pytest.raises(ShardError, match=r"'a\.jpg' .* is a hard link to a file that the shard lacks"):
        ss.TarShards(tmp_path / "s.tar")


def test_no_flipped_bit_in_an_index_changes_what_it_says(tmp_path, cache):
    ss.TarShards(write_shards(tmp_path, [2]))
    [path] = cache.glob("index/*")
    whole, summary = path.read_bytes(), Summary.read(path)
    expected = repr(Index.read(path, summary))
    with path.open("r+b") as file:
        for bit in range(8 * len(whole)):
            os.pwrite(file.fileno(), bytes([whole[bit // 8] ^ 1 << bit % 8]), bit // 8)
            assert Summary.read(path) in (None, summary)
            assert repr(Index.read(path, summary)) in ("None", expected)
            os.pwrite(file.fileno(), whole[bit // 8 :][:1], bit // 8)


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_a_damaged_index_and_one_of_version_1_are_rebuilt(tmp_path, cache, suffix):
    ss.TarShards(paths := write_shards(tmp_path, [5], suffix))
    [path] = cache.glob("index/*")
    damaged = bytearray(path.read_bytes())
    damaged[-1] ^= 1
    path.write_bytes(damaged)
    assert list(ss.TarShards(paths)) == list(map(sample, range(5)))
    summary = Summary.read(path)
    assert Index.read(path, summary)
    old = {"version": "1", "summary": json.dumps([summary.stamp, 4, False]), "fields": '["bin", "cls"]'}
    save_file(load_file(path), path, old)
    assert list(ss.TarShards(paths)) == list(map(sample, range(5)))


def test_a_staged_copy_that_was_cut_is_staged_again(tmp_path, cache):
    ss.TarShards(paths := write_shards(tmp_path, [5], ".tgz"))
    os.truncate(next(cache.glob("staged/*")), 1000)
    assert list(ss.TarShards(paths)) == list(map(sample, range(5)))


@pytest.mark.parametrize(
    "wrong",
    [{"sticky": "false"}, {"cache": 1}, {"transform": "pil"}, {"counts": 5}, {"urls": [None]}],
    ids=str,
)
def test_an_argument_of_the_wrong_kind_is_named(wrong):
    with pytest.raises(TypeError, match=f"{next(iter(wrong))} must be"):
        ss.TarShards(**{"urls": "s.tar", **wrong})


def test_the_head_digest_follows_the_data_and_not_its_wrapping(tmp_path):
    def mark(name, data, **options):
        members = [(f"{number}.x", data) for number in range(3)]
        return head_digest(ss.TarShards(write_tar(tmp_path / name, members, **options), counts=[3]))

    assert mark("a/s.tar", b"1") == mark("b/s.tgz", b"1", format=tarfile.PAX_FORMAT, mtime=1.5)
    assert mark("a/s.tar", b"1") == head_digest(ss.TarShards(tmp_path / "a")) != mark("c/s.tar", b"2")
    assert mark("d/s.tar", b"1" * 10**6) == mark("e/s.tgz", b"1" * 10**6) is not None
    assert head_digest(ss.TarShards(tmp_path / "absent.tar", counts=[3])) is None


def test_the_deep_digest_sees_one_label_at_the_end_of_any_shard(tmp_path):
    def marks(folder, label, suffix=".tar", **options):
        for shard in range(40):
            members = [(f"{n}.cls", label if (shard, n) == (4, 69) else b"0") for n in range(70)]
            write_tar(tmp_path / folder / f"{shard:02}{suffix}", members, **options)
        return {deep_digest(ss.TarShards(tmp_path / folder, counts=counts)) for counts in ([70] * 40, None)}

    (mark,) = marks("a", b"0") | marks("b", b"0", ".tgz", format=tarfile.PAX_FORMAT, mtime=1.5)
    assert marks("a", b"1").isdisjoint([mark, None])


HUGE_PATTERNS = """
import samestep as ss
for urls in (
    "s-{000000..9999999999}.tar",
    "s-{0..999}{0..999}{0..999}.tar",
    "{{0..999999}{a..z},x}.tar",
    "{a,b}" * 60,
    "{" * 50_000 + "}" * 50_000,
    "{" + "0" * 4000 + "..999999}",
    "{0..999999}" + "x" * 10**5,
    ["{1..999999}.tar"] * 1000,
):
    try:
        ss.TarShards(urls)
    except ValueError as error:
        print(str(error)[:13])
"""


def test_patterns_are_measured_before_they_are_expanded():
    assert output_under_caps(HUGE_PATTERNS) == ["The braces in"] * 8


@given(
    st.lists(st.sampled_from(["{", "}", ",", "x", "{a,b}", "{08..11}", "{9..0..4}", "{c..a}"]), max_size=8)
)
def test_the_measure_of_a_pattern_is_its_number_of_names(pieces):
    pattern = "{" + "".join(pieces) + "}"
    try:
        found = list(braces.expand([pattern]))
    except ShardError as error:
        assert "do not pair up" in str(error)
    else:
        assert found == list(braceexpand(pattern, escape=False))
        assert braces._count(pattern) == len(found)


def test_escape_sequences_in_names_are_spelled_out(tmp_path):
    path = write_tar(tmp_path / "\x1b[2J.tar", [("\x1b]0;x\a.txt", b"\x1b")])

    def fail(item):
        raise ValueError(item["txt"].decode())

    for options in ({"transform": fail}, {"counts": [2]}, {"cache": path / "\x1b"}):
        with pytest.raises(ValueError, match=r"\\x1b\[2J") as caught:
            ss.TarShards(path, **options)[0]
        assert str(caught.value).isprintable()
    assert catalog_of(ss.TarShards(tmp_path)).urls == [str(path)]
