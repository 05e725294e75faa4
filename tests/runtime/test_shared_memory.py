import errno
import os
import time
from pathlib import Path
from unittest import mock

import pytest

import samestep as ss
from samestep.runtime.comm import shared_memory
from samestep.runtime.comm.host import this_member
from support import faults, workloads
from support.processes import Job, agreed_on, outcomes_on, run_on

pytestmark = pytest.mark.skipif(not shared_memory.AVAILABLE, reason="shared memory needs Linux")


def count_spins(cores):
    os.sched_setaffinity(0, cores)
    with ss.init(device="cpu") as run, mock.patch("os.sched_yield") as spin:
        for _ in range(5):
            time.sleep(0.05 * run.rank)
            run.barrier()
        return spin.call_count


def test_a_wait_spins_only_where_every_process_has_a_core():
    cores = sorted(os.sched_getaffinity(0))
    assert run_on(2, count_spins, cores[:1]) == [0, 0]
    if len(cores) > 1 and this_member().core_quota >= 2:
        assert run_on(2, count_spins, cores[:2])[0] > 0


def test_nothing_is_left_in_dev_shm_after_sigkill():
    with Job(2, faults.train, "none", steps=10**9) as job:
        while not all("training" in job.output(rank) for rank in range(2)):
            time.sleep(0.05)
        maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in job.processes)
        regions = {line.split()[5] for line in maps.splitlines() if " /dev/shm/" in line}
        for process in job.processes:
            process.kill()
        job.wait()
    assert any("#" in region for region in regions)
    assert not any(map(os.path.exists, regions))


def train_with_room_for(size):
    def reserve(descriptor, offset, length, real=os.posix_fallocate):
        if length > size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor, offset, length)

    with mock.patch("os.posix_fallocate", reserve):
        return workloads.train("vision")


@pytest.mark.parametrize("size", [0, 500_000])
def test_too_little_shared_memory_gives_way_to_the_backend_with_the_same_bits(size):
    outcomes = outcomes_on(2, train_with_room_for, size)
    assert [outcome.value for outcome in outcomes] == [agreed_on(1, workloads.train, "vision")] * 2
    assert "No space left on device" in outcomes[0].output
    assert "--shm-size" in outcomes[0].output
