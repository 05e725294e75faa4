"""Fine-tunes distilgpt2 on the language reference that Python ships. Any launch prints the same digest.

python examples/finetune_gpt2.py
samestep launch -n 2 examples/finetune_gpt2.py
"""

import argparse
from functools import partial
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

import samestep as ss

MODEL = "distilbert/distilgpt2"


def paragraphs():
    found = (" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n"))
    return sorted({text for text in found if len(text) > 80 and text.endswith(".")})


def loss_fn(model, micro_batch):
    """Paragraphs differ in length, so this returns a total and a count: every token weighs the same."""
    logits = model(**micro_batch, use_cache=False).logits[:, :-1]
    labels = micro_batch["input_ids"].masked_fill(micro_batch["attention_mask"] == 0, -100)[:, 1:]
    total = cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return ss.Loss(total, (labels != -100).sum())


def main():
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 on Python's language reference.")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--micro-batches", type=int, default=4, help="of 2 paragraphs each")
    parser.add_argument("--tokens", type=int, default=64, help="the most in a paragraph")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16", "fp16"])
    args = parser.parse_args()

    with ss.init(seed=42) as run:
        tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
        model = AutoModelForCausalLM.from_pretrained(MODEL).train()
        collate = partial(
            tokenizer, padding=True, truncation=True, max_length=args.tokens, return_tensors="pt"
        )
        load = partial(
            ss.Loader, batch_size=2 * args.micro_batches, micro_batches=args.micro_batches, collate_fn=collate
        )
        texts = paragraphs()
        held_out = texts[::100]
        loader = load([text for text in texts if text not in held_out])

        def report():
            metrics = ss.evaluate(model, load(held_out), lambda *both: {"loss": loss_fn(*both)})
            run.print(f"held-out loss {metrics['loss']:.4f}")

        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        step = ss.Step(model, optimizer, loss_fn, clip_norm=1.0, precision=args.precision)
        report()
        for batch in loader.repeat(steps=args.steps):
            result = step(batch)
            if batch.step % 10 == 0:
                run.print(f"step {batch.step} loss {result.loss:.4f} over {result.count:.0f} tokens")
        report()
        run.print(f"digest {ss.digest(model)}")


if __name__ == "__main__":
    main()
