"""`init`: from a launched process to a member of the job."""

import math
import os
import warnings
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import timedelta
from numbers import Real

import torch
import torch.distributed as dist

from samestep.arguments import one_of, whole_number
from samestep.launchers.detect import detect
from samestep.launchers.placement import LaunchError, Placement
from samestep.runtime import network
from samestep.runtime.determinism import make_deterministic
from samestep.runtime.device import claim_device, device_kind
from samestep.runtime.group import Group
from samestep.runtime.log import RankLog
from samestep.runtime.rendezvous import Rendezvous, own_address
from samestep.runtime.run import Run, Settings, active_context
from samestep.runtime.streams import seed_everything
from samestep.runtime.watch.monitor import Monitor

_YEAR = 365 * 24 * 3600
_SAME_CALL = "Pass the same value to init() on every process, whatever its rank."


def init(
    seed: int = 0,
    *,
    device: str | torch.device = "auto",
    launcher: str = "auto",
    mode: str = "eager",
    debug: bool = False,
    threads: int = 1,
    timeout: float = 600,
    warn_after: float = 60,
    deterministic: bool = True,
    backend: str = "auto",
    strict: bool = False,
) -> Run:
    """Find the launcher, pick the device, join the other processes and seed. Call it before all else.

    A process group that the script has already made is adopted.

    Args:
        seed: Decides the initial weights, the sample order and all randomness in a step.
        device: "auto" takes the accelerator at the local rank, or else the CPU.
        launcher: Forces one launcher's variables to be read. See `detect`.
        mode: "eager", or "graph" to compile each `Step`'s loss function.
        debug: Run eagerly and synchronously, with anomaly detection, and compare weights each step.
        threads: CPU threads a process. It changes bits, so it does not follow `OMP_NUM_THREADS`.
        timeout: Seconds that a process waits for the others before the job ends with a report.
        warn_after: Seconds of waiting after which the same report is printed as a warning.
        deterministic: False allows nondeterministic kernels, and gives up the promise where they run.
        backend: "auto" is the device's own, such as NCCL. "gloo" goes through the CPU, and lets several
            processes share one device.
        strict: Raise each `PromiseWarning` as an error, on every process.
    """
    one_of("mode", mode, ("eager", "graph"))
    one_of("backend", backend, ("auto", "gloo"))
    exchange = one_of("SAMESTEP_EXCHANGE", os.environ.get("SAMESTEP_EXCHANGE", "auto"), ("auto", "backend"))
    timeout, warn_after = _seconds("timeout", timeout), _seconds("warn_after", warn_after)
    if debug and mode == "graph":
        warnings.warn("debug=True runs eagerly, so mode='graph' is ignored.", stacklevel=2)
        mode = "eager"
    settings = Settings(
        whole_number("seed", seed), mode, debug, whole_number("threads", threads, 1), deterministic, strict
    )
    if (earlier := active_context()) is not None:
        earlier.run.close()  # A notebook cell that runs again.
    adopted = dist.is_initialized()
    placement = _adopted_placement(launcher) if adopted else detect(os.environ, launcher)
    if not placement.is_worker:
        RankLog(0).info("samestep: this copy of the script is %s's scheduler, and ends.", placement.launcher)
        raise SystemExit(0)

    with ExitStack() as cleanup:
        if debug:
            _start_debugging(cleanup)
        kind = device_kind(device)
        torch.set_num_threads(settings.threads)
        if deterministic:
            cleanup.callback(make_deterministic(kind, settings.threads))
        native = "gloo" if backend == "gloo" else dist.get_default_backend_for_device(kind)
        if adopted:
            store, address = _adopt(placement)
        elif placement.launcher != "none":
            store = Rendezvous(placement, timeout, warn_after).meet()
            address = own_address(store, placement.world_size)
            _join(placement, store, address, f"cpu:gloo,{kind.type}:{native}", timeout, cleanup)
        group = Group(timeout, threads=settings.threads, share_memory=exchange == "auto")
        cleanup.callback(group.close)
        group.agree("init", {**asdict(settings), "device type": kind.type, "backend": backend}, _SAME_CALL)
        monitor = None
        if group.size > 1:
            agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            group.monitor = monitor = Monitor(group, store, address, timeout, warn_after, agent=agent)
        try:
            placement = _complete(placement, group, kind, adopted=adopted)
            over_gloo = backend == "gloo" or (adopted and native not in dist.get_backend_config())
            chosen = claim_device(kind, placement, group, may_share=over_gloo)
            if native != "gloo" and not over_gloo:
                group.open_device_backend(chosen, native)
        except BaseException as error:
            if monitor is not None:
                monitor.leave(error)
            raise
        run = Run(placement, chosen, settings, group, monitor, cleanup.pop_all())
    _announce(run, placement, len(group.hosts))
    seed_everything(settings.seed)
    return run


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value) or value <= 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}.")
    return min(float(value), _YEAR)


