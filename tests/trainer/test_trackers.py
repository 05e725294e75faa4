"""With the real clients: wandb offline, and MLflow on a local store."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

import samestep as ss
from support.processes import agreed_on, outcomes_on, run_on

QUIET = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
STEPS = 150


class Kill(ss.Hook):
    """As when a host is lost: wandb's own process gets no time to write what it holds."""

    def __init__(self, at, tracker):
        self.at, self.tracker = at, tracker

    def before_train_iter(self, trainer):
        if trainer.iter == self.at:
            self.tracker.state_dict()  # So that MLflow is ahead of the checkpoint.
            for process in psutil.Process().children(recursive=True):
                process.kill()
            os.kill(os.getpid(), signal.SIGKILL)


def fit(hooks):
    model, data = torch.nn.Linear(2, 1), torch.randn(20, 2)
    step = ss.Step(model, torch.optim.SGD(model.parameters(), lr=0.01), lambda m, x: m(x).square().mean())
    loader, val = (ss.Loader(data, batch_size=4, micro_batches=2) for _ in range(2))
    ss.Trainer(step, loader, val_loader=val, hooks=hooks, progress=False).fit(steps=STEPS)
    return ss.digest(model)


def untracked():
    with ss.init(device="cpu"):
        return fit([])


def train(folder, kill_at=None):
    settings = {"x_disable_stats": True, "x_disable_meta": True, "console": "off"}
    with ss.init(device="cpu"):
        mlflow = ss.hooks.MLflowHook("tests", 1, tracking_uri=(folder / "mlruns").as_uri(), params={"lr": 1})
        hooks = [
            {"type": "WandbHook", "project": "tests", "interval": 1, "dir": folder, "settings": settings},
            mlflow,
            ss.hooks.CheckpointHook(folder / "checkpoints", interval=20, by_epoch=False),
            Kill(kill_at, mlflow),
        ]
        return fit(hooks)


def logged(folder):
    import mlflow

    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json"]
    lines = [line for path in files for line in subprocess.check_output([*command, path]).splitlines()]
    rows = [record["history"]["item"] for record in map(json.loads, lines) if "history" in record]
    store = mlflow.MlflowClient((folder / "mlruns").as_uri())
    (run,) = store.search_runs([store.get_experiment_by_name("tests").experiment_id])
    found = {"runs": len({path.name for path in files}), "files": len(files), "status": run.info.status}
    for name in ("train/loss", "val/loss"):
        found["mlflow", name] = [(m.step, m.value) for m in store.get_metric_history(run.info.run_id, name)]
        found["wandb", name] = [(row["_step"], row[name]) for row in rows if name in row]
    return found


def finish(folder):
    return train(folder), logged(folder) if os.environ["RANK"] == "0" else None


@pytest.mark.slow
def test_one_run_has_every_step_once_through_a_kill(tmp_path):
    (killed,) = outcomes_on(1, train, tmp_path, 137, env=QUIET)
    assert killed.status == -signal.SIGKILL, killed.output
    (digest, found), (other_digest, _) = run_on(2, finish, tmp_path, env=QUIET)
    assert digest == other_digest == agreed_on(1, untracked)
    assert (found["runs"], found["files"], found["status"]) == (1, 2, "FINISHED")
    for name, steps in [("train/loss", range(STEPS)), ("val/loss", range(4, STEPS, 5))]:
        assert [step for step, _ in found["mlflow", name]] == list(steps)
        assert found["wandb", name] == found["mlflow", name]
