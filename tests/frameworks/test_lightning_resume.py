"""A resume from each place where Lightning saves, on another number of processes."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins.environments import SLURMEnvironment

from support.lightning_cases import Classifier, Data, Gan, fit, outcome, trainer_for
from support.processes import errors_on, outcomes_on, run_on, samestep


class Decaying(pl.Callback):
    """It has state that reaches the weights, and no state_dict."""

    def __init__(self):
        self.factor = 0.9

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.factor **= 0.5
        with torch.no_grad():
            next(pl_module.parameters()).mul_(self.factor)


class SavingEverywhere(pl.Callback):
    def __init__(self, folder):
        self._folder = folder

    def _save(self, trainer, *_):
        hook = trainer.lightning_module._current_fx_name
        if self._folder and trainer.global_step in (4, 5) and not trainer.sanity_checking:
            trainer.save_checkpoint(f"{self._folder}/{hook}-{trainer.global_step}.ckpt")

    on_train_epoch_start = on_train_batch_start = on_train_batch_end = _save
    on_validation_batch_end = on_validation_end = on_train_epoch_end = _save

    def state_dict(self):
        return {}


def saver(folder, **options):
    return [ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)] if folder else []


def case(name, folder):
    """With `folder`, it saves there."""
    plateau = partial(Classifier, schedule="val_loss")
    stopping = EarlyStopping("val_loss", min_delta=10, patience=4)
    return {
        "each step": {
            "make_module": partial(Classifier, schedule="train_loss_epoch"),
            "callbacks": [Decaying(), *saver(folder, every_n_train_steps=1)],
            "max_epochs": 2,
        },
        "each epoch": {"make_module": plateau, "callbacks": saver(folder)},
        "each validation": {
            "make_module": plateau,
            "val_check_interval": 2,
            "callbacks": [stopping, *saver(folder, save_on_train_epoch_end=False)],
        },
        "each hook": {
            "make_module": plateau,
            "val_check_interval": 5,
            "max_epochs": 2,
            "callbacks": [SavingEverywhere(folder), Decaying()],
        },
        "stream": {
            "make_module": plateau,
            "data": Data(stream=True),
            "callbacks": saver(folder, every_n_train_steps=5)
            + saver(folder and f"{folder}/more", every_n_train_steps=3),
            "max_epochs": 2,
        },
        "limited": {
            "limit_train_batches": 3,
            "reload_dataloaders_every_n_epochs": 1,
            "callbacks": saver(folder, every_n_train_steps=2),
        },
        "SWA": {
            "make_module": partial(Classifier, norm=False, schedule="epoch"),
            "callbacks": [StochasticWeightAveraging(0.01, 1, 3), *saver(folder, every_n_train_steps=4)],
        },
        "GAN": {"make_module": Gan, "callbacks": saver(folder, every_n_train_steps=6), "max_epochs": 2},
        "accumulation scheduler": {
            "make_module": plateau,
            "max_epochs": 2,
            "callbacks": [pl.callbacks.GradientAccumulationScheduler({0: 3}), SavingInside(folder)],
        },
    }[name]


class SavingInside(pl.Callback):
    def __init__(self, folder):
        self._folder = folder

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if self._folder and batch_idx == 1:
            trainer.save_checkpoint(f"{self._folder}/{trainer.current_epoch}.ckpt")

    def state_dict(self):
        return {}


QUICK = ["each step", "each epoch"]
NAMES = [
    *QUICK,
    "each validation",
    "each hook",
    "stream",
    "limited",
    "SWA",
    "GAN",
    "accumulation scheduler",
]


def save_all(root, names):
    return {name: fit(root, **case(name, f"{root}/{name}")) for name in names}


def resume_all(root):
    paths = {(name, path.name): path for name in NAMES for path in sorted(Path(root, name).rglob("*.ckpt"))}
    return {
        key: fit(root, resume=path, micro_batches=None, **case(key[0], None)) for key, path in paths.items()
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = str(tmp_path_factory.mktemp("saved"))
    return root, run_on(2, save_all, root, QUICK)[0]


@pytest.fixture(scope="module")
def all_saved(tmp_path_factory):
    root = str(tmp_path_factory.mktemp("saved"))
    return root, run_on(2, save_all, root, NAMES)[0]


@pytest.mark.parametrize(
    ("runs", "size"), [("saved", 1), *(pytest.param("all_saved", n, marks=pytest.mark.slow) for n in (1, 3))]
)
def test_a_resume_has_the_weights_the_rates_and_the_logs_of_the_unbroken_run(request, runs, size):
    root, unbroken = request.getfixturevalue(runs)
    resumed = run_on(size, resume_all, root)[0]
    assert all(sum(name == each for each, _ in resumed) >= 2 for name in unbroken)
    for file, found in resumed.items():
        expected = unbroken[file[0]]
        assert (found.digest, found.steps) == (expected.digest, expected.steps), file
        if found.rows:
            assert found.rates == expected.rates, file
            assert found.rows == expected.rows[-len(found.rows) :], file


def shorter_then_longer(folder):
    options = {"make_module": Gan, "max_epochs": 2}
    pl.seed_everything(3, verbose=False)
    trainer = trainer_for(folder, max_epochs=2, max_steps=14)
    trainer.fit(Gan(), Data())
    trainer.save_checkpoint(path := f"{folder}/short.ckpt")
    return fit(folder, resume=path, **options).digest, fit(folder, **options).digest


def test_a_run_that_max_steps_ended_in_an_epoch_goes_on_there(tmp_path):
    resumed, unbroken = run_on(2, shorter_then_longer, str(tmp_path))[0]
    assert resumed == unbroken


def test_a_checkpoint_opens_without_samestep_and_inspect_reads_it(saved, tmp_path):
    folder = Path(saved[0], "each epoch")
    code = (
        "import sys, torch; sys.modules['samestep'] = None;"
        "print(sorted(torch.load(sys.argv[1], weights_only=True)['optimizer_states'][0]['state']))"
    )
    opened = subprocess.run(
        [sys.executable, "-c", code, folder / "step=15.ckpt"], capture_output=True, text=True
    )
    assert opened.stdout.strip() == "[0, 1, 2, 3, 4]", opened.stderr
    assert outcome(
        trainer_for(tmp_path), Classifier.load_from_checkpoint(folder / "step=15.ckpt")
    ).digest == (saved[1]["each epoch"].digest)
    shown = samestep("inspect", folder)
    assert shown.returncode == 0 and shown.stdout.count("whole") == 3
    assert "micro_batches: 4" in shown.stdout and "The record ends at step 14" in shown.stdout
    data = bytearray((folder / "step=15.ckpt").read_bytes())
    data[data.index(torch.load(folder / "step=15.ckpt")["state_dict"]["average"].numpy().tobytes())] ^= 1
    (tmp_path / "flipped.ckpt").write_bytes(data)
    shown = samestep("inspect", tmp_path / "flipped.ckpt")
    assert shown.returncode == 1 and "damaged" in shown.stdout


class Signalling(pl.Callback):
    def __init__(self, hook, number):
        setattr(self, hook, self._send)
        self._number = number

    def _send(self, trainer, *_, **__):
        if trainer.global_step == 5 and trainer.global_rank == 1 and not trainer.sanity_checking:
            os.kill(os.getpid(), self._number)

    def state_dict(self):
        return {}


def signalled(folder, hook=None, number=signal.SIGTERM, resume=None, saves=True):
    callbacks = [ModelCheckpoint(folder)] * saves + ([Signalling(hook, number)] if hook else [])
    plugins = [SLURMEnvironment()] if "SLURM_JOB_ID" in os.environ else []
    return fit(
        folder, partial(Classifier, schedule="val_loss"), resume=resume, callbacks=callbacks, plugins=plugins
    )


@pytest.mark.parametrize(
    ("hook", "resume"), [("on_train_batch_start", "last"), ("on_validation_start", "hpc")]
)
def test_sigterm_to_one_process_saves_and_stops_all(saved, tmp_path, hook, resume):
    stopped = outcomes_on(2, signalled, str(tmp_path), hook, saves=resume == "last")
    assert [each.status for each in stopped] == [75, 75], stopped[0].output
    found, expected = run_on(1, signalled, str(tmp_path), resume=resume)[0], saved[1]["each epoch"]
    assert found.digest == expected.digest and found.rows == expected.rows[-len(found.rows) :]
    assert 0 < len(found.rows) < len(expected.rows) - 4


@pytest.mark.slow
def test_slurms_signal_saves_and_requeues_and_the_next_job_resumes_by_itself(saved, tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    job = {
        "SLURM_JOB_ID": "12",
        "SLURM_NODEID": "0",
        "SLURM_NTASKS": "1",
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    stopped = outcomes_on(2, signalled, str(tmp_path), "on_train_batch_start", signal.SIGUSR1, env=job)
    assert [each.status for each in stopped] == [75, 75], stopped[0].output
    assert (tmp_path / "asked").read_text() == "requeue 12\n"
    found = run_on(1, signalled, str(tmp_path), env=job)[0]
    assert found.digest == saved[1]["each epoch"].digest and found.rows[0][0] == 6


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": Data(count=70)}, "dataset length was 78 and is now 70"),
        ({"micro_batches": 2}, "micro_batches was 4"),
    ],
)
def test_another_batch_or_dataset_is_refused(saved, tmp_path, change, words):
    path = f"{saved[0]}/each epoch/step=5.ckpt"
    (output,) = errors_on(1, fit, str(tmp_path), resume=path, **case("each epoch", None), **change)
    assert "[changed-data]" in output and words in output
