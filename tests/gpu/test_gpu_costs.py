"""Memory and waits on CUDA. test_second_device.py runs the same cases without it."""

import costs
import pytest
import torch
from on_gpu import marks, needs_cuda

import samestep as ss
from samestep.runtime.devices.host_memory import host_bytes
from support.processes import agreed_on

pytestmark = [*marks, needs_cuda]


def test_waiting_sums_stay_on_the_device_as_far_as_they_fit():
    roomy, shrinking = (agreed_on(1, costs.copies_held, "cuda", 100, later) for later in (100, 3.9))
    assert roomy[0] == shrinking[0]
    assert roomy[1] == pytest.approx([2, 5, 5], abs=0.3)
    assert shrinking[1] == pytest.approx([2, 5, 4], abs=0.3)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_device_holds_two_micro_batches_at_most(workers):
    assert max(agreed_on(1, costs.micro_batches_held, "cuda", workers)) < 2.5


@pytest.mark.parametrize("name", costs.WAITING)
def test_a_step_drains_the_devices_queue_once(name):
    assert agreed_on(1, costs.waits_in_a_step, "cuda", name) == ["loss.py"]


def test_an_fp16_step_drains_it_once_too():
    options = {"precision": "fp16", "scaler": ss.Scaler(init_scale=16)}
    assert agreed_on(1, costs.waits_in_a_step, "cuda", "total and count", **options) == ["loss.py"]


def test_workers_that_pin_end_by_themselves_at_exit():
    assert agreed_on(1, costs.workers_at_exit, "cuda") == [0, 0]


def pin_again_and_again():
    source = torch.ones(2**24, dtype=torch.uint8, device="cuda")
    for _ in range(20):  # The same pages come back, and cannot be registered twice.
        memory = host_bytes(len(source), source.device)
        assert memory.is_pinned()
        memory.copy_(source, non_blocking=True)
        del memory
    return int(source.sum())


def test_pinned_memory_outlives_its_copies():
    assert agreed_on(1, pin_again_and_again) == 2**24
