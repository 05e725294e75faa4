"""What users of the stock Trainer rely on, in the test's own process."""

import dataclasses
import inspect
import os
import signal
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

import samestep as ss
from samestep import hf
from samestep.cli.main import app
from samestep.hf import fields, world
from support.hf_cases import build, gpt2, result, weights
from sweeps.architectures import build as architecture


@pytest.fixture(autouse=True)
def leaving():
    yield
    world.leave()


def short(folder, **options):
    arguments = {"max_steps": 4, "save_steps": 2} | options.pop("arguments", {})
    return build("causal", folder, 2, arguments=arguments, **options)


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen, self.norms = [], []
        for name in dir(transformers.TrainerCallback):
            if name.startswith("on_"):
                setattr(self, name, lambda *given, name=name, **named: self.see(name, *given, **named))

    def see(self, name, args, state, control, model, **_):
        self.seen.append((name, state.global_step, state.epoch))
        if name == "on_pre_optimizer_step":
            self.norms += [parameter.grad.norm().item() for parameter in model.parameters()]


class At(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action(control)


def test_callbacks_see_the_stock_events_and_gradients(tmp_path):
    theirs, ours = Events(), Events()
    for stock, events in [(True, theirs), (False, ours)]:
        skip = At(2, lambda control: setattr(control, "should_epoch_stop", True))
        arguments = {"max_steps": -1, "eval_on_start": True, "per_device_train_batch_size": 5}
        trainer = short(tmp_path / str(stock), stock=stock, dropout=0, arguments=arguments)
        trainer.add_callback(events)
        trainer.add_callback(skip)
        trainer.train()
        trainer.predict(trainer.eval_dataset)
    assert ours.seen == theirs.seen
    assert ours.norms == pytest.approx(theirs.norms, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"eval_do_concat_batches": False, "include_for_metrics": ["inputs", "loss"]},
        {"batch_eval_metrics": True},
    ],
)
def test_compute_metrics_gets_what_the_stock_trainer_gives(tmp_path, arguments):
    calls = {True: [], False: []}
    for stock, seen in calls.items():

        def compute(prediction, compute_result=True, seen=seen):
            seen.append((*prediction, compute_result))
            return {}

        trainer = short(tmp_path, stock=stock, arguments=arguments, compute_metrics=compute)
        seen.append(trainer.evaluate()["eval_loss"])
    torch.testing.assert_close(calls[False], calls[True])


@pytest.mark.parametrize("limit", [1, 2])
def test_folders_load_rotate_and_keep_the_best(tmp_path, limit):
    trainer = build("best_and_early", tmp_path, arguments={"save_total_limit": limit})
    trainer.train()
    folder = tmp_path / "best_and_early"
    assert sorted(os.listdir(folder)) == ["checkpoint-2", "checkpoint-5"][:limit]
    best = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "checkpoint-2")
    assert ss.digest(best) == ss.digest(trainer.model)


def test_sigterm_saves_and_the_run_goes_on_from_there(tmp_path):
    expected = result(short(tmp_path / "whole"))
    arguments = {"save_strategy": "no", "save_only_model": True, "enable_jit_checkpoint": True}
    stopping = At(3, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="75"):
        short(tmp_path, arguments=arguments, callbacks=[stopping]).train()
    assert os.listdir(tmp_path / "causal") == ["checkpoint-3"]
    assert result(short(tmp_path), True) == expected


