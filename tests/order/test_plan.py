import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samestep as ss
from samestep.order.permutation import Permutation, shuffle_within
from samestep.order.plan import share
from samestep.order.seeds import derive_bytes, derive_seed


@st.composite
def batches(draw):
    batch_size = draw(st.integers(1, 200))
    return {"batch_size": batch_size, "micro_batches": draw(st.integers(1, min(batch_size, 12)))}


def epoch_of(plan, epoch):
    steps = range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch)
    return np.concatenate([part for step in steps for part in plan.indices(step)]).tolist()


@pytest.mark.parametrize(
    ("length", "step", "recorded"),
    [
        (10, 0, [[7, 5], [3, 2]]),
        (10, 3, [[7, 3], [6, 9]]),
        (5000, 7, [[3654, 1936], [2683, 2923]]),
        (10**12, 10**9, [[571660725182, 541585572331], [738896600274, 720763437270]]),
    ],
)
def test_the_order_is_the_released_one(length, step, recorded):
    plan = ss.Plan(length, batch_size=4, micro_batches=2, seed=42)
    assert [part.tolist() for part in plan.indices(step)] == recorded


def test_seeds_are_the_released_ones():
    assert derive_seed(42, "shuffle", 3) == 14981809100921805390
    assert derive_bytes(4, 0, "data", 1, 2).hex() == "70163363"


@given(st.integers(1, 300) | st.integers(4090, 9000), batches(), st.integers(), st.integers(0, 10**9))
def test_an_epoch_holds_each_sample_once(length, batch, seed, epoch):
    assert sorted(epoch_of(ss.Plan(length, seed=seed, **batch), epoch)) == list(range(length))


@given(st.integers(200, 500), batches())
def test_drop_last_leaves_only_full_batches(length, batch):
    samples = epoch_of(ss.Plan(length, drop_last=True, **batch), 1)
    assert len(set(samples)) == len(samples) == length - length % batch["batch_size"]


@given(st.integers(1, 500), batches())
def test_micro_batches_are_even_and_never_longer_than_in_a_full_batch(length, batch):
    plan = ss.Plan(length, **batch)
    sizes = [len(part) for part in plan.indices(plan.steps_per_epoch - 1)]
    assert len(sizes) == batch["micro_batches"]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] - min(filter(None, sizes)) <= 1
    assert sizes[0] <= -(-batch["batch_size"] // batch["micro_batches"])


def test_a_short_batch_avoids_micro_batches_of_one_sample():
    assert [len(part) for part in ss.Plan(69, batch_size=64, micro_batches=4).indices(1)] == [3, 2, 0, 0]


def test_without_shuffling_the_order_is_the_datasets():
    assert epoch_of(ss.Plan(23, batch_size=5, micro_batches=2, shuffle=False), 3) == list(range(23))


def test_neighbouring_seeds_and_epochs_share_no_shuffle():
    plans = [ss.Plan(50, batch_size=8, micro_batches=2, seed=seed) for seed in range(4)]
    assert len({tuple(epoch_of(plan, epoch)) for plan in plans for epoch in range(4)}) == 16


def test_a_step_does_not_depend_on_earlier_calls():
    walked, sought = (ss.Plan(10_000, batch_size=100, micro_batches=3) for _ in range(2))
    expected = [np.concatenate(walked.indices(step)) for step in range(250)]
    for step in (249, 0, 41, 40, 100, 99, 41):
        parts = sought.indices(step)
        assert np.array_equal(np.concatenate(parts), expected[step])
        parts[0][:] = -1


def test_a_step_among_a_trillion_samples_takes_under_2_mib():
    tracemalloc.start()
    samples = np.concatenate(ss.Plan(10**12, batch_size=4096, micro_batches=8).indices(10**11))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(samples.tolist())) == 4096
    assert peak < 2 * 2**20


def test_every_order_of_a_few_samples_is_as_likely():
    seen = Counter(tuple(Permutation(4, seed, "test")[np.arange(4)]) for seed in range(2400))
    assert len(seen) == 24
    assert sum((count - 100) ** 2 / 100 for count in seen.values()) < 50  # Chi-squared, p = 0.001.


@pytest.mark.parametrize("length", [4097, 10**6, 2**62])
def test_a_long_shuffle_scatters_neighbours(length):
    values = Permutation(length, 0, "test")[np.arange(4000)] / length
    assert 0 <= values.min() <= values.max() <= 1
    assert abs(values.mean() - 0.5) < 0.02
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.06


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers())
def test_groups_are_each_shuffled_within_themselves(lengths, seed):
    groups = np.repeat(np.arange(len(lengths)), lengths)
    offsets = np.concatenate([np.arange(length) for length in lengths])
    shuffled = shuffle_within(offsets, np.array(lengths)[groups], groups, seed, "test")
    assert np.array_equal(shuffled[np.lexsort((shuffled, groups))], offsets)


@given(st.integers(1, 40), st.integers(0, 40))
def test_processes_share_the_micro_batches_evenly(processes, more):
    shares = [share(position, processes, processes + more) for position in range(processes)]
    assert [number for own in shares for number in own] == list(range(processes + more))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "dataset is empty"),
        ({"length": 2**62 + 1}, "the limit is"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 4.0}, "batch_size must be a whole number"),
        ({"micro_batches": 5}, "micro_batches=5 is more than batch_size=4"),
        ({"length": 3, "drop_last": True}, "leaves no batch"),
        ({"seed": None}, "seed must be a whole number"),
    ],
)
def test_bad_sizes_are_explained(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ss.Plan(**{"length": 10, "batch_size": 4, "micro_batches": 2, **options})


def test_the_order_and_the_shards_need_no_torch():
    names = "ss.Plan, ss.Mixture, ss.Curriculum, ss.Schedule, ss.TarShards, ss.TokenWindows"
    script = f"import sys, samestep as ss; {names}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
