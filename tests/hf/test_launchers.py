"""The script sets no use_cpu, so accelerate alone would take each process for the only one."""

import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import agreed_on, free_port, outcomes_on, samestep

pytestmark = pytest.mark.slow

SCRIPT = str(Path(__file__).with_name("script.py"))
FOUR = {"SAMESTEP_MICRO_BATCHES": "4"}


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
def test_a_launcher_gives_the_weights_of_plain_python(expected, tmp_path, launcher, monkeypatch):
    monkeypatch.setenv("SAMESTEP_MICRO_BATCHES", "4")
    assert weights_after("-m", *launcher.format(free_port()).split(), SCRIPT, tmp_path, 2) == expected


def test_sigterm_to_one_process_saves_and_samestep_launch_goes_on(expected, tmp_path):
    assert [outcome.status for outcome in outcomes_on(2, run_script, tmp_path, 2, 2, env=FOUR)] == [75, 75]
    assert os.listdir(tmp_path) == ["checkpoint-3"]
    assert weights_after("-m", "samestep", "launch", "-n", 1, SCRIPT, tmp_path, 2) == expected


def run_until_killed(folder, renames):
    """Each step saves, and deletes the save before."""

    def count(event, details):
        nonlocal renames
        if (
            event == "os.rename"
            and re.search(r"checkpoint-\d+'", f"{details[:2]}")
            and not (renames := renames - 1)
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    run_script(folder, 2)


def test_a_kill_during_a_save_loses_nothing(expected, tmp_path):
    from transformers import GPT2LMHeadModel

    # Before the second folder gets its name. Then, before the first loses its own.
    for renames, left in [(2, ["checkpoint-1"]), (2, ["checkpoint-1", "checkpoint-2"])]:
        first, _ = outcomes_on(2, run_until_killed, tmp_path, renames, env=FOUR | {"SAVE_STEPS": "1"})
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


def test_several_processes_need_the_number_and_the_launcher_can_give_it(expected, tmp_path):
    done = samestep("launch", "-n", 2, SCRIPT, tmp_path, 2)
    assert done.returncode == 1 and "[micro-batches]" in done.stderr and "micro_batches=4" in done.stderr
    done = samestep("launch", "-n", 2, "--micro-batches", 4, SCRIPT, tmp_path, 1)
    assert weights_in(done.stdout) == expected


def test_replay_confirms_a_step_from_a_checkpoint_and_from_the_start(tmp_path, monkeypatch):
    monkeypatch.setenv("SAVE_STEPS", "3")
    (tmp_path / "all.py").write_text(Path(SCRIPT).read_text().replace("save_total_limit=1", "seed=42"))
    assert (
        samestep("launch", "-n", 2, "--micro-batches", 4, tmp_path / "all.py", tmp_path / "out", 1).returncode
        == 0
    )
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*")}
    for step, origin in (4, "the checkpoint of step 3"), (1, "the start"):
        done = samestep("replay", "--step", step, tmp_path / "all.py", tmp_path / "out", 1)
        assert f"CONFIRMED: step {step} matches" in done.stdout, done.stdout + done.stderr
        assert origin in " ".join(done.stdout.split())
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*")} == before


def with_a_short_batch(folder, drops):
    from support.hf_cases import build, result

    if os.environ["WORLD_SIZE"] == "1":
        del os.environ["RANK"]
    arguments = {"per_device_train_batch_size": 4, "dataloader_drop_last": drops, "num_train_epochs": 1}
    found = result(build("softmax_loss", folder, 1, arguments=arguments, micro_batches=2))
    return found["digest"], found["history"][-1]["step"]


@pytest.mark.parametrize(("drops", "steps"), [(False, 4), (True, 3)])
def test_sentence_transformers_drops_the_last_batch_only_if_the_script_says_so(tmp_path, drops, steps):
    one, two = (agreed_on(size, with_a_short_batch, tmp_path / str(size), drops) for size in (1, 2))
    assert one == two and one[1] == steps
