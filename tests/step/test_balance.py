"""A slow process gets fewer micro-batches, and no bit changes."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import samestep as ss
from samestep.runtime.comm.shares import quickest_counts
from samestep.step import balance
from support.marks import slow
from support.processes import STRICT, outcomes_on, run_on


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4)), min_size=2, max_size=3))
def test_no_other_split_ends_sooner(processes):
    paces, even = zip(*processes, strict=True)

    def end(counts):
        return max(pace * count for pace, count in zip(paces, counts, strict=True))

    splits = [each for each in product(range(1, sum(even)), repeat=len(even)) if sum(each) == sum(even)]
    assert tuple(counts := quickest_counts(paces, even)) in splits and end(counts) == min(map(end, splits))
    assert len(set(processes)) > 1 or tuple(counts) == even


class Noisy:
    def __len__(self):
        return 190

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError
        return torch.linspace(0, index, 4).sin() + torch.randn(4)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(Noisy())


def train(case, steps=40, **options):
    """By a clock of ours, the last rank takes three times as long in the first 16 steps."""
    clock = [0.0]
    balance.time = SimpleNamespace(perf_counter=lambda: clock[0])
    with ss.init(seed=2, device="cpu", **options) as run:
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 1))
        if case == "meeting":
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        if case == "sharded":
            ss.shard(model, [nn.Linear])
        data, workers = Stream() if "stream" in case else Noisy(), int("workers" in case)
        loader, other = (ss.Loader(data, batch_size=24, micro_batches=12, num_workers=workers) for _ in "ab")
        others, pause, counts = other.repeat(), [0.0], []
        fixed = next(others) if "probed" in case else None

        def loss_fn(model, x):
            clock[0] += pause[0]
            return model(x).square().mean()

        step = ss.Step(model, torch.optim.Adam(model.parameters(), 0.01), loss_fn, clip_norm=1)
        for batch in loader.repeat(steps=steps):
            is_slow = run.rank == run.world_size - 1 and batch.step < 16 and case != "equal"
            pause[0] = 30 if is_slow else 10
            if case == "paired" and batch.step > 12:
                assert len(next(others)) == len(batch) or batch.step % 8 in (4, 7)
            if case == "evaluated first" and batch.step == 14:
                with torch.no_grad():
                    assert (len(list(next(others))), len(batch) != 6) == (6, True)
            if (case == "probed" and batch.step == 14) or case == "probed from the start":
                assert len(list(fixed)) == 6
            step(batch)
            if case == "evaluated" and batch.step > 12:
                assert len(each := next(others)) == 6 or each.size < 24
            counts += [len(batch)] * (batch.size == 24)
        return ss.digest(model), counts


@pytest.mark.parametrize(
    ("case", "size", "options"),
    [
        ("workers", 2, {}),
        slow("indexed", 3, {"hosts": "aba"}),
        slow("indexed", 2, {"env": STRICT}),
        slow("stream", 2, {"env": {"SAMESTEP_EXCHANGE": "backend"}}),
    ],
)
def test_micro_batches_move_away_and_back_and_the_weights_stay(case, size, options):
    [(expected, _)], outcomes = run_on(1, train, case), outcomes_on(size, train, case, **options)
    assert [each.value and each.value[0] for each in outcomes] == [expected] * size, outcomes[0].output
    counts = outcomes[-1].value[1]
    assert counts[0] == 12 // size and min(counts) < counts[0] and counts[-1] > min(counts)
    assert f"a micro-batch takes rank {size - 1} (host " in outcomes[0].output


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["equal", "meeting", "sharded", "stream with workers", "off", "probed from the start"]
)
def test_the_split_stays_even(case):
    assert set(run_on(2, train, case, 16, balance=case != "off")[1][1]) == {6}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["paired", "evaluated", "evaluated first", "probed"])
def test_a_second_loader_gets_the_same_shares_only_beside_a_batch_that_waits(case):
    assert min(run_on(2, train, case, 20)[1][1]) < 6
