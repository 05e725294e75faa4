"""Each built-in hook, against what it claims."""

import json
import math
import os
import pty
import sys
import time

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import samestep as ss
from samestep import hooks
from support.processes import run_on
from support.trainers import At, Scripted, make_trainer
from support.workloads import build, classification_loss, mlp, points

pytestmark = pytest.mark.usefixtures("run")


@pytest.mark.parametrize(
    ("options", "values", "epochs"),
    [
        ({}, [1, 2, 2, 3, 1, 1, 9], 6),
        ({"rule": "min"}, [3, 2, 2, 2, 0], 4),
        ({"rule": "min", "min_delta": 0.5}, [3, 3.1, 2.9, 0], 3),
        ({"rule": "max", "min_delta": 0.5}, [3, 3.4, 3.6, 3.7, 3.8, 9], 5),
        ({}, [1, math.nan, 9], 2),
        ({"check_finite": False}, [math.nan, 1, math.inf, math.nan, 9], 4),
    ],
)
def test_early_stop(options, values, epochs):
    trainer = make_trainer(
        Scripted(*values), hooks.EarlyStopHook("score", patience=2, **{"rule": "max", **options})
    )
    trainer.fit(epochs=len(values))
    assert trainer.epoch == epochs and "score" in trainer.stop_reason


def test_a_resume_may_have_more_patience_other_hooks_or_another_metric(tmp_path):
    def resumed(*others):
        trainer = make_trainer(hooks.CheckpointHook(tmp_path), Scripted(*[5] + [1] * 9), *others)
        trainer.fit(epochs=8)
        return trainer.epoch

    assert resumed(hooks.EarlyStopHook("score", "max", patience=1)) == 2
    assert resumed(hooks.EMAHook(), hooks.EarlyStopHook("score", "max", patience=3)) == 4
    assert resumed(hooks.EarlyStopHook("score", rule="min", patience=2)) == 7


def rates(values, make_scheduler, **options):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), lr=0.1)
    step = ss.Step(model, optimizer, classification_loss, scheduler=make_scheduler(optimizer))
    loader, seen = ss.Loader(points(4), batch_size=4, micro_batches=1), []
    note = At(after_train_iter=lambda trainer: seen.append(trainer.scalars["lr"]))
    listed = [Scripted(*values), hooks.PlateauLrSchedulerHook("score", "max", **options), note]
    ss.Trainer(step, loader, val_loader=loader, hooks=listed, progress=False).fit(epochs=len(values))
    return seen


def test_plateau_is_torchs():
    values, options = (
        [1, 2, 2, 1, 1, 3, 3, 3, 3, 3, 3, 3],
        {"patience": 1, "factor": 0.3, "cooldown": 1, "min_lr": 0.005},
    )
    optimizer = torch.optim.SGD(mlp().parameters(), lr=0.1)
    plateau, expected = lr_scheduler.ReduceLROnPlateau(optimizer, "max", **options), []
    for value in values:
        expected.append(optimizer.param_groups[0]["lr"])
        plateau.step(value)
    assert rates(values, lambda optimizer: None, **options) == expected and len(set(expected)) == 4


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda o: lr_scheduler.LambdaLR(o, lambda step: (step + 1) / 5),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 10),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)], [3]
        ),
    ],
)
def test_a_scheduler_does_not_undo_the_plateau(make_scheduler):
    flat, rising = (
        rates(v, make_scheduler, patience=0, factor=0.5) for v in ([1, 1, 2, 3, 4], [1, 2, 3, 4, 5])
    )
    assert [a / b for a, b in zip(flat, rising, strict=True)] == pytest.approx([1, 1, 0.5, 0.5, 0.5])


def test_a_scheduler_that_would_is_refused():
    with pytest.raises(ValueError, match="OneCycleLR would undo"):
        rates([1], lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, 10))


