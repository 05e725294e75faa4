"""No launcher runs here, so the processes must report and end by themselves."""

import gc
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

import samestep as ss
from samestep.runtime.monitor.heartbeat_store import HeartbeatStore
from samestep.runtime.monitor.status import Status
from samestep.runtime.run import active_context
from support import faults, workloads
from support.processes import STRICT, Job, agreed_on, errors_on, outcomes_on

BACKEND = {"SAMESTEP_EXCHANGE": "backend"}
TIMEOUT = 3


def fail(size, fault, guilty=1, within=None, **options):
    """What the healthy ranks printed. Each must print one short report, and fail."""
    outcomes = outcomes_on(size, faults.train, fault, guilty, **options)
    ended = time.time()
    healthy = [outcome for rank, outcome in enumerate(outcomes) if rank != guilty]
    for outcome in healthy:
        assert outcome.status == 1, outcome
        assert outcome.output.count("The job ends.") == 1, outcome.output
        assert "Traceback" not in outcome.output
        assert len(outcome.output.splitlines()) < 30
    if within is not None:
        [(began, _)] = faults.marks("fault", outcomes[guilty].output)
        assert ended - began < within
    return [outcome.output for outcome in healthy]


@pytest.mark.parametrize(("guilty", "env"), [(1, {}), (0, {}), (2, BACKEND), (2, STRICT)])
def test_a_death_is_reported_with_its_very_step_and_phase(guilty, env):
    for report in fail(3, "kill", guilty, within=5, env=env):
        assert f"rank {guilty} (host " in report
        assert "died at step 5, in phase 'forward'" in report


def idle_while_rank_1_dies():
    if os.environ["RANK"] == "1":
        faults.mark("fault")
        os.kill(os.getpid(), signal.SIGKILL)
    faults.a_long_nap()


def test_a_death_on_another_host_ends_processes_that_are_not_waiting_and_their_workers():
    outcomes = outcomes_on(3, faults.train, "none", workers=1, then=idle_while_rank_1_dies, hosts="abc")
    [(began, _)] = faults.marks("fault", outcomes[1].output)
    assert time.time() - began < 5
    for outcome in outcomes[0], outcomes[2]:
        assert outcome.status == 1
        assert "rank 1 (host b" in outcome.output
        assert "died after it was last seen" in outcome.output
        [(_, worker)] = faults.marks("worker", outcome.output)
        assert not faults.still_runs(worker)


@pytest.mark.parametrize("env", [{}, BACKEND, STRICT])
def test_an_exception_is_reported_with_its_line(env):
    for report in fail(3, "raise", within=5, env=env):
        assert "rank 1 (host " in report
        assert "raised an exception at step 5, in phase 'forward'" in report
        assert "ValueError: a bad sample" in report
        assert "in a_bug" in report


def test_an_exit_inside_a_step_is_reported():
    [report] = fail(2, "exit", within=5)
    assert "rank 1 (host " in report
    assert "left early (SystemExit: 0) at step 5" in report


def test_sigterm_to_one_rank_is_reported():
    [report] = fail(2, "terminate", within=5)
    assert "rank 1 (host " in report
    assert "got SIGTERM at step 5" in report


def test_stalls_are_reported_with_the_stack_and_nothing_is_left_running():
    """All at once, since they mostly wait."""
    cases = {
        "stall": ({}, "is stalled at step 5, in phase 'forward'", "in a_long_nap"),
        "stall, over the backend": ({"env": BACKEND}, "is stalled at step 5", "in a_long_nap"),
        "stall, under NCCL's rules": ({"env": STRICT}, "is stalled at step 5", "in a_long_nap"),
        "stall, in DDP": ({"reduction": "ddp"}, "is stalled at step 5", "in a_long_nap"),
        "stop": ({}, "fell silent at step 5, in phase 'forward'"),
        "stop, alone on its host": ({"hosts": "aba"}, "fell silent", "(host b"),
        "stop, of the store's host": ({"hosts": "abb", "guilty": 0}, "fell silent", "(host a"),
        "hold the GIL": ({}, "fell silent at step 5"),
    }
    with ThreadPoolExecutor(len(cases)) as pool:
        jobs = {
            name: pool.submit(fail, 3, name.split(",")[0], within=TIMEOUT + 10, timeout=TIMEOUT, **options)
            for name, (options, *_) in cases.items()
        }
    for name, (options, *expected) in cases.items():
        for report in jobs[name].result():
            for words in (f"samestep: rank {options.get('guilty', 1)} (host ", *expected):
                assert words in report, (name, report)


