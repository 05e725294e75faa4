import json
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from typer.testing import CliRunner

from samestep.cli.main import app
from samestep.order.ranking import read_rows
from support.analyzer import SCORES

INDEXES = Path(__file__).parents[1] / "data/deepspeed"
SCRIPT = """
import os, random
from pathlib import Path
from support.analyzer import SCORES

table = list(zip(*SCORES.values()))
length, rarity = (lambda row: row[0]), (lambda row: row[1])
noise = lambda row: random.randrange(1000)
half = lambda row: row[0] / 2
slow = lambda step: min(step, 64)

def numbers():
    return range(1000)

def fragile(number):
    assert number != int(os.environ["FAIL_AT"])
    with open("scored", "a") as log:
        print(number, file=log)
    return number % 7 + int(os.environ.get("SHIFT", 0))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("my.py").write_text(SCRIPT)


def curriculum(arguments, status=0):
    result = CliRunner().invoke(app, ["curriculum", *arguments.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def rows(prefix):
    return [array.tolist() for array in read_rows(str(prefix))]


def test_analyze_writes_what_deepspeed_does_on_any_number_of_processes():
    for n in (1, 2):
        output = curriculum(
            f"analyze my.py:table -m my.py:length -m rarity=my.py:rarity -m my.py:noise -o {n} -n {n}"
        )
        assert "length: 300 samples, from 4 to 64" in output
        for name in SCORES:
            for kind in ("index_to_sample", "index_to_metric", "sample_to_metric"):
                assert rows(f"{n}/{name}/{name}_{kind}") == rows(INDEXES / f"{name}/{name}_{kind}")
    assert rows("1/noise/noise_sample_to_metric") == rows("2/noise/noise_sample_to_metric")


def test_analyze_resumes_unless_the_metric_changed(monkeypatch):
    command = "analyze my.py:numbers -m my.py:fragile -o out -n 1"
    monkeypatch.setenv("FAIL_AT", "800")
    with pytest.raises(AssertionError, match="the sample at index 800"):
        curriculum(command)
    monkeypatch.setenv("FAIL_AT", "-1")
    monkeypatch.setenv("SHIFT", "1")
    assert "has changed since the analysis was interrupted" in curriculum(command, 1)
    monkeypatch.delenv("SHIFT")
    Path("scored").unlink()
    curriculum(command)
    assert len(Path("scored").read_text().split()) < 300
    assert np.array_equal(rows("out/fragile/fragile_sample_to_metric")[0], np.arange(1000) % 7)


def test_two_analyses_do_not_share_a_folder():
    with FileLock("out/.lock"):
        assert "Another analysis is writing" in curriculum("analyze my.py:table -m my.py:length -o out", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("my.py:tabel -m my.py:length", "Did you mean 'table'"),
        ("my.py -m my.py:length", "as file.py:name or module:name"),
        ("absent.py:table -m my.py:length", "No such file"),
        ("my.py:table -m math:absent", "Cannot find math:absent"),
        ("my.py:table -m my.py:half", "for the sample at index 0, and the index files hold"),
        ("my.py:table -m ../up=my.py:length", "'../up' will not do"),
        ("my.py:table -m a=my.py:length -m a=my.py:rarity", "Two metrics have the same name"),
    ],
)
def test_bad_input_ends_with_its_cause(arguments, message):
    assert message in curriculum(f"analyze {arguments} -o out", 1)


def test_show_plots_the_schedule_and_the_eligible_share():
    limits = {"min_difficulty": 0, "max_difficulty": 64}
    length = {
        **{
            f"index_to_{kind}_path": f"{INDEXES}/length/length_index_to_{kind}"
            for kind in ("sample", "metric")
        },
        "difficulty_type": "value",
        "clustering_type": "schedule_based",
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": 9, "difficulty_step": 1},
    }
    free = {"clustering_type": "single_cluster", "schedule_type": "custom"}
    metrics = {"length": {**limits, **length}, "[red]": {**limits, **free}}
    Path("ds.json").write_text(json.dumps({"enabled": True, "curriculum_metrics": metrics}))
    lines = [
        line.split() for line in curriculum("show ds.json --rows 3 --custom [red]=my.py:slow").splitlines()
    ]
    assert lines[0] == ["step", "length", "[red]", "eligible"]
    assert lines[1] == ["1", "7", "#", "1", f"{(SCORES['length'] <= 7).mean():.1%}", "#"]
    assert lines[3] == ["64", "64", "#" * 12, "64", "#" * 12, "100.0%", "#" * 12]
    assert "needs a function of the step" in curriculum("show ds.json", 1)
