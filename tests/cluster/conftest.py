"""Everything here runs in two network namespaces that reach only each other."""

import os
import tempfile
from pathlib import Path

import pytest

from support.cluster import DIGITS, TORCHRUN, digest_in, output_of

HERE = Path(__file__).parent


class Hosts:
    def __init__(self, name):
        self.names = [f"{name}0", f"{name}1"]
        self.first, self.second = (["ip", "netns", "exec", host] for host in self.names)

    def torchrun(self, host, processes, port=29500):
        place = [f"--node-rank={host}", f"--nproc-per-node={processes}", "--nnodes=2"]
        meeting = ["--master-addr=10.213.0.1", f"--master-port={port}"]
        return [*(self.first, self.second)[host], *TORCHRUN, *place, *meeting]


@pytest.fixture(scope="session")
def hosts():
    name = f"samestep{os.getpid()}-"
    output_of(HERE / "two-hosts", "up", name)
    yield Hosts(name)
    output_of(HERE / "two-hosts", "down", name)


@pytest.fixture(scope="session")
def slurm(hosts):
    """The prefix for a Slurm command."""
    enter = ["nsenter", f"--net=/run/netns/{hosts.names[0]}"]  # `ip netns exec` hides /sys/fs/cgroup.
    with tempfile.TemporaryDirectory() as folder:
        output_of(*enter, HERE / "slurm-local", "up", folder)
        yield [*enter, "env", f"SLURM_CONF={folder}/slurm.conf"]
        output_of(*enter, HERE / "slurm-local", "down", folder)


@pytest.fixture
def launcher(request, hosts):
    """The command that starts `processes` processes under the named launcher."""

    def command(name, processes):
        if name == "slurm":
            return [*request.getfixturevalue("slurm"), "srun", "--nodes=2", f"--ntasks={processes}"]
        return (
            hosts.first
            + {
                "torchrun": [*TORCHRUN, f"--nproc-per-node={processes}"],
                "openmpi": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", processes],
                "mpich": ["mpiexec.mpich", "-n", processes],
            }[name]
        )

    return command


@pytest.fixture(scope="session")
def digest():
    """Of the digits example under plain `python`."""
    return digest_in(output_of(*DIGITS))
