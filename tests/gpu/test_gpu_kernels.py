"""Kernels that are deterministic, made so, or refused."""

from functools import cache

import pytest
import torch
from on_gpu import DEVICE, marks, needs_cuda
from torch import optim
from torch.nn import functional as F

import samestep as ss
from support.kernels import (
    ALREADY_DETERMINISTIC,
    MADE_DETERMINISTIC,
    output_and_gradient,
    resizing_has_its_transpose,
    train_with_a_race,
)
from support.processes import agreed_on, errors_on, run_on
from support.workloads import Language, course, mlp, points, sentences

pytestmark = marks
NAMES = (*MADE_DETERMINISTIC, *ALREADY_DETERMINISTIC)


def compute_each():
    found = {}
    with ss.init(device=DEVICE):
        for name in NAMES:
            try:
                found[name] = [output_and_gradient(name, DEVICE, torch.float32, last) for last in (0, 0, 1)]
            except RuntimeError as error:
                found[name] = str(error)
    return found


@cache
def computed():
    return run_on(1, compute_each)[0]


@pytest.mark.parametrize("name", NAMES)
def test_an_operation_repeats_its_bits_and_agrees_with_the_cpu(name):
    assert not isinstance(computed()[name], str), computed()[name]
    first, second, channels_last = computed()[name]
    assert all(map(torch.equal, first, second))
    for found in first, channels_last:
        torch.testing.assert_close(found, output_and_gradient(name), check_dtype=False, rtol=1e-4, atol=1e-4)


def resize():
    with ss.init(device="cuda"):
        return resizing_has_its_transpose("cuda")


@needs_cuda
def test_resizing_by_a_factor_that_keeps_a_size():
    assert agreed_on(1, resize)


def sample_a_grid(hidden):
    return F.grid_sample(hidden[None, None], hidden[None, None, :, :2], align_corners=False).sum()


def align(hidden):
    return F.ctc_loss(hidden.log_softmax(1), torch.tensor([1], device=hidden.device), [len(hidden)], [1])


def take_both_ways_out(operation, name):
    def one_step(move, **options):
        with ss.init(device="cuda", **options):
            model = mlp()
            step = ss.Step(model, optim.SGD(model.parameters()), lambda m, b: operation(move(m(b[0]))).cuda())
            course(step, ss.Loader(points(), batch_size=8, micro_batches=2), 1)
            return step.updates

    with pytest.raises(RuntimeError, match=rf"(?s)samestep.*{name}.*x\.cpu\(\).*deterministic=False"):
        one_step(torch.Tensor.cuda)
    return one_step(torch.Tensor.cpu), one_step(torch.Tensor.cuda, deterministic=False)


@needs_cuda
@pytest.mark.parametrize(("operation", "name"), [(sample_a_grid, "grid_sampler"), (align, "ctc_loss")])
def test_the_rest_are_named_with_ways_out_that_work(operation, name):
    assert agreed_on(1, take_both_ways_out, operation, name) == (1, 1)


def test_a_kernel_that_races_is_refused_by_its_modules_name():
    assert "first in the backward of 1.1 (Experts)" in errors_on(1, train_with_a_race, DEVICE)[0]


def beside_a_plain_loop():
    def loss_fn(model, micro_batch):
        return F.cross_entropy(model(micro_batch[0]).transpose(1, 2), micro_batch[1])

    with ss.init(device=DEVICE) as run:
        ours, plain, data = Language(0), Language(0).to(run.device), sentences(64)
        plain.load_state_dict(ours.state_dict())
        step, optimizer = (
            ss.Step(ours, optim.SGD(ours.parameters(), 0.1), loss_fn),
            optim.SGD(plain.parameters(), 0.1),
        )
        for batch in ss.Loader(data, batch_size=64, micro_batches=16).repeat(steps=4):
            step(batch)
            optimizer.zero_grad()
            loss_fn(plain, [tensor.to(run.device) for tensor in data.tensors]).backward()
            optimizer.step()
        torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)
        return step.updates


def test_a_run_follows_a_plain_loop_on_the_whole_batch():
    assert agreed_on(1, beside_a_plain_loop) == 4
