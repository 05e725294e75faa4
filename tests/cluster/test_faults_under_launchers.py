"""A launcher joins in when a job fails: it signals the rest, or waits for them."""

import pytest

from support import faults
from support.cluster import FAULTS, Launch, output_of
from support.marks import slow

pytestmark = pytest.mark.cluster

TIMEOUT = 3
DIED, FELL_SILENT = "died at step 5, in phase 'forward'", "fell silent at step 5, in phase 'forward'"


def assert_nothing_is_left(output):
    pids = [pid for event in ("training", "worker") for _, pid in faults.marks(event, output)]
    assert len(pids) >= 2
    assert not any(map(faults.still_runs, pids))


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("torchrun", "kill", DIED),
        *(slow(name, "kill", DIED) for name in ("slurm", "openmpi", "mpich")),
        ("slurm", "stop", FELL_SILENT),
        *(slow(name, "stop", FELL_SILENT) for name in ("torchrun", "mpich")),
        *(slow(name, "raise", "raised an exception at step 5") for name in ("torchrun", "mpich")),
        slow("openmpi", "stall", "in a_long_nap"),
    ],
    ids=lambda value: value.split()[0],
)
def test_the_healthy_rank_reports_and_the_job_ends(launcher, name, fault, words):
    waits = fault in ("stop", "stall")
    # When a signal kills a child of MPICH's own, it kills the rest before they can report.
    shell = ["sh", "-c", '"$@"; exit $?', "sh"] if (name, fault) == ("mpich", "kill") else []
    with Launch(*launcher(name, 2), *shell, *FAULTS, fault, 1, TIMEOUT if waits else 10**6) as launch:
        status, output = launch.wait(), launch.output
    assert status != 0
    assert "samestep: rank 1 (host " in output, output
    assert words in output
    assert output.count("This process, rank 0,") == 1
    assert_nothing_is_left(output)


@pytest.mark.slow
def test_a_cut_link_is_reported_on_both_sides(hosts):
    script = [*FAULTS, "none", 1, TIMEOUT]
    link = ["ip", "-n", hosts.names[1], "link", "set", "veth0"]
    with (
        Launch(*hosts.torchrun(0, 1, 29501), *script) as first,
        Launch(*hosts.torchrun(1, 1, 29501), *script) as second,
    ):
        for launch in first, second:
            launch.wait_for("worker at")
        output_of(*link, "down")
        try:
            assert first.wait() != 0
            assert second.wait() != 0
        finally:
            output_of(*link, "up")
        for launch, other in (first, 1), (second, 0):
            assert f"samestep: rank {other} (host " in launch.output, launch.output
            assert "the link to its host is lost" in launch.output
        assert_nothing_is_left(first.output + second.output)
