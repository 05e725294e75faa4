"""`predict`: each sample once, in the dataset's order."""

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, SubsetRandomSampler

import samestep as ss
from support.processes import agreed_on
from support.workloads import Augmented, Vision


def outputs(model, micro_batch):
    images, labels = micro_batch
    ragged = [torch.arange(label) for label in labels]
    return model(images), {"labels": labels.numpy(), "ragged": ragged}


def predictions(shuffle):
    with ss.init(seed=3, device="cpu"):
        data = Augmented(37)  # The last batch leaves some processes without a sample.
        loader = ss.Loader(data, batch_size=12, micro_batches=4, shuffle=shuffle, drop_last=True)
        logits, rest = ss.predict(Vision(), loader, outputs)
        assert rest["labels"].tolist() == list(map(len, rest["ragged"])) == data.labels.tolist()
        assert logits.shape == (37, 4) and not logits.requires_grad
        return logits.numpy().tobytes()


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_same_rows_on_any_number_of_processes(shuffle):
    assert agreed_on(3, predictions, shuffle) == agreed_on(1, predictions, shuffle)


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(11))


def on(dataset, fn, **options):
    return ss.predict(torch.nn.Identity(), ss.Loader(dataset, batch_size=4, micro_batches=2, **options), fn)


def test_a_stream(run):
    assert on(Numbers(), lambda model, numbers: numbers * 2).tolist() == list(range(0, 22, 2))


def chosen_samples():
    with ss.init(device="cpu"):
        return on(torch.arange(20), lambda model, x: x, sampler=SubsetRandomSampler(range(15, 20))).tolist()


def test_a_sampler_chooses_the_samples():
    assert agreed_on(2, chosen_samples) == chosen_samples() == [15, 16, 17, 18, 19]


class Flawed:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return int("x" if index == 3 else index)


def test_skipped_samples_are_refused(run):
    with pytest.raises(ValueError, match="skipped 1 sample"):
        on(Flawed(), lambda model, numbers: numbers, on_error="skip")


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda model, x: x.sum(), r"one row for each sample.*Tensor of shape \(\)"),
        (lambda model, x: {"a": (x, None)}, r"output\['a'\]\[1\] is a NoneType"),
        (lambda model, x: x.expand(len(x), -1), "differ in shape.*Return them as a list"),
        (lambda model, x: {len(x): x}, "differs in kind or keys"),
    ],
)
def test_outputs_that_are_not_rows(run, fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        on(np.arange(11), fn)
