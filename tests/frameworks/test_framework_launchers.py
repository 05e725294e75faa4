"""The two examples under real launchers, and under verify and replay."""

import re
import subprocess
import sys

import pytest

from support.processes import ROOT, free_port, samestep

pytestmark = pytest.mark.slow

LIGHTNING, ACCELERATE = (
    ROOT / "examples" / name for name in ("lightning_classifier.py", "accelerate_denoiser.py")
)
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {}"


def result_of(*command):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    ((figure, weights),) = re.findall(r"(?:accuracy|error) ([\d.]+), weights (\w{16,})", done.stdout)
    return float(figure), weights


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folders = {script: tmp_path_factory.mktemp("alone") for script in (LIGHTNING, ACCELERATE)}
    return {script: (result_of(script, "--folder", folder), folder) for script, folder in folders.items()}


def test_the_examples_learn(alone):
    assert alone[LIGHTNING][0][0] > 0.9
    assert alone[ACCELERATE][0][0] < 0.045  # The noise alone is 0.09.


@pytest.mark.parametrize(
    ("script", "launcher", "arguments"),
    [
        (LIGHTNING, "", "--devices 3"),
        (LIGHTNING, "", "--devices 2 --start-method spawn"),
        (LIGHTNING, "", "--devices 2 --start-method fork"),
        (LIGHTNING, TORCHRUN, "--devices 2"),
        (LIGHTNING, "-m samestep launch -n 2", ""),
        (ACCELERATE, TORCHRUN, ""),
        (ACCELERATE, "-m samestep launch -n 3", ""),
        (
            ACCELERATE,
            "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {}",
            "",
        ),
    ],
)
def test_a_launcher_gives_the_result_of_plain_python(alone, tmp_path, script, launcher, arguments):
    command = *launcher.format(free_port()).split(), script, "--folder", tmp_path, *arguments.split()
    assert result_of(*command) == alone[script][0]


def test_notebook_launcher_gives_it_too(alone, tmp_path):
    code = (
        "import runpy, sys, accelerate;"
        "train = runpy.run_path(sys.argv[1])['train'];"
        "accelerate.notebook_launcher(train, sys.argv[2:3], 2, use_port=sys.argv[3])"
    )
    assert result_of("-c", code, ACCELERATE, tmp_path, free_port()) == alone[ACCELERATE][0]


def test_the_other_name_of_lightning_works(alone, tmp_path):
    text = LIGHTNING.read_text().replace("lightning as L", "pytorch_lightning as L")
    (tmp_path / "other.py").write_text(text.replace("from lightning.pytorch", "from pytorch_lightning"))
    assert result_of(tmp_path / "other.py", "--folder", tmp_path, "--devices", 2) == alone[LIGHTNING][0]


@pytest.mark.parametrize("script", [LIGHTNING, ACCELERATE], ids=["lightning", "accelerate"])
def test_verify_passes_and_leaves_the_folder_alone(tmp_path, script):
    done = samestep("verify", "--processes", "1,2", script, "--folder", tmp_path / "out")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"killed on 2, resumed on 1.*same", done.stdout), done.stdout
    assert not (tmp_path / "out").exists()


def test_verify_finds_a_rate_that_follows_the_processes(tmp_path):
    text = ACCELERATE.read_text().replace("lr=0.01", "lr=0.01 * accelerator.state.num_processes")
    (tmp_path / "scaled.py").write_text(text)
    done = samestep("verify", "--processes", "1,2", tmp_path / "scaled.py", "--folder", tmp_path / "out")
    assert done.returncode == 1 and "'lr'" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("script", "step", "arguments", "origin"),
    [
        (LIGHTNING, 91, [], "the checkpoint of step 90"),
        (LIGHTNING, 3, [], "the start"),
        (ACCELERATE, 93, [], "the checkpoint of step 90"),
        (ACCELERATE, 33, ["--afresh"], "the start"),
    ],
)
def test_replay_confirms_a_step(alone, script, step, arguments, origin):
    done = samestep("replay", "--step", step, script, "--folder", alone[script][1], *arguments)
    assert f"CONFIRMED: step {step} matches" in done.stdout, done.stdout + done.stderr
    assert origin in " ".join(done.stdout.split())
