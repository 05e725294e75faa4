"""What an `output_dir` holds, what reads it, and what may replace it."""

import json
import os
import time
from contextlib import nullcontext

import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

import samestep as ss
from samestep.checkpoint.format.manifest import read_manifest
from samestep.checkpoint.store.folder import Folder, Slot
from samestep.cli.main import app
from samestep.hf import world
from support.hf_cases import Calling, build, result, weights
from sweeps.architectures import build as architecture


@pytest.fixture(autouse=True)
def leaving():
    yield
    world.leave()


def short(folder, arguments=(), **options):
    arguments = {"max_steps": 4, "save_steps": 2, "eval_strategy": "no", **dict(arguments)}
    return build("causal", folder, 2, arguments=arguments, compute_metrics=None, **options)


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    return done.exit_code, " ".join(done.output.split())


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.glob("checkpoint-*/**/*") if path.suffix == ".safetensors"
    }


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_the_weights_are_stored_once(tmp_path, name):
    def trainer(folder):
        transformers.set_seed(0)
        return short(folder, model=architecture(name)[0])

    expected, folder = result(trainer(tmp_path)), tmp_path / "causal/checkpoint-2"
    stored = load_file(folder / "step-000000002/part-00000.safetensors")
    assert [name for name in stored if name.startswith("Step/model/")] == []
    assert result(trainer(tmp_path / "resumed"), folder) == expected


def test_inspect_and_export_take_the_output_dir(tmp_path):
    (trainer := short(tmp_path)).train()
    status, shown = command("inspect", folder := tmp_path / "causal")
    assert status == 0 and shown.count("whole") == 2 and "checkpoint-2" in shown and "checkpoint-4" in shown
    assert "The record ends at step 3" in shown
    assert command("export", folder, tmp_path / "last.safetensors")[0] == 0
    torch.testing.assert_close(
        load_file(tmp_path / "last.safetensors"), trainer.model.state_dict(), atol=0, rtol=0
    )
    status, shown = command("export", folder / "checkpoint-4", folder / "checkpoint-4")
    assert status == 1 and "has these weights already" in shown


def test_damage_to_the_models_file_is_found(tmp_path):
    short(tmp_path).train()
    path = tmp_path / "causal/checkpoint-4/model.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    status, shown = command("inspect", tmp_path / "causal")
    assert status == 1 and "damaged" in shown
    with pytest.raises(ss.CheckpointError, match=r"model\.safetensors does not match its checksum"):
        short(tmp_path).train(True)


@pytest.mark.parametrize("path", ["../model.safetensors", "/model.safetensors", "a/../../model.safetensors"])
def test_a_manifest_names_no_file_outside_its_folder(tmp_path, path):
    short(tmp_path, {"max_steps": 1}).train()
    folder = Folder(tmp_path / "causal/checkpoint-1")
    manifest = read_manifest(folder, Slot(1))
    manifest.beside = json.loads(json.dumps(manifest.beside).replace("model.safetensors", path))
    folder.write(f"{Slot(1)}/manifest.json", manifest.to_bytes())
    with pytest.raises(ss.CheckpointError, match="files beside it is malformed"):
        read_manifest(folder, Slot(1))


@pytest.mark.parametrize("earlier", ["stock", "other weights", "only the model"])
def test_a_fresh_run_replaces_no_other_runs_folder(tmp_path, earlier):
    first = short(tmp_path, {"save_only_model": earlier == "only the model"}, stock=earlier == "stock")
    first.model.lm_head.weight.data.mul_(2)
    first.train()
    before = contents(tmp_path / "causal")
    for _ in range(2):
        with pytest.raises(ss.PromiseError, match=r"\[other-run\]"):
            short(tmp_path, {"save_total_limit": 1}).train()
    assert contents(tmp_path / "causal") == before != {}


def test_the_same_run_begun_again_keeps_the_checkpoints_that_are_ahead_of_it(tmp_path):
    def crash(_, step):
        assert step < 3

    short(tmp_path, {"save_total_limit": 1}).train()
    with pytest.raises(AssertionError):
        short(tmp_path, {"save_total_limit": 1}, callbacks=[Calling("on_step_end", crash)]).train()
    assert {"checkpoint-2", "checkpoint-4"} <= set(os.listdir(tmp_path / "causal"))


def test_a_second_train_sets_the_firsts_checkpoints_aside(tmp_path):
    (trainer := short(tmp_path)).train()
    before = (tmp_path / "causal/checkpoint-4/model.safetensors").read_bytes()
    trainer.train()
    assert (tmp_path / "causal/earlier-1/checkpoint-4/model.safetensors").read_bytes() == before
    assert (tmp_path / "causal/checkpoint-4/model.safetensors").read_bytes() != before


def test_a_resume_keeps_no_clock_reading_and_refuses_state_that_has_no_holder(tmp_path):
    class Late(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.began = time.time()
            self.average = None

        def on_step_end(self, *_, model, **__):
            assert self.began >= built
            self.average = self.average or (torch.nn.Linear(2, 2) if is_late else 1)

    for is_late in False, True:
        built = time.time()
        short(tmp_path / str(is_late), callbacks=[Late()]).train()
        built, trainer = time.time(), short(tmp_path / "resumed" / str(is_late), callbacks=[Late()])
        with pytest.raises(ss.PromiseError, match=r"Late 0\.average") if is_late else nullcontext():
            trainer.train(tmp_path / f"{is_late}/causal/checkpoint-2")


def test_a_resume_that_would_lack_a_callbacks_hook_is_refused(tmp_path):
    def register(model, step):
        if step == 1:
            model.lm_head.register_forward_hook(lambda *call: call[2] / 2)

    short(tmp_path, callbacks=[Calling("on_step_end", register)]).train()
    with pytest.raises(ss.PromiseError, match="hooks on the model that this one lacks"):
        short(tmp_path, callbacks=[Calling("on_step_end", register)]).train(tmp_path / "causal/checkpoint-2")


def test_a_callbacks_limit_on_the_norm_holds(tmp_path):
    found = []
    for stock in True, False:
        trainer = short(tmp_path / str(stock), {"optim": "sgd"}, stock=stock, dropout=0)
        trainer.add_callback(
            Calling("on_step_end", lambda _, __, args=trainer.args: setattr(args, "max_grad_norm", 0.01))
        )
        trainer.train()
        found.append(weights(trainer.model))
    torch.testing.assert_close(*found, atol=1e-6, rtol=0)


def test_running_out_of_memory_in_a_sharded_backward_says_so(tmp_path):
    def hungry(_):
        raise torch.OutOfMemoryError("no more memory")

    trainer = short(tmp_path, {"fsdp": True})
    trainer.model.transformer.h[0].ln_1.register_forward_hook(
        lambda *call: call[2].register_hook(hungry) and None
    )
    with pytest.raises(torch.OutOfMemoryError, match="no more memory"):
        trainer.train()
