"""What watching passes for hidden state costs the encoder's step: `python benchmarks/watching.py`.

A run of steps is timed on one process with 2 micro-batches, which is each process's share in steps.py.
The cost is the watched steps' extra time, spread over all steps.
"""

import time
from statistics import median

import samestep as ss
from contenders import adamw
from samestep.step.passes.watch import FIRST_STEPS, LATER_LOOKS, STEPS_A_LOOK
from works import WORKS, loss_fn

PAIRS = 15


def main():
    with ss.init(device="cpu"):
        model, loader = (
            WORKS["encoder"].build(),
            ss.Loader(WORKS["encoder"].data(), batch_size=2, micro_batches=2),
        )
        step = ss.Step(model, adamw(model), loss_fn)

        def seconds_at(number):
            loader.load_state_dict({"step": number})
            started = time.perf_counter()
            step(next(loader.repeat()))
            return time.perf_counter() - started

        for number in range(FIRST_STEPS + 1):
            seconds_at(number)
        extra = median(seconds_at(LATER_LOOKS[0]) / seconds_at(LATER_LOOKS[0] - 1) - 1 for _ in range(PAIRS))
    print(f"A watched step takes {extra:.1%} longer.")
    for steps in (1_000, 100_000):
        looks = sum(at < steps for at in LATER_LOOKS[:-1]) + steps // LATER_LOOKS[-1]
        watched = FIRST_STEPS + looks * STEPS_A_LOOK
        print(f"Of {steps:,} steps, {watched} are watched, which costs {extra * watched / steps:.2%}.")


if __name__ == "__main__":
    main()
