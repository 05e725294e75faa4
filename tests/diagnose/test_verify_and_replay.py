"""`verify` finds planted faults, and `replay` leads from a step to its samples."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import samestep as ss
from samestep.cli.main import app
from samestep.diagnose.audit import child, confine, replay, verify
from samestep.diagnose.audit.sandbox import sandboxed
from support.processes import outcomes_on, run_on, samestep

SCRIPT = str(Path(__file__).with_name("planted.py"))


def observe_in_forks(command, processes, folder, orders, sandbox, on_start=None):
    """`script_run.observe`, less the seconds that each fresh interpreter takes to import torch."""
    folder.mkdir()
    outcomes = outcomes_on(processes, observed, command, folder, orders)
    statuses = {outcome.status for outcome in outcomes}
    # A process may notice another's kill, and end with a report, just before its own.
    assert statuses == {0} if orders.get("kill_at") is None else statuses - {1} == {-9}, outcomes
    traces = [folder / str(rank) for rank in range(processes)]
    return [
        list(map(json.loads, trace.read_text().splitlines())) if trace.exists() else [] for trace in traces
    ]


def observed(command, folder, orders):
    sys.argv = ["child", json.dumps({**orders, "trace": str(folder / os.environ["RANK"])}), *command]
    child.main()


@pytest.fixture
def command(monkeypatch):
    for module in (verify, replay):
        monkeypatch.setattr(module, "observe", observe_in_forks)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def table(output):
    return {
        row[0]: row[1:] for line in output.splitlines() if len(row := re.split(r" {3,}", line.strip())) > 1
    }


def contents(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


def train(*arguments):
    sys.argv = [SCRIPT, *map(str, arguments)]
    runpy.run_path(SCRIPT)


@pytest.mark.slow
def test_the_real_command_passes_a_sound_script_and_leaves_its_files_alone(tmp_path):
    run_on(2, train, "two parts", tmp_path)
    before = contents(tmp_path)
    done = samestep("verify", SCRIPT, "two parts", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = table(done.stdout)
    assert list(rows) == ["run", "1 process", "2 processes", "killed on 2, resumed on 1"]
    assert rows["2 processes"] == rows["killed on 2, resumed on 1"] == ["6", rows["1 process"][1], "same"]
    done = samestep("replay", "--step", 7, SCRIPT, "two parts", tmp_path)
    assert "from the checkpoint of step 6" in done.stdout
    assert "CONFIRMED: step 7 matches" in done.stdout
    assert contents(tmp_path) == before


WRITING = """
import os, subprocess, sys, torch, samestep as ss
from safetensors.torch import save_file
with ss.init(device="cpu") as run:
    model = torch.nn.Linear(1, 1)
    step = ss.Step(model, torch.optim.SGD(model.parameters()), lambda m, x: m(x).mean())
    loader = ss.Loader(torch.load("data.pt"), batch_size=2, micro_batches=2)
    with ss.Checkpoints("run", step, loader) as checkpoints:
        for batch in loader.repeat(steps=3):
            step(batch)
            if run.is_main:
                torch.save(model.state_dict(), "model.pt")
                assert "weight" in torch.load("model.pt")
                save_file(model.state_dict(), os.path.abspath(sys.argv[1]))
                subprocess.run("echo more >> log; rm -f notes; mkdir -p new", shell=True, check=True)
            checkpoints.maybe_save()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder of the user's, which is the current one."""
    monkeypatch.chdir(tmp_path)
    torch.save(torch.ones(4, 1), "data.pt")
    for name in ("model.pt", "model.safetensors", "log", "notes", "train.py"):
        Path(name).write_text(WRITING)
    return tmp_path


@pytest.mark.slow
def test_the_real_command_leaves_alone_whatever_the_script_writes(project):
    before = contents(project)
    done = samestep("verify", "-n", 1, "train.py", "model.safetensors")
    assert contents(project) == before and not Path("new").exists()
    if "may only read" not in done.stderr:  # Where namespaces are not allowed.
        assert (done.returncode, table(done.stdout)["killed on 1, resumed on 1"][-1]) == (0, "same"), (
            done.stderr
        )


