"""The accelerator's path, on a device registered from Python and under NCCL's rules."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from features import FEATURES, courses, empty_micro_batches, mean_times_count, step_of, train_until
from torch import nn

import samestep as ss
from samestep.step.exchange import layout
from support import faults, second_device, strict
from support.processes import agreed_on, outcomes_on, run_on
from support.second_device import NAME, on_second_device
from support.workloads import course, points


def mix_ups():
    on_device = torch.ones(2).to(NAME)
    for mistake in (lambda: on_device + torch.ones(2)), on_device.numpy:
        with pytest.raises((RuntimeError, TypeError), match="cpu"):
            mistake()


def everything(folder, steps):
    mix_ups()
    return courses(NAME), train_until(NAME, steps, folder)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return agreed_on(1, on_second_device, everything, tmp_path_factory.mktemp("alone"), 4)


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    return agreed_on(3, on_second_device, everything, folder, 2, hosts="aba")[0], folder


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_gives_the_same_bits(alone, together, name):
    assert together[0][name] == alone[0][name]


def test_a_resume_on_another_size(alone, together):
    assert agreed_on(2, on_second_device, train_until, NAME, 4, together[1]) == alone[1]


def count_in_both_places():
    def on_the_cpu(model, micro_batch):
        total, count = mean_times_count(model, micro_batch)
        counts.append(int(count))
        return ss.Loss(total, counts[-1])

    courses, counts = [], []
    for loss_fn in mean_times_count, on_the_cpu:
        with ss.init(seed=5, device=NAME) as run:
            courses.append(empty_micro_batches(run, loss_fn))
    assert 0 in counts
    return courses


def test_a_count_of_zero_on_the_device_trains_as_on_the_cpu():
    on_device, on_cpu = agreed_on(1, on_second_device, count_in_both_places)
    assert on_device == on_cpu


def large_model():
    return nn.Sequential(nn.Linear(8, 256), *(nn.Linear(256, 256) for _ in range(4)))


def square(model, micro_batch):
    return model(micro_batch[0]).square().mean()


def copies_held(micro_batches):
    """On the device between steps, in copies of the gradients. A bucket is a sixteenth of one."""
    pytest.MonkeyPatch().setattr(layout, "BUCKET_BYTES", 2**16)
    with ss.init(device=NAME):
        model = large_model().to(NAME)
        step = ss.Step(model, torch.optim.SGD(model.parameters(), 0.1), square)
        before, size = sum(second_device.allocations.values()), sum(p.nbytes for p in model.parameters())
        digest = course(step, ss.Loader(points(), batch_size=64, micro_batches=micro_batches), 1)[0]
        return digest, (sum(second_device.allocations.values()) - before) / size, set(strict.calls)


@pytest.mark.parametrize("size", [3, pytest.param(7, marks=pytest.mark.slow)])
def test_two_copies_and_a_few_buckets_stay_on_the_device(size):
    env = {"SAMESTEP_WAITING_SUMS": "device"}
    digest, copies, _ = agreed_on(1, on_second_device, copies_held, 64, env=env)
    assert round(copies, 1) == 6
    for processes, most in (1, 2.05), (size, 2.05 + 3 / 16):
        for found, copies, calls in run_on(processes, on_second_device, copies_held, 64):
            assert found == digest
            assert 2 <= copies < most
            assert processes == 1 or {"all_to_all", "all_gather"} <= calls


def in_backward(fault):
    """Rank 1 goes wrong in the first step. The others get as far as their first call on the device."""

    def hook(parameter):
        assert threading.current_thread() is not threading.main_thread()
        dist.all_reduce(torch.ones(1), group=patient) if fault == "own call" else faults.a_long_nap()

    def loss_fn(model, micro_batch):
        loss = square(model, micro_batch)
        if run.rank == 1 and fault == "out of memory":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if run.rank == 1:
            model[0].weight.register_post_accumulate_grad_hook(hook)
        return loss

    pytest.MonkeyPatch().setattr(layout, "BUCKET_BYTES", 2**16)
    torch.optim.SGD([torch.zeros(1)])  # Its first use imports for seconds, which would count as a stall.
    ss.init(device=NAME).close()
    with ss.init(device=NAME, timeout=120 if fault == "out of memory" else 6, allow=["collective"]) as run:
        patient = dist.new_group(timeout=timedelta(days=1))
        course(step_of(large_model(), loss_fn), ss.Loader(points(), batch_size=8, micro_batches=4), 1)


def test_faults_in_the_first_step_and_on_autograds_thread_end_with_a_report():
    reports = {
        "out of memory": r"raised an exception at step 0.*CUDA out of memory",
        "stall": r"is stalled at step 0, in phase 'backward'.*in a_long_nap",
        "own call": r"waits in the script's own torch.distributed call, at step 0.*dist.all_reduce",
    }
    with ThreadPoolExecutor(len(reports)) as pool:
        jobs = {fault: pool.submit(outcomes_on, 2, on_second_device, in_backward, fault) for fault in reports}
    for fault, job in jobs.items():
        healthy, guilty = job.result()
        assert healthy.status == 1 and guilty.status != 0
        assert re.search(rf"(?s)rank 1 \(host .*{reports[fault]}", healthy.output), healthy.output
    assert "Traceback" in jobs["out of memory"].result()[1].output
