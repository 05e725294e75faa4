import json
import os
import pty
import subprocess
import sys

import pytest
import webdataset
from typer.testing import CliRunner

import samestep as ss
from samestep.cli.main import app
from samestep.loading.batch import local_batch_of
from support.servers import FileServer
from support.shards import write_shards


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for number in range(10):
        path = tmp_path / "photos" / ("cat", "dog")[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"%d" % number * 600)
        path.with_suffix(".txt").write_text(f"photo {number}")
    (tmp_path / "photos/.DS_Store").touch()


def shards(arguments, status=0):
    result = CliRunner().invoke(app, ["shards", *arguments.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("options", ["--max-samples 4", "--max-size 15kB --gzip"])
def test_pack_writes_what_webdataset_reads_and_the_same_bytes_each_time(tmp_path, options):
    output = shards(f"pack photos one --classes {options}")
    assert "Packed 10 samples into 3 shards" in output
    assert ".DS_Store" in output
    shards(f"pack photos two --classes {options}")
    one, two = (sorted((tmp_path / name).glob("shard-*")) for name in ("one", "two"))
    assert [path.read_bytes() for path in one] == [path.read_bytes() for path in two]
    theirs = webdataset.WebDataset(list(map(str, one)), shardshuffle=False).to_tuple("__key__", "txt", "cls")
    ours = [(each["__key__"], each["txt"], each["cls"]) for each in ss.TarShards("one/counts.json")]
    assert ours == list(theirs) != sorted(ours)
    assert ("dog/3", b"photo 3", b"1") in ours
    assert json.loads((tmp_path / "one/classes.json").read_text()) == ["cat", "dog"]


def test_index_writes_counts_and_checks_them(tmp_path):
    write_shards(tmp_path / "data", [3, 4], names=["a/0.tar", "b/0.tar"])
    assert "Indexed 7 samples in 2 shards" in shards("index data --write-counts data/counts.json")
    assert json.loads((tmp_path / "data/counts.json").read_text()) == {"a/0.tar": 3, "b/0.tar": 4}
    write_shards(tmp_path / "data", [5], names=["b/0.tar"])
    assert "b/0.tar holds 5 samples, but its count is 4" in shards("index data/counts.json", 1)
    shards("index data/counts.json --write-counts data/counts.json")
    assert len(ss.TarShards("data/counts.json")) == 8


def test_stage_fetches_what_a_host_will_read(tmp_path):
    shards("pack photos served --max-samples 1")
    with FileServer("served") as server:
        url = f"{server.url}/counts.json"
        order = "--batch-size 4 --micro-batches 2 --seed 3"
        assert "4 of 10 shards are ready" in shards(f"stage {url} --host 1 --hosts 2 {order}")
        loader = ss.Loader(ss.TarShards("served"), batch_size=4, micro_batches=2, seed=3, collate_fn=list)
        second = [
            int(i) for batch in loader for part in local_batch_of(batch).parts[1:] for i in part.indices
        ]
        assert set(server.downloads()) == {"/counts.json", *(f"/shard-{n:06d}.tar" for n in second)}
        assert "10 of 10 shards are ready" in shards(f"stage {url}")
        assert sum(server.downloads().values()) == 12
        assert "did not fit in the budget" in shards(f"stage {url} --cache small --budget 50kB", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pack photos photos", "photos is not an empty folder"),
        ("pack photos/cat out --classes", "needs each sample inside a class's folder"),
        ("pack photos out --max-size big", "--max-size must be a number of bytes"),
        ("index photos", "No shard matches"),
        ("index photos/cat/0.jpg", "is not a tar file"),
        ("index \x1b[31m.tar", r"\x1b[31m.tar"),
        ("stage a.tar --hosts 2", "--hosts needs the Loader's --batch-size"),
        ("stage a.tar --host 1", "must be below --hosts"),
    ],
)
def test_bad_input_ends_with_its_cause(arguments, message):
    assert message in shards(arguments, 1)


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "samestep", "shards", "pack", "photos", "out", "--max-samples", "4"]
    subprocess.run(command, stderr=theirs, check=True, env={**os.environ, "TERM": "xterm", "NO_COLOR": "1"})
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        drawn = terminal.read(10**6)
    assert b"Packing shards" in drawn
