"""Hooks for experiment trackers. Rank 0 keeps one run there, with no gap and no repeated step.

No tracker lets a client withdraw entries. A resumed run takes the same steps again, so these hooks ask what
the tracker has, and send only the rest.
"""

import json
import os
import secrets
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from samestep.arguments import whole
from samestep.checkpoint import redirect
from samestep.shards.parallel import on_threads
from samestep.trainer.builtin.evaluation import step_of_evaluation
from samestep.trainer.builtin.outages import Outages
from samestep.trainer.hook import Hook, Priority
from samestep.trainer.loop import TrainerLoop
from samestep.urls import scrubbed

Row = tuple[int, dict[str, float]]
# A kill loses what a client has not sent yet, so a checkpoint holds the latest rows.
_RECENT_ROWS = 500
_MLFLOW_SECONDS, _MLFLOW_BATCH = 5.0, 1000
# How long a checkpoint waits for the tracker.
_PATIENCE_SECONDS = 2.0


class _Tracker(Hook):
    priority = Priority.VERY_LOW

    def __init__(self, package: str, interval: int, run_id: str | None) -> None:
        self.interval, self.run_id = whole("interval", interval, 1), run_id
        try:
            self._client = import_module(package)
        except ImportError as error:
            raise ImportError(f"{type(self).__name__} needs its client: pip install {package}") from error
        self._recent: deque[Row] = deque(maxlen=_RECENT_ROWS)
        # A step's row, until its evaluation can no longer come.
        self._row: Row | None = None
        self._is_open, self._outages = False, Outages(self)

    def before_run(self, trainer: TrainerLoop) -> None:
        def start() -> None:
            try:
                self._open()
            except Exception as error:  # Its message may hold the server's URL, with a password.
                raise OSError(f"{type(error).__name__}: {scrubbed(error)}") from None
            self._is_open = True
            trainer._cleanup.push(self._end)
            with self._outages:
                for row in self._recent:
                    self._send(*row)

        if redirect.scratch is None:  # `verify` and `replay` are no runs to track.
            trainer._on_main(f"{type(self).__name__} cannot start its run", start)

    def before_train_iter(self, trainer: TrainerLoop) -> None:
        self._end_row()

    def after_train_iter(self, trainer: TrainerLoop) -> None:
        if self.every_n_iters(trainer, self.interval):
            self._add("train", trainer.iter, trainer.scalars)

    def after_val(self, trainer: TrainerLoop) -> None:
        if trainer._in_loop:
            self._add("val", step_of_evaluation(trainer), trainer.metrics)

    def state_dict(self) -> dict[str, Any]:
        self._end_row()
        if self._is_open:
            self._flush()
        return {"run_id": self.run_id, "recent": json.dumps(list(self._recent))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.run_id in (None, state["run_id"]):
            self.run_id = state["run_id"]
            self._recent = deque(map(tuple, json.loads(state["recent"])), _RECENT_ROWS)

    def _add(self, phase: str, step: int, values: Mapping[str, float]) -> None:
        if not self._is_open:
            return
        if self._row is None or self._row[0] != step:
            self._end_row()
            self._row = step, {}
        self._row[1].update({f"{phase}/{name}": float(value) for name, value in values.items()})

    def _end_row(self) -> None:
        row, self._row = self._row, None
        if row is not None:
            self._recent.append(row)
            with self._outages:
                self._send(*row)

    def _end(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self._end_row()
        self._row, self._is_open = None, False
        with self._outages:
            self._close(error)

    def _open(self) -> None:
        """Start or continue the run `run_id`, and learn what it has."""
        raise NotImplementedError

    def _send(self, step: int, values: Mapping[str, float]) -> None:
        """Unless the tracker has them."""
        raise NotImplementedError

    def _flush(self) -> None:
        pass

    def _close(self, error: BaseException | None) -> None:
        raise NotImplementedError


class WandbHook(_Tracker):
    """Logs `train/<name>` and `val/<name>` to Weights & Biases. It needs the `wandb` package.

    Args:
        project: The run's project.
        interval: Steps between entries.
        **options: For `wandb.init`, such as `name`, `config`, `dir` and `mode`.

    Attributes:
        run_id: The run's id, on rank 0. A checkpoint keeps it.
        run: The wandb run, on rank 0 during `fit`.
    """

    def __init__(self, project: str | None = None, interval: int = 10, **options: Any) -> None:
        super().__init__("wandb", interval, options.pop("id", None))
        self._options = {"project": project, "resume": "allow", "reinit": "create_new", **options}
        self.run: Any = None

    def _open(self) -> None:
        self.run_id = self.run_id or secrets.token_hex(6)
        self.run = run = self._client.init(id=self.run_id, **self._options)
        self._next = run.starting_step if run.resumed else 0
        if run.offline:  # Each start writes a file of its own, and `wandb sync` adds them to one run.
            own = Path(run.settings.sync_file)
            earlier = [path for path in own.parents[1].glob(f"offline-run-*/{own.name}") if path != own]
            self._next = max(on_threads(_last_step_in, earlier), default=-1) + 1

    def _send(self, step: int, values: Mapping[str, float]) -> None:
        if step >= self._next:
            self.run.log(dict(values), step=step, commit=True)
            self._next = step + 1

    def _close(self, error: BaseException | None) -> None:
        self.run.finish(exit_code=int(error is not None))


def _last_step_in(path: Path) -> int:
    """-1 if it has none. wandb reads its offline files with a command, and with no function."""
    command = [sys.executable, "-m", "wandb", "leet", "summary", os.fspath(path)]
    done = subprocess.run(command, env=os.environ | {"WANDB_MODE": "offline"}, capture_output=True, text=True)
    if done.returncode:
        raise OSError(
            f"`wandb leet summary`, as in wandb 0.32, cannot read {path}: {done.stdout}{done.stderr}"
        )
    step: int | None = json.loads(done.stdout)["step"]
    return -1 if step is None else step


class MLflowHook(_Tracker):
    """Logs `train/<name>` and `val/<name>` to MLflow. It needs the `mlflow` or `mlflow-skinny` package.

    Args:
        experiment: The name of the run's experiment, which is made if need be. The default is
            `MLFLOW_EXPERIMENT_NAME`, or "Default".
        interval: Steps between entries.
        tracking_uri: The default is MLflow's own.
        run_name: For a new run.
        params: For a new run, such as its hyperparameters.

    Attributes:
        run_id: The run's id, on rank 0. A checkpoint keeps it.
    """

    def __init__(
        self,
        experiment: str | None = None,
        interval: int = 10,
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        params: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__("mlflow", interval, None)
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        self._uri, self._run_name, self._params = tracking_uri, run_name, dict(params or {})
        self._sender: threading.Thread | None = None

    def _open(self) -> None:
        self._store = store = self._client.MlflowClient(self._uri)
        if self.run_id is None:
            found = store.get_experiment_by_name(self._experiment)
            experiment = found.experiment_id if found else store.create_experiment(self._experiment)
            self.run_id = store.create_run(experiment, run_name=self._run_name).info.run_id
            for name, value in self._params.items():
                store.log_param(self.run_id, name, value)
        store.update_run(self.run_id, status="RUNNING")
        self._last = {
            name: max((metric.step for metric in store.get_metric_history(self.run_id, name)), default=-1)
            for name in store.get_run(self.run_id).data.metrics
        }
        self._unsent: list[Any] = []
        # How the run has ended, until the tracker knows.
        self._status: str | None = None
        self._flushed_at = time.monotonic()

    def _send(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if step > self._last.get(name, -1):
                self._unsent.append(self._client.entities.Metric(name, value, time.time_ns() // 10**6, step))
                self._last[name] = step
        if time.monotonic() - self._flushed_at > _MLFLOW_SECONDS:
            self._flush(0)

    def _flush(self, patience: float | None = _PATIENCE_SECONDS) -> None:
        """On a thread, since the client tries a server that is down for minutes."""
        self._flushed_at = time.monotonic()
        if self._sender is None or not self._sender.is_alive():
            self._sender = threading.Thread(target=self._deliver, name="samestep-mlflow", daemon=True)
            self._sender.start()
        self._sender.join(patience)

    def _deliver(self) -> None:
        """What fails stays for the next time, unless the tracker will never take it."""
        with self._outages:
            while batch := self._unsent[:_MLFLOW_BATCH]:
                if not self._takes(batch) and len(names := {metric.key for metric in batch}) > 1:
                    for name in names:
                        self._takes([metric for metric in batch if metric.key == name])
                del self._unsent[: len(batch)]
            if (status := self._status) and not self._unsent:
                self._store.set_terminated(self.run_id, status)
                self._status = None

    def _takes(self, metrics: list[Any]) -> bool:
        try:
            self._store.log_batch(self.run_id, metrics=metrics, synchronous=True)
        except Exception as error:
            if getattr(error, "error_code", None) != "INVALID_PARAMETER_VALUE":
                raise
            self._outages.tell(error)
            return False
        return True

    def _close(self, error: BaseException | None) -> None:
        self._status = "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"
        self._flush()

    def after_run(self, trainer: TrainerLoop) -> None:
        """The last checkpoint is saved, so now there is time."""
        if self._sender is not None:
            self._sender.join()
            if self._status:
                self._deliver()
