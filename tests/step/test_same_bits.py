"""The promise itself: one course of training, whatever runs it."""

from functools import cache

import pytest
import torch

import samestep as ss
from support.marks import slow
from support.processes import STRICT, agreed_on
from support.workloads import build, course, train

BACKEND = {"SAMESTEP_EXCHANGE": "backend"}


@cache
def alone(**options):
    return agreed_on(1, train, "vision", "language", **options)


@pytest.mark.parametrize(
    ("size", "env", "workers"),
    [
        *[(1, {}, 2), (1, BACKEND, 0), (2, {}, 0), (2, BACKEND, 2), (3, {}, 2), (3, BACKEND, 0)],
        *(slow(size, env, workers) for size in (4, 8) for env in ({}, BACKEND) for workers in (0, 2)),
    ],
)
def test_any_processes_workers_and_exchange(size, env, workers):
    assert agreed_on(size, train, "vision", "language", workers=workers, env=env) == alone()


@cache
def large_alone(dtype=None):
    return agreed_on(1, train_large, dtype)


def train_large(dtype=None):
    return train("large", steps=2, micro_batches=5, dtype=dtype)


@pytest.mark.parametrize("env", [{}, STRICT], ids=["shared memory", "strict"])
@pytest.mark.parametrize("hosts", ["aba", *map(slow, ["ab", "abab", "aaa", "aabb", "abbca"])])
def test_any_hosts_and_several_buckets(hosts, env):
    """Buckets leave during backward here, while processes take different branches."""
    assert agreed_on(len(hosts), train_large, hosts=hosts, env=env) == large_alone()


@pytest.mark.parametrize(("hosts", "env"), [slow("abc", {}), ("aab", STRICT)])
def test_half_weights_that_travel_alone_or_gathered(hosts, env):
    assert agreed_on(3, train_large, torch.bfloat16, hosts=hosts, env=env) == large_alone(torch.bfloat16)


def test_buffers_and_tied_weights_across_hosts():
    assert agreed_on(4, train, "vision", "language", hosts="aabb") == alone()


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
