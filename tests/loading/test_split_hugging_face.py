"""`SplitStream` over real Hugging Face streams."""

import json
import random
import runpy
from collections import Counter

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from fsspec.implementations.local import LocalFileSystem

import samestep as ss
from samestep.loading.sources.hf import pipeline
from support.processes import run_on

datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
FILES = {"many": [30, 7, 41, 12, 25], "few": [50, 23], "one": [37], "even": [20] * 4}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    for offset, (name, sizes) in enumerate(FILES.items()):
        for number, ids in enumerate(np.split(np.arange(sum(sizes)) + 1000 * offset, np.cumsum(sizes)[:-1])):
            table = pa.table({"id": ids})
            with pq.ParquetWriter(folder / f"{name}-{number}.parquet", table.schema) as writer:
                for group in (table[:5], table[5:8], table[8:]):
                    writer.write_table(group, row_group_size=9)
            (folder / f"{name}-{number}.json").write_text("\n".join(map(json.dumps, table.to_pylist())))
    return lambda name, kind="parquet": stream_of(kind, f"{folder}/{name}-*.{kind}", folder)


def stream_of(kind, files, folder):
    options = {"chunksize": 100 if "metered" not in files else 50_000} if kind == "json" else {}
    return getattr(datasets.IterableDataset, f"from_{kind}")(
        str(files), cache_dir=str(folder / "cache"), **options
    )


def noisy(sample):
    return {"noise": random.random()}


def noisy_batch(batch):
    return {"id": batch["id"], "more": np.random.rand(len(batch["id"])).tolist()}


def generate(shards):
    for shard in shards:
        for number in range(70 + shard):
            yield {"id": 100 * shard + number, "drawn": random.random()}


def mixed(load, **options):
    return interleave_datasets([load("many").shuffle(seed=2, buffer_size=8), load("one", "json")], **options)


WHOLE = "all_exhausted_without_replacement"
PIPELINES = {
    "parquet": lambda load: load("many"),
    "json": lambda load: load("many", "json"),
    "few files": lambda load: load("few").shuffle(seed=1, buffer_size=9),
    "one json file": lambda load: load("one", "json").shuffle(seed=1, buffer_size=5).map(noisy),
    "mapped first": lambda load: load("many").map(noisy).shuffle(seed=1, buffer_size=11),
    "filtered": lambda load: load("few", "json").filter(lambda s: s["id"] % 3).shuffle(seed=1, buffer_size=7),
    "batched": lambda load: load("many").map(noisy).map(noisy_batch, batched=True, batch_size=7).map(noisy),
    "twice": lambda load: (
        load("many").shuffle(seed=1, buffer_size=9).map(noisy).shuffle(seed=2, buffer_size=4)
    ),
    "as tables": lambda load: (
        load("many").with_format("arrow").map(lambda t: t, batched=True, batch_size=7).with_format("numpy")
    ),
    "interleaved": lambda load: mixed(load, stopping_strategy=WHOLE).map(noisy),
    "by chance": lambda load: mixed(load, probabilities=[0.7, 0.3], seed=3, stopping_strategy=WHOLE),
    "in turns": lambda load: interleave_datasets(
        [load("even"), load("even", "json").map(lambda s: {"id": -s["id"]})]
    ),
    "chained": lambda load: concatenate_datasets([load("few"), load("many")]).shuffle(seed=1, buffer_size=6),
    "skip": lambda load: load("many").skip(40).shuffle(seed=1, buffer_size=6),
    "take": lambda load: load("many").shuffle(seed=1, buffer_size=20).take(50),
    "repeated": lambda load: load("one").map(noisy).shuffle(seed=1, buffer_size=5).repeat(2),
    "generator": lambda _: datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": [0, 1]}),
    "table": lambda _: (
        datasets.Dataset.from_dict({"id": range(50)}).to_iterable_dataset(6).shuffle(seed=1, buffer_size=4)
    ),
}


def loader_over(stream, **options):
    return ss.Loader(
        ss.SplitStream(stream), **{"batch_size": 15, "micro_batches": 4, "collate_fn": list, **options}
    )


def ids(batches):
    return [int(sample["id"]) for batch in batches for part in batch for sample in part]


def check_resumes(stream, epochs=1):
    loader = loader_over(stream)
    trace = [(list(batch), json.dumps(loader.state_dict())) for batch in loader.repeat(epochs=epochs)]
    for done, (_, state) in enumerate(trace, 1):
        resumed = loader_over(stream)
        resumed.load_state_dict(json.loads(state))
        assert list(map(list, resumed.repeat(epochs=epochs))) == [batch for batch, _ in trace[done:]]
    return [batch for batch, _ in trace]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", PIPELINES)
def test_nothing_is_lost_or_repeated_and_any_step_resumes_exactly_by_seeking(load, name, caplog):
    stream = PIPELINES[name](load)
    assert sorted(ids(check_resumes(stream))) == sorted(int(sample["id"]) for sample in stream)
    assert "read again" not in caplog.text


def test_a_source_that_runs_out_starts_again_if_asked(load):
    counts = Counter(ids(check_resumes(mixed(load, stopping_strategy="all_exhausted"))))
    assert len(counts) == 115 + 37 and counts[2000] > 1


