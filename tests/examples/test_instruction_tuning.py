import re

import pytest

from support.processes import ROOT, samestep


@pytest.mark.slow
def test_a_killed_run_resumes_on_another_size_to_the_unbroken_runs_digest(tmp_path):
    def launch(size, out, *more):
        script = ROOT / "examples/instruction_tuning.py"
        options = ["--steps=4", "--every=2", "--length=32", f"--out={tmp_path / out}", *more]
        result = samestep("launch", "-n", size, script, *options)
        return result.stdout + result.stderr

    killed = launch(2, "cut", "--kill-at=3")
    assert "step 2 loss" in killed and "digest" not in killed, killed
    resumed, unbroken = launch(3, "cut"), launch(1, "whole")
    assert "starting at step 2 on 3" in resumed and "PromiseWarning" not in resumed, resumed
    assert re.search(r"digest \w+", resumed)[0] in unbroken


@pytest.mark.slow
def test_grpo_raises_the_reward(tmp_path):
    result = samestep("launch", "-n", 2, ROOT / "examples/grpo.py", "--steps=10", f"--out={tmp_path}")
    assert (found := re.search(r"(\S+) before, (\S+) after", result.stdout)), result.stdout + result.stderr
    assert float(found[2]) > float(found[1]) + 0.1
