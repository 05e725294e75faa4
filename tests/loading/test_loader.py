import gc
import multiprocessing
import os
import time
from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

import samestep as ss
from samestep.loading.transfer import Transfer, pinnable
from support import workloads
from support.processes import Job, agreed_on, errors_on, run_on


def loader_over(dataset, **options):
    return ss.Loader(dataset, **{"batch_size": 6, "micro_batches": 3, **options})


def contents(batches):
    return [[part.tolist() for part in batch] for batch in batches]


class Function:
    def __init__(self, function, length=20):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def test_batches_follow_the_plan_with_the_runs_seed(run):
    loader, plan = loader_over(range(20)), ss.Plan(20, batch_size=6, micro_batches=3, seed=run.seed)
    batches = list(loader.repeat(steps=6))
    assert contents(batches) == [[p.tolist() for p in plan.indices(step) if len(p)] for step in range(6)]
    assert [(b.step, b.epoch, b.size, len(b)) for b in batches[2:5]] == [
        (2, 0, 6, 3),
        (3, 0, 2, 1),
        (4, 1, 6, 3),
    ]


def test_a_loop_runs_from_the_position_to_the_end_of_the_epoch():
    loader = loader_over(range(20), drop_last=True)
    assert len(loader) == 3
    assert next(iter(loader)).step == 0
    assert [[batch.step for batch in loader] for _ in range(2)] == [[1, 2], [3, 4, 5]]
    assert list(loader.repeat(steps=6)) == []
    assert [batch.step for batch in loader.repeat(epochs=3, steps=100)] == [6, 7, 8]
    assert (loader.step, loader.epoch) == (9, 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_from_any_step_resumes_there_whatever_was_prefetched(workers):
    noisy = Function(lambda index: index + torch.rand(()))
    loader = loader_over(noisy, num_workers=workers)
    trace = [(contents([batch])[0], loader.state_dict()) for batch in loader.repeat(steps=9)]
    assert trace[0][1] == {"step": 1}
    assert [data for data, _ in trace] == contents(loader_over(noisy).repeat(steps=9))
    for done in (8, 1, 4, 3):
        loader.load_state_dict(trace[done - 1][1])
        assert contents(loader.repeat(steps=9)) == [data for data, _ in trace[done:]]


def test_a_seek_reads_only_its_own_samples():
    read = []
    loader = loader_over(Function(lambda index: read.append(index) or index, 10**12))
    loader.load_state_dict({"step": 10**13})
    assert next(iter(loader)).epoch == 59
    assert len(read) == 6


def test_workers_live_across_epochs_and_end_with_the_loader():
    loader = loader_over(Function(lambda _: os.getpid()), num_workers=2)
    pids = {pid for _ in range(3) for batch in loader for part in batch for pid in part.tolist()}
    assert len(pids - {os.getpid()}) == 2
    gc.disable()
    try:
        del loader
        assert not pids & {child.pid for child in multiprocessing.active_children()}
    finally:
        gc.enable()


def hang_in_a_worker():
    next(
        iter(
            loader_over(Function(lambda _: print(os.getpid(), flush=True) or time.sleep(600)), num_workers=1)
        )
    )


@pytest.mark.slow
def test_a_stuck_worker_ends_when_its_parent_is_killed():
    deadline = time.monotonic() + 120
    with Job(1, hang_in_a_worker) as job:
        while not job.output(0).endswith("\n") and time.monotonic() < deadline:
            time.sleep(0.02)
        worker = int(job.output(0))
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(worker).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


ROWS = torch.arange(40.0).reshape(20, 2)


@pytest.mark.parametrize(
    "dataset",
    [
        ROWS,
        ROWS.numpy(),
        ROWS[:, 0].to(torch.uint16),
        TensorDataset(ROWS, torch.arange(20)),
        Subset(TensorDataset(ROWS), range(3, 19, 2)),
        Subset(ROWS.numpy(), [5, -1, 5]),
    ],
)
def test_in_memory_data_gives_what_collation_would(dataset):
    for quick, slow in zip(
        loader_over(dataset), loader_over(dataset, collate_fn=default_collate), strict=True
    ):
        torch.testing.assert_close(list(quick), list(slow), rtol=0, atol=0)


def test_in_memory_data_is_not_read_sample_by_sample_unless_subclassed(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda self, index: -1)
    assert next(iter(next(iter(loader_over(TensorDataset(ROWS))))))[0].shape == (2, 2)
    assert contents(loader_over(type("Subclass", (TensorDataset,), {})(ROWS)))[0][0] == [-1, -1]


def test_getitems_reads_a_micro_batch_at_once():
    dataset = Function(None)
    dataset.__getitems__ = lambda indices: [10 * index for index in indices]
    assert contents(loader_over(dataset, shuffle=False))[0] == [[0, 10], [20, 30], [40, 50]]


def test_a_hugging_face_dataset_works_as_it_is():
    import datasets

    table = datasets.Dataset.from_dict({"ids": ROWS.tolist(), "name": list("abcdefghijklmnopqrst")})
    for dataset in (table.with_format("torch"), table.with_format("torch").to_iterable_dataset(2)):
        parts = [part for batch in loader_over(dataset, shuffle=False, num_workers=1) for part in batch]
        assert torch.equal(torch.cat([part["ids"] for part in parts]), ROWS)
        assert parts[1]["name"] == ["c", "d"]


def test_nested_batches_move_to_the_device_and_keep_their_types():
    from transformers import BatchEncoding

    Pair = namedtuple("Pair", "left right")
    Record = dataclass(frozen=True)(type("Record", (), {"__annotations__": {"rows": object}}))
    data = [BatchEncoding({"ids": ROWS}), Pair({"deep": (ROWS,)}, "text"), Record(ROWS)]
    encoding, pair, record = Transfer(torch.device("meta"))(data)
    assert encoding.ids.is_meta and pair.left["deep"][0].is_meta and record.rows.is_meta
    assert pair.right == "text"
    assert data[0].ids.is_cpu and data[2].rows.is_cpu


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(20))])
def test_an_exception_names_the_sample_and_loses_no_step(workers, wrap):
    loader = loader_over(wrap(Function(lambda index: 1 / (index - 8))), shuffle=False, num_workers=workers)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match="the sample at index 8"):
            list(loader)
        assert loader.step == 1


