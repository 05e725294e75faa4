"""What grows with steps and with hosts. benchmarks/growth.py has the long run."""

import gc
import platform
import sys
import time
import tracemalloc
import weakref
from itertools import pairwise

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import samestep as ss
from support.marks import slow
from support.processes import run_on
from support.workloads import build

# The heartbeat's threads hold their latest message, whose size swings by kilobytes.
HEARTBEAT = (
    "*/runtime/monitor/*",
    "*/runtime/comm/activity.py",
    "*/json/*",
    "*/threading.py",
    "*/concurrent/*",
)


def bytes_kept_a_step():
    def kept_after(steps):
        for batch in loader.repeat(steps=steps):
            step(batch)
        gc.collect()
        sys._clear_type_cache()  # It is bounded, but fills slowly.
        others = [tracemalloc.Filter(False, path) for path in (*HEARTBEAT, tracemalloc.__file__)]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(others).traces)

    with ss.init(device="cpu"):
        step, loader = build("mlp", micro_batches=2, scheduler=None)
        tracemalloc.start()
        # A cache fills once, and a leak shows in every stretch.
        return min(after - before for before, after in pairwise(map(kept_after, (10, 70, 130, 190)))) / 60


@pytest.mark.parametrize("exchange", ["auto", slow("backend")])
def test_steps_keep_nothing(exchange):
    assert max(run_on(2, bytes_kept_a_step, env={"SAMESTEP_EXCHANGE": exchange})) < 8


def activations_that_outlive_their_pass(own_loop, sharded):
    """Without the collector. Passes last long enough for the heartbeat to read their stacks."""
    made = []

    def loss_fn(model, micro_batch):
        made.append(weakref.ref(scores := model(micro_batch)))
        time.sleep(0.2)
        return scores.square().mean()

    with ss.init(device="cpu"):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model = ss.shard(model) if sharded else model
        step = ss.Step(model, torch.optim.AdamW(model.parameters()), None if own_loop else loss_fn)
        loader = ss.Loader(torch.ones(8, 4), batch_size=4, micro_batches=2)
        gc.disable()
        for batch in loader.repeat(steps=6):  # The first four are watched.
            if own_loop:
                for micro_batch in step.micro_batches(batch):
                    step.backward(loss_fn(model, micro_batch))
            step.update() if own_loop else step(batch)
        ss.evaluate(model, loader, lambda *given: {"loss": loss_fn(*given)})
        time.sleep(0.1)
        return sum(each() is not None for each in made)


def activations_left():
    return [activations_that_outlive_their_pass(*case) for case in [(0, 0), (1, 0), (0, 1)]]


def test_activations_go_without_a_collection():
    assert run_on(2, activations_left) == [[0, 0, 0]] * 2


def mib_in_holes():
    """When they have just been made, and a few steps later."""

    def resident_after(steps):
        for batch in loader.repeat(steps=steps):
            time.sleep(0.1)
            step(batch)
        return psutil.Process().memory_info().rss / 2**20

    with ss.init(device="cpu"):
        step, loader = build("mlp", micro_batches=2)
        start = resident_after(3)
        pairs = [[np.ones(2**21, np.uint8), np.empty(2**21, np.uint8)] for _ in range(100)]
        for pair in pairs:
            del pair[0]  # The untouched one stays, and keeps the hole from merging with the next.
        return resident_after(3) - start, resident_after(6) - start


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators are left alone.")
def test_freed_memory_is_kept_for_reuse_until_holes_pile_up():
    ((made, later),) = run_on(1, mib_in_holes)
    assert made > 150
    assert later < 32


@pytest.mark.cluster
@pytest.mark.slow
def test_two_hosts_of_two_use_the_link_no_more_than_ddp():
    from steps import link_bytes

    ours, theirs = link_bytes("encoder")
    assert 2 * 19e6 * 4 < ours <= 1.1 * theirs
