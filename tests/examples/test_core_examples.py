"""The digits and GPT-2 examples, as a user starts them."""

import re
import subprocess
import sys

import pytest

from support.processes import ROOT, samestep


def alone_and_on_2(example, *arguments):
    """What the example printed, less the line that names the launcher."""
    script = ROOT / "examples" / example
    alone = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    together = samestep("launch", "-n", 2, script, *arguments)
    assert alone.returncode == together.returncode == 0, alone.stderr + together.stderr
    first, second = (
        re.findall(r"^(?:step|accuracy|held-out|digest) .*", r.stdout, re.M) for r in (alone, together)
    )
    assert first == second
    assert re.fullmatch(r"digest [0-9a-f]{64}", first[-1])
    return first


@pytest.mark.slow
def test_digits():
    assert float(alone_and_on_2("digits.py")[-2].removeprefix("accuracy ")) >= 0.95


@pytest.mark.slow
def test_finetune_gpt2():
    lines = alone_and_on_2("finetune_gpt2.py", "--steps=3", "--micro-batches=2", "--tokens=24")
    before, after = (float(line.split()[-1]) for line in lines if line.startswith("held-out"))
    assert after < before - 0.1


@pytest.mark.slow
def test_contrastive():
    before, after = (
        float(line.split()[-1]) for line in alone_and_on_2("contrastive.py") if "matched" in line
    )
    assert after > max(0.3, 3 * before)


@pytest.mark.slow
def test_simclr():
    first, *_, last = (float(line.split()[-1]) for line in alone_and_on_2("simclr.py")[:-1])
    assert last < first - 0.5
