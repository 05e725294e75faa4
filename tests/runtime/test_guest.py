"""samestep leaves the script's handlers, children and settings as it found them."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.checkpoint.store.folder import Folder
from samestep.runtime.run import context_of
from support.processes import agreed_on, outcomes_on
from support.workloads import build, course


@contextmanager
def handled_by(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


def signalled_in_step_2(folder, number, **options):
    step, loader = build("mlp")
    with ss.Checkpoints(folder, step, loader, **options) as checkpoints:
        for batch in loader.repeat(steps=5):
            if batch.step == 2:
                signal.raise_signal(number)
            step(batch)
            checkpoints.maybe_save()


def saved(folder):
    return [slot.step for slot in Folder(folder).published()]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_the_scripts_handler_is_called_too_and_comes_back(tmp_path, run, number):
    calls = []
    with handled_by(number, handler := lambda number, frame: calls.append(number)):
        with pytest.raises(SystemExit, match="75"):
            signalled_in_step_2(tmp_path, number)
        assert signal.getsignal(number) is handler
    assert (calls, saved(tmp_path)) == ([number], [3])


def preempted(*_):
    raise TimeoutError("preempted")


@pytest.mark.parametrize(
    ("handler", "kind", "words"),
    [(lambda *_: sys.exit(0), SystemExit, "75"), (preempted, TimeoutError, "pre")],
)
def test_what_the_scripts_handler_raises_waits_for_the_save(tmp_path, run, handler, kind, words):
    with handled_by(signal.SIGTERM, handler), pytest.raises(kind, match=words):
        signalled_in_step_2(tmp_path, signal.SIGTERM)
    assert saved(tmp_path) == [3]


@pytest.mark.parametrize(("signals", "last"), [(["usr2"], 3), (signal.SIGUSR2, 3), ([], 5), (["SIGTERM"], 5)])
def test_the_script_chooses_the_signals(tmp_path, run, signals, last):
    calls = []
    with handled_by(signal.SIGUSR2, lambda *_: calls.append(signal.getsignal(signal.SIGINT))):
        try:
            signalled_in_step_2(tmp_path, signal.SIGUSR2, signals=signals)
        except SystemExit as stop:
            assert stop.code == 75
    assert (calls, saved(tmp_path)) == ([signal.getsignal(signal.SIGINT)], [last])


@pytest.mark.parametrize("signals", [["SIGKILL"], "SIGNAL", [999], False, None])
def test_bad_signals(tmp_path, run, signals):
    with pytest.raises(ValueError, match=r"signals lists .* signals=\[\] for none"):
        ss.Checkpoints(tmp_path, nn.Linear(1, 1), signals=signals)


def test_a_handler_installed_later_stays(tmp_path, run):
    with handled_by(signal.SIGUSR1, signal.SIG_DFL):
        with ss.Checkpoints(tmp_path, nn.Linear(1, 1)):
            signal.signal(signal.SIGUSR1, preempted)
        assert signal.getsignal(signal.SIGUSR1) is preempted


def test_a_loop_that_only_calls_save_stops_there(tmp_path, run):
    with pytest.raises(SystemExit, match="75"), ss.Checkpoints(tmp_path, nn.Linear(1, 1)) as checkpoints:
        signal.raise_signal(signal.SIGTERM)
        checkpoints.save()
        pytest.fail("The request was swallowed.")


def end_forks(folder):
    statuses = set()
    with ss.init(device="cpu"), ss.Checkpoints(folder, nn.Linear(1, 1)):
        for _ in range(5):
            (child := multiprocessing.Process(target=time.sleep, args=(20,))).start()
            child.terminate()
            child.join()
            statuses.add(child.exitcode)
    return statuses


def test_the_scripts_own_forks_can_be_terminated(tmp_path):
    assert agreed_on(2, end_forks, tmp_path) == {-signal.SIGTERM}


def test_closing_restores_threads_and_variables(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), dict(os.environ)
    with ss.init(device="cpu", threads=before[0] + 1, debug=True):
        assert (torch.get_num_threads(), "CUBLAS_WORKSPACE_CONFIG" in os.environ) == (before[0] + 1, True)
    assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), dict(os.environ)) == before


def traces(**options):
    """What shows of the monitor and of the heap's tuning, and the digest."""
    with ss.init(device="cpu", **options):
        load, opened = ctypes.CDLL, []
        ctypes.CDLL = lambda *names, **more: (
            opened.append(sys._getframe(1).f_globals["__name__"]) or load(*names, **more)
        )
        digest, _ = course(*build("mlp"), 2)
        threads = any(thread.name.startswith("samestep") for thread in threading.enumerate())
        handler = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        return threads, handler, "samestep.runtime.heap" in opened, digest


def test_the_monitor_and_the_heap_tuning_can_be_switched_off():
    *shown, digest = agreed_on(2, traces)
    assert shown == [True, True, True]
    assert agreed_on(2, traces, monitor=False, tune_heap=False) == (False, False, False, digest)


@pytest.mark.parametrize("name", ["debug", "deterministic", "strict", "monitor", "tune_heap"])
def test_a_flag_in_words_is_refused(name):
    with pytest.raises(TypeError, match=f"{name} must be true or false, not 'false'"):
        ss.init(device="cpu", **{name: "false"})


def note_and_leave(strict):
    context_of(ss.init(device="cpu", strict=strict)).promise.note("data-state", "A late note.")


def test_a_note_after_the_last_step_is_told_when_the_run_closes():
    with pytest.raises(ss.PromiseError, match="A late note"), ss.init(device="cpu") as run:
        context_of(run).promise.note("data-state", "A late note.")
    [outcome] = outcomes_on(1, note_and_leave, strict=True)
    assert (outcome.status, "PromiseError: [data-state] A late note" in outcome.output) == (1, True)
