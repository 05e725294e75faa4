import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samestep as ss
from samestep.order.pool import PoolPlan
from samestep.order.ranking import Ranking, index_prefixes
from support.analyzer import SCORES, analyze

INDEXES = Path(__file__).parents[1] / "data/deepspeed"
LEGACY = {
    "enabled": True,
    "curriculum_type": "seqlen",
    "min_difficulty": 8,
    "max_difficulty": 32,
    "schedule_type": "fixed_linear",
    "schedule_config": {"total_curriculum_step": 3, "difficulty_step": 8},
}


def metric(name, kind, low, high, folder=INDEXES, samples="index_to_sample", **changes):
    """Stays at `low` for 40 steps."""
    return {
        "index_to_sample_path": f"{folder}/{name}/{name}_{samples}",
        "index_to_metric_path": f"{folder}/{name}/{name}_index_to_metric",
        "difficulty_type": kind,
        "clustering_type": "schedule_based",
        "min_difficulty": low,
        "max_difficulty": high,
        "schedule_type": "fixed_discrete",
        "schedule_config": {"difficulty": [low, high], "max_step": [40]},
        **changes,
    }


def config(**metrics):
    learning = {"enabled": True, "data_cluster_path": "unused", "curriculum_metrics": metrics}
    sampling = {"enabled": True, "num_workers": 0, "curriculum_learning": learning}
    return {"train_batch_size": 8, "data_efficiency": {"enabled": True, "seed": 1, "data_sampling": sampling}}


def plan_under(curriculum, length=300, batch_size=10):
    return PoolPlan(length, curriculum._filters, batch_size=batch_size, micro_batches=1)


def drawn(curriculum, steps):
    plan = plan_under(curriculum)
    return {sample for step in steps for sample in plan.indices(step)[0].tolist()}


def where(mask):
    return set(np.flatnonzero(mask).tolist())


