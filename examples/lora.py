"""Teaches a language model the style of Python's reference manual, with LoRA and gradient checkpointing.

It shows the plain loop, a loss in which each token counts once, and checkpoints without the base model.

pip install transformers peft
samestep verify examples/lora.py
samestep launch -n 2 examples/lora.py
"""

import argparse
from functools import partial
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import samestep as ss


def load():
    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    # Topics repeat each other. A set would drop the repeats too, but in another order in each process.
    prose = list(dict.fromkeys(paragraph for paragraph in paragraphs if len(paragraph) > 100))
    return prose[:-32], prose[-32:]


def loss_fn(model, micro_batch):
    labels = micro_batch["input_ids"].masked_fill(micro_batch["attention_mask"] == 0, -100)
    # Told that there is one token, transformers returns the sum. The first token is never predicted.
    total = model(**micro_batch, labels=labels, num_items_in_batch=1, use_cache=False).loss
    return ss.Loss(total, (labels[:, 1:] != -100).sum())


def main():
    parser = argparse.ArgumentParser(description="Fine-tune a language model with LoRA.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--length", type=int, default=64, help="Tokens kept of each paragraph.")
    parser.add_argument("--out", default="runs/lora")
    args = parser.parse_args()

    with ss.init(seed=42) as run:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        tokenizer.pad_token = tokenizer.eos_token
        base = AutoModelForCausalLM.from_pretrained(args.model)
        base.gradient_checkpointing_enable()
        model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, lora_dropout=0.05)).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        collate = partial(
            tokenizer, padding=True, truncation=True, max_length=args.length, return_tensors="pt"
        )
        loader, held_out = (
            ss.Loader(part, batch_size=8, micro_batches=4, collate_fn=collate) for part in load()
        )
        step = ss.Step(model, optimizer, loss_fn, clip_norm=1.0)
        with ss.Checkpoints(args.out, step, loader, every=20, save_frozen=False) as checkpoints:
            for batch in loader.repeat(steps=args.steps):
                result = step(batch)
                if batch.step % 10 == 0:
                    run.print(f"step {batch.step} loss {result.loss:.4f}")
                checkpoints.maybe_save()

        score = partial(ss.evaluate, model, held_out, lambda model, data: {"loss": loss_fn(model, data)})
        with model.disable_adapter():
            run.print(f"held-out loss without the adapter {score()['loss']:.4f}")
        run.print(f"held-out loss {score()['loss']:.4f}")
        run.print(f"digest {ss.digest(model)}")
        if run.is_main:
            model.save_pretrained(f"{args.out}/adapter")


if __name__ == "__main__":
    main()
