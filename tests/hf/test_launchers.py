"""The script sets no use_cpu, so accelerate alone would take each process for the only one."""

import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import free_port, outcomes_on, samestep

pytestmark = pytest.mark.slow

SCRIPT = str(Path(__file__).with_name("script.py"))


def weights_in(output):
    (found,) = re.findall(r"weights (\w{16,})", output)
    return found


def weights_after(*command):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return weights_in(done.stdout)


def run_script(*arguments):
    sys.argv = [SCRIPT, *map(str, arguments)]
    runpy.run_path(SCRIPT, run_name="__main__")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return weights_after(SCRIPT, tmp_path_factory.mktemp("alone"), 4)


@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {}",
        "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {}",
    ],
    ids=["torchrun", "accelerate"],
)
def test_a_launcher_gives_the_weights_of_plain_python(expected, tmp_path, launcher):
    assert weights_after("-m", *launcher.format(free_port()).split(), SCRIPT, tmp_path, 2) == expected


def test_sigterm_to_one_process_saves_and_samestep_launch_goes_on(expected, tmp_path):
    assert [outcome.status for outcome in outcomes_on(2, run_script, tmp_path, 2, 2)] == [75, 75]
    assert os.listdir(tmp_path) == ["checkpoint-3"]
    assert weights_after("-m", "samestep", "launch", "-n", 1, SCRIPT, tmp_path, 2) == expected


def run_until_killed(folder, renames):
    """Each step saves, and deletes the save before."""

    def count(event, details):
        nonlocal renames
        if event == "os.rename" and "checkpoint-" in f"{details[:2]}" and not (renames := renames - 1):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    run_script(folder, 2)


def test_a_kill_during_a_save_loses_nothing(expected, tmp_path):
    from transformers import GPT2LMHeadModel

    # Before the second folder gets its name. Then, before the first loses its own.
    for renames, left in [(2, ["checkpoint-1"]), (2, ["checkpoint-1", "checkpoint-2"])]:
        first, _ = outcomes_on(2, run_until_killed, tmp_path, renames, env={"SAVE_STEPS": "1"})
        assert first.status == -signal.SIGKILL, first.output
        assert sorted(folder.name for folder in tmp_path.glob("checkpoint-*")) == left
        assert not GPT2LMHeadModel.from_pretrained(tmp_path / left[-1], output_loading_info=True)[1][
            "missing_keys"
        ]
    assert weights_after(SCRIPT, tmp_path, 1) == expected


def test_verify_passes_and_leaves_the_output_alone(tmp_path):
    done = samestep("verify", "--processes", "1,2", SCRIPT, tmp_path / "out", 1)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"killed on 2, resumed on 1.*same", done.stdout), done.stdout
    assert not (tmp_path / "out").exists()
