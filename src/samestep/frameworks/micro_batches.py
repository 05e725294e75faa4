"""How many micro-batches a step has under another library's loop. It never follows the processes."""

import os

from samestep.arguments import whole_number
from samestep.checkpoint import redirect
from samestep.launchers.placement import MICRO_BATCHES
from samestep.runtime.run import Context

_NOT_GIVEN = (
    "On {processes} processes the batch would be another than on one, since nothing says how many "
    "micro-batches a step has. For the stock batch on these processes, pass "
    "{taker}micro_batches={count}), set {variable}={count}, or start the script with `samestep launch "
    "--micro-batches {count}`. Keep that number on any number of processes."
)


def stated(given: int | None) -> int | None:
    """By the script, or else by whoever started it."""
    if given is not None or not (text := os.environ.get(MICRO_BATCHES, "").strip()):
        return None if given is None else whole_number("micro_batches", given, 1)
    return whole_number(MICRO_BATCHES, int(text) if text.isdecimal() else text, 1)


def count_micro_batches(
    context: Context, given: int | None, saved: int | None, accumulation: int, taker: str
) -> int:
    """`saved` is the resumed run's, and `taker` starts the call that takes the number. A joint call."""
    count, processes = stated(given) or saved, context.run.world_size
    context.group.agree("micro_batches", {"micro_batches": count}, "Give every process the same number.")
    stock = int(accumulation * processes)
    if count not in (None, stock) and stated(given) is None:
        context.run.log.info("samestep: a step has %d micro-batches, as in the run that is resumed.", count)
    if count is not None:
        return count
    if redirect.micro_batches is not None:
        return redirect.micro_batches(stock)
    if processes > 1:
        refusal = _NOT_GIVEN.format(processes=processes, count=stock, variable=MICRO_BATCHES, taker=taker)
        context.promise.refuse("micro-batches", refusal)
    return stock