def test_a_save_that_breaks_off_at_any_rename_leaves_only_whole_folders(tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def rename(path, target, real=Path.rename):
        moved = real(path, target)
        for folder in (tmp_path / "causal").glob("checkpoint-*"):
            assert load_file(folder / "model.safetensors")
            assert (folder / "trainer_state.json").exists()
            assert CliRunner().invoke(app, ["inspect", str(folder)]).exit_code == 0
        if Path(target).parent.name == "replaced":
            raise Killed
        return moved

    expected = result(short(tmp_path / "whole"))["digest"]
    monkeypatch.setattr(Path, "rename", rename)
    short(tmp_path, arguments={"save_total_limit": 1}).train()
    # A second run replaces the only folder, and is caught with neither in its place.
    with pytest.raises(Killed):
        short(tmp_path, arguments={"save_steps": 4}).train()
    assert not list((tmp_path / "causal").glob("checkpoint-*"))
    assert result(short(tmp_path), True)["digest"] == expected


@pytest.mark.parametrize("first_is_stock", [True, False])
def test_either_trainer_goes_on_from_the_others_folder(tmp_path, first_is_stock):
    first = short(tmp_path, stock=first_is_stock, dropout=0)
    first.train()
    folder = tmp_path / "causal/checkpoint-2"
    if not first_is_stock:
        with pytest.raises(FileNotFoundError, match=r"optimizer\.pt"):
            short(tmp_path / "too early", stock=True).train(str(folder))
        assert CliRunner().invoke(app, ["export", str(folder), str(folder), "--optimizer"]).exit_code == 0
    second = short(tmp_path / "second", stock=not first_is_stock, dropout=0)
    result(second, str(folder))
    torch.testing.assert_close(weights(second.model), weights(first.model), atol=1e-5, rtol=0)


def test_tensors_that_the_files_rename_or_split_are_loaded(tmp_path):
    def trainer(folder, stock=False, **arguments):
        transformers.set_seed(0)
        model = architecture("mixtral")[0]
        model.router_aux_loss_coef = 0  # Which the stock Trainer counts once for each micro-batch.
        return short(tmp_path / folder, stock=stock, model=model, compute_metrics=None, arguments=arguments)

    (theirs := trainer("stock", stock=True)).train()
    (ours := trainer("ours")).train(str(tmp_path / "stock/causal/checkpoint-2"))
    torch.testing.assert_close(weights(ours.model), weights(theirs.model), atol=1e-5, rtol=0)

    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    first_is_best = {"metric_for_best_model": "order", "greater_is_better": False}
    ours = trainer("best", **evaluating, **first_is_best)
    ours.compute_metrics = lambda _: {"order": ours.state.global_step}
    ours.train()
    best = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "best/causal/checkpoint-2")
    assert ss.digest(ours.model) == ss.digest(best)


def test_a_resume_of_another_run_is_refused(tmp_path):
    short(tmp_path).train()
    folder = tmp_path / "causal/checkpoint-2"
    with pytest.raises(ss.CheckpointError, match=r"micro_batches was 2 and is now 3.*Trainer\(\.\.\., allow"):
        short(tmp_path, micro_batches=3).train(folder)
    with pytest.raises(ss.CheckpointError, match="per_device_train_batch_size was 2 and is now 3"):
        short(tmp_path, arguments={"per_device_train_batch_size": 3}).train(folder)
    with pytest.raises(ss.PromiseError, match=r"Trainer\(\.\.\., allow_changes=\[.schedule"):
        short(tmp_path / "longer", arguments={"max_steps": 5}).train(folder)
    with pytest.raises(ss.PromiseError, match="Mixed precision was 'no' and is now 'bf16'"):
        short(tmp_path / "narrow", arguments={"bf16": True, "use_cpu": True}).train(folder)
    result(short(tmp_path / "longer", arguments={"max_steps": 5}, allow_changes=["schedule"]), folder)
    result(short(tmp_path / "anew", micro_batches=3, arguments={"ignore_data_skip": True}), folder)
    short(tmp_path, arguments={"save_only_model": True}).train()
    with pytest.raises(ss.PromiseError, match=r"no optimizer\.pt"):
        short(tmp_path).train(folder)


