"""No launcher runs here, so the processes must report and end by themselves."""

import gc
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

import samestep as ss
from samestep.runtime.monitor.heartbeat_store import HeartbeatStore
from samestep.runtime.monitor.status import Status
from samestep.runtime.run import active_context
from support import faults, workloads
from support.processes import STRICT, Job, agreed_on, all_at_once, errors_on, outcomes_on

BACKEND = {"SAMESTEP_EXCHANGE": "backend"}
TIMEOUT = 3
# A job with this timeout ends only by noticing the fault itself.
NEVER = 10**6


def fail(size, fault, guilty=1, timeout=NEVER, **options):
    """What the healthy ranks printed. Each must print one short report, and fail."""
    outcomes = outcomes_on(size, faults.train, fault, guilty, timeout, **options)
    healthy = [outcome for rank, outcome in enumerate(outcomes) if rank != guilty]
    for outcome in healthy:
        assert outcome.status == 1, outcome
        assert outcome.output.count("The job ends.") == 1, outcome.output
        assert "Traceback" not in outcome.output
        assert len(outcome.output.splitlines()) < 30
    return [outcome.output for outcome in healthy]


def at_once(function, cases):
    """`function(*case)` for each. These jobs mostly wait."""
    return all_at_once(**{str(at): partial(function, *case) for at, case in enumerate(cases)}).values()


def test_a_fault_in_a_step_is_reported_with_its_rank_step_and_phase():
    def check(size, fault, guilty, env, *expected):
        for report in fail(size, fault, guilty, env=env):
            for words in (f"rank {guilty} (host ", *expected):
                assert words in report, (fault, env, report)

    died = "died at step 5, in phase 'forward'"
    raised = "raised an exception at step 5, in phase 'forward'", "ValueError: a bad sample", "in a_bug"
    deaths = [(3, "kill", guilty, env, died) for guilty, env in [(1, {}), (0, {}), (2, BACKEND), (2, STRICT)]]
    at_once(check, [*deaths, (2, "exit", 1, {}, "left early (SystemExit: 0) at step 5")])
    errors = [(3, "raise", 1, env, *raised) for env in ({}, BACKEND, STRICT)]
    at_once(check, [*errors, (2, "terminate", 1, {}, "got SIGTERM at step 5")])


def idle_while_rank_1_dies():
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    faults.a_long_nap()


def test_a_death_on_another_host_ends_processes_that_are_not_waiting_and_their_workers():
    outcomes = outcomes_on(
        3, faults.train, "none", timeout=NEVER, workers=1, then=idle_while_rank_1_dies, hosts="abc"
    )
    for outcome in outcomes[0], outcomes[2]:
        assert outcome.status == 1
        assert "rank 1 (host b" in outcome.output
        assert "died after it was last seen" in outcome.output
        [(_, worker)] = faults.marks("worker", outcome.output)
        assert not faults.still_runs(worker)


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
            name: pool.submit(fail, 3, name.split(",")[0], timeout=TIMEOUT, **options)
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
            pool.submit(fail, 2, f"all_reduce {size}", 0, timeout=TIMEOUT, env=BACKEND)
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


def test_a_rank_in_another_call_is_named_everywhere():
    def check(fault, env, call):
        for output in errors_on(3, faults.train, fault, then=barrier, env=env):
            assert f"different calls (rank 1: {call}; ranks 0, 2: " in output
            assert "The job ends" not in output

    at_once(
        check,
        [("extra step", {}, "step 10"), ("extra step", STRICT, "step 10"), ("evaluate", {}, "evaluate")],
    )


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


def test_a_death_while_saving_is_reported_and_loses_no_earlier_checkpoint(tmp_path):
    def check(folder, env):
        report = errors_on(2, save_every_step, folder, die_at=2, env=env)[0]
        assert re.search(r"rank 1 \(host .* died at step 2", report)
        assert "Traceback" not in report
        assert agreed_on(3, save_every_step, folder, env=env) == (2, digest)

    _, digest = agreed_on(1, save_every_step, tmp_path / "whole")
    at_once(check, [(tmp_path / "default", {}), (tmp_path / "strict", STRICT)])


def test_a_rank_that_saves_alone_is_named(tmp_path):
    for output in errors_on(2, save_alone, tmp_path):
        assert re.search(r"different calls \(rank 0: .*save", output)


def test_an_extra_step_after_the_others_have_left_is_named():
    def check(guilty, env):
        outcomes = outcomes_on(2, faults.train, "extra step", guilty, env=env)
        assert [outcome.status for outcome in outcomes] == [guilty == 0, guilty == 1]
        report = outcomes[guilty].output
        assert re.search(rf"rank {1 - guilty} \(host .* left early at step 9", report)
        assert re.search(rf"rank {guilty}, has waited \d+ s in step 10", report)

    at_once(check, [(1, {}), (0, STRICT)])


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


def test_an_exception_on_every_rank_can_be_caught_and_another_run_started():
    digests = at_once(lambda env: agreed_on(3, recover, env=env), [({},), (STRICT,)])
    assert set(digests) == {agreed_on(1, faults.train, "none")}


def test_sigterm_to_every_rank_ends_them_as_usual_and_names_none():
    with Job(2, faults.train, "none", steps=10**9) as job:
        for rank in range(2):
            job.wait_for("training", rank)
        for process in job.processes:
            process.terminate()
        for outcome in job.wait():
            assert outcome.status == -signal.SIGTERM
            assert "The job ends" not in outcome.output


@pytest.mark.slow
def test_a_job_that_is_suspended_whole_goes_on_afterwards():
    with Job(2, faults.train, "pause", timeout=TIMEOUT) as job:
        job.wait_for("fault", 1)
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
