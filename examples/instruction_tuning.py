"""Instruction-tunes distilgpt2 on packed rows from streamed Parquet. It needs `datasets`.

Kill it, resume it on another number of processes, and it prints the digest of a run that was never stopped:

samestep launch -n 2 examples/instruction_tuning.py --kill-at 25
python examples/instruction_tuning.py
python examples/instruction_tuning.py --out runs/unbroken
"""

import argparse
import os
import signal
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset, IterableDataset
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

import samestep as ss

MODEL = "distilbert/distilgpt2"


def write_instructions(folder, files=8):
    """Stands in for your data: requests to explain the topics of the language reference that Python ships."""
    paragraphs = [(name, " ".join(p.split())) for name, text in topics.items() for p in text.split("\n\n")]
    pairs = [
        {"instruction": f"Explain Python's {name}.", "response": text}
        for name, text in paragraphs
        if 80 < len(text) < 400 and text.endswith(".")
    ]
    for number in range(files):
        Dataset.from_list(pairs[number::files]).to_parquet(folder / f"{number}.parquet")


def pack(columns, tokenizer, length):
    """Some instructions as packed rows. Only the responses count towards the loss."""
    prompts = tokenizer([f"{text}\n" for text in columns["instruction"]]).input_ids
    responses = tokenizer([text + tokenizer.eos_token for text in columns["response"]]).input_ids
    documents = [
        {"input_ids": prompt + response, "labels": [-100] * len(prompt) + response}
        for prompt, response in zip(prompts, responses, strict=True)
    ]
    return torch.utils.data.default_collate(list(ss.Packed(documents, length)))


def loss_fn(model, rows):
    # With a cache, transformers would let each document see those before it.
    logits = model(rows["input_ids"], position_ids=rows["position_ids"], use_cache=False).logits[:, :-1]
    labels = rows["labels"][:, 1:]
    total = cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return ss.Loss(total, (labels != -100).sum())


def main():
    parser = argparse.ArgumentParser(description="Instruction-tune distilgpt2 on streamed Parquet.")
    parser.add_argument("--data", help="Parquet files with instruction and response columns: a glob or URL")
    parser.add_argument("--out", type=Path, default="runs/instruction_tuning")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--kill-at", type=int, help="the step at which to die, as a preempted job does")
    args = parser.parse_args()

    with ss.init(seed=42) as run:
        with run.main_first():
            if args.data is None and run.is_main:
                write_instructions(args.out / "data")
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        stream = IterableDataset.from_parquet(args.data or f"{args.out}/data/*.parquet")
        packing = partial(pack, tokenizer=tokenizer, length=args.length)
        rows = stream.map(packing, batched=True, batch_size=1000, remove_columns=stream.column_names)
        rows = rows.shuffle(seed=42, buffer_size=1000)
        loader = ss.Loader(ss.SplitStream(rows), batch_size=4, micro_batches=4, num_workers=1)

        model = AutoModelForCausalLM.from_pretrained(MODEL).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        step = ss.Step(model, optimizer, loss_fn, clip_norm=1.0)
        with ss.Checkpoints(args.out / "checkpoints", step, loader, every=args.every, keep=1) as checkpoints:
            run.print(f"starting at step {loader.step} on {run.world_size} process(es)")
            for batch in loader.repeat(steps=args.steps):
                if batch.step == args.kill_at:
                    checkpoints.wait()
                    os.kill(os.getpid(), signal.SIGKILL)
                result = step(batch)
                if batch.step % args.every == 0:
                    run.print(f"step {batch.step} loss {result.loss:.4f} over {result.count:.0f} tokens")
                checkpoints.maybe_save()
        run.print(f"digest {ss.digest(model)}")


if __name__ == "__main__":
    main()
