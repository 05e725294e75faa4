"""The classifier, LoRA and diffusion examples, through `samestep verify` and to their ends."""

import pytest

from support.processes import ROOT, samestep

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("example", [["classifier.py"], ["lora.py", "--length=8"], ["diffusion.py"]], ids=str)
def test_verify_passes(tmp_path, example):
    script, *arguments = example
    # With no more steps than `verify` takes, each run also reaches the script's last line.
    command = ["verify", "-n", "1,2", "--steps=4", ROOT / "examples" / script, "--steps=4", *arguments]
    result = samestep(*command, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" same") >= 2 and "not checked" not in result.stdout
