"""Whatever blocks is reported, and a stop request ends it. Cases run at once, since they mostly wait."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import samestep as ss
from samestep.checkpoint.store import folder as folders
from samestep.runtime import start
from samestep.runtime.comm.backends import Backends
from samestep.runtime.monitor.status import frame_of
from samestep.runtime.run import context_of
from support import faults
from support.cluster import FAULTS, TORCHRUN, Launch, until
from support.processes import PATIENCE, Job, agreed_on, all_at_once, free_port, outcomes_on, run_on

TIMEOUT = 3


def blocked_in_native_code():
    """Like a driver or a backend, it lets go of the GIL, and does not return for a signal."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def a_short_nap():
    time.sleep(TIMEOUT + 2)


class Samples:
    def __init__(self, block):
        self.block = block

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if self.block and index in (40, 47):  # At step 5, on the first and the last process.
            block, self.block = self.block, None
            faults.mark("fault")
            block()
        return torch.full((4,), index / 64)


def train(folder, *, read=None, body=None, workers=0, **options):
    with faults.init(TIMEOUT, **options):
        model = torch.nn.Linear(4, 1)
        step = ss.Step(model, torch.optim.Adam(model.parameters()), lambda m, x: m(x).square().mean())
        loader = ss.Loader(Samples(read), batch_size=8, micro_batches=2, shuffle=False, num_workers=workers)
        with ss.Checkpoints(folder, step, loader, every=2) as checkpoints:
            for batch in loader.repeat(steps=8):
                step(batch)
                if body is not None and batch.step == 5:
                    checkpoints.wait()
                    body()
                checkpoints.maybe_save()
        return checkpoints.resumed_from, ss.digest(model)


def stopped_after(words, size, *arguments, to=None, number=signal.SIGTERM, **options):
    """Sends the signal once rank 0 has printed these words. The job must run until then, and then end."""
    with Job(size, train, *arguments, **options) as job:
        job.wait_for(words)
        assert all(process.is_alive() for process in job.processes), job.output(0)
        for rank in to or range(size):
            os.kill(job.processes[rank].pid, number)
        return job.wait()


@pytest.mark.slow
def test_a_job_that_blocks_as_a_whole_is_reported_and_ends_only_on_request(tmp_path):
    nap, napping, native = faults.a_long_nap, "in a_long_nap", "in blocked_in_native_code"
    # What to wait for before the signal, the processes, the options, and the phase.
    cases = {
        "alone": (napping, 1, {"read": nap}, "loading"),
        "all, and one is asked": (napping, 2, {"read": nap, "to": [1]}, "loading"),
        "in a worker": (napping, 1, {"read": nap, "workers": 1}, "loading"),
        "native": (native, 1, {"read": blocked_in_native_code}, "loading"),
        "own code": (napping, 1, {"body": nap, "number": signal.SIGUSR1}, "user code"),
        "unmonitored": ("fault at", 1, {"read": nap, "monitor": False}, "loading"),
    }
    jobs = {
        name: partial(stopped_after, words, size, tmp_path / name, **options)
        for name, (words, size, options, _) in cases.items()
    }
    ended = all_at_once(**jobs, slow=partial(run_on, 2, train, tmp_path / "slow", read=a_short_nap))
    _, digest = agreed_on(1, train, tmp_path / "unbroken")
    assert ended.pop("slow") == [(None, digest)] * 2
    for name, outcomes in ended.items():
        phase = cases[name][-1]
        for outcome in outcomes:
            assert outcome.status == 1, (name, outcome)
            assert f"cannot save and stop: it is stalled at step 5, in phase '{phase}'" in outcome.output
            assert ("has made no progress" in outcome.output) == (name != "unmonitored"), outcome.output
    assert agreed_on(1, train, tmp_path / "all, and one is asked") == (4, digest)


def jam_the_disk(*ranks):
    if int(os.environ["RANK"]) in ranks:
        os.fsync = lambda descriptor: faults.a_long_nap()


def jam_the_disk_and_raise():
    jam_the_disk(0)
    sys._getframe(1).f_locals["checkpoints"].save()
    faults.a_bug()


def slow_down_rank_1():
    """Its first part takes twice the timeout, block by block."""
    write = folders.Folder.write

    def slowly(self, name, data, on_block=lambda: None):
        for _ in range(4 * TIMEOUT if "000006/part-00001" in name else 0):
            time.sleep(0.5)
            on_block()
        write(self, name, data, on_block)

    folders.Folder.write = slowly


