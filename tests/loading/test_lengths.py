import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samestep as ss
from support.shards import write_shards

LENGTHS = np.random.RandomState(0).lognormal(np.log(150), 0.8, 10_000).astype(int) + 1


def grouped(lengths, **options):
    return ss.Loader(np.arange(len(lengths)), lengths=lengths, **options)


def parts_of(batches):
    return [[part.tolist() for part in batch] for batch in batches]


@pytest.mark.parametrize(("batch_size", "micro_batches"), [(64, 4), (256, 8)])
def test_little_is_padding_and_micro_batches_cost_alike(batch_size, micro_batches):
    steps = parts_of(grouped(LENGTHS, batch_size=batch_size, micro_batches=micro_batches))
    costs = [[len(part) * LENGTHS[part].max() for part in step] for step in steps]
    padded = sum(map(sum, costs))
    assert 1 - LENGTHS.sum() / padded < 0.05
    assert sum(map(max, costs)) * micro_batches / padded < 1.08
    assert abs(np.corrcoef(np.arange(len(costs)), list(map(sum, costs)))[0, 1]) < 0.4


@given(
    st.lists(st.integers(0, 500), min_size=9, max_size=60), st.integers(3, 9), st.booleans(), st.booleans()
)
def test_an_epoch_holds_each_sample_once(lengths, batch_size, shuffle, drop_last):
    loader = grouped(lengths, batch_size=batch_size, micro_batches=3, shuffle=shuffle, drop_last=drop_last)
    batches = [np.concatenate(step).tolist() for step in parts_of(loader)]
    assert {len(batch) for batch in batches[:-1]} <= {batch_size}
    drawn = np.concatenate(batches).tolist()
    assert len(set(drawn)) == len(drawn) == len(lengths) - drop_last * (len(lengths) % batch_size)


def test_windows_cover_a_long_epoch_and_a_seek_finds_its_own():
    loader = grouped(LENGTHS[:7001], batch_size=2, micro_batches=1)
    steps = parts_of(loader)
    assert sorted(index for (part,) in steps for index in part) == list(range(7001))
    loader.load_state_dict({"step": 1500})
    assert parts_of(loader.repeat(steps=1502)) == steps[1500:1502]


def test_samples_meet_others_in_each_epoch():
    loader = grouped(LENGTHS, batch_size=64, micro_batches=1)
    first, second = ({frozenset(part) for (part,) in parts_of(loader)} for _ in range(2))
    assert len(first & second) < 3


def test_the_order_is_the_recorded_one():
    loader = grouped([index * index % 97 for index in range(50)], batch_size=9, micro_batches=3, seed=42)
    loader.load_state_dict({"step": 6})
    assert parts_of(loader.repeat(steps=9)) == [
        [[22, 17, 26], [31, 38, 45], [44, 24, 34]],
        [[23, 25], [41, 15, 30, 5], [6, 36, 18]],
        [[29, 16, 35], [7, 40, 12], [32, 21, 27]],
    ]


def test_a_mixture_keeps_its_proportions():
    mixture = ss.Mixture([range(10), range(10, 40)], [1, 1])
    drawn = np.hstack(
        [p for s in parts_of(ss.Loader(mixture, batch_size=4, micro_batches=2, lengths=range(40))) for p in s]
    )
    assert np.bincount(drawn)[:10].tolist() == [2] * 10 and len(drawn) == 40


def test_shards_must_allow_reading_across_them(tmp_path):
    write_shards(tmp_path, [3, 3], size=8)
    options = {"batch_size": 6, "micro_batches": 1, "lengths": range(6), "collate_fn": list}
    with pytest.raises(ValueError, match="window=None"):
        ss.Loader(ss.TarShards(tmp_path, cache=tmp_path / "cache"), **options)
    (batch,) = ss.Loader(ss.TarShards(tmp_path, cache=tmp_path / "cache", window=None), **options)
    assert [int(sample["__key__"]) for part in batch for sample in part] == [5, 4, 3, 2, 1, 0]
