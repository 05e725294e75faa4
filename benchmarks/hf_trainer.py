"""samestep.hf beside the stock Trainer, on 2 processes: distilgpt2, in full and with LoRA.

They take turns step by step, so drift cancels. The first steps, in which samestep watches the passes, count
for memory only.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

from contestant import Contestant, turns
from steps import spread

PROCESSES, ACCUMULATION, MICRO_BATCH, TOKENS, WARM_UP = 2, 2, 2, 64, 5
OURS, STOCK = "samestep", "stock"


def train(kind, tuning, _, descriptor):
    import torch
    import transformers

    class TakingTurns(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            next(own_turns)

    own_turns = turns(descriptor, 1)
    args = transformers.TrainingArguments(
        "output",
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        max_steps=1000,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        ddp_find_unused_parameters=False,
    )
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    if tuning == "LoRA":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM"))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50257, (1024, TOKENS))]
    if kind == OURS:
        from samestep.hf import Trainer
    else:
        from transformers import Trainer
    Trainer(model, args, train_dataset=data, callbacks=[TakingTurns()]).train()


def race(tuning, count):
    script, hosts = str(Path(__file__).resolve()), [None] * PROCESSES
    with (
        Contestant(STOCK, tuning, hosts, script=script) as stock,
        Contestant(OURS, tuning, hosts, script=script) as ours,
    ):
        pairs = [(stock.turn(), ours.turn()) for _ in range(WARM_UP + count)][WARM_UP:]
    samples = MICRO_BATCH * ACCUMULATION * PROCESSES
    rates = [f"{samples / median(turn.seconds for turn in each):.2f}" for each in zip(*pairs, strict=True)]
    speed = spread([theirs.seconds / own.seconds for theirs, own in pairs], 2)
    peaks = [f"{turn.peak_bytes / 2**20:,.0f}" for turn in pairs[-1]]
    print("|", " | ".join([tuning, *rates, speed, *peaks]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tunings", nargs="*", default=["Full", "LoRA"])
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