@st.composite
def schedules(draw):
    levels = st.integers(0, 20)
    kind = draw(st.sampled_from(["root", "discrete", "custom"]))
    if kind == "root":
        return ss.Schedule.root(
            draw(levels), 20, steps=draw(st.integers(1, 30)), degree=draw(st.integers(1, 3))
        )
    stages = draw(st.lists(levels, min_size=3, max_size=3))
    if kind == "discrete":
        return ss.Schedule.discrete(stages, until=[4, 11])
    return ss.Schedule.custom(lambda step: stages[step // 5 % 3], minimum=0, maximum=20)


def test_the_order_is_the_released_one():
    curriculum = ss.Curriculum(ss.Schedule.linear(10, 100, steps=30), np.arange(100))
    plan = PoolPlan(100, curriculum._filters, batch_size=4, micro_batches=2, seed=42)
    assert np.array([plan.indices(0), plan.indices(20)]).ravel().tolist() == [12, 10, 2, 9, 27, 65, 5, 52]


@settings(max_examples=20)
@given(st.lists(schedules(), min_size=1, max_size=3), st.integers(1, 60), st.integers(1, 25))
def test_no_sample_repeats_until_every_eligible_one_is_drawn(schedules, length, batch_size):
    scores = np.random.default_rng(length).integers(0, 21, (len(schedules), length))
    scores[:, 0] = 0
    first, *others = (ss.Curriculum(s, scores[n], name=str(n)) for n, s in enumerate(schedules))
    for other in others:
        first &= other
    plan, seen, batches = plan_under(first, length, batch_size), set(), []
    for step in range(35):
        levels = np.array([[schedule.difficulty(step + 1)] for schedule in schedules])
        eligible = where((scores <= levels).all(0))
        batches.append(plan.indices(step)[0].tolist())
        assert len(batches[-1]) == batch_size
        for sample in batches[-1]:
            seen = set() if eligible <= seen else seen
            assert sample in eligible - seen
            seen.add(sample)
    sought = plan_under(first, length, batch_size)
    assert [sought.indices(step)[0].tolist() for step in (34, 5, 17)] == [batches[s] for s in (34, 5, 17)]


def test_easy_and_hard_samples_are_mixed_within_a_phase():
    curriculum = ss.Curriculum(ss.Schedule.discrete([5000, 1000, 9999], until=[10, 11]), np.arange(10_000))
    plan = plan_under(curriculum, 10_000, 200)
    assert all(2000 < plan.indices(step)[0].mean() < 3000 for step in range(10))


def test_percentiles_admit_equal_parts_and_everything_at_the_maximum():
    schedule = ss.Schedule.discrete([2, 7], until=[40])
    curriculum = ss.Curriculum(schedule, -np.arange(300) / 7, by="percentile")
    assert drawn(curriculum, range(40)) == set(range(300 - 2 * (300 // 7), 300))
    assert drawn(curriculum, range(40, 100)) == set(range(300))


def check_reads(folder):
    by_value = ss.Curriculum.from_config(config(length=metric("length", "value", 20, 64, folder)))
    assert drawn(by_value, range(40)) == where(SCORES["length"] <= 20)
    assert drawn(by_value, range(40, 100)) == set(range(300))
    merged = metric("rarity", "percentile", 30, 100, folder, "index_to_sample_percentile_merged")
    easiest = drawn(ss.Curriculum.from_config(config(rarity=merged)), range(40))
    assert sorted(SCORES["rarity"][list(easiest)]) == sorted(SCORES["rarity"])[:90]


def test_indexes_that_deepspeed_wrote_are_read():
    check_reads(INDEXES)


@pytest.mark.vendor
def test_the_installed_deepspeed_and_samestep_read_each_others_indexes(tmp_path):
    from deepspeed.runtime.data_pipeline.data_sampling.indexed_dataset import MMapIndexedDataset

    analyze(tmp_path)
    check_reads(tmp_path)
    prefixes = str(tmp_path / "samples"), str(tmp_path / "values")
    Ranking.of(SCORES["rarity"]).write(*prefixes)
    samples, values = (MMapIndexedDataset(prefix, skip_warmup=True) for prefix in prefixes)
    rows = {int(values[row][0]): set(samples[row].tolist()) for row in range(len(samples))}
    assert rows == {value: where(SCORES["rarity"] == value) for value in set(SCORES["rarity"].tolist())}


def test_a_sample_must_pass_every_metric_that_filters(tmp_path):
    free = {"clustering_type": "single_cluster", **{k: LEGACY[k] for k in list(LEGACY)[2:]}}
    metrics = {
        "length": metric("length", "value", 30, 64),
        "rarity": metric("rarity", "value", 50_000, 10**5),
    }
    (tmp_path / "ds.json").write_text(json.dumps(config(**metrics, free=free)), encoding="utf-8-sig")
    curriculum = ss.Curriculum.from_config(tmp_path / "ds.json")
    assert curriculum.difficulties(1) == {"length": 30, "rarity": 50_000, "free": 16}
    assert drawn(curriculum, range(40)) == where((SCORES["length"] <= 30) & (SCORES["rarity"] <= 50_000))


def test_values_and_their_index_give_one_order_and_one_identity():
    schedule = ss.Schedule.linear(10, 64, steps=50)
    given_values, indexed = (ss.Curriculum(schedule, v) for v in (SCORES["length"], INDEXES / "length"))
    assert drawn(given_values, [30]) == drawn(indexed, [30])
    assert given_values._metrics[0].describe() == indexed._metrics[0].describe()


@pytest.mark.parametrize("whole", [{"curriculum_learning": LEGACY, "fp16": {}}, LEGACY])
def test_the_legacy_form_filters_nothing(whole):
    curriculum = ss.Curriculum.from_config(whole)
    assert [curriculum.difficulties(step) for step in (1, 9)] == [{"seqlen": 16}, {"seqlen": 32}]
    assert not curriculum._filters


def test_a_disabled_curriculum_says_so():
    with pytest.warns(UserWarning, match="curriculum_learning.enabled is not true"):
        curriculum = ss.Curriculum.from_config({"curriculum_learning": {**LEGACY, "enabled": False}})
    assert curriculum.difficulties(1) == {}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (config(a=metric("length", "percentil", 1, 9)), r"metrics\.a\.difficulty_type.*mean 'percentile'"),
        (config(a=metric("length", "value", 1, 9, clustering="x")), "Did you mean 'clustering_type'"),
        (config(a=metric("absent", "value", 1, 9)), "no index file .*absent_index_to_sample.idx"),
        (config(a=metric("length", "value", 3, 64)), "admits no sample at step 1.*lowest value is 4"),
        (config(a=metric("length", "percentile", 1, 1000)), "admits no sample at step 1.*1000 equal parts"),
        (config(a=metric("length", "value", 9, 64, samples="sample_to_metric")), "has 300 rows, but"),
        ({"curriculum_learnin": LEGACY}, "Did you mean 'curriculum_learning'"),
        ({"data_efficiency": {"data_samplin": {}}}, "Did you mean 'data_sampling'"),
        ({**LEGACY, "enabled": "yes"}, "enabled must be true or false"),
        ({**LEGACY, "min_difficulty": 0, "max_difficulty": 8}, "would cut sequences to 0 tokens"),
        (__file__, "is not valid JSON"),
    ],
)
def test_a_bad_config_is_explained_at_the_start(bad, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        plan_under(ss.Curriculum.from_config(bad))


def test_a_repeated_key_does_not_silently_drop_a_metric(tmp_path):
    (tmp_path / "ds.json").write_text('{"enabled": true, "curriculum_metrics": {"a": {}, "a": {}}}')
    with pytest.raises(ValueError, match="the key 'a' appears twice"):
        ss.Curriculum.from_config(tmp_path / "ds.json")


def test_a_later_stage_that_admits_nothing_is_found_at_the_start():
    with pytest.raises(ValueError, match="admits no sample at step 1000001"):
        plan_under(ss.Curriculum(ss.Schedule.discrete([9, 1, 64], until=[10**6, 10**7]), SCORES["length"]))


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.zeros(299), "scores 299 samples, and the dataset has 300"), ([0, np.nan], "sample 1 is NaN")],
)
def test_bad_values_are_explained(values, message):
    with pytest.raises(ValueError, match=message):
        plan_under(ss.Curriculum(ss.Schedule.linear(1, 2, steps=1), values))


@pytest.mark.parametrize(("suffix", "keep"), [(".bin", 100), (".idx", 100), (".idx", 5)])
def test_a_truncated_index_is_named(tmp_path, suffix, keep):
    folder = shutil.copytree(INDEXES / "length", tmp_path / "length")
    path = Path(index_prefixes(folder)[0] + suffix)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=path.name):
        ss.Curriculum(ss.Schedule.linear(9, 64, steps=9), folder)
