"""What the checks of every run cost the encoder: `python benchmarks/checks.py`.

One process has one micro-batch, which is where a rerun costs most. A Step with its checks and one without
take the same steps in turns. The cost is the extra time, over that of the whole run without checks.
"""

import time
from statistics import median

import samestep as ss
from contenders import adamw
from samestep.diagnose.checks.passes import CHECKED_STEPS
from samestep.step.step import parts_of
from works import WORKS, loss_fn

TURNS = 7
SPANS = {"first": range(4), "look": range(CHECKED_STEPS[0], CHECKED_STEPS[0] + 2), "other": range(20, 22)}


def seconds(*, checks):
    work = WORKS["encoder"]
    model, loader = work.build(), ss.Loader(work.data(), batch_size=2, micro_batches=1)
    step, found = ss.Step(model, adamw(model), loss_fn), {}
    if not checks:
        parts_of(step).observers.clear()
    for name, span in SPANS.items():
        loader.load_state_dict({"step": span.start})
        started = time.perf_counter()
        for batch in loader.repeat(steps=span.stop):
            step(batch)
        found[name] = time.perf_counter() - started
    return found


def main():
    with ss.init(device="cpu"):
        seconds(checks=True)
        turns = [(seconds(checks=True), seconds(checks=False)) for _ in range(TURNS)]
    step = median(without["other"] for _, without in turns) / len(SPANS["other"])
    first, look = (median(on[name] - off[name] for on, off in turns) / step for name in ("first", "look"))
    print(f"The first steps' checks take as long as {first:.1f} steps, and a later look as {look:.1f}.")
    for steps in (1_000, 100_000):
        looks = sum(at < steps for at in CHECKED_STEPS[:-1]) + steps // CHECKED_STEPS[-1]
        print(f"That is {(first + looks * look) / steps:.2%} of {steps:,} steps.")


if __name__ == "__main__":
    main()
