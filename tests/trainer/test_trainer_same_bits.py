"""`Trainer` keeps the promise: the plain loop's bits, on any number of processes and across a kill."""

import json
import os
import signal
from functools import cache

import pytest
import torch

import samestep as ss
from samestep import hooks
from samestep.step.digest import digest_tensors
from support.processes import agreed_on, errors_on, outcomes_on, run_on
from support.trainers import At, Recorder, kill_at, make_trainer
from support.workloads import build, course

STEPS = 8
SETTINGS = [("vision", {}), ("language", {"dtype": torch.bfloat16}), ("mlp", {"precision": "fp16"})]


def plain():
    digests = []
    with ss.init(seed=5, device="cpu"):
        for workload, options in SETTINGS:
            ss.seed_everything(5)
            digests.append(course(*build(workload, **options), STEPS)[0])
    return digests


def with_hooks(folder, busy):
    digests = []
    with ss.init(seed=5, device="cpu"):
        for workload, options in SETTINGS:
            ss.seed_everything(5)
            out = folder / workload
            watching = [
                hooks.EvaluationHook(1, by_epoch=False),
                hooks.CheckpointHook(out, 2, by_epoch=False),
                hooks.BestCkptSaverHook(),
                hooks.EarlyStopHook(patience=100),
                hooks.EMAHook(0.5),
                hooks.JsonLinesHook(out / "log.jsonl"),
                hooks.TextLoggerHook(1),
                At(after_iter=lambda trainer: torch.rand(3)),
            ]
            trainer = make_trainer(*watching * busy, workload=workload, step_options=options)
            trainer.fit(steps=STEPS)
            digests.append(ss.digest(trainer.model))
    return digests


@cache
def plain_digests():
    return agreed_on(1, plain)


@pytest.mark.parametrize(("size", "busy"), [(1, False), (1, True), (2, True), (3, True)])
def test_the_plain_loops_bits_however_much_is_evaluated_and_logged(tmp_path, size, busy):
    assert agreed_on(size, with_hooks, tmp_path, busy) == plain_digests()


def test_the_plain_loops_bits_across_a_resume(tmp_path):
    def resumed(size, steps):
        return agreed_on(size, checkpointed, tmp_path, steps)

    assert [resumed(2, 4)[0], resumed(3, STEPS)] == [0, (4, plain_digests()[0])]


def checkpointed(folder, steps):
    with ss.init(seed=5, device="cpu"):
        trainer = make_trainer(hooks.CheckpointHook(folder), recorder := Recorder(), workload="vision")
        trainer.fit(steps=steps)
        return recorder.seen[1][2], ss.digest(trainer.model)


def steered(folder, kill=None):
    """Every hook that has state. The plateau lowers the rate, and early stopping ends the run."""
    with ss.init(seed=5, device="cpu"):
        trainer = make_trainer(
            saver := hooks.CheckpointHook(folder, 2, by_epoch=False),
            ema := hooks.EMAHook(0.9, warmup=True),
            best := hooks.BestCkptSaverHook(),
            hooks.PlateauLrSchedulerHook(patience=0, threshold=0.5, factor=0.7),
            hooks.EarlyStopHook(patience=3, min_delta=1.0),
            hooks.JsonLinesHook(folder / "log.jsonl"),
            hooks.TensorboardHook(folder / "board", interval=1),
            kill_at(kill, saver),
            workload="vision",
        )
        trainer.fit(epochs=10)
        digests = ss.digest(trainer.model), digest_tensors(ema.average.items())
        return trainer.iter, trainer.stop_reason, digests, best.best, best.best_step, trainer.metrics


