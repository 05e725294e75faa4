import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import samestep as ss
from support.processes import errors_on
from support.samplers import TokenBudget

LENGTHS = [1 + index * 7 % 9 for index in range(20)]


class Counting:
    """Keeps its own epoch, and grows with it."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(20), 7 + self.epoch))


def seeded():
    return torch.Generator().manual_seed(3)


def length_grouped():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return LengthGroupedSampler(6, lengths=LENGTHS)


CHOICES = {
    "weighted": lambda: {"sampler": WeightedRandomSampler(LENGTHS, 15)},
    "own generator": lambda: {"sampler": WeightedRandomSampler(LENGTHS, 15, generator=seeded())},
    "counting": lambda: {"sampler": Counting()},
    "set_epoch": lambda: {"sampler": DistributedSampler(range(20), num_replicas=1, rank=0)},
    "length grouped": lambda: {"sampler": length_grouped()},
    "with lengths": lambda: {"sampler": RandomSampler(range(20)), "lengths": LENGTHS},
    "token budget": lambda: {"batch_sampler": TokenBudget(LENGTHS, 24)},
    "wrapped": lambda: {
        "batch_sampler": BatchSampler(RandomSampler(range(20), generator=seeded()), 7, False)
    },
}


def loader_with(dataset=range(20), **options):
    sized = {} if "batch_sampler" in options else {"batch_size": 6}
    return ss.Loader(dataset, micro_batches=3, **{**sized, **options})


def contents(batches):
    return [(batch.epoch, torch.cat(list(batch)).tolist()) for batch in batches]


@pytest.mark.parametrize("name", CHOICES)
def test_a_state_from_any_step_resumes_there(name):
    loader = loader_with(**CHOICES[name](), num_workers=2)
    trace = [(*contents([batch]), json.dumps(loader.state_dict())) for batch in loader.repeat(epochs=4)]
    expected = [data for data, _ in trace]
    assert len({str([data for epoch, data in expected if epoch == number]) for number in range(4)}) == 4
    for done, (_, state) in enumerate(trace, 1):
        for saved in (json.loads(state), {"step": done}):
            resumed = loader_with(**CHOICES[name]())
            resumed.load_state_dict(saved)
            assert contents(resumed.repeat(epochs=4)) == expected[done:]
    loader.load_state_dict(json.loads(trace[5][1]))
    assert contents(loader.repeat(epochs=4)) == expected[6:]


@pytest.mark.parametrize("name", ["own generator", "counting", "set_epoch", "wrapped"])
def test_epochs_are_those_of_a_plain_loop_whatever_is_evaluated(run, name):
    (plain,), loader = CHOICES[name]().values(), loader_with(**CHOICES[name]())
    for epoch in range(3):
        getattr(plain, "set_epoch", int)(epoch)
        ss.evaluate(torch.nn.Identity(), loader, lambda *_: {})
        assert [i for _, data in contents(loader) for i in data] == np.hstack(list(plain)).tolist()


def test_the_order_is_the_recorded_one():
    loader = loader_with(**CHOICES["weighted"](), seed=42)
    loader.load_state_dict({"step": 3})
    assert contents(loader.repeat(steps=4)) == [(1, [16, 16, 6, 16, 15, 12])]


def test_batches_vary_in_size_and_each_sample_weighs_the_same(run):
    batches = [[0], [1, 2, 3, 4, 5, 6, 7], [], [8, 9]]
    model = torch.nn.Linear(1, 1, bias=False)
    step = ss.Step(model, torch.optim.SGD(model.parameters(), lr=0), lambda m, x: (m.weight * x).mean())
    loader = loader_with(batch_sampler=batches)
    assert len(loader) == 3
    assert [(batch.size, step(batch).grad_norm) for batch in loader] == [
        (1, 0),
        (7, pytest.approx(4)),
        (2, 8.5),
    ]


def test_a_resume_reads_no_sample_twice_and_draws_no_epoch_between():
    read = []

    class Rows:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            read.append(index)
            return index

    loader = loader_with(Rows(), sampler=RandomSampler(range(20)))
    loader.load_state_dict({"step": 4 * 10**9 + 1, "epoch": 10**9, "epoch_step": 4 * 10**9})
    drawn = [index for _, data in contents(loader) for index in data]
    assert read == drawn and len(set(read)) == 14


def test_evaluation_takes_each_of_a_samplers_samples_once(run):
    def mean(**options):
        return ss.evaluate(torch.nn.Identity(), loader_with(**options), lambda _, x: {"x": x.double().mean()})

    assert mean(sampler=SubsetRandomSampler([1, 2, 9])) == {"x": 4}
    for name in ("weighted", "token budget", "with lengths"):
        assert mean(**CHOICES[name]()) == {"x": pytest.approx(9.5)}
        assert ss.predict(torch.nn.Identity(), loader_with(**CHOICES[name]()), lambda _, x: x).tolist() == [
            *range(20)
        ]
    assert mean(batch_sampler=[[0, 0, 1, 2]]) == {"x": pytest.approx(9.5)}


def test_weights_set_before_an_epoch_count_in_it_even_after_len():
    sampler = WeightedRandomSampler(LENGTHS, 6)
    loader = loader_with(sampler=sampler)
    assert len(loader) == 1
    for epoch in range(2):
        sampler.weights = torch.eye(20)[epoch]
        assert contents(loader) == [(epoch, [epoch] * 6)]


def test_a_resume_with_another_sampler_is_told():
    loader, other = (loader_with(sampler=WeightedRandomSampler(w, 15)) for w in (LENGTHS, LENGTHS[::-1]))
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    with pytest.raises(ss.PromiseError, match="gives other samples for epoch 0"):
        next(iter(other))


class Endless:
    def __iter__(self):
        return itertools.repeat(0)


FILTERING = ss.Curriculum(ss.Schedule.linear(9, 20, steps=3), range(20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": DistributedSampler(range(20), 2, 0)}, "splits the data by rank"),
        ({"batch_sampler": BatchSampler(DistributedSampler(range(20), 2, 0), 2, False)}, "by rank"),
        ({"sampler": iter([0])}, "anew in each epoch"),
        ({"sampler": [[0, 1]]}, "use batch_sampler="),
        ({"batch_sampler": [0, 1]}, "Use sampler="),
        ({"sampler": [20]}, "gave the index 20"),
        ({"sampler": []}, "gave no sample in epoch 0"),
        ({"sampler": [0], "drop_last": True}, "leaves no batch"),
        ({"sampler": Endless()}, "had not ended"),
        ({"batch_sampler": [[0]], "batch_size": 3, "sampler": [0]}, "leave out sampler and batch_size"),
        ({"batch_size": None}, "needs batch_size"),
        ({"sampler": [0], "dataset": ss.Mixture([range(3)])}, "Mixture chooses its own samples"),
        ({"sampler": [0], "dataset": Endless()}, "sampler= needs a map-style dataset"),
        ({"sampler": [0], "curriculum": FILTERING}, "and so does sampler="),
        ({"lengths": LENGTHS, "curriculum": FILTERING}, "and so does lengths="),
        ({"lengths": LENGTHS[1:]}, "19 numbers, and the dataset has 20"),
        ({"lengths": "length"}, "one number for each"),
        ({"lengths": [float("nan")] * 20}, "number 0 is nan"),
    ],
)
def test_what_cannot_work_is_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(iter(loader_with(**options)))


def sample_by_rank():
    with ss.init(device="cpu") as run:
        next(iter(loader_with(sampler=range(run.rank, 20, 2))))


def test_a_sampler_that_differs_between_processes_stops_them():
    for output in errors_on(2, sample_by_rank):
        assert "gave the processes different samples for epoch 0" in output
