import multiprocessing
import random

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import samestep as ss


class Dated:
    """Each sample is the epoch that the dataset was told."""

    epoch = -1

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return float(self.epoch)

    def set_epoch(self, epoch):
        self.epoch = epoch


class SharedDate(Dated):
    """As open_clip and timm keep their epochs."""

    def __init__(self):
        self.shared = multiprocessing.Value("i", -1)

    epoch = property(lambda self: self.shared.value, lambda self, e: setattr(self.shared, "value", e))


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def dates(batches):
    return [(batch.epoch, set(torch.cat(list(batch)).tolist())) for batch in batches]


def nested():
    return ss.Mixture([Subset(Dated(), [0, 1]), ConcatDataset([Wrapper(Dated())])], length=6)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [Dated, SharedDate, nested])
def test_each_sample_is_read_in_its_own_epoch_also_after_a_resume(make, workers):
    loader = ss.Loader(make(), batch_size=2, micro_batches=2, num_workers=workers, prefetch_factor=8)
    expected = [(step // 3, {step // 3}) for step in range(9)]
    assert dates(loader.repeat(epochs=3)) == expected
    loader.load_state_dict({"step": 4})
    assert dates(loader.repeat(epochs=3)) == expected[4:]


@pytest.mark.parametrize("workers", [0, 1])
def test_evaluation_reads_epoch_0_and_leaves_training_its_own(run, workers):
    dataset = Dated()
    loader = ss.Loader(dataset, batch_size=2, micro_batches=1, num_workers=workers)
    held_out = ss.Loader(Subset(dataset, [0]), batch_size=2, micro_batches=1)
    for batch in loader.repeat(epochs=2):
        assert dates([batch]) == [(batch.epoch, {batch.epoch})]
        for source in (loader, held_out):
            assert ss.evaluate(torch.nn.Identity(), source, lambda _, x: {"date": x.mean()}) == {"date": 0}


def test_it_is_called_once_an_epoch():
    dataset, calls = Dated(), []
    dataset.set_epoch = calls.append
    list(ss.Loader(ConcatDataset([dataset, dataset]), batch_size=2, micro_batches=2).repeat(epochs=3))
    list(ss.Loader(dataset, batch_size=2, micro_batches=2, sampler=[0, 1]).repeat(epochs=2))
    assert calls == [0, 1, 2, 0, 1]


class Shuffling(Dated):
    def __init__(self):
        self.items = list(range(6))

    def __getitem__(self, index):
        return self.items[index]

    def set_epoch(self, epoch):
        random.shuffle(self.items)


@pytest.mark.parametrize("workers", [0, 1])
def test_one_that_builds_on_the_epoch_before_is_told_every_epoch_after_a_resume(workers):
    def orders(start, **options):
        loader = ss.Loader(Shuffling(), batch_size=6, micro_batches=1, shuffle=False, **options)
        loader.load_state_dict({"step": start})
        return [part.tolist() for batch in loader.repeat(epochs=5) for part in batch]

    assert orders(3, num_workers=workers) == orders(0)[3:]


def test_a_change_of_length_is_refused():
    class Growing(Dated):
        def __len__(self):
            return 7 + max(0, self.epoch)

    with pytest.raises(ss.PromiseError, match="length of the Growing from 7 to 8"):
        list(ss.Loader(Growing(), batch_size=7, micro_batches=1).repeat(epochs=2))
