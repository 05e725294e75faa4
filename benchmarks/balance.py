"""Steps a second with micro-batches that move, beside the even split, on two processes.

samestep launch -n 2 benchmarks/balance.py

The slow process sleeps after each forward and backward, for as long as that took.
"""

import argparse
import statistics
import time

import torch
from torch import nn

import samestep as ss
from samestep.step.balance import Balance

MICRO_BATCHES = 12
# The seconds in each call that measures and compares paces. Steps vary by more than they take.
SPENT = []


def timed(method):
    def call(*arguments):
        started = time.perf_counter()
        method(*arguments)
        SPENT.append(time.perf_counter() - started)

    return call


for name in ("begin_passes", "end_passes", "end_step"):
    setattr(Balance, name, timed(getattr(Balance, name)))


def race(*, is_slow, balance, seconds):
    """The steps a second in the second half, the counts of micro-batches that rank 1 had, and a digest."""
    with ss.init(seed=0, device="cpu", balance=balance) as run:
        run.log.setLevel("ERROR")
        model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(256, 256), nn.GELU())))
        step = ss.Step(model, torch.optim.AdamW(model.parameters()))
        loader = ss.Loader(
            torch.randn(12288, 4, 256), batch_size=128 * MICRO_BATCHES, micro_batches=MICRO_BATCHES
        )
        ends, counts = [], set()
        for batch in loader.repeat(steps=int(10 * seconds)):
            for x in step.micro_batches(batch):
                started = time.perf_counter()
                step.backward(model(x).square().mean())
                time.sleep((time.perf_counter() - started) * (is_slow and run.rank))
            step.update()
            ends.append(time.perf_counter())
            counts.add(len(batch))
        half = len(ends) // 2
        return (
            (len(ends) - 1 - half) / (ends[-1] - ends[half]),
            run.gather(counts)[1],
            ss.digest(model),
            run.is_main,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10, help="About, for each side of a turn.")
    options = parser.parse_args()
    for is_slow, name in [(True, "One at half speed"), (False, "Equal")]:
        ratios, counts, digests, shares = [], set(), set(), []
        for turn in range(options.turns):
            rates = {}
            for balance in (True, False)[:: 1 - 2 * (turn % 2)]:
                rates[balance], had, digest, is_main = race(
                    is_slow=is_slow, balance=balance, seconds=options.seconds
                )
                shares += [sum(SPENT) * rates[balance] / (10 * options.seconds)] * balance
                SPENT.clear()
                counts, digests = counts | had, digests | {digest}
            ratios.append(rates[True] / rates[False])
        if is_main:
            print(
                f"{name}: {statistics.median(ratios):.3f} times the even split ({min(ratios):.3f} to "
                f"{max(ratios):.3f}), at {rates[False]:.1f} steps a second. Rank 1 had {sorted(counts)}. "
                f"Balancing took {statistics.median(shares):.2%} of the time. Digests: {len(digests)}."
            )


if __name__ == "__main__":
    main()
