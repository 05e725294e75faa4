import re
import signal
import sys
from pathlib import Path

import pytest

from support.cluster import DIGITS, Launch, digest_in, output_of, until
from support.marks import slow
from support.processes import ROOT

pytestmark = pytest.mark.cluster

# Slurm's two nodes are one machine, and this makes them exchange as two hosts do.
AS_HOSTS = ["sh", "-c", 'SAMESTEP_HOST=$SLURMD_NODENAME exec "$@"', "sh"]


@pytest.mark.parametrize("name", [slow("openmpi"), "mpich"])
def test_mpi_on_one_host_needs_no_mpi4py(launcher, digest, tmp_path, name):
    (tmp_path / "mpi4py.py").write_text("raise ImportError")
    hide = ["sh", "-c", f'PYTHONPATH={tmp_path}:$PYTHONPATH exec "$@"', "sh"]
    output = output_of(*launcher(name, 2), *hide, *DIGITS)
    assert f"launcher {name}, 2 processes, device" in output
    assert digest_in(output) == digest


def test_srun_with_cyclic_placement(launcher, digest):
    output = output_of(*launcher("slurm", 3), "--distribution=cyclic", *AS_HOSTS, *DIGITS)
    assert "launcher slurm, 3 processes on 2 hosts" in output
    assert digest_in(output) == digest


@pytest.mark.slow
def test_torchrun_on_two_hosts(hosts, digest):
    with Launch(*hosts.torchrun(0, 1), *DIGITS) as first, Launch(*hosts.torchrun(1, 2), *DIGITS) as second:
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
        assert "launcher torchrun, 3 processes on 2 hosts" in first.output
        assert digest_in(first.output) == digest


@pytest.fixture
def ssh(hosts, tmp_path):
    """Stands in for ssh, and enters the second namespace."""
    script = tmp_path / "enter"
    script.write_text(f'#!/bin/sh\nshift\nexec {" ".join(hosts.second)} sh -c "$*"\n')
    script.chmod(0o755)
    return script


@pytest.mark.slow
def test_open_mpi_on_two_hosts_meets_through_mpi4py(hosts, ssh, digest):
    options = ["--allow-run-as-root", "--mca", "plm_rsh_agent", ssh, "--mca", "btl", "self,tcp"]
    places = ["--bind-to", "none", "--host", "10.213.0.1,10.213.0.2"]
    output = output_of(*hosts.first, "mpirun.openmpi", *options, *places, *DIGITS)
    assert "launcher openmpi, 2 processes on 2 hosts" in output
    assert digest_in(output) == digest


@pytest.mark.slow
def test_doctor_under_mpich_on_two_hosts_shows_the_chosen_interface(hosts, ssh, tmp_path):
    # Debian gives MPICH's library another name than mpi4py's wheel looks for.
    [library] = Path("/usr/lib").glob("*/libmpich.so.12")
    (tmp_path / "libmpi.so.12").symlink_to(library)
    options = [
        "-iface",
        "veth0",
        "-launcher",
        "rsh",
        "-launcher-exec",
        ssh,
        "-hosts",
        "10.213.0.1,10.213.0.2",
    ]
    doctor = [sys.executable, "-m", "samestep", "doctor"]
    output = output_of(*hosts.first, "mpiexec.mpich", *options, *doctor, LD_LIBRARY_PATH=str(tmp_path))
    assert "launcher mpich, 2 processes on 2 hosts" in output
    assert re.findall(r"^ *(\d) .* veth0 ", output, re.MULTILINE) == ["0", "1"]
    assert "Nothing found" in output


@pytest.mark.slow
def test_sigterm_to_torchrun_saves_and_the_run_resumes(launcher, digest, tmp_path):
    arguments = [*DIGITS, "--checkpoints", tmp_path, "--every", "1000"]
    with Launch(*launcher("torchrun", 2), *arguments) as launch:
        launch.wait_for("step 0 loss")
        launch.process.send_signal(signal.SIGTERM)
        launch.wait()
        assert "The job ends" not in launch.output
    output = output_of(*arguments)
    assert 0 < int(re.search(r"resumed at step (\d+)", output)[1]) < 400
    assert digest_in(output) == digest


def submit(slurm, folder, number):
    """Submits one of the manual's batch files. Returns the job's id and log, and a wait for its state."""
    scripts = re.findall(
        r"```bash\n(#!/bin/bash\n.*?)```", (ROOT / "docs/launchers.md").read_text(), re.DOTALL
    )
    (folder / "digits.sbatch").write_text(scripts[number])
    (folder / "examples").symlink_to(ROOT / "examples")
    log = folder / "log"
    log.touch()
    job = output_of(*slurm, "sbatch", "--parsable", f"--output={log}", "digits.sbatch", cwd=folder).strip()

    def reaches(state):
        until(lambda: f"JobState={state}" in output_of(*slurm, "scontrol", "show", "job", job))

    return job, log, reaches


@pytest.mark.slow
def test_the_documented_batch_file_for_torchrun_requeues_on_the_warning(slurm, digest, tmp_path):
    job, log, reaches = submit(slurm, tmp_path, 1)
    until(lambda: "step 0 loss" in log.read_text())
    output_of(*slurm, "scancel", "--batch", "--signal=USR1", job)
    reaches("COMPLETED")
    [stopped] = re.findall(r"stopping on SIGTERM\. Step (\d+) is saved", log.read_text())
    assert re.findall(r"resumed at step (\d+)", log.read_text()) == [stopped]
    assert log.read_text().count("launcher torchrun, 4 processes") == 2
    assert "The job ends" not in log.read_text()
    assert digest_in(log.read_text()) == digest


@pytest.mark.slow
def test_the_documented_batch_file_survives_a_requeue_and_a_time_limits_warning(slurm, digest, tmp_path):
    job, log, reaches = submit(slurm, tmp_path, 0)
    until(lambda: "step 0 loss" in log.read_text())
    output_of(*slurm, "scontrol", "requeue", job)
    until(lambda: "resumed at step" in log.read_text())
    output_of(*slurm, "scancel", "--signal=USR1", job)
    reaches("COMPLETED")
    first, second = map(int, re.findall(r"resumed at step (\d+)", log.read_text()))
    assert 0 < first < second < 400
    assert "launcher slurm, 4 processes" in log.read_text()
    assert "The job ends" not in log.read_text()
    assert digest_in(log.read_text()) == digest
