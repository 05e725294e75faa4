"""The GPU's deterministic kernels, registered for the CPU, beside the CPU's own."""

import ctypes
import os
import tempfile
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import samestep as ss
from samestep.runtime.devices import kernels
from samestep.runtime.devices.host_memory import mapped_bytes
from support.kernels import (
    MADE_DETERMINISTIC,
    output_and_gradient,
    resizing_has_its_transpose,
    train_with_a_race,
)
from support.processes import agreed_on, errors_on


@contextmanager
def our_kernels():
    """Gives the operations that one of ours has computed."""
    used = set()

    def noting(name, form):
        return lambda *arguments: (used.add(name), form(*arguments))[1]

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error")
        patch.setattr(kernels, "_FORMS", {name: noting(name, form) for name, form in kernels._FORMS.items()})
        with ss.init(device="cpu", threads=2), kernels.deterministic_kernels("CPU"):
            torch.set_num_threads(1)
            yield used


def compare_with_pytorchs():
    for name in MADE_DETERMINISTIC:
        for last in False, True:
            expected = output_and_gradient(name, channels_last=last)
            with our_kernels() as used:
                torch.testing.assert_close(output_and_gradient(name, channels_last=last), expected, msg=name)
                if "antialiased" not in name:  # The CPU's forward has no half precision.
                    narrow = output_and_gradient(name, dtype=torch.bfloat16, channels_last=last)
                    assert narrow[1].dtype == torch.bfloat16
                    torch.testing.assert_close(
                        narrow[1].double(), expected[1], rtol=0.02, atol=0.02, msg=name
                    )
            assert used, name
            used.clear()
            with ss.init(device="cpu", threads=2):
                output_and_gradient(name)
            assert not used, "PyTorch's kernels must be back after the run."
    with our_kernels():
        assert resizing_has_its_transpose("cpu")
    return len(MADE_DETERMINISTIC)


def test_each_gives_pytorchs_output_and_gradient():
    assert agreed_on(1, compare_with_pytorchs) == 18


def segmenter():
    torch.manual_seed(0)
    labels = torch.randint(-1, 3, (12, 8, 8)).masked_fill(torch.rand(12, 8, 1) < 0.4, -1)
    layers = nn.Conv2d(2, 3, 3), nn.AdaptiveAvgPool2d(5), nn.AdaptiveMaxPool2d(3)
    model = nn.Sequential(*layers, nn.Upsample(8, mode="bicubic"))
    return model, torch.optim.SGD(model.parameters(), 0.5), TensorDataset(torch.randn(12, 2, 9, 9), labels)


def pixel_loss(model, micro_batch):
    return F.cross_entropy(model(micro_batch[0]), micro_batch[1], ignore_index=-1)


def segment():
    with our_kernels() as used:
        model, optimizer, data = segmenter()
        step = ss.Step(model, optimizer, pixel_loss)
        for batch in ss.Loader(data, batch_size=12, micro_batches=3).repeat(steps=3):
            step(batch)
        assert len(used) == 4
        return model[0].weight.flatten().tolist()


def test_a_segmenter_trains_to_the_same_bits_and_as_in_a_plain_loop():
    model, optimizer, data = segmenter()
    for _ in range(3):
        optimizer.zero_grad()
        pixel_loss(model, data.tensors).backward()
        optimizer.step()
    weights = agreed_on(1, segment)
    assert weights == agreed_on(3, segment)
    assert weights == pytest.approx(model[0].weight.flatten().tolist(), abs=1e-6)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_kernel_that_races_is_refused_by_its_modules_name(sharded):
    for output in errors_on(2, train_with_a_race, "cpu", sharded):
        assert "first in the backward of 1.1 (Experts), at RacingBackward," in output


def test_kernels_outside_pytorch_are_told_for_the_length_of_the_run(monkeypatch):
    monkeypatch.setenv(name := "FLASH_ATTENTION_DETERMINISTIC", "0")
    with ss.init(device="cpu", threads=2):
        assert os.environ[name] == "1"
    with ss.init(device="cpu", threads=2, deterministic=False):
        assert os.environ[name] == "0"


def read_while_letting_go():
    seen = []
    memory = mapped_bytes(2**20, lambda address, size: lambda: seen.append(ctypes.string_at(address, 2)))
    view = memory.fill_(7)[1:]
    del memory
    assert not seen
    del view
    return seen


def test_pinned_pages_are_still_mapped_when_they_are_unpinned():
    assert agreed_on(1, read_while_letting_go) == [b"\x07\x07"]


def differ_once():
    def loss_fn(model, micro_batch):
        os.write(writer, b"x")  # A count that nothing can put back.
        return model(micro_batch[0]).sum() * (1 + (os.fstat(writer).st_size == 2))

    with ss.init(device="cpu"), tempfile.TemporaryFile() as file:
        writer, model = file.fileno(), nn.Linear(2, 1)
        step = ss.Step(model, torch.optim.SGD(model.parameters()), loss_fn)
        step(next(iter(ss.Loader(TensorDataset(torch.ones(2, 2)), batch_size=2, micro_batches=1))))


def test_one_rerun_that_differs_is_enough():
    assert "not-repeatable" in errors_on(1, differ_once)[0]
