"""Where `make test-gpu` runs: on CUDA with real NCCL, for which one GPU is enough.

DEVICE=cpu runs the same on the CPU, under the strict backend, less what only CUDA has.
"""

import os

import pytest
import torch

from support import strict

DEVICE = os.environ.get("SAMESTEP_TEST_DEVICE", "cuda")
GPUS = torch.cuda.device_count()
marks = [pytest.mark.gpu, pytest.mark.skipif(DEVICE == "cuda" and not GPUS, reason="there is no GPU")]
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="only CUDA has this")


def on_one_gpu(function, *args, **kwargs):
    """Every rank takes the first GPU, and NCCL allows it."""
    if DEVICE != "cuda":
        return strict.strictly(function, *args, **kwargs)
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=first, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    if torch.cuda.nccl.version() >= (2, 30):
        os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_NVLS_ENABLE="0")
    else:  # Ranks pass for separate hosts, and talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_NET="Socket")
    return function(*args, **kwargs)
