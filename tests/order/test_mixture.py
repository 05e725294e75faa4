from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samestep as ss
from samestep.order.mixture import MixturePlan


def letters(letter, count):
    return [f"{letter}{number}" for number in range(count)]


def drawn(mixture, steps, start=0, **options):
    loader = ss.Loader(mixture, **{"batch_size": 10, "micro_batches": 2, "collate_fn": list, **options})
    loader.load_state_dict({"step": start})
    return [sample for batch in loader.repeat(steps=steps) for part in batch for sample in part]


def test_the_order_is_the_released_one():
    plan = MixturePlan(ss.Mixture([range(10), range(7)], [3, 1]), batch_size=4, micro_batches=2, seed=42)
    assert np.array([plan.indices(0), plan.indices(20)]).ravel().tolist() == [6, 3, 11, 1, 3, 6, 13, 1]


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=5), st.booleans())
def test_proportions_are_exact_and_each_source_is_read_without_replacement(sources, drop_last):
    lengths, weights = zip(*sources, strict=True)
    mixture = ss.Mixture(
        [letters(*source) for source in zip("abcde", lengths, strict=False)], weights, length=23
    )
    samples = drawn(mixture, 15, drop_last=drop_last)
    for start in range(0, len(samples) - sum(weights), sum(weights)):
        counts = Counter(sample[0] for sample in samples[start : start + sum(weights)])
        assert tuple(counts[letter] for letter in sorted(counts)) == weights
    for letter, length in zip("abcde", lengths, strict=False):
        own = [sample for sample in samples if sample[0] == letter]
        passes = [own[start : start + length] for start in range(0, len(own), length)]
        assert all(len(set(each)) == len(each) for each in passes)


def test_decimal_weights_hold_in_every_batch_at_any_step():
    mixture = ss.Mixture({"b": letters("b", 9), "a": letters("a", 11)}, {"a": 0.7, "b": 0.1 + 0.2})
    for step in (0, 10**15):
        assert Counter(sample[0] for sample in drawn(mixture, step + 1, step)) == {"a": 7, "b": 3}


def test_a_seek_gives_what_walking_does():
    mixture = ss.Mixture([letters("a", 13), letters("b", 50)], [np.pi, 1], length=40)
    assert drawn(mixture, 30, 21) == drawn(mixture, 30)[210:]


def test_by_default_an_epoch_holds_every_sample_once():
    a, b = letters("a", 13), letters("b", 27)
    assert sorted(drawn(ss.Mixture([a, b]), 8, 4)) == sorted(a + b)


def test_indexing_gives_the_unshuffled_first_epoch():
    mixture = ss.Mixture([letters("a", 3), letters("b", 17)], [1, 1])
    assert list(mixture) == drawn(mixture, 2, shuffle=False)


def test_nested_mixtures_multiply_weights_and_weight_zero_is_left_out():
    inner = ss.Mixture([letters("a", 5), letters("b", 5), []], [1, 4, 0])
    samples = drawn(ss.Mixture([inner, letters("c", 10)], [1, 1]), 2)
    assert Counter(sample[0] for sample in samples) == {"a": 2, "b": 8, "c": 10}


def test_an_error_names_the_source_and_its_index():
    with pytest.raises(KeyError) as caught:
        drawn(ss.Mixture({"good": range(5), "holed": {0: 0, 2: 2}}), 1)
    assert "index 1 of source holed" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("datasets", "weights", "message"),
    [
        ([[1], [2]], [1], "2 datasets but 1 weights"),
        ([[1], [2]], [1, -1], "weight of Mixture source 1"),
        ([[1], [2]], [1, float("nan")], "weight of Mixture source 1"),
        ([[1], [2]], [0, 0], "weight above 0"),
        ([], None, "at least one dataset"),
        ({"a": [1], "b": []}, [1, 1], "source 'b' is empty"),
        ({"a": [1]}, {"b": 1}, "but weights for"),
        ([iter([1])], [1], "Mix streams inside one IterableDataset"),
    ],
)
def test_bad_mixtures_are_explained(datasets, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ss.Mixture(datasets, weights)
