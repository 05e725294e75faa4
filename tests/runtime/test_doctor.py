import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from samestep.cli.main import app
from support.processes import STRICT, outcomes_on


def doctor(trouble=False):
    if trouble and os.environ["RANK"] == "2":
        torch.__version__ = "2.11.0[red]"
        usage = shutil.disk_usage("/")._replace(free=64 * 2**20)
        shutil.disk_usage = lambda path: usage
    app(["doctor", "--device=cpu", f"--threads={os.cpu_count() + 1 if trouble else 1}"])


@pytest.mark.slow
def test_doctor_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "samestep", "doctor"]
    done = subprocess.run([*command, "--device=cpu"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert re.search(r"rank +host +device +python +torch .* threads", done.stdout)
    assert re.findall(r"^ *(\d) +\S+ +cpu \(", done.stdout, re.MULTILINE) == ["0", "1"]
    assert re.search(
        r"A barrier takes [\d.]+ ms. Sending 16.8 MB to the next rank takes [\d.]+ ms", done.stdout
    )
    assert "Nothing found" in done.stdout


def test_doctor_finds_a_mismatched_build_small_shared_memory_and_too_few_cores():
    outcomes = outcomes_on(3, doctor, trouble=True, hosts="aab")
    assert [outcome.status for outcome in outcomes] == [1, 1, 1]
    output = outcomes[0].output
    assert "Problem: The processes differ in torch (rank 2: 2.11.0[red]" in output
    assert "Advice: /dev/shm has 64 MiB free on the host of rank 2" in output
    assert "Advice: The processes' threads outnumber their cores on the hosts of ranks 0, 2" in output
    assert [outcome.output for outcome in outcomes[1:]] == ["", ""]


def test_doctor_explains_a_job_that_cannot_start_without_a_traceback():
    for outcome in outcomes_on(2, doctor, env={"GLOO_SOCKET_IFNAME": "absent0"}):
        assert outcome.status == 1
        assert "GLOO_SOCKET_IFNAME='absent0'" in outcome.output
        assert "Traceback" not in outcome.output


def train(folder, faulty=None):
    if os.environ["RANK"] == faulty:
        plain = torch.nn.Linear.forward
        torch.nn.Linear.forward = lambda module, inputs: plain(module, inputs) * 1.001
    app(["doctor", "--device=cpu", "--train", f"--folder={folder}"])


@pytest.mark.slow
def test_doctor_trains_through_a_resume_and_leaves_nothing(tmp_path):
    first, second = outcomes_on(2, train, tmp_path, env=STRICT)
    assert (first.status, second.status) == (0, 0), first.output + second.output
    assert re.search(r"on one device: (\w{16})\n  on 2 devices, resumed at step 3: \1\n", first.output)
    assert re.search(r"takes [\d.]+ ms, and [\d.]+ ms with DDP: samestep has [\d.]+x", first.output)
    assert "The digests agree" in first.output
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_doctor_names_a_device_that_computes_other_bits(tmp_path):
    outcomes = outcomes_on(3, train, tmp_path, faulty="1")
    assert [outcome.status for outcome in outcomes] == [1, 1, 1]
    assert re.search(r"on one device: rank 1: \w{16}; ranks 0, 2: ", outcomes[0].output)
    assert "Problem: The digests differ between single devices" in outcomes[0].output