def test_a_folder_is_renamed_only_in_the_scripts_view_or_the_way_out_is_given(project):
    Path("results").mkdir()
    Path("rename.py").write_text("import os; os.rename('results', 'earlier'); raise SystemExit('renamed')")
    done = samestep("verify", "-n", 1, "rename.py")
    assert "\nrenamed" in done.stderr or "--in-place" in done.stderr
    assert Path("results").exists() and not Path("earlier").exists()


def test_without_an_overlay_a_write_fails(project, monkeypatch):
    monkeypatch.setattr(confine, "READY", None)
    if not confine.can_forbid():
        pytest.skip("no Landlock")
    before = contents(project)
    (scratch := project / "scratch").mkdir()
    with sandboxed([], scratch, in_place=False) as sandbox:
        writes = (
            "cat log > scratch/copy; mktemp; echo > log; rm notes; mv model.pt other; truncate -s0 data.pt"
        )
        subprocess.run([*sandbox.prefix, shutil.which("sh"), "-c", writes], capture_output=True)
    assert (scratch / "copy").read_text() == WRITING
    shutil.rmtree(scratch)
    assert contents(project) == before


@pytest.mark.slow
def test_the_real_command_finds_an_order_taken_from_a_set(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    done = samestep("verify", "-n", 1, SCRIPT, "set order")
    assert done.returncode == 1
    assert table(done.stdout)["1 process again"][-1] == "differs at step 0: data"
    assert "Sort sets" in done.stdout


@pytest.mark.slow
def test_a_script_that_fails_is_shown_as_text():
    done = samestep("verify", "-n", 2, SCRIPT, "crash")
    assert done.returncode == 1
    assert "The script failed on rank" in done.stderr
    assert "[bold]planted" in done.stderr
    assert "\x1b" not in done.stderr


RESUMED = "killed on 2, resumed on 1"


@pytest.mark.parametrize(
    ("fault", "run", "step", "what", "cause"),
    [
        ("unseeded", "1 process again", 0, "data: micro-batch 0 has the same samples", "that is not seeded"),
        (
            "counts calls",
            "2 processes",
            0,
            "data: micro-batch 2 has the same samples",
            "such as a counter",
        ),
        ("rank", "2 processes", 0, "forward: micro-batch 2 has the same data", "loss_fn reads the rank"),
        ("hook", "2 processes", 0, "gradient: micro-batch 2 .* gradient for '0.bias'\\.", "a gradient hook"),
        ("optimizer", "2 processes", 0, "update: .* '0.weight' and 3 more", "shard_optimizer=False"),
        ("lr", "2 processes", 0, "start: .* 'lr' of parameter group 0", "scale the learning rate"),
        ("counter", RESUMED, 3, "forward: micro-batch 0", "state outside the checkpoint"),
        (
            "own schedule",
            RESUMED,
            4,
            "start: .* 'lr' of parameter group 0",
            "a count of the loop's own",
        ),
        ("islice", RESUMED, 5, "steps: step 5 of Step 1 ran, where nothing", "the loop's position"),
    ],
)
def test_planted_faults(command, tmp_path, fault, run, step, what, cause):
    done = command("verify", "-n", "1,2", SCRIPT, fault, *[tmp_path / "real"] * (run == RESUMED))
    assert done.exit_code == 1
    assert f"FAILED: '{run}' first differs from '1 process' at step {step}." in done.stdout
    assert re.search(f"What differs: {what}", done.stdout), done.stdout
    assert cause in done.stdout.partition("Likely cause")[2]


@pytest.mark.parametrize(("saves", "reason"), [(False, "has no Checkpoints"), (True, "saved nothing")])
def test_a_resume_that_cannot_be_tried_is_not_called_the_same(command, tmp_path, saves, reason):
    done = command("verify", "-n", 1, SCRIPT, "never saves", *[tmp_path] * saves)
    assert done.exit_code == 0
    assert f"not checked: the script {reason}" in done.stdout
    assert table(done.stdout)["1 process again"][-1] == "same"


@pytest.mark.parametrize("form", ["own loop", "batch loss"])
def test_the_other_forms_of_a_step_are_verified_and_replayed(command, tmp_path, form):
    done = command("verify", "-n", "1,3", SCRIPT, form, tmp_path)
    assert done.exit_code == 0, done.stdout
    assert table(done.stdout)["killed on 3, resumed on 1"][-1] == "same"
    run_on(2, train, form, tmp_path)
    assert "CONFIRMED: step 7 matches" in command("replay", "--step", 7, SCRIPT, form, tmp_path).stdout


def test_a_script_with_no_step_and_a_bad_count(command, tmp_path):
    (script := tmp_path / "empty.py").touch()
    done = command("verify", script)
    assert (done.exit_code, "without calling a samestep.Step" in done.stderr) == (1, True)
    assert command("verify", "-n", "1,two", script).exit_code == 2


def where_the_spoiled_sample_is(first_step):
    plan = ss.Plan(48, batch_size=12, micro_batches=4, seed=1)
    for step in range(first_step, first_step + 4):
        for number, indices in enumerate(plan.indices(step)):
            if 13 in indices:
                return step, str(number), " ".join(map(str, indices))
    raise AssertionError("An epoch holds every sample.")


def test_replay_leads_from_a_spike_to_its_samples(command, tmp_path):
    run_on(3, train, "spike", tmp_path)
    step, number, samples = where_the_spoiled_sample_is(0)
    shutil.rmtree(tmp_path / "step-000000003")  # Pruning kept it, as the last before the spike.
    done = command("replay", "--step", step, SCRIPT, "spike", tmp_path)
    assert done.exit_code == 0
    assert "from the start" in done.stdout
    assert f"CONFIRMED: step {step} matches" in done.stdout
    rows = table(done.stdout)
    assert rows[number][-1] == samples
    others = [rows[other] for other in "0123" if other != number]
    assert all(float(rows[number][column]) > 100 * float(row[column]) for row in others for column in (0, 1))


@pytest.fixture(scope="module")
def with_nan(tmp_path_factory):
    run_on(4, train, "nan", folder := tmp_path_factory.mktemp("nan"))
    return folder


def test_replay_leads_from_a_nan_to_its_samples(command, with_nan):
    step, number, samples = where_the_spoiled_sample_is(4)
    assert (
        f"not finite at 2 step(s), first at: {where_the_spoiled_sample_is(0)[0]}, {step}."
        in command("inspect", with_nan).stdout
    )
    done = command("replay", "--step", step, SCRIPT, "nan", with_nan)
    assert f"The update was skipped: micro-batch {number} has a loss of nan" in done.stdout
    assert [row for row in table(done.stdout).values() if row[0] == "nan"] == [
        ["nan", "nan", "2.bias", samples]
    ]
    assert "CONFIRMED" in done.stdout


def test_replay_of_a_changed_script_is_a_mismatch(command, with_nan):
    done = command("replay", "--step", 7, SCRIPT, "counts calls", with_nan)
    assert done.exit_code == 1
    assert "MISMATCH: step 6 gave" in done.stdout


def test_replay_says_what_it_lacks(command, with_nan, tmp_path):
    shutil.copytree(with_nan / "record", tmp_path / "pruned/record")
    for arguments, said in [
        ((10**9, SCRIPT, "nan", tmp_path / "pruned"), "ends at step 7"),
        ((8, SCRIPT, "nan", with_nan), "did not take step 8"),
        ((1, SCRIPT, "nan", tmp_path / "absent"), "has no step record"),
        ((1, SCRIPT, "nan"), "in no Checkpoints"),
    ]:
        done = command("replay", "--step", *arguments)
        assert (done.exit_code, said in done.stderr) == (1, True), done.output
    assert not (tmp_path / "absent").exists()
