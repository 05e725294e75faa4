"""When hooks are called, in which order, and what is refused before training."""

import pytest
import torch
from torch.utils.data import IterableDataset

import samestep as ss
from samestep.hooks import EarlyStopHook, EvaluationHook
from samestep.trainer.stages import STAGES
from support.trainers import At, Recorder, make_trainer
from support.workloads import build, points

pytestmark = pytest.mark.usefixtures("run")


def around(stage, epoch, step, inner):
    return [(f"{side}_{stage}", epoch, step, inner) for side in ("before", "after")]


def test_all_13_stages_fire_with_their_counters():
    make_trainer(recorder := Recorder()).fit(steps=4)
    assert recorder.seen == [
        ("after_init", 0, 0, 0),
        ("before_run", 0, 0, 0),
        ("before_train_epoch", 0, 0, 0),
        *(entry for step in range(3) for entry in around("train_iter", 0, step, step)),
        ("after_train_epoch", 0, 3, 3),
        ("before_val", 0, 3, 3),
        ("before_val_epoch", 0, 3, 3),
        *around("val_iter", 0, 3, 0),
        *around("val_iter", 0, 3, 1),
        ("after_val_epoch", 0, 3, 1),
        ("after_val", 0, 3, 1),
        ("before_train_epoch", 1, 3, 0),
        *around("train_iter", 1, 3, 0),
        ("after_run", 1, 4, 1),
    ]
    assert len({entry[0] for entry in recorder.seen}) == len(STAGES) == 13


def test_two_fits_fire_the_stages_of_one():
    whole, parts = Recorder(), Recorder()
    make_trainer(whole).fit(epochs=2)
    trainer = make_trainer(parts)
    trainer.fit(steps=2)
    trainer.fit(epochs=2, steps=100)
    assert [e for e in parts.seen if "_run" not in e[0]] == [e for e in whole.seen if "_run" not in e[0]]


def test_generic_stages_stand_in_unless_overridden():
    seen = []

    class Generic(ss.Hook):
        def before_epoch(self, trainer):
            seen.append("(")

        def after_epoch(self, trainer):
            seen.append(")")

        def before_iter(self, trainer):
            seen.append("v" if trainer.evaluating else "t")

        def after_iter(self, trainer):
            seen.append(".")

        def after_val_iter(self, trainer):
            seen.append("!")

    make_trainer(Generic()).fit(epochs=1)
    assert "".join(seen) == "(t.t.t.)(v!v!)"


def test_priorities_and_ties():
    seen = []

    class FromModelScope(ss.Hook):
        PRIORITY = ss.Priority.HIGHEST

        def after_run(self, trainer):
            seen.append("first")

    def named(name, priority):
        return At(priority, after_run=lambda trainer: seen.append(name))

    hooks = (
        named("d", 70),
        named("b", "Normal"),
        named("c", ss.Priority.NORMAL),
        named("a", 49),
        named("e", "LOW"),
    )
    trainer = make_trainer(*hooks, FromModelScope())
    trainer.fit(steps=1)
    assert seen == ["first", *"abcde"]
    order = "FromModelScope (0), At-4 (49), At-2 (50), At-3 (50), At (70), At-5 (70)"
    assert f"after_run           {order}" in trainer.describe_hooks().splitlines()


def test_predicates():
    rows = []

    def note(trainer):
        hook = ss.Hook
        periodic = hook.every_n_iters, hook.every_n_inner_iters, hook.every_n_epochs
        assert not any(check(trainer, 0) for check in periodic)
        ends = hook.end_of_epoch(trainer), hook.is_last_epoch(trainer), hook.is_last_iter(trainer)
        rows.append([*(check(trainer, 2) for check in periodic), *ends])

    make_trainer(At(after_train_iter=note)).fit(epochs=2)
    steps = [[step for step, holds in enumerate(column) if holds] for column in zip(*rows, strict=True)]
    assert steps == [[1, 3, 5], [1, 4], [3, 4, 5], [2, 5], [3, 4, 5], [5]]


@pytest.mark.parametrize(
    ("hooks", "expected"),
    [
        ([], [3, 6, 9]),
        ([EvaluationHook(2)], [6]),
        ([EvaluationHook(0)], []),
        ([EvaluationHook(4, by_epoch=False)], [4, 8]),
        ([EvaluationHook(2, by_epoch=False, start_idx=5)], [5, 7, 9]),
    ],
)
def test_when_evaluation_happens(hooks, expected):
    seen = []
    make_trainer(*hooks, At(after_val=lambda trainer: seen.append(trainer.loader.step))).fit(epochs=3)
    assert seen == expected


class Stream(IterableDataset):
    def __iter__(self):
        return iter(points(10))


