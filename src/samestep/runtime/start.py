"""`init`: from a launched process to a member of the job."""

import atexit
import os
import warnings
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cache
from itertools import count

import torch
import torch.distributed as dist

from samestep.arguments import one_of, whole_number
from samestep.launchers.detect import Placement, detect
from samestep.runtime.determinism import make_deterministic
from samestep.runtime.device import pick_device
from samestep.runtime.group import Group
from samestep.runtime.run import Run, Settings, active_run
from samestep.runtime.streams import seed_everything

_joins = count()


def init(
    seed: int = 0,
    *,
    device: str | torch.device = "auto",
    launcher: str = "auto",
    mode: str = "eager",
    debug: bool = False,
    threads: int = 1,
    timeout: float = 600,
    deterministic: bool = True,
) -> Run:
    """Find the launcher, pick the device, join the other processes and seed. Call it before all else.

    Args:
        seed: Decides the initial weights, the sample order and all randomness in a step.
        device: "auto" takes the accelerator at the local rank, or else the CPU.
        launcher: Forces one launcher's variables to be read.
        mode: "eager", or "graph" to compile each `Step`'s loss function.
        debug: Run eagerly and synchronously, with anomaly detection, and compare weights each step.
        threads: CPU threads a process. It changes bits, so it does not follow `OMP_NUM_THREADS`.
        timeout: Seconds that a process waits for the others.
        deterministic: False allows nondeterministic kernels, and gives up the promise where they run.
    """
    one_of("mode", mode, ("eager", "graph"))
    exchange = one_of("SAMESTEP_EXCHANGE", os.environ.get("SAMESTEP_EXCHANGE", "auto"), ("auto", "backend"))
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if debug and mode == "graph":
        warnings.warn("debug=True runs eagerly, so mode='graph' is ignored.", stacklevel=2)
        mode = "eager"
    settings = Settings(
        whole_number("seed", seed), mode, debug, whole_number("threads", threads, 1), deterministic
    )
    if (earlier := active_run()) is not None:
        earlier.close()  # A notebook cell that runs again.

    placement = detect(os.environ)
    chosen = pick_device(device, placement)
    torch.set_num_threads(settings.threads)
    if deterministic:
        make_deterministic(chosen, settings.threads)
    with ExitStack() as cleanup:
        if dist.is_initialized():
            placement = replace(placement, rank=dist.get_rank(), world_size=dist.get_world_size())
        elif placement.launcher != "none":
            _join(placement, chosen, timeout)
            cleanup.callback(dist.destroy_process_group)
        group = Group(chosen, timeout, threads=settings.threads, share_memory=exchange == "auto")
        cleanup.callback(group.close)
        facts = {**asdict(settings), "device type": chosen.type}
        group.agree("init", facts, "Pass the same value to init() on every process, whatever its rank.")
        run = Run(placement, chosen, settings, group, cleanup.pop_all())
    atexit.register(run.close)
    seed_everything(settings.seed)
    return run


def _join(placement: Placement, device: torch.device, timeout: float) -> None:
    native = dist.get_default_backend_for_device(device)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    dist.init_process_group(
        "gloo" if native == "gloo" else f"cpu:gloo,{device.type}:{native}",
        store=dist.PrefixStore(f"samestep/{attempt}/{next(_joins)}", _store(placement, timeout)),
        rank=placement.rank,
        world_size=placement.world_size,
        timeout=timedelta(seconds=timeout),
    )


@cache
def _store(placement: Placement, timeout: float) -> dist.Store:
    """Kept for the life of the process, so that a second `init` does not race the first one's server."""
    store, _, _ = next(
        dist.rendezvous("env://", placement.rank, placement.world_size, timeout=timedelta(seconds=timeout))
    )
    return store
