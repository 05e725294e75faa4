"""samestep.hf beside the stock Trainer, on 2 processes: distilgpt2's architecture, in full and with LoRA.

A speed is from the median step after the first few, in which samestep watches the passes.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

PROCESSES, WARM_UP = 2, 4


def train(options, kind, tuning, folder):
    import peft
    import torch
    import transformers

    from samestep import hf

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    ends = []
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=options.micro_batch,
        gradient_accumulation_steps=options.accumulation,
        max_steps=WARM_UP + options.steps,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        ddp_find_unused_parameters=False,
    )
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=options.layers))
    if tuning == "LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM"))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50257, (1024, options.tokens))]
    trainer = hf.Trainer if kind == "samestep" else transformers.Trainer
    trainer(model, args, train_dataset=data, callbacks=[Clock()]).train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds = median(later - earlier for earlier, later in pairwise(ends[WARM_UP - 1 :]))
    Path(folder, f"{args.process_index}.json").write_text(json.dumps([seconds, peak]))


def measure(kind, tuning):
    """Seconds a step, and the larger process's peak bytes."""
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-m", "samestep", "launch", "-n", str(PROCESSES), __file__]
        command = [*launch, *sys.argv[1:], "--train", kind, tuning, folder]
        variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        seconds, peaks = zip(*(json.loads(p.read_text()) for p in Path(folder).glob("*.json")), strict=True)
        return max(seconds), max(peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 8, "micro-batch": 2, "accumulation": 2, "tokens": 64, "layers": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options, *options.train)
        return
    samples = options.micro_batch * options.accumulation * PROCESSES
    print(
        "| Tuning | Stock, samples/s | samestep, samples/s | Speed | Stock, peak MiB | samestep, peak MiB |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for tuning in ("Full", "LoRA"):
        (theirs, their_peak), (ours, our_peak) = (measure(kind, tuning) for kind in ("stock", "samestep"))
        speeds = f"{samples / theirs:.2f} | {samples / ours:.2f} | {theirs / ours:.2f}"
        print(f"| {tuning} | {speeds} | {their_peak / 2**20:,.0f} | {our_peak / 2**20:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
