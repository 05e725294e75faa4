"""A SageMaker training job that starts the script once on each of several hosts."""

import json
from dataclasses import replace

from samestep.launchers.placement import LaunchError, Placement
from samestep.launchers.variables import Variables

_ONE_GPU = (
    "SageMaker has started one process on each host, so only one of its {} GPUs trains. To use them all, "
    "have the job start the script with torchrun."
)


def started(env: Variables) -> bool:
    return "SM_HOSTS" in env and len(_hosts(env, "SM_HOSTS")) > 1


def read(env: Variables) -> Placement:
    hosts, own = _hosts(env, "SM_HOSTS"), env.text("SM_CURRENT_HOST")
    if own not in hosts:
        raise LaunchError(f"SM_CURRENT_HOST={own[:80]!r} is not among SM_HOSTS. Unset the stale one.")
    # Groups of other instance types serve data, and could not compute the same bits.
    if own in (group := _hosts(env, name) if (name := "SM_CURRENT_INSTANCE_GROUP_HOSTS") in env else []):
        hosts = group
    # Rank 0 serves the store, so it is the host that the others are sent to.
    first = next(
        (env.get(name) for name in ("MASTER_ADDR", "SM_MASTER_ADDR") if env.get(name) in hosts), None
    )
    hosts.sort(key=lambda host: (host != first, host))
    gpus = env.number("SM_NUM_GPUS") if "SM_NUM_GPUS" in env else 0
    placement = Placement(
        "sagemaker", hosts.index(own), len(hosts), hint=_ONE_GPU.format(gpus) if gpus > 1 else None
    )
    placement = env.with_rendezvous(
        placement, hosts[0], "SM_HOSTS", f"sagemaker {env.get('TRAINING_JOB_NAME')}"
    )
    if env.get("MASTER_ADDR") in set(_hosts(env, "SM_HOSTS")) - set(hosts):
        return replace(placement, master_addr=hosts[0], addr_from="SM_CURRENT_INSTANCE_GROUP_HOSTS")
    return placement


def _hosts(env: Variables, name: str) -> list[str]:
    text = env.text(name)
    try:
        hosts = json.loads(text)
    except (ValueError, RecursionError):
        hosts = None
    if not isinstance(hosts, list) or not all(isinstance(host, str) and host for host in hosts):
        raise LaunchError(f'{name} must be a JSON list of names, such as ["algo-1"], not {text[:80]!r}.')
    return list(dict.fromkeys(hosts))