def test_a_collective_of_the_scripts_own_is_never_summed_with_ours_and_is_named():
    """Of one number, of the gradient's size, and larger. Or a barrier, while one rank takes an extra step."""
    with ThreadPoolExecutor() as pool:
        lonely = [
            pool.submit(fail, 2, f"all_reduce {size}", 0, within=TIMEOUT + 10, timeout=TIMEOUT, env=BACKEND)
            for size in (1, 5, 10**6)
        ]
        extra = pool.submit(fail, 3, "extra step", timeout=TIMEOUT, then=own_barrier)
    for job in lonely:
        [report] = job.result()
        assert re.search(
            r"rank 0 \(host .* waits in the script's own torch.distributed call, at step 5", report
        )
        assert "dist.all_reduce(torch.ones(size))" in report
    for report in extra.result():
        assert re.search(r"rank 1 \(host .* waits in step 10", report)
        assert "own torch.distributed call instead: ranks 0, 2" in report


def own_barrier():
    dist.barrier()


@pytest.mark.slow
def test_a_long_wait_is_warned_of_once_and_the_run_goes_on():
    outcomes = outcomes_on(3, faults.train, "pause", warn_after=2)
    assert [outcome.status for outcome in outcomes] == [0, 0, 0]
    assert {outcome.value for outcome in outcomes} == {agreed_on(1, faults.train, "none")}
    for outcome in outcomes[0], outcomes[2]:
        assert outcome.output.count("Still waiting") == 1
        assert "rank 1 (host " in outcome.output
        assert "time.sleep(5)" in outcome.output


def barrier():
    active_context().run.barrier()


@pytest.mark.parametrize(
    ("fault", "env", "call"),
    [("extra step", {}, "step 10"), ("extra step", STRICT, "step 10"), ("evaluate", {}, "evaluate")],
)
def test_a_rank_in_another_call_is_named_everywhere(fault, env, call):
    for output in errors_on(3, faults.train, fault, then=barrier, env=env):
        assert f"different calls (rank 1: {call}; ranks 0, 2: " in output
        assert "The job ends" not in output


def save_alone(folder):
    with ss.init(device="cpu") as run:
        loader = ss.Loader(range(8), batch_size=2, micro_batches=2)
        with ss.Checkpoints(folder, loader) as checkpoints:
            next(iter(loader))
            if run.is_main:
                checkpoints.save()
            run.barrier()


def save_every_step(folder, die_at=None):
    with ss.init(device="cpu") as run:
        step, loader = workloads.build("mlp")
        with ss.Checkpoints(folder, step, loader) as checkpoints:
            resumed_at = loader.step
            for batch in loader.repeat(steps=4):
                step(batch)
                if (batch.step, run.rank) == (die_at, 1):
                    os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
                checkpoints.save()
                checkpoints.wait()
        return resumed_at, ss.digest(step.model)


@pytest.mark.parametrize("env", [{}, STRICT])
def test_a_death_while_saving_is_reported_and_loses_no_earlier_checkpoint(tmp_path, env):
    report = errors_on(2, save_every_step, tmp_path / "cut", die_at=2, env=env)[0]
    assert re.search(r"rank 1 \(host .* died at step 2", report)
    assert "Traceback" not in report
    _, digest = agreed_on(1, save_every_step, tmp_path / "whole")
    assert agreed_on(3, save_every_step, tmp_path / "cut", env=env) == (2, digest)


