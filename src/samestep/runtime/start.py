"""`init`: from a launched process to a member of the job."""

import math
import os
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, replace
from numbers import Real

import torch
import torch.distributed as dist

from samestep.arguments import flag, one_of, whole_number
from samestep.launchers.detect import detect
from samestep.launchers.placement import LaunchError, Placement
from samestep.overrides import with_variables
from samestep.runtime.comm.backends import Backends, clear_abandoned
from samestep.runtime.comm.group import Group
from samestep.runtime.devices.choice import device_kind, select_device
from samestep.runtime.devices.determinism import deterministic_mode
from samestep.runtime.hardware import require_alike
from samestep.runtime.join import network
from samestep.runtime.join.rendezvous import Rendezvous, own_address
from samestep.runtime.log import RankLog
from samestep.runtime.monitor.deadlines import bounded
from samestep.runtime.monitor.monitor import Monitor
from samestep.runtime.monitor.stalls import watching_for_standstill
from samestep.runtime.promise import Promise, allowed_causes
from samestep.runtime.rng.seeding import choose_seed, chosen_seed, current_seed, seed_generators
from samestep.runtime.run import Run, RunSettings, active_context, context_of

_YEAR = 365 * 24 * 3600
_SAME_CALL = "Pass the same value to init() on every process, whatever its rank."


def init(
    seed: int | None = None,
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
    strict: bool = True,
    allow: Iterable[str] = (),
    monitor: bool = True,
    tune_heap: bool = True,
    balance: bool = True,
) -> Run:
    """Find the launcher, pick the device, join the other processes and seed. Call it before all else.

    A process group that the script has already made is adopted. A run that is still open is closed first.

    Args:
        seed: Decides the initial weights, the sample order and all randomness in a step. The default is
            that of an earlier `seed_everything`, or else 0.
        device: "auto" takes the accelerator at the local rank, or else the CPU.
        launcher: Forces one launcher's variables to be read. See `detect`.
        mode: "eager", or "graph" to compile each `Step`'s loss function.
        debug: Run eagerly and synchronously, with anomaly detection, and compare weights each step.
        threads: CPU threads a process. It changes bits, so it does not follow `OMP_NUM_THREADS`.
        timeout: Seconds that a process waits for the others before the job ends with a report. A stop
            request waits as long for the next `maybe_save`.
        warn_after: Seconds of waiting, or without progress, after which a report is printed as a warning.
        deterministic: False allows nondeterministic kernels, and gives up the promise where they run.
        backend: "auto" is the device's own, such as NCCL. "gloo" goes through the CPU, and lets several
            processes share one device.
        strict: False allows every cause.
        allow: The causes of a `PromiseError` that only warn, by the names that its message gives.
        monitor: False leaves out the threads that report stalls and deaths, and their SIGTERM handler. A
            wait for another process still ends at `timeout`.
        tune_heap: False leaves glibc's allocator alone. No bit depends on it.
        balance: False keeps the even split of micro-batches when a process is slow. No bit depends on it.
    """
    debug = flag("debug", debug)
    one_of("mode", mode, ("eager", "graph"))
    one_of("backend", backend, ("auto", "gloo"))
    exchange = one_of("SAMESTEP_EXCHANGE", os.environ.get("SAMESTEP_EXCHANGE", "auto"), ("auto", "backend"))
    timeout, warn_after = _seconds("timeout", timeout), _seconds("warn_after", warn_after)
    if debug and mode == "graph":
        warnings.warn("debug=True runs eagerly, so mode='graph' is ignored.", stacklevel=2)
        mode = "eager"
    settings = RunSettings(
        seed=0 if seed is None else whole_number("seed", seed),
        mode=mode,
        debug=debug,
        threads=whole_number("threads", threads, 1),
        deterministic=flag("deterministic", deterministic),
        allow=allowed_causes(allow, strict=flag("strict", strict)),
        monitor=flag("monitor", monitor),
        tune_heap=flag("tune_heap", tune_heap),
        balance=flag("balance", balance),
    )
    earlier_seed = chosen_seed() if seed is None else None
    if (earlier := active_context()) is not None:
        earlier.run.close()  # A notebook cell that runs again.
    clear_abandoned(timeout)
    adopted = dist.is_initialized()
    placement = _adopted_placement(launcher) if adopted else detect(os.environ, launcher)
    if not placement.is_worker:
        RankLog(0).info("samestep: this copy of the script is %s's scheduler, and ends.", placement.launcher)
        raise SystemExit(0)
    if placement.is_stray:
        Promise(None, settings.allow).refuse("unknown-launcher", str(placement.hint))

    with ExitStack() as cleanup:
        cleanup.callback(choose_seed, None)
        if debug:
            _start_debugging(cleanup)
        kind = device_kind(device)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(settings.threads)
        if settings.deterministic:
            cleanup.enter_context(deterministic_mode(kind, settings.threads))
        native = "gloo" if backend == "gloo" else dist.get_default_backend_for_device(kind)
        cleanup.callback((backends := Backends()).close)
        backends.failed = True  # Until the run says how it ends.
        joins = not adopted and placement.launcher != "none"
        with _bounded(placement, "meeting the others", timeout):
            if adopted:
                store, address = _adopt(placement)
            elif joins:
                store = Rendezvous(placement, timeout, warn_after).meet()
                address = own_address(store, placement.world_size)
        with _bounded(placement, "connecting to the others", timeout):
            if joins or adopted:  # A script's NCCL group has not shown that gloo finds the other hosts.
                cleanup.enter_context(with_variables(**network.choose_interfaces(address)))
            if joins:
                _join(placement, store, address, backends, f"cpu:gloo,{kind.type}:{native}", timeout)
            share_memory = exchange == "auto"
            group = Group(backends, timeout, warn_after, threads=settings.threads, share_memory=share_memory)
            cleanup.callback(group.close)
            facts = {**asdict(settings), "device type": kind.type, "backend": backend}
            group.agree("init", facts, _SAME_CALL)
            heartbeat = None
            if group.size > 1 and settings.monitor:
                agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
                group.monitor = heartbeat = Monitor(group, store, address, agent=agent)
        try:
            placement = _complete(placement, group, kind, adopted=adopted)
            over_gloo = backend == "gloo" or (adopted and native not in dist.get_backend_config())
            chosen = select_device(kind, placement, group, may_share=over_gloo)
            if native != "gloo" and not over_gloo:
                group.open_device_backend(chosen, native)
        except BaseException as error:
            if heartbeat is not None:
                heartbeat.leave(error)
            raise
        if settings.monitor:
            cleanup.enter_context(watching_for_standstill(group))
        run = Run(placement, chosen, settings, group, heartbeat, cleanup.pop_all())
    with ExitStack() as undo:
        undo.push(run)
        require_alike(context_of(run))
        undo.pop_all()
    _announce(run, placement, len(group.hosts))
    choose_seed(earlier_seed)
    seed_generators(current_seed(settings.seed))
    return run


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value) or value <= 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}.")
    return min(float(value), _YEAR)


