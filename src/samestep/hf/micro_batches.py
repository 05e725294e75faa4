"""How many micro-batches a Trainer's step has. It never follows the number of processes."""

import os
from pathlib import Path
from typing import Any

from samestep.arguments import whole_number
from samestep.checkpoint import redirect
from samestep.hf import resuming
from samestep.hf.folders import checkpoints_in
from samestep.launchers.placement import MICRO_BATCHES
from samestep.runtime.run import Context

_NOT_GIVEN = (
    "On {processes} processes the batch would be another than on one, since nothing says how many "
    "micro-batches a step has. For the stock Trainer's batch on these processes, pass "
    "Trainer(..., micro_batches={count}), set {variable}={count}, or start the script with `samestep launch "
    "--micro-batches {count}`. Keep that number on any number of processes."
)


def stated(trainer: Any) -> int | None:
    """By the script, or else by whoever started it."""
    if trainer.micro_batches is not None or not (text := os.environ.get(MICRO_BATCHES, "").strip()):
        count: int | None = trainer.micro_batches
        return count
    return whole_number(MICRO_BATCHES, int(text) if text.isdecimal() else text, 1)


def count_micro_batches(trainer: Any, context: Context, resumed: str | None) -> int:
    """A joint call."""
    if resumed is None and redirect.replayed is not None:  # The run's later checkpoints tell as much.
        resumed = next(map(str, checkpoints_in(Path(trainer._real_output_dir)).values()), None)
    count, processes = stated(trainer) or resuming.micro_batches_of(resumed), context.run.world_size
    context.group.agree("Trainer.train()", {"micro_batches": count}, "Give every process the same number.")
    stock = int(trainer.args.gradient_accumulation_steps * processes)
    if count not in (None, stock) and stated(trainer) is None:
        context.run.log.info("samestep: a step has %d micro-batches, as in the run that is resumed.", count)
    if count is not None:
        return count
    if redirect.micro_batches is not None:
        return redirect.micro_batches(stock)
    if processes > 1:
        refusal = _NOT_GIVEN.format(processes=processes, count=stock, variable=MICRO_BATCHES)
        context.promise.refuse("micro-batches", refusal)
    return stock
