"""Slurm's less usual steps, on the real Slurm."""

import os
import pty
import re
import select
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest

from support.cluster import environment, output_of

pytestmark = pytest.mark.cluster

DETECT = """
import os, samestep
found = samestep.detect(os.environ)
print("found", found.launcher, found.rank, found.world_size, found.local_world_size, found.master_addr)
"""
# Both nodes have one address, so here each gets its own, and listens on no other.
JOIN = """
import os, samestep
from samestep.launchers import slurm
from samestep.runtime.join import rendezvous

addresses = {"node1": "127.0.0.11", "node2": "127.0.0.12"}
slurm.node_addresses = lambda env: addresses
rendezvous._only_on = lambda *_: addresses[os.environ["SLURMD_NODENAME"]]
with samestep.init(device="cpu", timeout=120) as run:
    run.print("joined", run.gather((os.environ["SLURMD_NODENAME"], run.local_world_size)))
"""


def python(code, folder):
    (folder / "script.py").write_text(code)
    return [sys.executable, str(folder / "script.py")]


def found_in(output):
    return sorted(re.findall(r"found ([\w .]+)", output))


def components(command):
    return ["-w", "node2", "-N1", "-n1", *command, ":", "-w", "node1", "-N1", "-n2", *command]


@pytest.mark.slow
def test_a_heterogeneous_job_names_rank_0s_node(slurm, tmp_path):
    output = output_of(*slurm, "srun", *components(python(DETECT, tmp_path)))
    assert found_in(output) == ["slurm 0 3 1 node2", "slurm 1 3 2 node2", "slurm 2 3 2 node2"]


@pytest.mark.slow
def test_rank_0_is_found_where_no_variable_names_its_node(slurm, tmp_path):
    output = output_of(*slurm, "salloc", "-N2", "-n8", "srun", *components(python(JOIN, tmp_path)))
    assert "joined [('node2', 1), ('node1', 2), ('node1', 2)]" in output


def typed_into(command, lines):
    """What a terminal shows, if these commands are typed at the first prompt."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(command, **streams, env=environment(TERM="dumb"), start_new_session=True)
    os.close(theirs)
    shown, typing = b"", f"{'; '.join(map(shlex.join, lines))}; exit\n" if lines else ""
    try:
        with suppress(OSError):  # As a terminal ends.
            while select.select([ours], [], [], 60)[0] and (more := os.read(ours, 4096)):
                shown += more
                if typing and b"bash-" in shown:
                    os.write(ours, typing.encode())
                    typing = ""
    finally:
        process.kill()
        process.wait()
        os.close(ours)
    return shown.decode()


@pytest.mark.slow
def test_python_in_the_shell_of_srun_pty_is_alone_and_steps_from_there_are_not(slurm, tmp_path):
    script, interactive = python(DETECT, tmp_path), [*slurm, "srun", "-n4", "--pty"]
    output = typed_into([*interactive, "bash", "--norc"], [script, ["srun", "--overlap", "-n2", *script]])
    assert found_in(output) == ["none 0 1 1 None", "slurm 0 2 2 node1", "slurm 1 2 2 node1"]
    assert found_in(typed_into([*interactive, *script], [])) == ["slurm 0 4 4 node1"]


@pytest.mark.slow
def test_the_file_of_pals_gives_the_size_and_rank_0s_host(slurm, tmp_path):
    """As Slurm's imitation of PALS writes it."""
    without_slurm = ["env", "-u", "SLURM_STEP_ID", "-u", "PMI_SIZE", *python(DETECT, tmp_path)]
    output = output_of(*slurm, "srun", "--mpi=cray_shasta", "-N2", "-n3", *without_slurm)
    assert found_in(output) == ["pals 0 3 2 node1", "pals 1 3 2 node1", "pals 2 3 1 node1"]
