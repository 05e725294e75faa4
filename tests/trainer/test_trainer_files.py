"""Hooks keep the right weights, spare other runs' files, and never end a run for a log's sake."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import samestep as ss
from samestep import hooks
from support.trainers import At


def fit(*listed, lr=1.0, epochs=4):
    """Each epoch adds `lr` to a weight that starts at 0, and is best at 4."""
    torch.nn.init.zeros_((model := torch.nn.Linear(1, 1, bias=False)).weight)
    step = ss.Step(model, torch.optim.SGD(model.parameters(), lr=lr), lambda m, x: -m(x).mean())
    loader, val = (ss.Loader(torch.ones(2, 1), batch_size=2, micro_batches=1) for _ in range(2))
    options = {"val_fn": lambda m, x: {"mse": (m(x) - 4).square().mean()}, "progress": False}
    ss.Trainer(step, loader, val_loader=val, hooks=listed, **options).fit(epochs=epochs)
    return model.weight.item()


def kept(folder):
    return {path.stem: load_file(path)["weight"].item() for path in folder.glob("*.safetensors")}


def test_the_lowest_mse_is_the_best(run, tmp_path):
    fit(hooks.BestCkptSaverHook(tmp_path, "mse"))
    assert kept(tmp_path) == {"best": 4}


@pytest.mark.parametrize("hook", [hooks.BestCkptSaverHook, hooks.EarlyStopHook, hooks.PlateauLrSchedulerHook])
def test_only_a_known_name_needs_no_rule(hook):
    known = {
        "min": ["val/RMSE", "mae", "dice_loss", "top1_error", "ppl"],
        "max": ["val_acc", "mAP", "rougeL"],
    }
    for rule, names in known.items():
        assert {hook(metric_key=name).rule for name in names} == {rule}
    for name in ("score", "neg_mse", "accuracy_error", "energy"):
        with pytest.raises(ValueError, match="Pass rule="):
            hook(metric_key=name)
        assert hook(metric_key=name, rule="min").rule == "min"


def test_another_runs_best_weights_are_refused_or_kept(tmp_path):
    def train(**options):
        fit(hooks.BestCkptSaverHook(tmp_path, "mse"), **options)
        return kept(tmp_path)

    with ss.init(device="cpu"):
        assert train(epochs=1) == {"best": 1}
        assert train() == {"best": 4}  # As after a kill before the first checkpoint.
        with pytest.raises(ss.PromiseError, match=r"\[other-run\] .*best\.safetensors"):
            train(lr=0.25)
        assert kept(tmp_path) == {"best": 4}
        assert train(epochs=2) == {"best": 2, "best-1": 4}
    with ss.init(device="cpu", allow=["other-run"]), pytest.warns(ss.PromiseWarning):
        assert train(lr=0.25) == {"best": 1, "best-1": 4, "best-2": 2}


def test_a_baseline_from_before_the_first_step_is_the_runs_own(run, tmp_path):
    class Baseline(ss.Hook):
        def before_train_epoch(self, trainer):
            if trainer.epoch == 0:
                trainer.evaluate()

    fit(hooks.BestCkptSaverHook(tmp_path, "mse"), Baseline())
    assert kept(tmp_path) == {"best": 4}


def test_tensorboard_keeps_each_run_apart_through_a_resume(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, lr, epochs in ("a", 1, 4), ("b", 2, 2), ("b", 2, 3):
        board = hooks.TensorboardHook(tmp_path / "board", interval=1)
        fit(board, hooks.CheckpointHook(tmp_path / name), lr=lr, epochs=epochs)
    for folder, losses in ("board", [0, -1, -2, -3]), ("board/run-2", [0, -2, -4]):
        points = EventAccumulator(str(tmp_path / folder)).Reload().Scalars("train/loss")
        assert [point.value for point in points] == losses


def test_a_tracker_that_fails_ends_no_run_and_catches_up(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    import mlflow

    def lose_the_store(trainer):
        trainer.scalars["no such name?"] = 1.0
        if trainer.iter == 1:
            shutil.move(store, tmp_path / "away")

    store = tmp_path / "store"
    for epochs in (4, 5):
        tracker = hooks.MLflowHook("tests", 1, tracking_uri=store.as_uri())
        listed = tracker, hooks.CheckpointHook(tmp_path / "run"), At(after_train_iter=lose_the_store)
        assert fit(*listed, epochs=epochs) == epochs
        if epochs == 4:
            assert (tmp_path / "run/step-000000004").exists() and "MLflowHook cannot log" in caplog.text
            shutil.move(tmp_path / "away", store)
    points = mlflow.MlflowClient(store.as_uri()).get_metric_history(tracker.run_id, "train/loss")
    assert {point.step: point.value for point in points} == {step: -step for step in range(5)}
