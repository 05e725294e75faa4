import json
import os
import random

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import samestep as ss
from support.processes import errors_on


class Stream(IterableDataset):
    """Shuffles and draws from the global generators, splits itself among workers, and grows each epoch."""

    def set_epoch(self, epoch):
        self.length = 14 + 4 * epoch

    def __iter__(self):
        worker = get_worker_info()
        numbers = random.sample(range(self.length), self.length)
        for number in numbers[worker.id :: worker.num_workers] if worker else numbers:
            yield number + torch.rand(()) / 2


def loader_over(dataset, **options):
    return ss.Loader(dataset, batch_size=6, micro_batches=2, **options)


def contents(batches):
    return [(batch.step, batch.epoch, torch.cat(list(batch)).tolist()) for batch in batches]


def test_an_epoch_is_one_pass_over_the_stream():
    loader = loader_over(Stream())
    for epoch, length in enumerate((14, 18, 22)):
        assert loader.epoch == epoch
        assert sorted(int(value) for *_, values in contents(loader) for value in values) == list(
            range(length)
        )
    assert loader.step == 10
    with pytest.raises(TypeError, match="no length"):
        len(loader)


def test_drop_last_ends_an_epoch_at_its_last_full_batch():
    batches = loader_over(Stream(), drop_last=True).repeat(epochs=2)
    assert [(batch.epoch, batch.size) for batch in batches] == [(0, 6)] * 2 + [(1, 6)] * 3


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_from_any_step_resumes_there(workers):
    loader = loader_over(Stream(), num_workers=workers)
    trace = [(*contents([batch]), json.dumps(loader.state_dict())) for batch in loader.repeat(steps=8)]
    expected = contents(loader_over(Stream()).repeat(steps=8))
    assert [data for data, _ in trace] == expected
    for done, (_, state) in enumerate(trace, 1):
        resumed = loader_over(Stream(), num_workers=workers * (done == 4))
        resumed.load_state_dict(json.loads(state))
        assert contents(resumed.repeat(steps=8)) == expected[done:]
    loader.load_state_dict({"step": 7})
    assert contents(loader.repeat(steps=8)) == expected[7:]


def test_evaluation_counts_one_pass(run):
    def score(model, values):
        return {"mean": values.floor().mean()}

    loader = loader_over(Stream(), drop_last=True)
    assert [ss.evaluate(torch.nn.Identity(), loader, score)["mean"] for _ in range(2)] == pytest.approx(
        [6.5] * 2
    )


class Once:
    def __init__(self, values):
        self.values = iter(values)

    def __iter__(self):
        return self.values


@pytest.mark.parametrize(("values", "epoch"), [([], 0), ([1, 2], 1)])
def test_an_empty_or_one_shot_stream_is_explained(values, epoch):
    with pytest.raises(ValueError, match=f"Once gave no batch in epoch {epoch}"):
        list(loader_over(Once(values)).repeat(steps=5))


def test_a_stream_cannot_skip_or_be_filtered():
    with pytest.raises(ValueError, match="Catch the error inside the stream"):
        loader_over(Stream(), on_error="skip")
    with pytest.raises(ValueError, match="needs a map-style dataset, not a stream"):
        loader_over(Stream(), curriculum=ss.Curriculum(ss.Schedule.linear(1, 2, steps=1), [1]))


def read_a_stream_split_by_rank():
    with ss.init(device="cpu"):
        next(iter(loader_over(Once({"x": row} for row in torch.arange(40)[int(os.environ["RANK"]) :: 2]))))


def test_processes_that_read_different_streams_are_stopped():
    for output in errors_on(2, read_a_stream_split_by_rank):
        assert "read different samples from the stream at step 0" in output


def test_a_shuffled_hugging_face_stream_has_its_own_order_in_a_worker():
    import datasets

    stream = (
        datasets.Dataset.from_dict({"x": range(64)}).to_iterable_dataset(4).shuffle(seed=1, buffer_size=16)
    )

    def read(loader, steps):
        return [x for batch in loader.repeat(steps=steps) for part in batch for x in part["x"].tolist()]

    expected = [sample["x"] for sample in stream]
    first, resumed = loader_over(stream), loader_over(stream, num_workers=2)
    begun = read(first, 4)
    resumed.load_state_dict(first.state_dict())
    assert begun + read(resumed, 11) == expected == read(loader_over(stream, num_workers=1), 11)


class NeedsWorker(IterableDataset):
    def __iter__(self):
        return iter(range(get_worker_info().id, 6))


def test_code_that_runs_only_in_a_worker_still_runs_and_is_told():
    def collate(samples):
        return torch.tensor(samples) + get_worker_info().id

    for dataset, options in ((NeedsWorker(), {}), (range(6), {"collate_fn": collate, "shuffle": False})):
        with pytest.raises(ss.PromiseError, match="get_worker_info"):
            assert contents(loader_over(dataset, num_workers=1, **options)) == [(0, 0, list(range(6)))]
