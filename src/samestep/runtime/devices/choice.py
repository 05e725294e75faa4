"""Picks this process's device, through torch's device-generic API."""

import os

import torch

from samestep.launchers.placement import LaunchError, Placement
from samestep.runtime.comm.group import Group

_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "ASCEND_RT_VISIBLE_DEVICES")


def device_kind(wanted: str | torch.device) -> torch.device:
    """What `init(device=...)` means here. It has an index only if the user gave one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if wanted == "auto":
        return torch.device(accelerator.type if accelerator else "cpu")
    kind = str(wanted).partition(":")[0]
    if kind == "cpu":
        return torch.device("cpu")
    if accelerator is None or accelerator.type != kind:
        found = f"finds {accelerator.type!r}" if accelerator else "finds no accelerator"
        raise ValueError(f"device={str(wanted)!r} is not available: this PyTorch {found}. Use device='auto'.")
    return torch.device(wanted)


def select_device(kind: torch.device, placement: Placement, group: Group, *, may_share: bool) -> torch.device:
    """Make this process's device the current one. Joint, so that every process learns of a shortage."""
    if kind.type == "cpu":
        group.gather("init")
        return kind
    count = torch.accelerator.device_count()
    may_share |= kind.type == "cuda" and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    if kind.index is not None:
        index, chosen_by = kind.index, "init(device=...)"
    elif placement.device_index is not None and count > 1:
        index, chosen_by = placement.device_index, f"the device that {placement.launcher} assigns"
    else:
        # A task that sees one device was given it by the launcher, unless its neighbours see the same one.
        index, chosen_by = placement.local_rank % count, "the local rank"
    device = torch.device(kind.type, index)
    identity = _identity(device) if index < count else None
    choices = group.gather("init", (identity, f"{device}, from {chosen_by}", count))
    for host in group.hosts:
        holders: dict[object, int] = {}
        for rank in host:
            chosen_identity, what, visible = choices[rank]
            sees = f"sees {visible} {kind.type} device{'s' * (visible > 1)}"
            if chosen_identity is None:
                raise LaunchError(f"Rank {rank} needs {what}, but {sees}.")
            if (first := holders.setdefault(chosen_identity, rank)) != rank and not may_share:
                raise LaunchError(
                    f"Host {group.members[rank].host} runs {len(host)} processes (LOCAL_WORLD_SIZE, or the "
                    f"launcher's like), and ranks {first} and {rank} would share {what}: rank {rank} "
                    f"{sees}. Start fewer processes on it, or share on purpose with init(backend='gloo')."
                )
    if kind.type != "mps":  # It has one device, and no way to choose.
        torch.accelerator.set_device_index(index)
    return device


def _identity(device: torch.device) -> tuple[object, ...]:
    """Under Slurm's cgroups every task calls its own GPU number 0, so the number does not tell them apart."""
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    uuid = getattr(describe(device.index), "uuid", "") if describe else ""
    # NCCL takes ranks whose NCCL_HOSTID differs for separate hosts, and lets them share a device.
    return str(uuid), device.index, *map(os.environ.get, (*_MASKS, "NCCL_HOSTID"))