def test_a_stream_has_epochs_too(capsys):
    step, _ = build("mlp")
    loaders = [ss.Loader(Stream(), batch_size=4, micro_batches=2) for _ in range(2)]
    ss.Trainer(step, loaders[0], val_loader=loaders[1], hooks=[recorder := Recorder()]).fit(epochs=2)
    counters = [entry[1:] for entry in recorder.seen if entry[0] == "after_train_iter"]
    assert counters == [(step // 3, step, step % 3) for step in range(6)]
    assert capsys.readouterr().err.count("evaluation at") == 2


def test_evaluate_alone():
    trainer = make_trainer(recorder := Recorder(), stopper := EarlyStopHook())
    inputs, labels = trainer.val_loader.dataset.tensors
    loss, metrics = trainer.step.loss_fn(trainer.model, (inputs, labels))
    assert trainer.evaluate() == pytest.approx({"loss": loss.item(), "accuracy": metrics["accuracy"].item()})
    assert {stage for stage, *_ in recorder.seen[1:]} == {stage for stage in STAGES if "val" in stage}
    assert stopper.best is None and trainer.iter == 0


def test_evaluating_another_loader_does_not_steer_training():
    other = ss.Loader(points(9), batch_size=4, micro_batches=2)
    stopper, also = EarlyStopHook(), At(after_train_iter=lambda trainer: trainer.evaluate(other))
    trainer = make_trainer(stopper, also, val_fn=lambda model, data: {"loss": len(data[0])})
    trainer.fit(steps=2)
    assert trainer.metrics == {"loss": 17 / 9} and stopper.best is None


def test_a_model_in_eval_mode_draws_a_warning():
    trainer = make_trainer()
    trainer.model.eval()
    with pytest.warns(UserWarning, match="Call model.train"):
        trainer.fit(steps=1)


def test_a_stop_holds_for_one_fit():
    trainer = make_trainer(At(after_train_iter=lambda trainer: trainer.iter == 1 and trainer.stop("enough")))
    trainer.fit(steps=5)
    assert (trainer.iter, trainer.stop_reason) == (2, "enough")
    trainer.fit(steps=5)
    assert (trainer.iter, trainer.stop_reason) == (5, None)


@pytest.mark.parametrize("stage", STAGES)
def test_a_hook_that_raises_is_named_with_its_stage(stage):
    with pytest.raises(ZeroDivisionError, match=f"The hook At raised this in {stage}, at step"):
        make_trainer(At(**{stage: lambda trainer: 1 / 0})).fit(epochs=1)


def hook_with(**members):
    return type("Mine", (ss.Hook,), members)()


def nothing(self, trainer):
    pass


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (hook_with(after_train_itr=nothing), "Mine.after_train_itr is not a stage.*mean 'after_train_iter'"),
        (hook_with(afer_run=nothing), "Did you mean 'after_run'"),
        (hook_with(on_train_epoch_end=nothing), "Mine.on_train_epoch_end is not a stage"),
        (hook_with(after_iter=lambda self, runner, batch_idx: 0), r"takes \(self, trainer\)"),
        (hook_with(state_dict=lambda self: {"a": 1}), "needs both state_dict and load_state_dict"),
        (hook_with(priority="hihg"), "Did you mean 'HIGH'"),
        (hook_with(priority=101), "at most 100"),
        (hook_with(priority=-1), "at least 0"),
        (hook_with(priority=1.5), "must be a whole number"),
        (EarlyStopHook, "must be an instance"),
        (EarlyStopHook("acuracy", "max"), "unknown metric 'acuracy'. Did you mean 'accuracy'"),
        (At(before_val=lambda trainer: trainer.evaluate()), "inside an evaluation"),
    ],
)
def test_mistakes_in_hooks_come_before_any_step(hook, message):
    step, loader = build("mlp")
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        trainer = ss.Trainer(step, loader, val_loader=loader, hooks=[hook])
        trainer.fit(steps=0)
        trainer.evaluate()
    assert loader.step == 0


def test_helpers_and_settings_are_not_taken_for_stages():
    hook = hook_with(after_steps=3, evaluate=nothing, _after_all=nothing, on_improvement=nothing)
    assert hook in make_trainer(hook).hooks


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda step, loader: ss.Trainer(step.model, loader), "takes a samestep.Step first"),
        (lambda step, loader: ss.Trainer(step, torch.utils.data.DataLoader([1])), "loader must be"),
        (lambda step, loader: ss.Trainer(step, loader, val_loader=[1]), "val_loader must be"),
        (lambda step, loader: ss.Trainer(step, loader, val_fn="accuracy"), "val_fn must be"),
        (lambda step, loader: ss.Trainer(step, loader).fit(), "fit needs an end"),
        (lambda step, loader: ss.Trainer(step, loader).fit(epochs=-1), "epochs must be at least 0"),
        (lambda step, loader: ss.Trainer(step, loader).evaluate(), "nothing to evaluate on"),
        (lambda step, loader: ss.Trainer(step, loader, hooks=EarlyStopHook()).fit(steps=1), "needs metrics"),
        (lambda step, loader: ss.Trainer(step, loader, hooks=EvaluationHook()).fit(steps=1), "needs data"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(*build("mlp"))