def _bounded(placement: Placement, doing: str, timeout: float) -> AbstractContextManager[None]:
    return bounded(placement.rank, doing, timeout) if placement.world_size > 1 else nullcontext()


def _start_debugging(cleanup: ExitStack) -> None:
    if torch.cuda.is_initialized() and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
        warnings.warn("CUDA started before init(debug=True), so its calls stay asynchronous.", stacklevel=3)
    cleanup.enter_context(with_variables(CUDA_LAUNCH_BLOCKING="1", ASCEND_LAUNCH_BLOCKING="1"))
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
    placement: Placement, store: dist.Store, address: str, backends: Backends, kinds: str, timeout: float
) -> None:
    try:
        backends.start_default(
            "gloo" if kinds.endswith(":gloo") else kinds,
            timeout,
            store=store,
            rank=placement.rank,
            world_size=placement.world_size,
        )
    except RuntimeError as error:
        interface = network.interfaces().get(address, "the interface that leads to the other hosts")
        raise LaunchError(
            f"Rank {placement.rank} could not connect to the other processes, with GLOO_SOCKET_IFNAME="
            f"{os.environ.get('GLOO_SOCKET_IFNAME', '')!r}. Try setting it to {interface}, and check the "
            f"firewall. The backend said: {error}"
        ) from None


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
    if placement.hint and not placement.is_stray:
        run.log.warning("samestep: %s", placement.hint)