@pytest.mark.slow
def test_a_store_that_never_answers_is_named_and_a_slow_one_is_waited_for(tmp_path):
    def jammed(size, name, body):
        return outcomes_on(size, train, tmp_path / name, body=body)

    ended = all_at_once(
        second=partial(jammed, 2, "second", partial(jam_the_disk, 1)),
        first=partial(jammed, 2, "first", partial(jam_the_disk, 0)),
        raising=partial(jammed, 1, "raising", jam_the_disk_and_raise),
        alone=partial(stopped_after, "Still waiting", 1, tmp_path / "alone", body=partial(jam_the_disk, 0)),
        slow=partial(run_on, 2, train, tmp_path / "slow", body=slow_down_rank_1),
    )
    _, digest = agreed_on(1, train, tmp_path / "unbroken")
    assert ended.pop("slow") == [(None, digest)] * 2
    for name, outcomes in ended.items():
        for outcome in outcomes:
            assert outcome.status == 1, (name, outcome)
            assert f"step-000000006 failed: rank {int(name == 'second')} (host " in outcome.output
            assert "in a_long_nap" in outcome.output
    output = ended["raising"][0].output
    assert output.index("ValueError: a bad sample") < output.index("is stalled in phase 'saving'")
    assert agreed_on(1, train, tmp_path / "second") == (4, digest)


def raise_while_destroying_blocks(on_device):
    """As with NCCL, whose groups are destroyed by all processes together."""
    if on_device:
        add = Backends._add
        Backends._add = lambda self, group, _: add(self, group, "nccl")
    dist.destroy_process_group = lambda *_: (faults.mark("destroy"), faults.a_long_nap())
    with ss.init(device="cpu") as run:
        faults.loop(run, "raise")


def without_the_monitor():
    with faults.init(TIMEOUT, monitor=False) as run:
        assert context_of(run).group.monitor is None
        faults.loop(run, "kill")


def freeze_rank_0_after_the_roll_call():
    if os.environ["RANK"] == "0":
        start.own_address = lambda *_: signal.raise_signal(signal.SIGSTOP)
    ss.init(device="cpu", timeout=5)


def second_of_a_frozen_start():
    with Job(2, freeze_rank_0_after_the_roll_call) as job:
        job.processes[1].join(PATIENCE)
        return job.processes[1].exitcode, job.output(1)


def test_no_process_waits_for_ever_on_its_way_in_or_out():
    ended = all_at_once(
        device=partial(outcomes_on, 2, raise_while_destroying_blocks, True),
        gloo=partial(outcomes_on, 2, raise_while_destroying_blocks, False),
        unmonitored=partial(outcomes_on, 2, without_the_monitor),
        frozen=second_of_a_frozen_start,
    )
    for healthy, guilty in ended["device"], ended["gloo"]:
        assert (healthy.status, guilty.status) == (1, 1)
        assert "raised an exception at step 5" in healthy.output
        assert "ValueError: a bad sample" in guilty.error
    assert not faults.marks("destroy", ended["device"][1].output)
    assert "Rank 0 waited 3 s in step 5" in ended["unmonitored"][0].error
    status, output = ended["frozen"]
    assert status == 1
    assert "rank 1 has been meeting the others for" in output


@pytest.mark.slow
def test_a_launcher_that_dies_is_not_taken_for_rank_0():
    command = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with Launch(*command, *FAULTS, "none", GLOO_SOCKET_IFNAME="lo") as launch:
        launch.wait_for("worker at", 2)
        launch.process.send_signal(signal.SIGUSR1)
        until(lambda: not any(faults.still_runs(pid) for _, pid in faults.marks("training", launch.output)))
        assert launch.output.count("samestep: the launcher on host ") == 2, launch.output
        assert "--signals-to-handle" in launch.output
        assert "died" not in launch.output


def read_stacks_while_threads_come_and_go(read):
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(0.001)  # As a tensor's or a DataLoader's finalizer lets go of the GIL.

    def churn():
        while True:
            (thread := threading.Thread(target=time.sleep, args=(0,))).start()
            thread.join()

    threading.Thread(target=churn, daemon=True).start()
    for turn in range(300):
        gc.collect(0)
        Garbage()
        gc.set_threshold(gc.get_count()[0] + turn % 8)
        read(threading.get_ident())
        gc.set_threshold(700)
    return gc.isenabled()


def test_reading_a_stack_cannot_deadlock_with_the_collector():
    with Job(1, read_stacks_while_threads_come_and_go, frame_of) as job:
        assert job.wait()[0].value is True
