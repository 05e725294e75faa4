import re
import sys

import pytest

from support.cluster import output_of
from support.processes import ROOT

pytestmark = pytest.mark.cluster

SCRIPT = [sys.executable, ROOT / "tests/hf/script.py"]


@pytest.mark.slow
def test_a_trainer_script_under_srun(launcher, tmp_path):
    alone = output_of(*SCRIPT, tmp_path / "alone", 4)
    spread = output_of(*launcher("slurm", 2), *SCRIPT, tmp_path / "spread", 2, SAMESTEP_MICRO_BATCHES="4")
    assert "launcher slurm, 2 processes" in spread
    (expected,) = re.findall(r"weights \w{16,}", alone)
    assert re.findall(r"weights \w{16,}", spread) == [expected]