def _set_variable(name: str, value: str, cleanup: ExitStack) -> None:
    if (earlier := os.environ.get(name)) is None:
        cleanup.callback(os.environ.pop, name, None)
    else:
        cleanup.callback(os.environ.__setitem__, name, earlier)
    os.environ[name] = value


def _start_debugging(cleanup: ExitStack) -> None:
    if torch.cuda.is_initialized() and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
        warnings.warn("CUDA started before init(debug=True), so its calls stay asynchronous.", stacklevel=3)
    for name in ("CUDA_LAUNCH_BLOCKING", "ASCEND_LAUNCH_BLOCKING"):
        _set_variable(name, "1", cleanup)
    cleanup.enter_context(torch.autograd.set_detect_anomaly(True))


def _adopted_placement(launcher: str) -> Placement:
    """The process group has the last word, whatever the variables say."""
    rank, size = dist.get_rank(), dist.get_world_size()
    try:
        found = detect(os.environ, launcher)
    except LaunchError:
        found = Placement()
    if (found.rank, found.world_size) == (rank, size):
        return found
    return Placement(found.launcher, rank, size, local_world_size=None)


def _adopt(placement: Placement) -> tuple[dist.Store, str]:
    store = dist.distributed_c10d._get_default_store()
    # Every process counts its own adoptions, and so arrives at the same fresh prefix.
    store = dist.PrefixStore(f"samestep/{store.add(f'samestep/adoptions/{placement.rank}', 1)}", store)
    return store, own_address(store, placement.world_size)


def _join(
    placement: Placement, store: dist.Store, address: str, backends: str, timeout: float, cleanup: ExitStack
) -> None:
    if interface := network.choose_gloo_interface(address):
        _set_variable("GLOO_SOCKET_IFNAME", interface, cleanup)
    try:
        dist.init_process_group(
            "gloo" if backends.endswith(":gloo") else backends,
            store=store,
            rank=placement.rank,
            world_size=placement.world_size,
            timeout=timedelta(seconds=timeout),
        )
    except RuntimeError as error:
        interface = network.interfaces().get(address, "the interface that leads to the other hosts")
        raise LaunchError(
            f"Rank {placement.rank} could not connect to the other processes, with GLOO_SOCKET_IFNAME="
            f"{os.environ.get('GLOO_SOCKET_IFNAME', '')!r}. Try setting it to {interface}, and check the "
            f"firewall. The backend said: {error}"
        ) from None
    cleanup.callback(lambda: dist.is_initialized() and dist.destroy_process_group())


def _complete(placement: Placement, group: Group, kind: torch.device, *, adopted: bool) -> Placement:
    """Counts the host's processes where the launcher has not."""
    local_ranks = group.gather("init", placement.local_rank)
    if placement.local_world_size is None:
        count = len(group.neighbours)
        if sorted(local_ranks[rank] for rank in group.neighbours) != list(range(count)):
            placement = replace(placement, local_rank=group.neighbours.index(group.rank))
        placement = replace(placement, local_world_size=count)
    if adopted and kind.type != "cpu":
        # A script that makes its own process group has often chosen its devices too.
        current = group.gather("init", torch.accelerator.current_device_index())
        if any(current):
            placement = replace(placement, device_index=current[group.rank])
    return placement


def _announce(run: Run, placement: Placement, hosts: int) -> None:
    processes = f"{run.world_size} process{'es' * (run.world_size > 1)}"
    spread = f" on {hosts} hosts" if hosts > 1 else ""
    run.log.info("samestep: launcher %s, %s%s, device %s", run.launcher, processes, spread, run.device)
    if placement.hint:
        run.log.warning("samestep: %s", placement.hint)
