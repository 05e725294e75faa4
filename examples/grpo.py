"""TRL's GRPO teaches distilgpt2 to go on counting, from a reward alone. It needs `pip install trl`.

python examples/grpo.py
samestep launch -n 2 examples/grpo.py
"""

import argparse
import os
import re

from datasets import Dataset
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer

import samestep as ss
from samestep.hf import exact


def is_next(completions, answer, **_):
    found = (re.match(r"\s*(\d+)", completion) for completion in completions)
    return [float(bool(match) and int(match[1]) == right) for match, right in zip(found, answer, strict=True)]


def main():
    parser = argparse.ArgumentParser(description="Teach a language model to count, with GRPO.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", default="runs/grpo")
    options = parser.parse_args()

    rows = [{"prompt": f"{n}, {n + 1}, {n + 2},", "answer": n + 3} for n in range(10, 250)]
    data = Dataset.from_list(rows).train_test_split(test_size=32, seed=0)
    args = GRPOConfig(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=1,
        learning_rate=2e-5,
        logging_steps=5,
        save_steps=10,
        save_total_limit=1,
        bf16=False,
        disable_tqdm=True,
    )
    trainer = exact(GRPOTrainer)(options.model, is_next, args, data["train"], data["test"], micro_batches=2)
    before = trainer.evaluate()
    trainer.train(get_last_checkpoint(args.output_dir) if os.path.isdir(args.output_dir) else None)
    after = trainer.evaluate()
    if trainer.is_world_process_zero():
        print(f"right on new prompts: {before['eval_reward']:.2f} before, {after['eval_reward']:.2f} after")
        print("digest", ss.digest(trainer.model))


if __name__ == "__main__":
    main()