def test_ema_is_torchs_and_follows_applied_updates():
    def spoil(trainer):
        if trainer.iter in (1, 2):
            next(iter(trainer.batch))[0].fill_(math.nan)

    def follow(trainer):
        if not trainer.result.skipped:
            reference.update_parameters(trainer.model)

    trainer = make_trainer(ema := hooks.EMAHook(0.75), At(before_train_iter=spoil, after_train_iter=follow))
    reference = AveragedModel(trainer.model, multi_avg_fn=get_ema_multi_avg_fn(0.75))
    reference.update_parameters(trainer.model)
    trainer.fit(steps=6)
    trained = ss.digest(trainer.model)
    with ema.applied():
        assert ss.digest(trainer.model) == ss.digest(reference.module) != trained
    assert ss.digest(trainer.model) == trained and trainer.scalars["skipped"] == 2
    assert trainer.evaluate() == ss.evaluate(reference.module, trainer.val_loader, trainer._val_fn)
    logits = trainer.predict(lambda model, data: model(data[0]))
    torch.testing.assert_close(logits, reference(trainer.val_loader.dataset.tensors[0]))


def test_ema_warms_up_leaves_frozen_weights_out_and_survives_a_failed_evaluation():
    ema = hooks.EMAHook(warmup=True)
    trainer = make_trainer(ema, workload="vision", val_fn=lambda model, data: 1 / 0)
    first = trainer.model.wide.weight.detach().clone()
    trainer.fit(steps=1)
    torch.testing.assert_close(ema.average["wide.weight"], first.lerp(trainer.model.wide.weight, 9 / 11))
    assert "frozen.weight" not in ema.average
    trained = ss.digest(trainer.model)
    with pytest.raises(ZeroDivisionError):
        trainer.evaluate()
    assert ss.digest(trainer.model) == trained


@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ({"max_checkpoint_num": None}, [3, 6, 9, 10]),
        ({"interval": 2}, [6, 10]),
        ({"interval": 4, "by_epoch": False, "max_checkpoint_num": 2}, [8, 10]),
    ],
)
def test_when_checkpoints_are_saved(tmp_path, options, saved):
    make_trainer(hooks.CheckpointHook(tmp_path, **options)).fit(steps=10)
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("step-*")) == saved


def test_checkpoints_without_frozen_weights(tmp_path):
    make_trainer(hooks.CheckpointHook(tmp_path, save_frozen=False), workload="vision").fit(steps=1)
    manifest = json.loads((tmp_path / "step-000000001/manifest.json").read_text())
    assert list(manifest["objects"]["Step"]["state"]["left_out"]) == ["frozen.weight", "frozen.bias"]


def test_a_second_fit_keeps_what_the_script_changed(tmp_path):
    trainer = make_trainer(hooks.CheckpointHook(tmp_path, resume=False))
    trainer.fit(steps=2)
    trainer.step.optimizer.param_groups[0]["lr"] = 0.5
    trainer.fit(steps=3)
    assert trainer.scalars["lr"] == 0.5
    with pytest.raises(ss.CheckpointError, match="already has a checkpoint of step 3"):
        make_trainer(hooks.CheckpointHook(tmp_path, resume=False)).fit(steps=4)


def test_restore_best_leaves_the_last_checkpoint_alone(tmp_path):
    def trained(*others):
        trainer = make_trainer(hooks.CheckpointHook(tmp_path), Scripted(2, 1), *others)
        trainer.fit(epochs=2)
        return ss.digest(trainer.model)

    last = []
    note = At(after_train_iter=lambda trainer: last.append(ss.digest(trainer.model)))
    assert (
        trained(hooks.BestCkptSaverHook(metric_key="score", rule="max", restore_best=True), note) == last[2]
    )
    assert trained() == last[5]


def test_timer(monkeypatch):
    """On a clock that moves one second for a batch, three for a step and a hundred for an evaluation."""
    now = [0.0]

    def spend(seconds, value=None):
        now[0] += seconds
        return value

    step, _ = build("language")
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    data = torch.utils.data.TensorDataset(*[torch.zeros(8, 5, dtype=torch.long)] * 2)
    loader = ss.Loader(data, batch_size=8, micro_batches=1, post_process=lambda data, state: spend(1, data))
    slow = At(before_train_iter=lambda trainer: spend(3), after_val=lambda trainer: spend(100))
    trainer = ss.Trainer(step, loader, val_loader=loader, hooks=[slow], progress=False)
    trainer.fit(epochs=3)
    figures = {"samples_per_second": 2, "tokens_per_second": 10, "step_seconds": 4, "data_wait": 0.25}
    assert figures.items() <= trainer.scalars.items()


