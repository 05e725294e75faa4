"""Hosts that come and go: in namespaces whose links can be cut, and under Slurm."""

import re
import sys

import pytest

from support.cluster import Launch, output_of, until
from support.marks import slow
from support.processes import ROOT
from support.soak import soak

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize(
    "job", [slow(each) for each in ("step", "sharded", "transformers", "lightning", "accelerate")]
)
def test_a_short_soak(job):
    assert "PASSED" in output_of(sys.executable, ROOT / "benchmarks/elastic/soak.py", job, "--faults=10")


@pytest.mark.slow
def test_the_manuals_command_for_slurm_outlasts_a_node(slurm, tmp_path):
    [command] = re.findall(r"^srun (?:.*\\\n)*.*", (ROOT / "docs/hosts.md").read_text(), re.MULTILINE)
    command = command.replace("-n 8", "-n 2").replace("train.py", " ".join(soak.command_of("step", tmp_path)))
    allocation = ["salloc", "--nodes=2", "--ntasks-per-node=1", "--no-kill", "bash", "-c", command]
    soak.set_last(tmp_path, 10**6)
    with Launch(*slurm, *allocation, cwd=tmp_path, STEP_SECONDS="0.05") as job:
        until(lambda: [each.processes for each in soak.steps_in(tmp_path)].count(4) > 15)
        output_of(*slurm, "scontrol", "update", "nodename=node1", "state=down", "reason=test")
        job.wait_for("in memory, on 2 processes of 1 host")
        soak.set_last(tmp_path, last := soak.steps_in(tmp_path)[-1].steps + 40)
        job.wait()
    assert soak.digests_in(tmp_path) == {soak.undisturbed("step", tmp_path / "alone", last)}
