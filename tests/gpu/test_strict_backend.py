"""The strict backend refuses what NCCL forbids. Otherwise a test that passes under it would say nothing."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

import samestep as ss
from samestep.runtime.devices.side_stream import SideStream
from samestep.runtime.run import context_of
from support import strict
from support.processes import outcomes_on, run_on
from support.strict import strictly


def misbehave(how):
    with ss.init(device="cpu") as run:
        backend, data = context_of(run).group.backend_for(run.device), torch.zeros(4)
        if how == "order" and run.rank:
            dist.broadcast(data, 0, group=backend)
        if how == "tag":
            (dist.recv if run.rank else dist.send)(data, 1 - run.rank, group=backend, tag=3)
        if how == "size":
            (dist.recv if run.rank else dist.send)(data[run.rank :], 1 - run.rank, group=backend)
        work = dist.all_reduce(data, group=backend, async_op=True)
        data += how == "reuse"
        work.wait()


def test_broken_rules_end_the_job():
    rules = {"order": "but not on all", "tag": "no tags", "size": "sent", "reuse": "changed while"}
    with ThreadPoolExecutor(len(rules)) as pool:
        jobs = {how: pool.submit(outcomes_on, 2, strictly, misbehave, how) for how in rules}
    for how, job in jobs.items():
        assert any(o.status == strict.BROKEN_RULE and rules[how] in o.output for o in job.result()), how


def blocks(folder):
    """Which calls hold rank 0's host until rank 1, which comes late to each, has made its own."""
    held = {}

    def late(name, call):
        if run.rank == 1:
            deadline = time.monotonic() + (60 if name == "wait" else 0.3)
            while time.monotonic() < deadline and not (folder / f"{name} returned").exists():
                time.sleep(0.01)
            (folder / name).touch()
        call()
        held[name] = os.path.exists(folder / name)
        (folder / f"{name} returned").touch()

    def swap():
        with side.following():
            group.transfer([(sent, 1 - run.rank)], [(received, 1 - run.rank)])()
            received.mul_(2)

    run = ss.init(device="cpu")
    group, side = context_of(run).group, SideStream(run.device)
    sent, received = torch.ones(1), torch.zeros(1)
    late("connect", swap)
    late("wait", swap)
    side.finish(group.wait)
    late("destroy", lambda: dist.destroy_process_group(group.backend_for(run.device)))
    return held, received.item()


def test_connecting_and_destroying_block_the_host_and_waiting_does_not(tmp_path):
    held, received = run_on(2, strictly, blocks, tmp_path)[0]
    assert held == {"connect": True, "wait": False, "destroy": True}
    assert received == 2
