import re
import subprocess
import sys

import pytest

from support.processes import ROOT, samestep


@pytest.mark.slow
def test_finetuning_from_image_shards_gives_one_digest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    script = [ROOT / "examples/finetune_resnet.py", "--steps=11"]
    together = samestep("launch", "-n", 2, *script)
    alone = subprocess.run([sys.executable, *script], capture_output=True, text=True)
    assert alone.returncode == together.returncode == 0, alone.stderr + together.stderr
    first, second = (re.findall(r"(?:loss|accuracy|digest) (\S+)", run.stdout) for run in (alone, together))
    assert first == second
    loss_before, loss_after, _, digest = first
    assert float(loss_after) < float(loss_before) - 0.1
    assert len(digest) == 64
