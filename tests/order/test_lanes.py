import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from samestep.order.lanes import LanePlan, ShardLayout
from samestep.order.plan import Plan, share

shard_counts = st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(any)


def plan_over(counts, window=4, sticky=False, **options):
    return LanePlan(sum(counts), [ShardLayout(np.array(counts), window, sticky)], **options)


def lanes_of(plan, epoch):
    steps = range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch)
    return [np.concatenate(lane) for lane in zip(*map(plan.indices, steps), strict=True)]


def shards_of(samples, counts):
    return np.searchsorted(np.cumsum(counts), samples, side="right").tolist()


def test_the_order_is_the_released_one():
    options = {"batch_size": 4, "micro_batches": 2, "seed": 42}
    layouts = [ShardLayout(np.array([10, 20, 5, 25]), 2), ShardLayout(np.array([7]))]
    alone, mixed = LanePlan(60, layouts[:1], **options), LanePlan(67, layouts, [3, 1], **options)
    assert np.array([alone.indices(0), alone.indices(20)]).ravel().tolist() == [
        31,
        30,
        42,
        39,
        39,
        12,
        23,
        16,
    ]
    assert np.array([mixed.indices(0), mixed.indices(20)]).ravel().tolist() == [60, 10, 43, 37, 9, 7, 13, 53]


@given(shard_counts, st.integers(1, 16), st.integers(0, 30), st.integers(1, 5), st.booleans(), st.booleans())
def test_an_epoch_holds_each_sample_once_in_the_usual_sizes(counts, lanes, more, window, sticky, drop_last):
    options = {"batch_size": lanes + more, "micro_batches": lanes, "drop_last": drop_last}
    assume(not drop_last or sum(counts) >= lanes + more)
    plan, plain = plan_over(counts, window, sticky, **options), Plan(sum(counts), **options)
    for epoch in (0, 10**6):
        samples, expected = (np.concatenate(lanes_of(each, epoch)) for each in (plan, plain))
        assert len(set(samples.tolist()) & set(range(sum(counts)))) == len(samples) == len(expected)
    for step in range(plan.steps_per_epoch):
        assert list(map(len, plan.indices(step))) == list(map(len, plain.indices(step)))


@given(shard_counts, st.integers(1, 6), st.integers(1, 4), st.booleans())
def test_the_shards_announced_are_the_shards_read(counts, lanes, window, drop_last):
    assume(sum(counts) >= 7)
    plan = plan_over(counts, window, batch_size=7, micro_batches=lanes, drop_last=drop_last)
    for number, lane in enumerate(lanes_of(plan, 1)):
        announced, read = (
            set(plan.shards_of_epoch(1, range(number, number + 1))),
            set(shards_of(lane, counts)),
        )
        assert announced >= read if drop_last else announced == read
    step = plan.steps_per_epoch // 2
    for number, part in enumerate(plan.indices(step)):
        ahead = plan.shards_ahead(step, range(number, number + 1), np.inf)
        assert {(0, shard) for shard in shards_of(part[:1], counts)} <= set(ahead)
        assert len(ahead) <= 2 * window


def test_a_lane_mixes_a_bounded_window_of_shards():
    counts = [50] * 48
    for lane in lanes_of(plan_over(counts, 3, batch_size=16, micro_batches=4), 0):
        shards = shards_of(lane, counts)
        first, last = (
            {shard: at for at, shard in order} for order in (list(enumerate(shards))[::-1], enumerate(shards))
        )
        assert max(sum(first[s] <= at <= last[s] for s in first) for at in range(len(shards))) == 3
        assert (np.abs(np.diff(lane)) == 1).mean() < 0.05


@pytest.mark.parametrize("hosts", [2, 4])
def test_hosts_share_only_the_shards_at_their_borders(hosts):
    counts = np.random.default_rng(0).integers(20, 80, 64).tolist()
    plan = plan_over(counts, batch_size=64, micro_batches=8)
    fetched = [plan.shards_of_epoch(0, share(host, hosts, 8)) for host in range(hosts)]
    assert sum(map(len, fetched)) <= 64 + hosts - 1
    assert max(sum(counts[shard] for shard in shards) for shards in fetched) < (1 / hosts + 0.05) * sum(
        counts
    )


@pytest.mark.parametrize("sticky", [True, False])
def test_sticky_keeps_shards_with_their_lanes_and_still_reshuffles(sticky):
    counts = [30] * 20
    plan = plan_over(counts, sticky=sticky, batch_size=12, micro_batches=3)
    first, second = lanes_of(plan, 0)[0], lanes_of(plan, 1)[0]
    assert (set(shards_of(first, counts)) == set(shards_of(second, counts))) == sticky
    assert (first == second).mean() < 0.1


def test_a_seek_gives_what_walking_does():
    walked, sought = (plan_over([700, 3, 1900, 0, 2500], 2, batch_size=90, micro_batches=2) for _ in range(2))
    expected = [np.concatenate(walked.indices(step)) for step in range(130)]
    for step in (129, 3, 56, 57, 22, 23, 0):
        assert np.array_equal(np.concatenate(sought.indices(step)), expected[step])


@given(shard_counts, st.integers(1, 20), st.integers(1, 5), st.integers(1, 5), st.integers(1, 4))
def test_a_mixture_of_shards_keeps_its_proportions_and_reads_in_passes(counts, other, first, second, lanes):
    layouts = [ShardLayout(np.array(counts), 2), ShardLayout(np.array([other]))]
    plan = LanePlan(5 * (first + second), layouts, [first, second], batch_size=6, micro_batches=lanes)
    samples = np.concatenate([lane for epoch in range(3) for lane in lanes_of(plan, epoch)])
    draws = np.split(np.bincount(samples, minlength=sum(counts) + other), [sum(counts)])
    assert [source.sum() for source in draws] == [15 * first, 15 * second]
    assert all(np.ptp(source) <= 1 for source in draws)
