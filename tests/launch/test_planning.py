"""Who is in the next round, and when a job ends."""

from dataclasses import replace

import pytest

from samestep.launch.planning import MOST_FUTILE, Rules, next_plan
from samestep.launch.records import End, Entry, Failure, Host, Plan

RULES = Rules(1, 3, None, has_hosts=True)
A, B, C, D = (Host(name, name, "127.0.0.1", 0, 2) for name in "abcd")


def entry(host, hub=A, step=5, **facts):
    return Entry(host, is_ready=True, hub=hub.id, history={"step": step}, **facts)


def test_the_larger_side_of_a_split_goes_on_and_the_older_of_equal_ones():
    last, end = Plan("job", [A, B, C]), End("lost", "b", "did not answer")
    assert next_plan(RULES, last, end, [entry(A), entry(B, B), entry(C, B)]).hosts == [B, C]
    assert next_plan(RULES, last, end, [entry(A), entry(B, B)]).hosts == [A]


def test_no_more_hosts_or_processes_start_than_can_be_used():
    everyone = [entry(host) for host in (A, B, C, D)]
    assert next_plan(RULES, Plan("job", [A]), End("lost", "x"), everyone).hosts == [A, B, C]
    plan = next_plan(RULES._replace(fewest=3), Plan("job", [A], limit=3), End("limit", "a"), everyone[:2])
    assert [host.processes for host in plan.hosts] == [2, 1] and not plan.only_saves


def test_too_few_hosts_save_once_if_their_memory_is_ahead():
    rules, last, end = RULES._replace(fewest=2), Plan("job", [A, B]), End("lost", "b")
    assert next_plan(rules, last, end, [entry(A)]) is None
    assert (saving := next_plan(rules, last, end, [entry(A, has_memory=True)])).only_saves
    failed = entry(A, has_memory=True, outcome="failed", failure=Failure(0, 1, 5, "OutOfMemoryError"))
    assert next_plan(rules, saving, End("failed", "a"), [failed]) is None


@pytest.mark.parametrize(
    ("ending", "command", "goes_on"),
    [
        (None, "train.py", True),
        (None, "edited.py", False),
        ({"leaves_on": "SIGTERM"}, "train.py", True),
        ({"leaves_on": "SIGINT"}, "train.py", False),
        ({"outcome": "finished"}, "train.py", False),
    ],
)
def test_hosts_that_are_all_new_go_on_with_an_unfinished_job_of_the_same_script(ending, command, goes_on):
    last = Plan("job", [A], command="train.py", notes={"saved": 20})
    if ending:
        last = next_plan(RULES, last, None, [entry(A, **ending)])
    plan = next_plan(RULES, last, None, [Entry(B._replace(command=command), is_ready=True, hub="b")])
    assert (plan.job == "job", plan.notes == {"saved": 20}, plan.command) == (goes_on, goes_on, command)


def test_a_host_that_fails_as_it_joins_is_left_out():
    failed = entry(B, outcome="failed", failure=Failure(2, 1, None, "FileNotFoundError"))
    plan = next_plan(RULES, Plan("job", [A, B]), End("failed", "b"), [entry(A, has_trained=True), failed])
    assert (plan.hosts, plan.expelled, plan.status, plan.failures) == ([A], "b", None, 0)


def test_a_job_that_is_stopped_between_rounds_saves_first_and_one_whose_store_leaves_ends():
    last, leaving = Plan("job", [A, B]), entry(A, has_memory=True, leaves_on="SIGTERM")
    assert (saving := next_plan(RULES, last, End("lost", "b"), [leaving])).only_saves
    assert next_plan(RULES, saving, None, [leaving]).status == 75
    assert next_plan(RULES, last, None, [replace(leaving, serves=True), entry(B)]).status == 75


def statuses(failures, rules=RULES, hosts=(A, B)):
    plan, found = Plan("job", [A, B]), []
    for failure in failures:
        entries = [
            entry(A, step=failure.step, outcome="failed", failure=failure),
            entry(B, step=failure.step),
        ]
        plan = replace(next_plan(rules, plan, End("failed", "a"), entries[: len(hosts)]), hosts=[A, B])
        found.append(plan.status)
    return found


@pytest.mark.parametrize(
    ("failures", "expected"),
    [
        ([Failure(0, 1, 5, "KeyError")] * 2, [None, 1]),
        ([Failure(0, 1, step, "OSError") for step in range(20)], [None] * 20),
        ([Failure(0, 3, 5)] * 2, [None, 3]),
        ([Failure(0, 3, None)] * MOST_FUTILE, [None] * (MOST_FUTILE - 1) + [3]),
        ([Failure(0, -9, step) for step in (28, *range(2, 20))], [None] * 19),
        ([Failure(0, -11, 5)] * MOST_FUTILE, [None] * (MOST_FUTILE - 1) + [139]),
    ],
)
def test_only_a_failure_that_recurs_ends_the_job(failures, expected):
    assert statuses(failures) == expected


def test_restarts_are_counted_but_not_the_errors_that_a_lost_host_causes():
    crashes = [Failure(0, -9, step) for step in range(3)]
    assert statuses(crashes, RULES._replace(max_restarts=2)) == [None, None, 137]
    stepless = [Failure(0, 1, None, "OSError")] * 12
    assert statuses(stepless, RULES._replace(max_restarts=20)) == [None] * 12
    assert statuses([Failure(0, 1, 5, "RuntimeError")] * 3, RULES._replace(max_restarts=0), [A]) == [None] * 3
