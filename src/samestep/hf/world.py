"""One job, as both samestep and accelerate see it."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from accelerate import DistributedType, PartialState

from samestep.frameworks.accelerate_state import kind_of, shared_states, tell_accelerate
from samestep.overrides import overriding
from samestep.runtime.run import Context, Run, active_context, context_of
from samestep.runtime.start import init

_started_here: "weakref.WeakSet[Run]" = weakref.WeakSet()


def join(args: Any) -> Context:
    """The script's own run, or else one with the seed of `args`."""
    context = active_context()
    if context is None or (context.run in _started_here and context.settings.seed != args.seed):
        on_cpu = args.device.type == "cpu"
        backend = "gloo" if args.ddp_backend == "gloo" and not on_cpu else "auto"
        run = init(args.seed, device="cpu" if on_cpu else "auto", timeout=args.ddp_timeout, backend=backend)
        _started_here.add(run)
        context = context_of(run)
    _tell_transformers(args, context.run)
    return context


def leave() -> None:
    if (context := active_context()) is not None and context.run in _started_here:
        context.run.close()


def _tell_transformers(args: Any, run: Run) -> None:
    tell_accelerate(run)
    # With several GPUs in sight, the stock Trainer would spread each micro-batch over them.
    args.distributed_state, args._n_gpu = PartialState(), min(args.n_gpu, 1)
    vars(args)["_setup_devices"] = run.device
    if (args.world_size, args.device) != (run.world_size, run.device) or args.n_gpu > 1:
        raise RuntimeError("samestep.hf cannot tell this version of transformers where the processes are.")


@contextmanager
def as_ranks(args: Any, ranks: int = 1, *, accumulation: int = 1) -> Iterator[None]:
    """In the block, a trainer finds itself the first of so many processes, whatever the real number."""
    with ExitStack() as undo:
        undo.enter_context(overriding(args, gradient_accumulation_steps=accumulation))
        for state in shared_states():
            backend = dist.get_default_backend_for_device(state.device)
            kind = kind_of(state.device) if ranks > 1 else DistributedType.NO
            place = {"num_processes": ranks, "process_index": 0, "local_process_index": 0}
            undo.enter_context(overriding(state, distributed_type=kind, backend=backend, **place))
        yield


def become_rank(rank: int, ranks: int) -> None:
    """Inside `as_ranks`. It is also the local one, so that only one rank takes itself for the main one."""
    for state in shared_states():
        state.num_processes, state.process_index, state.local_process_index = ranks, rank, rank


def state_tables() -> list[dict[str, Any]]:
    """Where `become_rank` writes."""
    return list(map(vars, shared_states()))