def test_each_epoch_has_its_own_order_and_workers_change_none(load):
    stream = PIPELINES["mapped first"](load)
    loader = loader_over(stream, num_workers=2)
    first, second = (list(map(list, loader)) for _ in range(2))
    assert ids(first) != ids(second) and sorted(ids(first)) == sorted(ids(second))
    assert first + second == list(map(list, loader_over(stream).repeat(epochs=2)))
    assert len({sample["noise"] for batch in first + second for part in batch for sample in part}) == 230


def test_the_order_is_the_recorded_one(load):
    loader = loader_over(PIPELINES["by chance"](load), batch_size=8)
    assert [ids(loader)[:6] for _ in range(2)] == [
        [2000, 43, 2001, 100, 88, 89],
        [2000, 78, 2001, 2005, 55, 58],
    ]


def test_a_function_may_return_a_shuffled_stream(load, caplog):
    batches = check_resumes(
        lambda part, parts: load("many").shard(parts, part).shuffle(seed=1, buffer_size=9)
    )
    assert sorted(ids(batches)) == list(range(115)) and "read again" not in caplog.text


def test_what_cannot_be_split_is_read_whole_and_named(load):
    stream = load("many").shuffle(seed=1, buffer_size=20).skip(50)
    with pytest.warns(UserWarning, match="cannot split skip"):
        assert sorted(ids(loader_over(stream))) == sorted(sample["id"] for sample in stream)
    with pytest.raises(ValueError, match="Remove split_dataset_by_node"):
        ss.SplitStream(split_dataset_by_node(load("many"), 0, 2))


def test_a_private_name_that_the_library_drops_raises_and_changes_no_order(load, monkeypatch):
    shuffled, plain = load("many").shuffle(seed=1), load("many")
    del shuffled._ex_iterable.generator, plain._ex_iterable.generate_tables_fn
    for stream, name in ((shuffled, "generator"), (plain, "generate_tables_fn")):
        with pytest.raises(AttributeError, match=name):
            ids(loader_over(stream))
    monkeypatch.delattr(datasets.iterable_dataset, "SkipExamplesIterable")
    with pytest.raises(AttributeError, match="SkipExamplesIterable"):
        runpy.run_path(pipeline.__file__)


class Metered(LocalFileSystem):
    """Local files behind a protocol of their own, as a remote store's are."""

    protocol, local_file, bytes_read = "metered", False, 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol("/" + str(path).removeprefix("metered://").lstrip("/"))

    def unstrip_protocol(self, name):
        return f"metered://{self._strip_protocol(name)}"

    def _open(self, *arguments, **options):
        file = super()._open(*arguments, **options)

        def counted(*size, read=file.read):
            Metered.bytes_read += len(data := read(*size))
            return data

        file.read = counted
        return file


def large_stream(folder, kind):
    fsspec.register_implementation("metered", Metered, clobber=True)
    stream = stream_of(kind, f"metered://{folder}/*.{kind}", folder).shuffle(seed=1, buffer_size=50)
    Metered.bytes_read = 0
    return stream


def write_large(folder, kind, files):
    for number in range(files):
        rows = [{"id": number * 1600 + row, "text": random.randbytes(1000).hex()} for row in range(1600)]
        if kind == "parquet":
            options = {"row_group_size": 50, "write_statistics": False}
            pq.write_table(pa.Table.from_pylist(rows), folder / f"{number}.parquet", **options)
        else:
            (folder / f"{number}.json").write_text("\n".join(map(json.dumps, rows)))
    return sum(path.stat().st_size for path in folder.glob(f"*.{kind}"))


def read_own_share(folder):
    found = {}
    with ss.init(device="cpu"):
        for kind in ("parquet", "json"):
            found[kind] = ids(loader_over(large_stream(folder, kind), batch_size=400)), Metered.bytes_read
        with pytest.raises(ss.JobError, match="have different streams"):
            next(iter(loader_over(large_stream(folder, "json").shuffle())))
    return found


def test_each_of_four_processes_reads_a_quarter_of_the_bytes(tmp_path):
    files = {"parquet": 3, "json": 4}
    sizes = {kind: write_large(tmp_path, kind, count) for kind, count in files.items()}
    found = run_on(4, read_own_share, tmp_path)
    for kind, size in sizes.items():
        assert sorted(number for own in found for number in own[kind][0]) == list(range(1600 * files[kind]))
        assert [own[kind][1] / size for own in found] == pytest.approx([0.25] * 4, abs=0.05)


@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_a_resume_goes_straight_to_its_place_in_a_file(tmp_path, kind):
    size = write_large(tmp_path, kind, 1)
    loader = loader_over(large_stream(tmp_path, kind), batch_size=50, micro_batches=1)
    list(loader.repeat(steps=30))
    resumed = loader_over(large_stream(tmp_path, kind), batch_size=50, micro_batches=1)
    resumed.load_state_dict(loader.state_dict())
    rest = ids(resumed)
    assert Metered.bytes_read < size / 4 and rest == ids(loader)
