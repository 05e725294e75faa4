import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from typer.testing import CliRunner

import samestep as ss
from samestep.cli.main import app
from support.processes import agreed_on
from support.workloads import Language, build, course


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def train(folder):
    """The digest at each checkpoint."""
    digests = {}
    with ss.init(device="cpu"):
        step, loader = build("language")
        with ss.Checkpoints(folder, step, loader, nn.Linear(2, 2), every=2) as checkpoints:
            for until in (2, 4):
                digests[until], _ = course(step, loader, until)
                checkpoints.maybe_save()
    return digests


def exported_digest(path):
    (model := Language()).load_state_dict(load_file(path))
    return ss.digest(model)


def test_inspect_lists_and_checks(tmp_path):
    train(tmp_path)
    done = command("inspect", tmp_path)
    assert (done.exit_code, done.stdout.count("whole")) == (0, 2)
    assert "Step 4 holds: Step, Loader, Linear" in done.stdout
    assert "The record ends at step 3" in done.stdout

    os.truncate(tmp_path / "step-000000004/part-00000.safetensors", 10)
    (tmp_path / "step-000000006").mkdir()
    done = command("inspect", tmp_path)
    assert done.exit_code == 1
    assert [line.split()[-1] for line in done.stdout.splitlines()[2:5]] == ["whole", "damaged", "unfinished"]
    assert "step-000000004/part-00000.safetensors has 10 bytes" in done.stdout
    assert command("inspect", tmp_path / "step-000000002").exit_code == 0
    assert command("inspect", "--quick", tmp_path).exit_code == 0


def test_inspect_needs_no_torch(tmp_path):
    train(tmp_path)
    code = "import sys; sys.modules['torch'] = None; from samestep.cli.main import app; app()"
    done = subprocess.run([sys.executable, "-c", code, "inspect", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("whole")) == (0, 2), done.stderr


def test_export_gives_what_load_state_dict_takes(tmp_path):
    folder, output = tmp_path / "run", tmp_path / "out/model.safetensors"
    digests = agreed_on(2, train, folder)
    assert command("export", folder, output).exit_code == 0
    assert exported_digest(output) == digests[4]
    assert output.stat().st_mode == (folder / "step-000000004/manifest.json").stat().st_mode
    command("export", folder, output.parent, "--step", 2)
    assert exported_digest(output) == digests[2]
    command("export", folder, tmp_path / "linear", "--object", "Linear")
    assert sorted(load_file(tmp_path / "linear")) == ["bias", "weight"]

    (folder / "step-000000004/part-00001.safetensors").unlink()
    assert "Passing over step-000000004" in command("export", folder, output).stderr
    assert exported_digest(output) == digests[2]
    assert os.listdir(output.parent) == [output.name]


def test_export_replaces_no_newer_weights_unless_it_is_told_the_step(tmp_path):
    digests, output = train(folder := tmp_path / "run"), tmp_path / "model.safetensors"
    save_file({"final": torch.ones(1)}, output)
    assert "was written later" in command("export", folder, output).stderr
    assert list(load_file(output)) == ["final"]
    os.utime(output, (0, 0))
    assert [command("export", folder, output).exit_code for _ in range(2)] == [0, 0]
    (folder / "step-000000004/part-00000.safetensors").unlink()
    done = command("export", folder, output)
    assert (done.exit_code, exported_digest(output)) == (1, digests[4]) and "is of step 4" in done.stderr
    command("export", folder, output, "--step", 2)
    assert exported_digest(output) == digests[2]


def test_part_of_a_model_is_not_exported_in_a_whole_ones_place(tmp_path, run):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    save_file(model.state_dict(), base := tmp_path / "base.safetensors")
    step = ss.Step(model, torch.optim.SGD(model[1].parameters()), lambda m, x: m(x).mean())
    loader = ss.Loader(torch.ones(4, 2), batch_size=2, micro_batches=1)
    with ss.Checkpoints(tmp_path / "run", step, loader, save_frozen=False):
        course(step, loader, 2)
    (tmp_path / "config.json").write_text("{}")
    for output, status, said in (
        (base, 1, "would be lost"),
        (tmp_path, 1, "random"),
        (tmp_path / "a", 0, "strict"),
    ):
        done = command("export", tmp_path / "run", output, "--step", 2)
        assert (done.exit_code, said in done.stderr) == (status, True), done.output


def test_export_gives_what_transformers_takes(tmp_path, run):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2))
    step = ss.Step(model, torch.optim.AdamW(model.parameters()), lambda m, x: m(x, labels=x).loss)
    loader = ss.Loader(torch.randint(50, (8, 8)), batch_size=4, micro_batches=2)
    with ss.Checkpoints(tmp_path / "run", step, loader):
        course(step, loader, 2)
    model.config.save_pretrained(tmp_path / "hub")
    command("export", tmp_path / "run", tmp_path / "hub")
    loaded, report = GPT2LMHeadModel.from_pretrained(tmp_path / "hub", output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert ss.digest(loaded) == ss.digest(model)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["inspect", "[red]absent\x1b"], "There is no checkpoint in [red]absent\\x1b."),
        (["export", "run", "--step", 3], "no checkpoint of step 3. It has steps [2, 4]"),
        (["export", "run", "--object", "linear"], "Did you mean 'Linear'?"),
        (["export", "run", "--object", "Loader"], "holds only named tensors"),
        (["export", "run", "run/.samestep-owner/model"], "run/.samestep-owner"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    train("run")
    done = command(*arguments)
    assert (done.exit_code, said in done.stderr) == (1, True), done.output
