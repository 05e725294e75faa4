"""The promise itself: one course of training, whatever runs it."""

import os
from functools import cache

import pytest
import torch

import samestep as ss
from samestep.step.exchange import layout
from samestep.step.reduce import accumulate
from support.processes import STRICT, agreed_on
from support.workloads import build, course, train

BACKEND = {"SAMESTEP_EXCHANGE": "backend"}


@cache
def alone(**options):
    return agreed_on(1, train, "vision", "language", **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("env", [{}, BACKEND], ids=["shared memory", "backend"])
@pytest.mark.parametrize("size", [1, 2, 3, 4, pytest.param(8, marks=pytest.mark.slow)])
def test_any_processes_workers_and_exchange(size, env, workers):
    assert agreed_on(size, train, "vision", "language", workers=workers, env=env) == alone()


def train_in_buckets(*workloads, **options):
    layout.BUCKET_BYTES = 2**17 if "SAMESTEP_EXCHANGE" in os.environ else 4096  # There it cuts parameters.
    layout.ALONE_FROM, accumulate.EAGER_FROM = 200, 1
    return train(*workloads, **options)


@pytest.mark.parametrize("env", [{}, STRICT], ids=["shared memory", "strict"])
@pytest.mark.parametrize(
    "hosts", ["ab", "aabb", "abab", pytest.param("abbca", marks=pytest.mark.slow), "aaa"]
)
def test_any_hosts_and_small_buckets(hosts, env):
    """Buckets leave during backward here, while processes take different branches."""
    assert agreed_on(len(hosts), train_in_buckets, "vision", "language", hosts=hosts, env=env) == alone()


@pytest.mark.parametrize(("hosts", "env"), [("abc", {}), ("aab", STRICT)])
def test_half_weights_that_travel_alone_or_gathered(hosts, env):
    options = {"dtype": torch.bfloat16}
    found = agreed_on(3, train_in_buckets, "language", hosts=hosts, env=env, **options)
    assert found == agreed_on(1, train, "language", **options)


@pytest.mark.parametrize(("size", "micro_batches"), [(2, 7), (3, 5), (4, 13)])
def test_micro_batches_that_nothing_divides(size, micro_batches):
    found = agreed_on(size, train, "vision", "language", micro_batches=micro_batches)
    assert found == alone(micro_batches=micro_batches) != alone()


def test_bf16_autocast():
    assert agreed_on(3, train, "vision", "language", precision="bf16") == alone(precision="bf16") != alone()


@pytest.mark.slow
def test_32_processes():
    assert agreed_on(32, train, "mlp", micro_batches=32) == agreed_on(1, train, "mlp", micro_batches=32)


def uses_shared_memory():
    with ss.init(device="cpu"):
        step, loader = build("mlp")
        course(step, loader, 1)
        return not step._lifecycle._prepared.reduction._exchange.overlaps


def test_the_two_exchanges_really_differ():
    assert agreed_on(2, uses_shared_memory)
    assert not agreed_on(2, uses_shared_memory, env=BACKEND)


def train_after(threads_before, threads):
    torch.set_num_threads(threads_before)
    with ss.init(device="cpu", threads=threads):
        model = torch.nn.Linear(1, 1)
        data = torch.randn(8, 200_000)
        step = ss.Step(model, torch.optim.SGD(model.parameters()), lambda m, x: (x * m.weight + m.bias).sum())
        return course(step, ss.Loader(data, batch_size=4, micro_batches=2), 2)


def test_the_launchers_thread_count_does_not_reach_the_bits():
    expected = agreed_on(1, train_after, 1, 1)
    assert agreed_on(2, train_after, 3, 1) == expected
    assert agreed_on(2, train_after, 1, 3) == agreed_on(1, train_after, 1, 3) != expected