def logs(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    records = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    lines = [(r["phase"], r["step"], r["epoch"], r["loss"], r.get("lr")) for r in records]
    board = EventAccumulator(str(folder / "board")).Reload()
    curves = [
        [(event.step, event.value) for event in board.Scalars(tag)] for tag in ("train/loss", "val/loss")
    ]
    return lines, curves, (folder / "best.safetensors").read_bytes()


def test_every_stateful_hook_through_kills_on_changing_sizes(tmp_path):
    expected = agreed_on(1, steered, tmp_path / "whole")
    assert expected[:2] == (12, "loss did not improve in 3 evaluation(s)")
    lines, curves, _ = whole = logs(tmp_path / "whole")
    assert (
        [line[1] for line in lines if line[0] == "train"] == [step for step, _ in curves[0]] == [*range(12)]
    )
    assert [line[1] for line in lines if line[0] == "val"] == [2, 5, 8, 11]
    assert lines[-2][-1] == pytest.approx(1e-2 * 0.9**11 * 0.7**2)

    # Before any checkpoint, after an evaluation that no checkpoint has, and with patience partly spent.
    for size, kill in [(2, 1), (3, 3), (2, 9)]:
        outcomes = outcomes_on(size, steered, tmp_path / "broken", kill)
        assert -signal.SIGKILL in [outcome.status for outcome in outcomes], outcomes
    assert agreed_on(3, steered, tmp_path / "broken") == expected
    assert agreed_on(2, steered, tmp_path / "broken") == expected  # It stays stopped.
    assert logs(tmp_path / "broken") == whole


def stopped_by_one_rank():
    ends = []
    with ss.init(seed=5, device="cpu") as run:
        for stage in (
            "before_run",
            "before_train_iter",
            "after_train_iter",
            "after_train_epoch",
            "after_val",
        ):

            def ask(trainer, at=0 if stage == "before_run" else 3):
                if run.rank == 2 and trainer.iter == at:
                    trainer.stop("tired")

            trainer = make_trainer(At(**{stage: ask}))
            trainer.fit(epochs=5)
            ends.append((trainer.iter, trainer.stop_reason))
    return ends


def test_a_stop_asked_on_one_process_ends_all_at_that_step():
    assert agreed_on(3, stopped_by_one_rank) == [(steps, "tired") for steps in (0, 4, 4, 3, 3)]


def interrupted(folder, fault):
    with ss.init(seed=5, device="cpu") as run:

        def strike(trainer):
            if (run.rank, trainer.iter, fault) == (1, 4, "signal"):
                os.kill(os.getpid(), signal.SIGTERM)
            if (run.rank, trainer.iter, fault) == (1, 4, "raise"):
                trainer.model.wide.weight.data.zero_()
                raise KeyError("planted")

        saver = hooks.CheckpointHook(folder)
        settle = At(before_train_iter=lambda trainer: saver._checkpoints.wait())
        make_trainer(saver, settle, At(after_train_iter=strike), workload="vision").fit(steps=STEPS)


def test_the_last_checkpoint_outlives_a_hook_that_raises(tmp_path):
    assert (
        "The hook At-2 raised this in after_train_iter, at step 4"
        in errors_on(2, interrupted, tmp_path, "raise")[1]
    )
    assert agreed_on(1, checkpointed, tmp_path, STEPS) == (3, plain_digests()[0])


def test_a_signal_saves_in_mid_epoch(tmp_path):
    assert [outcome.status for outcome in outcomes_on(2, interrupted, tmp_path, "signal")] == [75, 75]
    assert agreed_on(1, checkpointed, tmp_path, STEPS) == (5, plain_digests()[0])


def through_ddp(folder, first):
    """Vision has parameters that no step uses, so DDP needs the hook's find_unused_parameters."""
    with ss.init(seed=5, device="cpu", allow=["ddp-partial-batch"]):
        trainer = make_trainer(
            hooks.CheckpointHook(folder), {"type": "DDPHook", "launcher": "pytorch"}, workload="vision"
        )
        hook = trainer.hooks[0]
        assert hook.wrapped is None
        trainer.evaluate() if first == "evaluate" else trainer.fit(steps=1)
        wrapped = hook.wrapped
        assert (
            isinstance(wrapped, torch.nn.parallel.DistributedDataParallel) and wrapped.module is trainer.model
        )
        passes = []
        wrapped.register_forward_hook(lambda *_: passes.append(1))
        trainer.fit(steps=trainer.iter + 2)
        assert hook.wrapped is wrapped and passes
        return trainer.iter, ss.digest(trainer.model)


def test_ddp_hook_wraps_once_and_resumes(tmp_path):
    assert agreed_on(2, through_ddp, tmp_path, "evaluate")[0] == 2
    assert agreed_on(2, through_ddp, tmp_path, "fit")[0] == 4


def on_every_rank(folder, mistake):
    with ss.init(device="cpu"):
        hook = {"log": hooks.JsonLinesHook(folder), "launcher": hooks.DDPHook("slurm")}[mistake]
        try:
            make_trainer(hook).fit(steps=1)
        except Exception as error:
            return str(error)


@pytest.mark.parametrize(("mistake", "message"), [("log", "Cannot log to"), ("launcher", "launcher='slurm'")])
def test_every_rank_hears_of_a_mistake(tmp_path, mistake, message):
    assert all(message in error for error in run_on(2, on_every_rank, tmp_path, mistake))


def restored(folder):
    with ss.init(seed=5, device="cpu") as run:
        # Only rank 0 has the metric, and only rank 0 can see the file.
        score = At(after_val_epoch=lambda t: run.is_main and t.metrics.update(score=[1, 3, 2][t.epoch]))
        scored = []
        best = hooks.BestCkptSaverHook(folder / str(run.rank), "score", "max", restore_best=True)
        note = At(after_val=lambda trainer: scored.append(ss.digest(trainer.model)))
        trainer = make_trainer(score, best, note, hooks.EMAHook(0.5), workload="language")
        trainer.fit(epochs=3)
        assert ss.digest(trainer.model) == scored[-2] != scored[-1]
        score.after_val_epoch = lambda trainer: None
        trainer.evaluate()
        assert scored[-1] == scored[-3]
        return best.best, best.best_step, scored[-1]


def test_restore_best_brings_back_the_weights_that_were_scored(tmp_path):
    found = agreed_on(2, restored, tmp_path)
    assert found[:2] == (3, 6) and found == agreed_on(1, restored, tmp_path)