@pytest.mark.parametrize(("calls", "message"), [(0, "not at all"), (2, "more than once")])
def test_a_training_step_with_its_own_backward_is_refused(tmp_path, calls, message):
    class OwnBackward(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.compute_loss(model, inputs).backward() if not calls else None
            for _ in range(calls):
                self.accelerator.backward(self.compute_loss(model, inputs))

    with pytest.raises(RuntimeError, match=f"called self.accelerator.backward {message}"):
        short(tmp_path, kind=OwnBackward).train()


def test_gradients_that_only_the_stock_trainer_would_clip_are_refused(tmp_path):
    trainer = short(tmp_path)
    trainer.optimizer = torch.optim.AdamW(trainer.model.transformer.h.parameters())
    with pytest.raises(ss.PromiseError, match=r"transformer\.wte\.weight gets a gradient"):
        trainer.train()


def test_adafactors_own_rate_is_logged_as_by_the_stock_trainer(tmp_path):
    rates = []
    for stock in True, False:
        trainer = short(tmp_path / str(stock), stock=stock, dropout=0)
        trainer.optimizer = transformers.Adafactor(trainer.model.parameters(), warmup_init=True)
        trainer.lr_scheduler = transformers.optimization.AdafactorSchedule(trainer.optimizer)
        rates.append([entry["learning_rate"] for entry in result(trainer)["history"] if "loss" in entry])
    assert rates[1] == pytest.approx(rates[0], rel=1e-3, abs=0) and all(rates[0])


def test_a_sampler_with_its_own_generator_resumes_in_a_late_epoch(tmp_path):
    class Drawing(transformers.Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return torch.utils.data.SubsetRandomSampler(range(4), torch.Generator().manual_seed(0))

    arguments = {"max_steps": 6, "save_steps": 4, "eval_strategy": "no"}
    expected = result(short(tmp_path, kind=Drawing, arguments=arguments))
    resumed = short(tmp_path / "resumed", kind=Drawing, arguments=arguments)
    assert result(resumed, tmp_path / "causal/checkpoint-4") == expected


def test_each_seed_gives_its_own_dropout(tmp_path):
    arguments = [{"seed": seed, "data_seed": 0, "max_steps": 2, "save_strategy": "no"} for seed in (1, 2, 1)]
    first, second, third = (result(short(tmp_path, arguments=each))["digest"] for each in arguments)
    assert first == third != second


def test_every_field_works_or_is_refused():
    assert fields.unknown_fields() == []
    listed = [*" ".join(fields.WORKING.values()).split(), *fields.REFUSED]
    stale = set(listed) - {f.name for f in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}
    assert len(listed) == len(set(listed))
    assert stale <= {"activation_checkpointing", "activation_checkpointing_kwargs"}  # Which 5.17 lacks.
    manual = (Path(__file__).parents[2] / "docs/transformers.md").read_text()
    assert [name for name in fields.REFUSED if f"`{name}" not in manual] == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deepspeed", "config.json"),
        ("fsdp_config", {"cpu_offload": True}),
        ("parallelism_config", object()),
        ("auto_find_batch_size", True),
        ("average_tokens_across_devices", False),
        ("save_on_each_node", True),
        ("accelerator_config", transformers.trainer_pt_utils.AcceleratorConfig(split_batches=True)),
        ("torch_compile_mode", "max-autotune"),
        ("optim", "galore_adamw_layerwise"),
    ],
)
def test_a_field_is_refused_by_name(tmp_path, name, value):
    args = transformers.TrainingArguments(tmp_path)
    setattr(args, name, value)
    with pytest.raises(ValueError, match=f"refuses {name}="):
        hf.Trainer(gpt2(0), args)


def test_a_method_that_has_gone_is_named(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_finalize_training")
    with pytest.raises(RuntimeError, match=r"needs Trainer\._finalize_training"):
        short(tmp_path)


def test_an_attribute_that_the_stock_code_no_longer_reads_is_named(tmp_path, monkeypatch):
    source = inspect.getsource
    monkeypatch.setattr(inspect, "getsource", lambda module: source(module).replace("_tr_loss", "_loss"))
    with pytest.raises(RuntimeError, match=r"needs Trainer\._tr_loss"):
        short(tmp_path)


def test_a_private_name_of_trls_that_has_gone_is_named(tmp_path, monkeypatch):
    trainer = build("dpo", tmp_path, 1)
    trainer._noted = vars(trainer).pop("_metrics")
    with pytest.raises(RuntimeError, match=r"needs DPOTrainer\._metrics, which trl"):
        trainer.train()
    monkeypatch.delattr("trl.DPOTrainer._precompute_ref_logps")
    with pytest.raises(RuntimeError, match=r"needs DPOTrainer\._precompute_ref_logps"):
        build("dpo_precomputed", tmp_path, 1)


def test_exact_takes_only_what_it_can_run():
    class OwnLoop(transformers.Trainer):
        def _inner_training_loop(self):
            pass

    with pytest.raises(TypeError, match="OwnLoop overrides _inner_training_loop"):
        hf.exact(OwnLoop)
    with pytest.raises(TypeError, match="takes a subclass"):
        hf.exact(ss.Trainer)
    assert issubclass(hf.Seq2SeqTrainer, transformers.Seq2SeqTrainer)
