"""`samestep launch` and torchrun carry a run through lost processes, signals and changes of size."""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from samestep.checkpoint.store.folder import Folder
from support.marks import slow
from support.processes import ROOT, free_port, outcomes_on, samestep

ENDLESS = Path(__file__).with_name("endless.py")
LAUNCH = [sys.executable, "-m", "samestep", "launch"]


@contextmanager
def started(*command):
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            yield job
        finally:
            kill_tree(job)


def kill_tree(job):
    if job.poll() is None:
        for process in [parent := psutil.Process(job.pid), *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def training(folder, size, job):
    """Waits until `size` processes have saved. Returns their ids by rank."""
    deadline = time.monotonic() + 200
    while len(marks := sorted(folder.glob(f"rank-*-of-{size}-*"))) < size:
        assert job.poll() is None, job.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return [int(mark.name.rpartition("-")[2]) for mark in marks]


def set_end(folder, steps_on=100):
    (folder / "end").write_text(str(Folder(folder).published()[-1].step + steps_on))


def run_script(folder):
    sys.argv = [str(ENDLESS), str(folder)]
    runpy.run_path(sys.argv[0])


def unbroken_digest(folder):
    (other := folder / "unbroken").mkdir()
    (other / "end").write_text((folder / "end").read_text())
    return outcomes_on(1, run_script, other)[0].output.split()[-1]


@pytest.mark.slow
def test_restarts_after_a_lost_process(tmp_path):
    with started(*LAUNCH, "-n", 2, "--max-restarts", 1, ENDLESS, tmp_path) as job:
        pids = training(tmp_path, 2, job)
        set_end(tmp_path)
        os.kill(pids[1], signal.SIGKILL)
        output = job.communicate(timeout=200)[0]
    assert job.returncode == 0, output
    assert re.search(r"launch: rank 1 was ended by signal 9 in step \d+\. Training goes on from step", output)
    assert "resumed from None" not in output
    assert f"digest {unbroken_digest(tmp_path)}" in output


@pytest.mark.parametrize("to", ["the launcher", slow("one process")])
def test_a_requested_stop_is_no_failure_and_no_reason_to_restart(tmp_path, to):
    with started(*LAUNCH, "-n", 2, "--max-restarts", 3, ENDLESS, tmp_path) as job:
        pids = training(tmp_path, 2, job)
        os.kill(job.pid if to == "the launcher" else pids[1], signal.SIGUSR1)
        output = job.communicate(timeout=200)[0]
    step = Folder(tmp_path).published()[-1].step
    assert job.returncode == 75
    assert output.splitlines()[1:-1] == [
        f"samestep: stopping on SIGUSR1. Step {step} is saved in {tmp_path}."
    ]


STUBBORN = """
import os, signal, time
signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
print(os.getpid())
time.sleep(300)
"""


@pytest.mark.parametrize("how", [slow("a second Ctrl-C"), "SIGKILL"])
def test_no_process_outlives_the_launcher(tmp_path, how):
    (script := tmp_path / "stubborn.py").write_text(STUBBORN)
    with started(*LAUNCH, script) as job:
        worker = psutil.Process(int(job.stdout.readline()))
        job.send_signal(signal.SIGINT)
        assert job.stdout.readline() == "interrupted\n"
        job.send_signal(signal.SIGKILL if how == "SIGKILL" else signal.SIGINT)
        try:
            job.communicate(timeout=60)  # Ends when the worker has closed the pipe too.
        except subprocess.TimeoutExpired:
            worker.kill()
            raise
    assert job.returncode == (-9 if how == "SIGKILL" else 130)


def test_arguments_and_status_pass_through(tmp_path):
    (script := tmp_path / "a script.py").write_text("import sys; print(sys.argv[1:]); sys.exit(7)")
    arguments = ["-n", "--help", "${local_rank}", "$$", "a b", "", "--"]
    done = samestep("launch", "--max-restarts", 1, script, *arguments)
    assert (done.returncode, done.stdout) == (7, f"{arguments}\n" * 2)
    assert done.stderr.endswith("samestep launch: rank 0 exited with status 7.\n")


@pytest.mark.slow
def test_torchrun_elastic_grows_and_shrinks(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # Or torchrun hangs when a host joins.
    port = free_port()

    def agent(is_host):
        options = f"is_host={is_host},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"
        return started(
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"),
            *(f"--rdzv-conf={options}", ENDLESS, tmp_path),
        )

    with ExitStack() as agents:
        first = agents.enter_context(agent(1))
        training(tmp_path, 1, first)
        second = agents.enter_context(agent(0))
        training(tmp_path, 2, first)
        set_end(tmp_path)
        kill_tree(second)
        output = first.communicate(timeout=200)[0]
    assert first.returncode == 0, output
    assert f"on 1, digest {unbroken_digest(tmp_path)}" in output


@pytest.mark.slow
def test_a_short_soak():
    command = [sys.executable, ROOT / "benchmarks/soak.py", "--kills", "8", "--most-processes", "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert (done.returncode, "PASSED" in done.stdout) == (0, True), done.stdout + done.stderr


LISTENING = """
import psutil, samestep as ss, torch.distributed as dist
with ss.init(device="cpu") as run:
    dist.new_group()
    run.barrier()
    launcher = psutil.Process().parent()
    job = launcher, *launcher.children()
    sockets = [s for process in job for s in process.net_connections() if s.status == "LISTEN"]
    run.print(len(sockets), *sorted({s.laddr.ip for s in sockets}))
    run.barrier()
"""
# A host whose name leads to an address on a network, as on a cluster.
NAMED_HOST = "ip link set lo up && ip addr add 10.9.8.7/32 dev lo"


def test_a_job_on_one_host_listens_on_loopback_alone(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    (script := tmp_path / "listening.py").write_text(LISTENING)
    apart = ["unshare", "-Urnu", "sh", "-c", f'{NAMED_HOST} && hostname 10.9.8.7 && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("no network namespace can be made")
    done = subprocess.run([*apart, *LAUNCH, "-n", "2", script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    count, *addresses = done.stdout.split()
    assert int(count) > 4 and addresses == ["127.0.0.1"]
