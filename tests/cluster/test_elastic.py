"""Hosts that come and go: in namespaces whose links can be cut, and under Slurm."""

import re
import sys

import pytest

from support.cluster import digest_in, output_of
from support.marks import slow
from support.processes import ROOT

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize(
    "job", [slow(each) for each in ("step", "sharded", "transformers", "lightning", "accelerate")]
)
def test_a_short_soak(job):
    assert "PASSED" in output_of(sys.executable, ROOT / "benchmarks/elastic/soak.py", job, "--faults=10")


@pytest.mark.slow
def test_the_manuals_command_for_slurm(slurm, digest, tmp_path):
    manual = (ROOT / "docs/hosts.md").read_text()
    [command] = re.findall(r"^srun (?:.*\\\n)*.*", manual, re.MULTILINE)
    command = command.replace("-n 8", "-n 2").replace("train.py", f"{ROOT}/examples/digits.py")
    allocation = ["salloc", "--nodes=2", "--ntasks-per-node=1", "--no-kill", "bash", "-c", command]
    output = output_of(*slurm, *allocation, cwd=tmp_path)
    assert digest_in(output) == digest and "4 processes" in output