def test_skipping_counts_samples_and_saves_the_count(caplog):
    holed = Subset(Function(lambda index: index // (index not in (2, 3, 7))), range(20))
    loader = loader_over(holed, shuffle=False, on_error="skip")
    batches = list(loader.repeat(steps=2))
    assert contents(batches) == [[[0, 1], [4, 5]], [[6], [8, 9], [10, 11]]]
    assert ([batch.size for batch in batches], loader.skipped) == ([4, 5], 3)
    assert "skipped the sample at index 7" in caplog.text
    resumed = loader_over(holed, shuffle=False, on_error="skip")
    resumed.load_state_dict(loader.state_dict())
    assert resumed.skipped == 3


def test_what_depends_on_the_host_is_never_skipped(tmp_path):
    with pytest.raises(FileNotFoundError):
        list(loader_over(Function(lambda _: (tmp_path / "absent").read_bytes()), on_error="skip"))


def test_a_dataset_that_always_fails_stops_the_run():
    with pytest.raises(ValueError, match="samples in a row were skipped"):
        list(loader_over(Function(lambda index: index.typo, 2000), on_error="skip"))


def test_throughput_parts_waiting_from_the_loop_and_leaves_out_pauses(monkeypatch):
    clock = [0.0]

    def spend(seconds):
        clock[0] += seconds
        return 0

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    loader, readings = loader_over(Function(lambda _: spend(1), 12)), []
    for _ in range(2):
        for _ in loader:
            spend(18)
            readings.append(loader.throughput)
        spend(1000)
    assert loader.throughput == readings[-1] == ss.Throughput(samples=24, seconds=96, waiting=24)
    assert str(readings[2] - readings[1]) == "0.2 samples/s, 25% waiting for data"


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "dataset is empty"),
        (iter([1]), {}, "A list_iterator is neither"),
        ({1, 2}, {}, "A set is neither"),
        ("data/train.csv", {}, "not the path 'data/train.csv'"),
        (b"train.bin", {}, "not the path 'train.bin'"),
        (Path("data"), {}, "not the path 'data'"),
        ({"train": [1], "test": [2]}, {}, r"Choose a split, as in dataset\['train'\]"),
        (ss.Loader([1], batch_size=1, micro_batches=1), {}, "dataset is a Loader"),
        ([1], {"shuffle": "false"}, "shuffle must be true or false"),
        ([1], {"drop_last": "no"}, "drop_last must be true or false"),
        ([1], {"pin_memory": "no"}, "pin_memory must be true or false"),
        ([1], {"collate_fn": "pad"}, "collate_fn must be a function"),
        ([1], {"num_workers": -1}, "num_workers must be at least 0"),
        ([1], {"on_error": "skipp"}, "Did you mean 'skip'"),
        ([1], {"curriculum": {}}, "curriculum must be a Curriculum, not dict"),
    ],
)
def test_bad_arguments_are_explained(dataset, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loader_over(dataset, **options)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [("imdb", "each sample is one character"), (DataLoader(range(8), batch_size=2), "batched again")],
)
def test_a_string_or_a_data_loader_is_no_dataset(dataset, message):
    with pytest.raises(TypeError, match=message):
        loader_over(dataset)


class Pair(tuple):
    def __new__(cls, x, y):
        pair = super().__new__(cls, (x, y))
        pair.x = x
        return pair


def test_a_tuple_subclass_keeps_its_class_and_its_attributes():
    moved = Transfer(torch.device("meta"))(Pair(torch.ones(2), torch.ones(3)))
    assert type(moved) is Pair and moved.x is moved[0] and moved[1].is_meta


def test_an_expanded_tensor_can_be_pinned():
    """Pinning is this copy, into memory that only an accelerator can give."""
    positions = torch.arange(5).expand(3, 5)
    ready = pinnable(positions)
    assert torch.equal(
        torch.empty_strided(ready.shape, ready.stride(), dtype=torch.int64).copy_(ready), positions
    )
    assert pinnable(ROWS.T).stride() == ROWS.T.stride()


def too_few_micro_batches():
    with ss.init(device="cpu"):
        loader_over(range(20), micro_batches=1)


def test_more_processes_than_micro_batches_fail_everywhere():
    for output in errors_on(2, too_few_micro_batches):
        assert "2 processes are more than micro_batches=1" in output


def own_ddp_loop():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(workloads.mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader_over(workloads.points(48), batch_size=16, micro_batches=4, on_error="skip"):
        for part in batch:
            (workloads.classification_loss(model, part)[0] / len(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    # The group stays open: if DDP is its last holder, torch can deadlock in freeing it.
    return model.module[0].weight.tolist()


def test_it_serves_a_users_own_ddp_loop_without_init():
    np.testing.assert_allclose(agreed_on(2, own_ddp_loop), run_on(1, own_ddp_loop)[0], atol=1e-6)