def test_a_rank_that_saves_alone_is_named(tmp_path):
    for output in errors_on(2, save_alone, tmp_path):
        assert re.search(r"different calls \(rank 0: .*save", output)


@pytest.mark.parametrize(("guilty", "env"), [(1, {}), (0, STRICT)])
def test_an_extra_step_after_the_others_have_left_is_named(guilty, env):
    outcomes = outcomes_on(2, faults.train, "extra step", guilty, env=env)
    assert [outcome.status for outcome in outcomes] == [guilty == 0, guilty == 1]
    report = outcomes[guilty].output
    assert re.search(rf"rank {1 - guilty} \(host .* left early at step 9", report)
    assert re.search(rf"rank {guilty}, has waited \d+ s in step 10", report)


def finish_apart(slow_rank):
    with faults.init(TIMEOUT) as run:
        faults.loop(run, "none")
        if run.rank == slow_rank:
            time.sleep(TIMEOUT + 1)


def exit_together(error):
    with ss.init(device="cpu") as run:
        faults.loop(run, "none")
        time.sleep(0.6 * run.rank)
        raise error


def without_with():
    faults.loop(run := ss.init(device="cpu"), "none")
    time.sleep(run.rank)


def test_leaving_after_the_last_joint_call_is_no_failure():
    cases = [
        (0, finish_apart, 0),
        (0, finish_apart, 1),
        (0, without_with),
        (75, exit_together, SystemExit(75)),
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        jobs = [(status, pool.submit(outcomes_on, 2, *case)) for status, *case in cases]
    for status, job in jobs:
        for outcome in job.result():
            assert outcome.status == status, outcome
            assert "The job ends" not in outcome.output


def recover():
    with pytest.raises(KeyError):
        exit_together(KeyError("everywhere"))
    gc.collect()
    return faults.train("none")


@pytest.mark.parametrize("env", [{}, STRICT])
def test_an_exception_on_every_rank_can_be_caught_and_another_run_started(env):
    assert agreed_on(3, recover, env=env) == agreed_on(1, faults.train, "none")


def test_sigterm_to_every_rank_ends_them_as_usual_and_names_none():
    with Job(2, faults.train, "none", steps=10**9) as job:
        while not all("training" in job.output(rank) for rank in range(2)):
            time.sleep(0.05)
        for process in job.processes:
            process.terminate()
        for outcome in job.wait():
            assert outcome.status == -signal.SIGTERM
            assert "The job ends" not in outcome.output


@pytest.mark.slow
def test_a_job_that_is_suspended_whole_goes_on_afterwards():
    with Job(2, faults.train, "pause", timeout=TIMEOUT) as job:
        while "fault" not in job.output(1):
            time.sleep(0.05)
        for action in (signal.SIGSTOP, signal.SIGCONT):
            for process in job.processes:
                os.kill(process.pid, action)
            time.sleep((TIMEOUT + 2) * (action == signal.SIGSTOP))
        assert [outcome.status for outcome in job.wait()] == [0, 0]


def test_a_beat_asks_the_store_for_no_more_in_a_larger_job():
    def traffic(size):
        store = mock.Mock(wraps=dist.HashStore())
        stores = [HeartbeatStore(store, rank, size) for rank in (0, 1, 2)]
        store.reset_mock()
        stores[1].beat(Status(1))
        for one in stores:
            one.close()
        return store.method_calls

    assert traffic(3) == traffic(100_000) != []


def raise_an_escape():
    with ss.init(device="cpu") as run:
        if run.rank == 1:
            raise ValueError("\x1b[2Jgone")
        run.barrier()


def test_another_ranks_words_stay_text():
    report = errors_on(2, raise_an_escape)[0]
    assert r"ValueError: \x1b[2Jgone" in report
