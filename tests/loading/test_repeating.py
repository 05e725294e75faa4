from itertools import islice

import pytest
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import samestep as ss


def test_it_starts_again_at_the_end():
    repeating = ss.RepeatingLoader([None, 1])
    assert list(islice(repeating, 5)) == [None, 1, None, 1, None]
    assert repeating.epoch == 2


@pytest.mark.parametrize("batched", [False, True])
def test_each_pass_tells_the_sampler_its_epoch(batched):
    sampler = DistributedSampler(range(20), num_replicas=1, rank=0)
    options = (
        {"batch_sampler": BatchSampler(sampler, 20, False)}
        if batched
        else {"sampler": sampler, "batch_size": 20}
    )
    passes = [batch.tolist() for batch in islice(ss.RepeatingLoader(DataLoader(range(20), **options)), 3)]
    for epoch, order in enumerate(passes):
        sampler.set_epoch(epoch)
        assert order == list(sampler)
    assert passes[0] != passes[1]


def test_it_repeats_a_loader():
    repeating = ss.RepeatingLoader(ss.Loader(range(4), batch_size=2, micro_batches=1))
    assert [batch.epoch for batch in islice(repeating, 5)] == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(("source", "message"), [([], "an empty list"), (iter([1]), "one-shot")])
def test_an_empty_or_one_shot_source_is_explained(source, message):
    with pytest.raises(ValueError, match=message):
        list(islice(ss.RepeatingLoader(source), 2))
