"""Picks this process's device."""

import torch

from samestep.launchers.detect import Placement


def pick_device(wanted: str | torch.device, placement: Placement) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = (accelerator or torch.device("cpu")) if wanted == "auto" else torch.device(wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or accelerator.type != device.type:
        raise ValueError(f"device={str(wanted)!r} is not available to this PyTorch build. Use device='auto'.")
    index = placement.local_rank if device.index is None else device.index
    if index >= torch.accelerator.device_count():
        raise ValueError(
            f"Local rank {placement.local_rank} needs {device.type}:{index}, but this host has "
            f"{torch.accelerator.device_count()} such devices. Start fewer processes on it."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)
