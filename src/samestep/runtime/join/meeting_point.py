"""Where the job's processes meet, for launchers that do not say it outright."""

import os
import secrets
import socket
import threading
from dataclasses import dataclass, field, replace

import psutil

from samestep.launchers import slurm
from samestep.launchers.placement import LOOPBACK, LaunchError, Placement, job_ports
from samestep.launchers.variables import Variables
from samestep.runtime.join import network
from samestep.runtime.log import RankLog

_NO_MPI = (
    "MPI does not tell its processes where rank 0 runs. Install mpi4py (the extra 'mpi'), or export "
    "MASTER_ADDR and MASTER_PORT to every process."
)


@dataclass(frozen=True)
class MeetingPoint:
    """Rank 0 takes the first port that is free. The others try every host and port until it answers."""

    hosts: list[str]
    ports: list[int]
    # Tells this job's rank 0 from another's.
    job: str
    # The variables behind hosts and ports, for error messages.
    named_by: str
    # Whether the user or the launcher chose the port, so that no other will do.
    fixed_by: str | None = None
    # Where rank 0 may be, though it seldom is.
    unlikely_hosts: list[str] = field(default_factory=list)

    def hosts_in_round(self, number: int) -> list[str]:
        """The unlikely ones take turns, since a large job's every rank asking them all would be a flood."""
        unlikely = self.unlikely_hosts
        return [*self.hosts, unlikely[number % len(unlikely)]] if unlikely else self.hosts

    def __str__(self) -> str:
        return f"{self.hosts[0]}:{self.ports[0]} (from {self.named_by})"


def find_meeting_point(placement: Placement, timeout: float, warn_after: float) -> MeetingPoint:
    if placement.launcher != "slurm" or placement.addr_from == "MASTER_ADDR":
        return _meeting_point(placement, timeout, warn_after)
    env = Variables(os.environ)
    host, *others = [LOOPBACK] if placement.on_one_host else _slurm_hosts(str(placement.master_addr), env)
    point = _meeting_point(replace(placement, master_addr=host), timeout, warn_after)
    # Some heterogeneous steps leave no sign of where rank 0 is. Those nodes may run other jobs' rank 0 too.
    return replace(point, unlikely_hosts=others, job=point.job or slurm.step_name(env))


def _meeting_point(placement: Placement, timeout: float, warn_after: float) -> MeetingPoint:
    host, job = placement.master_addr, placement.job
    if placement.launcher == "mpich" and placement.master_port is None and placement.on_one_host:
        job = _hydra_job()
    if host is None or not (job or placement.master_port):
        hosts, job = _ask_mpi(placement, timeout, warn_after)
    else:
        _check_host(host, placement)
        hosts = [host]
    if placement.master_port is not None and placement.job is None:
        names = " and ".join(dict.fromkeys((placement.addr_from, placement.port_from)))
        return MeetingPoint(hosts, [placement.master_port], job or "", names, placement.port_from)
    return MeetingPoint(hosts, job_ports(str(job)), str(job), placement.addr_from)


def _check_host(host: str, placement: Placement) -> None:
    variable = placement.addr_from
    try:
        socket.getaddrinfo(host, None)
    except UnicodeError:
        raise LaunchError(f"{host[:80]!r}, from {variable}, is not a host name.") from None
    except socket.gaierror:
        # No error yet: Kubernetes names rank 0's pod only once it runs.
        RankLog(placement.rank).warning("samestep: %r, from %s, does not resolve yet.", host, variable)


def _slurm_hosts(likeliest: str, env: Variables) -> list[str]:
    """Most clusters name nodes after their hosts, and are spared a question to the controller."""
    named_alike = env.get("SLURMD_NODENAME").partition(".")[0] == socket.gethostname().partition(".")[0]
    addresses = {} if named_alike else slurm.node_addresses(env)
    return list(dict.fromkeys(addresses.get(node, node) for node in (likeliest, *slurm.step_nodes(env))))


def _hydra_job() -> str | None:
    """MPICH exports no job id, but one proxy starts all of a host's processes."""
    proxies = (parent for parent in psutil.Process().parents() if parent.name().startswith("hydra_"))
    return next((f"mpich/{proxy.pid}" for proxy in proxies), None)


def _ask_mpi(placement: Placement, timeout: float, warn_after: float) -> tuple[list[str], str]:
    log = RankLog(placement.rank)
    late = "samestep: not every process has reached init() after %g s. MPI does not say which is missing."

    def give_up() -> None:
        log.error(late, timeout)
        os._exit(1)  # The main thread is inside MPI, which has no timeout.

    if "MPI4PY_LIBMPI" not in os.environ:
        # For a host that has both. Cray's MPI is an MPICH.
        os.environ.setdefault("MPI4PY_MPIABI", "openmpi" if placement.launcher == "openmpi" else "mpich")
    timers = [threading.Timer(warn_after, log.warning, (late, warn_after)), threading.Timer(timeout, give_up)]
    for timer in timers:
        timer.start()
    try:
        from mpi4py import MPI

        if MPI.COMM_WORLD.size != placement.world_size:
            raise LaunchError(
                f"mpi4py sees {MPI.COMM_WORLD.size} of the {placement.world_size} processes, so its MPI is "
                "not the launcher's. Rebuild it, or export MASTER_ADDR and MASTER_PORT."
            )
        hosts, job = MPI.COMM_WORLD.bcast((_own_hosts(placement), secrets.token_hex(8)))
    except (ImportError, RuntimeError) as error:
        raise LaunchError(f"{_NO_MPI} ({error})") from None
    finally:
        for timer in timers:
            timer.cancel()
    return hosts, job


def _own_hosts(placement: Placement) -> list[str]:
    if placement.master_addr is not None:
        return [placement.master_addr]
    routable = [a for a in network.interfaces() if not network.is_loopback(a) and "%" not in a]
    return [socket.gethostname(), *routable]
