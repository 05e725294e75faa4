"""A signal to any process makes all of them save one step and exit."""

import signal
import time

import psutil
import pytest
from torch import nn

import samestep as ss
from samestep.checkpoint.store.folder import Folder
from support.processes import agreed_on, outcomes_on
from support.workloads import build


def train(folder, *, to=None, number=None, times=1, at=2, workers=0):
    """The ranks in `to` signal their loader workers and themselves, before the step `at`."""
    with ss.init(seed=5, device="cpu") as run:
        step, loader = build("mlp", workers=workers)
        with ss.Checkpoints(folder, step, loader, every=100) as checkpoints:
            for batch in loader.repeat(steps=12):
                if to is not None and run.rank in to and batch.step == at:
                    send(number, times, psutil.Process().children())
                step(batch)
                checkpoints.maybe_save()
        return checkpoints.resumed_from, ss.digest(step.model)


def send(number, times, workers):
    for worker in workers:
        worker.send_signal(number)
        time.sleep(0.3)  # torch raises in the parent as soon as a worker dies.
    for _ in range(times):
        signal.raise_signal(number)


@pytest.mark.parametrize(
    ("number", "to", "env"),
    [
        (signal.SIGTERM, [2], {}),
        (signal.SIGUSR1, [0], {"SAMESTEP_EXCHANGE": "backend"}),
        (signal.SIGINT, [0, 1, 2], {}),
    ],
)
def test_all_save_at_the_end_of_the_step_and_exit_with_75(tmp_path, number, to, env):
    outcomes = outcomes_on(3, train, tmp_path / "run", to=to, number=number, workers=1, env=env)
    assert [outcome.status for outcome in outcomes] == [75] * 3, outcomes
    said = f"samestep: stopping on {number.name}. Step 3 is saved in {tmp_path / 'run'}.\n"
    assert [outcome.output.partition("\n")[2] for outcome in outcomes] == [said, "", ""]
    assert train(tmp_path / "run") == (3, train(tmp_path / "unbroken")[1])


def test_a_second_ctrl_c_exits_at_once(tmp_path):
    (outcome,) = outcomes_on(1, train, tmp_path, to=[0], number=signal.SIGINT, times=2)
    assert outcome.status == -signal.SIGINT
    assert Folder(tmp_path).slots() == {}


def test_a_second_sigterm_does_not_cut_the_save_short(tmp_path):
    (outcome,) = outcomes_on(1, train, tmp_path, to=[0], number=signal.SIGTERM, times=2)
    assert outcome.status == 75


def without_a_step(folder):
    with ss.init(device="cpu") as run:
        checkpoints = ss.Checkpoints(folder, nn.Linear(1, 1))
        try:
            for number in range(9):
                if number == 4 and run.rank == 1:
                    signal.raise_signal(signal.SIGUSR1)
                checkpoints.maybe_save()
        except SystemExit as stop:
            return number, stop.code, Folder(folder).published()[-1].step


def test_a_loop_with_no_step_stops_too(tmp_path):
    assert agreed_on(2, without_a_step, tmp_path) == (4, 75, 5)


def test_nested_checkpoints_both_save_and_the_handlers_come_back(tmp_path, run):
    before = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)]
    step, loader = build("mlp")
    with (
        pytest.raises(SystemExit),
        ss.Checkpoints(tmp_path / "outer", step, loader),
        ss.Checkpoints(tmp_path / "inner", loader) as inner,
    ):
        step(next(iter(loader)))
        signal.raise_signal(signal.SIGINT)
        inner.maybe_save()
    assert [Folder(tmp_path / name).published()[-1].step for name in ("outer", "inner")] == [1, 1]
    assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)] == before


def test_a_signal_after_the_last_step_is_not_lost(tmp_path, run):
    with pytest.raises(SystemExit, match="75"), ss.Checkpoints(tmp_path, nn.Linear(1, 1)):
        signal.raise_signal(signal.SIGTERM)
