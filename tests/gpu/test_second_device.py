"""The accelerator's path, on a device registered from Python and under NCCL's rules."""

import gc
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from costs import (
    WAITING,
    copies_held,
    large_model,
    micro_batches_held,
    square,
    waits_in_a_step,
    workers_at_exit,
)
from features import FEATURES, courses, empty_micro_batches, mean_times_count, step_of, train_until
from torch.nn import functional as F

import samestep as ss
from samestep.step.exchange import layout
from support import faults, strict
from support.processes import agreed_on, outcomes_on, run_on
from support.second_device import NAME, on_second_device
from support.workloads import Language, course, points, sentences


def mix_ups():
    on_device = torch.ones(2).to(NAME)
    for mistake in (lambda: on_device + torch.ones(2)), on_device.numpy:
        with pytest.raises((RuntimeError, TypeError), match="cpu"):
            mistake()


QUICK = ("vision", "language", "edited_batch", "workers_beside_the_device", "gathered negatives")


def everything(folder, steps):
    mix_ups()
    return courses(NAME, QUICK), train_until(NAME, steps, folder)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return agreed_on(1, on_second_device, everything, tmp_path_factory.mktemp("alone"), 4)


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    return agreed_on(3, on_second_device, everything, folder, 2, hosts="aba")[0], folder


@pytest.mark.parametrize("name", QUICK)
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


@pytest.mark.slow
def test_every_feature_gives_the_same_bits_with_and_without_workers():
    one, three = (
        agreed_on(len(hosts), on_second_device, courses, NAME, hosts=hosts) for hosts in ("a", "aba")
    )
    assert [name for name in FEATURES if one[name] != three[name]] == []
    assert all(one[f"{name}, with workers"] == one[name] for name in ("vision", "stream"))


def digests_and_copies(*rooms):
    """In one job, since starting one takes longer."""
    found = []
    for room in rooms:
        gc.collect()
        torch.get_device_module(NAME).reset_peak_memory_stats()
        found.append(copies_held(NAME, *room, 16))
    return *zip(*found, strict=True), set(strict.calls)


def test_waiting_sums_move_to_the_device_if_they_fit():
    (_,), (copies,), _ = agreed_on(1, on_second_device, digests_and_copies, (3, None))
    assert [round(each, 1) for each in copies] == [2, 3, 3]


@pytest.mark.slow
def test_waiting_sums_stay_on_the_device_as_far_as_they_fit():
    digests, copies, _ = agreed_on(1, on_second_device, digests_and_copies, (1, None), (3, None), (9, 2.5))
    assert digests[0] == digests[1]
    assert [[round(each, 1) for each in run] for run in copies] == [[2, 2, 2], [2, 3, 3], [2, 4, 3]]
    for (found,), (held,), calls in run_on(3, on_second_device, unequal_rooms):
        assert found == digests[0]
        assert 2 <= held[0] < 2.05 + 3 / 16
        assert {"all_to_all", "all_gather"} <= calls


def unequal_rooms():
    return digests_and_copies((9 if os.environ["RANK"] == "0" else 0, None))


def test_the_device_holds_two_micro_batches_at_most():
    assert max(agreed_on(1, on_second_device, micro_batches_held, NAME)) < 2.5


def waits():
    """With no streams, its copies to the device wait, and so does the look at a count in backward."""
    found = [waits_in_a_step(NAME, name) for name in WAITING]
    return [[file for file in files if file not in ("transfer.py", "accumulate.py")] for files in found]


def test_a_step_drains_the_devices_queue_once():
    assert agreed_on(2, on_second_device, waits) == [["loss.py"]] * len(WAITING)


def test_workers_that_pin_end_by_themselves_at_exit():
    assert agreed_on(1, on_second_device, workers_at_exit, NAME) == [0, 0]


def resumed_on_another_length(folder, steps):
    def loss_fn(model, micro_batch):
        tokens = micro_batch[0][:, : 7 if step.updates < 2 else 3]
        return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    with ss.init(device=NAME):
        step, loader = step_of(Language(), loss_fn), ss.Loader(sentences(), batch_size=8, micro_batches=2)
        with ss.Checkpoints(folder, step, loader):
            return course(step, loader, steps)[0]


def test_the_last_steps_unit_survives_a_resume(tmp_path):
    train = partial(agreed_on, 1, on_second_device, resumed_on_another_length)
    train(tmp_path / "cut", 2)
    assert train(tmp_path / "cut", 3) == train(tmp_path / "whole", 3)


def in_backward(fault):
    """Rank 1 goes wrong in the first step. The others get as far as their first call on the device."""

    def hook(parameter):
        assert threading.current_thread() is threading.main_thread()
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


@pytest.mark.slow
def test_faults_in_the_first_step_and_in_backward_end_with_a_report():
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
