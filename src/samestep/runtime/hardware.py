"""Refuses a job whose processes would compute the same micro-batch to different bits."""

import hashlib
import os

import torch
from torch.nn import functional as F

from samestep.runtime.comm.errors import who_has_what
from samestep.runtime.run import Context

_SIDE = 192


def require_alike(context: Context, dtype: torch.dtype | None = None) -> None:
    """Joint. `dtype` is what the passes compute in besides fp32."""
    if found := difference(context, dtype):
        context.promise.refuse(
            "different-hardware",
            f"{found}, so the weights would depend on which of them computes which micro-batch. Use one kind "
            "of device, one PyTorch build and the same settings on every host.",
        )


def difference(context: Context, dtype: torch.dtype | None = None) -> str | None:
    """Joint. The first thing that would change bits from one process to another."""
    if context.group.size == 1:
        return None
    facts = context.group.gather("comparing the devices", _facts(context.device, dtype))
    for name in facts[0]:
        if len(set(values := [own.get(name) for own in facts])) > 1:
            return f"The processes differ in {name} ({who_has_what(values)})"
    return None


def _facts(device: torch.device, dtype: torch.dtype | None) -> dict[str, str]:
    """What chooses the kernels, and not a model's name: many models compute alike."""
    facts = {"the PyTorch build": f"{torch.__version__} ({str(torch.version.git_version)[:7]})"}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        # How a sum is split follows the number of multiprocessors.
        facts["the GPU's kernels"] = f"{gpu.major}.{gpu.minor} on {gpu.multi_processor_count} multiprocessors"
        facts["the cuDNN version"] = str(torch.backends.cudnn.version())
        facts["NVIDIA_TF32_OVERRIDE"] = os.environ.get("NVIDIA_TF32_OVERRIDE", "unset")
        matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    else:
        matmul, convolution = torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv  # type: ignore[attr-defined]
    if device.type == "cpu":
        facts["the CPU's kernels"] = torch.backends.cpu.get_cpu_capability()
    for name, kernels in {"matrix products": matmul, "convolutions": convolution}.items():
        facts[f"the precision of fp32 {name}"] = kernels.fp32_precision.replace("none", "ieee")
    for each in torch.float32, dtype or torch.float32:
        facts[f"the bits of a small computation in {each}"] = _probe(device, each)
    return facts


def _probe(device: torch.device, dtype: torch.dtype) -> str:
    """Libraries such as MKL choose their kernels by rules of their own, which only their results show."""
    whole = torch.arange(_SIDE**2, device="cpu").pow(2).remainder(65521).reshape(_SIDE, _SIDE)
    values = (whole.to(torch.float32) / 65536 - 0.5).to(device, dtype)
    with torch.autocast(device.type, enabled=False):
        product = values @ values
        results = product, F.gelu(product), product.softmax(1), F.layer_norm(product, [_SIDE])
    return hashlib.sha256(torch.stack(results).cpu().view(torch.uint8).numpy().data).hexdigest()[:12]
