"""samestep.hf beside TRL's stock trainers, on 2 processes: distilgpt2 with SFT, LoRA and GRPO.

They take turns step by step, so drift cancels. The first steps, in which samestep watches the passes, count
for memory only.
"""

import argparse
import math
import sys
from pathlib import Path
from statistics import median

from contestant import Contestant, turns
from steps import spread

PROCESSES, TOKENS, NEW_TOKENS, WARM_UP = 2, 64, 16, 5
# The accumulation, and the rows of a micro-batch.
BATCHES = {"SFT": (2, 2), "LoRA": (2, 2), "GRPO": (1, 8), "GRPO, accumulating": (2, 4)}
OURS, STOCK = "samestep", "stock"


def train(kind, tuning, _, descriptor):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    class TakingTurns(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            next(own_turns)

    own_turns, (accumulation, rows) = turns(descriptor, 1), BATCHES[tuning]
    options = {"callbacks": [TakingTurns()]}
    if kind == OURS:
        from samestep.hf import exact

        options["micro_batches"] = accumulation * PROCESSES
    settings = {
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": accumulation,
        "max_steps": 1000,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "ddp_find_unused_parameters": False,
    }
    transformers.set_seed(0)
    if tuning.startswith("GRPO"):
        lengths = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
        stock, args = trl.GRPOTrainer, trl.GRPOConfig("output", num_generations=4, **lengths, **settings)
        data = {"prompt": [f"{number}, {number + 1}, {number + 2}," for number in range(10, 250)]}
        options["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
    else:
        stock, args = trl.SFTTrainer, trl.SFTConfig("output", **settings)
        data = {"input_ids": torch.randint(50257, (1024, TOKENS)).tolist()}
    if tuning == "LoRA":
        options["peft_config"] = peft.LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM")
    trainer = exact(stock) if kind == OURS else stock
    trainer(
        "distilbert/distilgpt2", args=args, train_dataset=datasets.Dataset.from_dict(data), **options
    ).train()


def race(tuning, count):
    script, hosts = str(Path(__file__).resolve()), [None] * PROCESSES
    with (
        Contestant(STOCK, tuning, hosts, script=script) as stock,
        Contestant(OURS, tuning, hosts, script=script) as ours,
    ):
        pairs = [(stock.turn(), ours.turn()) for _ in range(WARM_UP + count)][WARM_UP:]
    samples = math.prod(BATCHES[tuning]) * PROCESSES
    rates = [f"{samples / median(turn.seconds for turn in each):.2f}" for each in zip(*pairs, strict=True)]
    speed = spread([theirs.seconds / own.seconds for theirs, own in pairs], 2)
    peaks = [f"{turn.peak_bytes / 2**20:,.0f}" for turn in pairs[-1]]
    print("|", " | ".join([tuning, *rates, speed, *peaks]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tunings", nargs="*", default=list(BATCHES))
    parser.add_argument("--turns", type=int, default=25)
    args = parser.parse_args()
    print(
        "| Tuning | Stock, samples/s | samestep, samples/s | Ratio | Stock, peak MiB | samestep, peak MiB |"
    )
    print("| --- " * 6 + "|")
    for tuning in args.tunings:
        race(tuning, args.turns)


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:2] in ([OURS], [STOCK]) else main()
