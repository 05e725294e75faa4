"""What `samestep doctor` finds out about a launched job."""

import os
import platform
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata

import torch
import torch.distributed as dist

from samestep import __version__
from samestep.runtime.comm import shared_memory
from samestep.runtime.comm.errors import name_ranks, who_has_what
from samestep.runtime.comm.group import Group
from samestep.runtime.hardware import difference
from samestep.runtime.join import network
from samestep.runtime.run import Run, context_of

MESSAGE_BYTES = 16 * 2**20
_SMALL_SHARED_MEMORY = 2**30


@dataclass(frozen=True)
class ProcessFacts:
    """One process's part of the checkup."""

    rank: int
    host: str
    device: str
    # What must be equal on every process, for equal bits.
    build: dict[str, str]
    threads: int
    cores: int
    interface: str
    # Free bytes, or None on a system where samestep uses none.
    shared_memory: int | None


@dataclass(frozen=True)
class Checkup:
    facts: list[ProcessFacts]
    # Seconds; None for a job of one process.
    barrier: float | None
    message: float | None
    # What would break the run or the promise, and what would only slow it.
    problems: list[str]
    advice: list[str]


def examine(run: Run) -> Checkup:
    """Joint. Every process gets the same problems."""
    group = context_of(run).group
    facts = run.gather(_facts_of(run))
    barrier = message = None
    if group.size > 1:
        barrier = _median_seconds(group, run.barrier, 21)
        message = _time_message(group, run.device)
    problems = list(_problems(facts))
    if not problems and (found := difference(context_of(run))):
        problems.append(f"{found}, so the bits depend on which rank computes what.")
    return Checkup(facts, barrier, message, problems, list(_advice(facts, group)))


def _facts_of(run: Run) -> ProcessFacts:
    device, member = run.device, context_of(run).group.members[run.rank]
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    build = {
        "device": name(device) if name else f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "python": platform.python_version().rpartition(".")[0],
        "torch": f"{torch.__version__} ({str(torch.version.git_version)[:7]})",
        "numpy": metadata.version("numpy"),
        "samestep": __version__,
    }
    if device.type == "cuda":
        build["cuda"] = str(torch.version.cuda or torch.version.hip)
        build["cudnn"] = str(torch.backends.cudnn.version())
        build["nccl"] = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else "none"
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "")
    if dist.is_initialized() and not interface:
        interface = network.interfaces().get(network.own_name_address(), "")
    usable = shared_memory.AVAILABLE and os.path.isdir(shared_memory.FOLDER)
    free = shutil.disk_usage(shared_memory.FOLDER).free if usable else None
    threads, cores = torch.get_num_threads(), len(member.cores)
    return ProcessFacts(run.rank, member.host, str(device), build, threads, cores, interface, free)


def _median_seconds(group: Group, action: Callable[[], None], repeats: int) -> float:
    """On the slowest process."""
    times = []
    for _ in range(repeats):
        group.gather("doctor")
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return max(group.gather("doctor", statistics.median(times)))


def _time_message(group: Group, device: torch.device) -> float:
    """Every process sends to the next at once, through the device's backend."""
    sent, received = torch.zeros(2, MESSAGE_BYTES, dtype=torch.uint8, device=device)
    following, preceding = (group.rank + 1) % group.size, (group.rank - 1) % group.size

    def pass_on() -> None:
        group.transfer([(sent, following)], [(received, preceding)])()
        received[-1].item()  # Waits for the device.

    return _median_seconds(group, pass_on, 3)


def _problems(facts: Sequence[ProcessFacts]) -> Iterator[str]:
    for name in facts[0].build:
        values = [each.build[name] for each in facts]
        if len(set(values)) > 1:
            remedy = "Use one kind of device." if name == "device" else "Use one environment on every host."
            yield (
                f"The processes differ in {name} ({who_has_what(values)}), so the bits may depend on which "
                f"rank computes what. {remedy}"
            )


def _advice(facts: Sequence[ProcessFacts], group: Group) -> Iterator[str]:
    cramped, crowded = [], []
    for host in group.hosts:
        first = facts[host[0]]
        if first.shared_memory is not None and first.shared_memory < _SMALL_SHARED_MEMORY:
            cramped.append(first)
        cores = frozenset().union(*(group.members[rank].cores for rank in host))
        if len(host) * first.threads > min(len(cores), group.members[first.rank].core_quota):
            crowded.append(first)
    if cramped:
        least = min(each.shared_memory or 0 for each in cramped)
        yield (
            f"{shared_memory.FOLDER} has {least / 2**20:.0f} MiB free {_on(cramped)}. Loader workers fail "
            "when it fills, and CPU processes exchange more slowly without it. In Docker, raise --shm-size."
        )
    if crowded:
        yield (
            f"The processes' threads outnumber their cores {_on(crowded)}. Start fewer, or give them more: "
            "Slurm's --cpus-per-task, or mpirun's --bind-to none."
        )
    interfaces = [each.interface for each in facts]
    if len(set(interfaces)) > 1:
        yield (
            f"The processes use different interfaces ({who_has_what(interfaces)}). "
            "If the exchange is slow, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the fast network's."
        )


def _on(facts: Sequence[ProcessFacts]) -> str:
    return f"on the host{'s' * (len(facts) > 1)} of {name_ranks([each.rank for each in facts])}"
