"""What decides the bits besides the model, the data and the optimizer."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from samestep.runtime.run import Run, context_of
from samestep.step.sharding.model import sharded_of
from samestep.step.step import Step


def environment(run: Run, steps: Iterable[Step]) -> dict[str, object]:
    device, settings = run.device, context_of(run).settings
    module = torch.get_device_module(device)
    model = module.get_device_name(device) if hasattr(module, "get_device_name") else device.type
    sharded = filter(None, (sharded_of(step.model) for step in steps))
    kinds = Counter(type(block.module).__name__ for each in sharded for block in each.blocks)
    blocks = [f"{count} of {kind}" for kind, count in kinds.items()]
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    return {
        "torch": str(torch.__version__),
        "device": f"cpu ({torch.backends.cpu.get_cpu_capability()})" if device.type == "cpu" else model,
        "threads": settings.threads,
        "mode": settings.mode,
        precision_fact("cpu"): _precisions(matmul=mkldnn.matmul, conv=mkldnn.conv, rnn=mkldnn.rnn),
        precision_fact("cuda"): _precisions(matmul=backends.cuda.matmul, conv=cudnn.conv, rnn=cudnn.rnn),
        **({"sharding": ", ".join(blocks)} if blocks else {}),
    }


def precision_fact(device: str) -> str:
    """The name of the fact that tells whether fp32 operations there may round to TF32 or bf16."""
    return f"the precision of fp32 on {device}"


def _precisions(**operations: Any) -> str:
    """These attributes follow `allow_tf32` and `set_float32_matmul_precision` too."""
    return ", ".join(
        f"{'full' if each.fp32_precision in ('none', 'ieee') else each.fp32_precision} for {name}"
        for name, each in operations.items()
    )