def test_profiler_records_the_steps_asked_for(tmp_path):
    make_trainer(hooks.ProfilerHook(tmp_path, wait=2, steps=2)).fit(steps=6)
    (trace,) = tmp_path.glob("rank0.*.pt.trace.json")
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert {name for name in names if name.startswith("ProfilerStep")} == {"ProfilerStep#2", "ProfilerStep#3"}
    assert names.count("Optimizer.step#AdamW.step") == 2


def test_json_lines_are_strict_json_and_lose_nothing(tmp_path):
    path = tmp_path / "new" / "log.jsonl"
    odd = At(after_train_iter=lambda t: t.scalars.update({"step": 9, "a\nb": torch.tensor(math.inf)}))
    make_trainer(odd, hooks.JsonLinesHook(path, interval=2)).fit(steps=4)
    first = path.read_text()
    records = [json.loads(line, parse_constant=pytest.fail) for line in first.splitlines()]
    assert [(r["phase"], r["step"], r["epoch"]) for r in records] == [
        ("train", 1, 0),
        ("val", 2, 0),
        ("train", 3, 1),
    ]
    assert (records[0]["step_"], records[0]["a\nb"]) == (9, None)
    make_trainer(hooks.JsonLinesHook(path)).fit(steps=1)
    assert len(path.read_text().splitlines()) == 1 and path.with_name("log.jsonl.old").read_text() == first


def test_json_lines_drops_a_torn_line_and_refuses_a_foreign_file(tmp_path):
    trainer = make_trainer(hooks.JsonLinesHook(path := tmp_path / "log.jsonl"))
    trainer.fit(steps=1)
    path.write_text(path.read_text() + '{"phase": "train", "st')
    trainer.fit(steps=2)
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [0, 1]
    path.write_text('{"text": "my data"}\n')
    with pytest.raises(OSError, match="line 1 is not from a training log"):
        trainer.fit(steps=3)
    assert path.read_text() == '{"text": "my data"}\n'


HOSTILE = "[bold]x\x1b[2J"


def add_hostile_name(trainer):
    trainer.scalars[HOSTILE] = trainer.metrics[HOSTILE] = 1


def test_plain_lines_in_a_file(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    make_trainer(hooks.TextLoggerHook(2), At(after_iter=add_hostile_name)).fit(steps=5)
    captured = capsys.readouterr()
    starts = [line.split("  loss ")[0] for line in captured.err.splitlines()]
    assert starts == [
        "step 1 (40%)  epoch 0",
        "evaluation at step 2",
        "step 3 (80%)  epoch 1",
        "step 4 (100%)  epoch 1",
    ]
    assert r"[bold]x\x1b[2J 1" in captured.err and "\x1b" not in captured.err and not captured.out


def in_a_terminal():
    screen, terminal = pty.openpty()
    with ss.init(device="cpu"), open(terminal, "w", encoding="utf-8") as sys.stderr:
        talk = At(after_iter=add_hostile_name, after_train_epoch=lambda trainer: print("mine", flush=True))
        make_trainer(talk, progress=True).fit(epochs=1)
        print("END", file=sys.stderr, flush=True)
        shown = b""
        while b"END" not in shown:
            shown += os.read(screen, 65536)
    sys.stderr = sys.__stderr__
    return shown.decode()


def test_a_bar_in_a_terminal_on_rank_0_only():
    first, second = run_on(2, in_a_terminal, env={"TERM": "xterm", "COLUMNS": "80"})
    assert all(text in first for text in ("━", "3/3", "samples/s", "evaluation at step 2", r"[bold]x\x1b[2J"))
    assert "\x1b[2J" not in first and "mine" not in first and second.strip() == "END"
