"""What grows with steps and with hosts. benchmarks/growth.py has the long run."""

import gc
import sys
import tracemalloc
from itertools import pairwise

import pytest

import samestep as ss
from support.processes import run_on
from support.workloads import build


def bytes_kept_a_step():
    def kept_after(steps):
        for batch in loader.repeat(steps=steps):
            step(batch)
        gc.collect()
        sys._clear_type_cache()  # It is bounded, but fills slowly.
        return tracemalloc.get_traced_memory()[0]

    with ss.init(device="cpu"):
        step, loader = build("mlp", micro_batches=2, scheduler=None)
        tracemalloc.start()
        # A cache fills once, and a leak shows in every stretch.
        return min(after - before for before, after in pairwise(map(kept_after, (10, 70, 130, 190)))) / 60


@pytest.mark.parametrize("exchange", ["auto", "backend"])
def test_steps_keep_nothing(exchange):
    assert max(run_on(2, bytes_kept_a_step, env={"SAMESTEP_EXCHANGE": exchange})) < 8


@pytest.mark.cluster
def test_two_hosts_of_two_use_the_link_no_more_than_ddp():
    from steps import link_bytes

    ours, theirs = link_bytes("encoder")
    assert 2 * 19e6 * 4 < ours <= 1.1 * theirs
