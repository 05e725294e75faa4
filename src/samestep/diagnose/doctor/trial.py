"""`samestep doctor --train`: whether the promise holds on this cluster, and at what speed."""

import secrets
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import fsspec
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from samestep.checkpoint.checkpoints import Checkpoints
from samestep.loading.loader import Loader
from samestep.runtime.run import Run
from samestep.step.digest import digest
from samestep.step.step import Step

STEPS, RESUMED_AT = 6, 3
_TURNS = 5
_SAMPLES = 4  # In a micro-batch.


@dataclass(frozen=True)
class TrainingTrial:
    parameters: int
    micro_batches: int
    precision: str
    # Digests: of each rank's device by itself, and of all together through a resume, as each rank has it.
    alone: list[str]
    together: list[str]
    # Seconds a step. A job of one process has a plain loop in place of DDP.
    ours: float
    ddp: float

    @property
    def agrees(self) -> bool:
        return len({*self.alone, *self.together}) == 1


class _Transformer(nn.Module):
    """Large enough to keep an accelerator busy, or small enough for a CPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        width, layers, self.length = (64, 2, 32) if device.type == "cpu" else (512, 6, 512)
        self.precision = "bf16" if device.type == "cuda" else "fp32"
        self.embedding = nn.Embedding(8 * width, width)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(layers))
        )
        self.head = nn.Linear(width, 8 * width)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.blocks(self.embedding(tokens))).flatten(0, 1), tokens.flatten())

    def tokens(self, samples: int) -> Tensor:
        shape = samples, self.length
        return torch.randint(self.embedding.num_embeddings, shape, generator=torch.Generator().manual_seed(0))


def try_training(
    init: Callable[..., Run],
    device: torch.device,
    processes: int,
    folder: str,
    show: Callable[[TrainingTrial], None],
) -> TrainingTrial:
    """Call it on every process, with no run open. `init()` joins the job, and rank 0 calls `show`."""
    micro_batches = max(8, processes)
    with init(launcher="none", device=device):
        alone = _train(*_build(device, micro_batches), STEPS)
    with init() as run:
        scratch = f"{folder}/samestep-doctor-{run.broadcast(secrets.token_hex(4))}"
        try:
            for steps in RESUMED_AT, STEPS:
                # Other weights each time, until they are loaded.
                step, loader = _build(device, micro_batches)
                with Checkpoints(scratch, step, loader, every=RESUMED_AT) as checkpoints:
                    together = _train(step, loader, steps, checkpoints.maybe_save)
            run.barrier()
        finally:
            files, path = fsspec.url_to_fs(scratch)
            if run.is_main and files.exists(path):
                files.rm(path, recursive=True)
        model = step.model
        assert isinstance(model, _Transformer)
        size = sum(parameter.numel() for parameter in model.parameters())
        trial = TrainingTrial(
            size, micro_batches, model.precision, run.gather(alone), run.gather(together), *_race(run)
        )
        if run.is_main:
            show(trial)
        run.barrier()  # A launcher ends rank 0 as soon as another exits with 1.
    return trial


def _build(device: torch.device, micro_batches: int) -> tuple[Step, Loader]:
    model, size = _Transformer(device).to(device), _SAMPLES * micro_batches
    step = Step(model, torch.optim.AdamW(model.parameters()), _loss, precision=model.precision, clip_norm=1.0)
    return step, Loader(model.tokens(4 * size), batch_size=size, micro_batches=micro_batches)


def _loss(model: nn.Module, tokens: Tensor) -> Tensor:
    loss: Tensor = model(tokens)
    return loss


def _train(step: Step, loader: Loader, steps: int, after: Callable[[], object] = lambda: None) -> str:
    for batch in loader.repeat(steps=steps):
        step(batch)
        after()
    return digest(step.model)


def _race(run: Run) -> tuple[float, float]:
    """In turns, with two micro-batches a process. The first turn warms up."""
    step, loader = _build(run.device, 2 * run.world_size)
    batches, theirs = loader.repeat(), _ddp_step(run)
    turns = [(_seconds(run, lambda: step(next(batches))), _seconds(run, theirs)) for _ in range(1 + _TURNS)]
    ours, ddp = map(statistics.median, zip(*turns[1:], strict=True))
    return ours, ddp


def _ddp_step(run: Run) -> Callable[[], None]:
    model = _Transformer(run.device).to(run.device)
    optimizer, tokens = torch.optim.AdamW(model.parameters()), model.tokens(_SAMPLES)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True) if run.world_size > 1 else None
    autocast = partial(torch.autocast, run.device.type, torch.bfloat16, enabled=model.precision == "bf16")

    def step() -> None:
        for last in False, True:
            with nullcontext() if last or wrapped is None else wrapped.no_sync():
                with autocast():
                    loss = (wrapped or model)(tokens.to(run.device, non_blocking=True))
                (loss / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _seconds(run: Run, step: Callable[[], object], steps: int = 3) -> float:
    """On the slowest process."""
    run.barrier()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    torch.get_device_module(run.device).synchronize()
    return max(run.gather((time.perf_counter() - started) / steps))
