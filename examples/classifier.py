"""Fine-tunes a transformers encoder to tell positive words and emoticons from negative ones.

It shows a padding collator, warm-up, `Trainer`, and a metric that is not a mean. The labels are people's
ratings from the VADER lexicon (Hutto and Gilbert, 2014).

pip install transformers scikit-learn vaderSentiment
samestep verify examples/classifier.py
samestep launch -n 2 examples/classifier.py
"""

import argparse
from importlib.resources import files

import torch
from sklearn.metrics import roc_auc_score
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    get_linear_schedule_with_warmup,
)

import samestep as ss


def load(tokenizer):
    lexicon = files("vaderSentiment").joinpath("vader_lexicon.txt").read_text("utf-8")
    rows = [line.split("\t") for line in lexicon.splitlines()]
    samples = [{**tokenizer(text), "label": int(float(rating) > 0)} for text, rating, *_ in rows]
    # The lexicon is sorted, so runs of 50 keep the forms of one word on the same side.
    held_out = [number // 50 % 10 == 5 for number in range(len(samples))]
    return [[s for s, held in zip(samples, held_out, strict=True) if held == part] for part in (False, True)]


def loss_fn(model, micro_batch):
    output = model(**micro_batch)
    return output.loss, {"accuracy": (output.logits.argmax(1) == micro_batch["labels"]).float().mean()}


class Auc(ss.Hook):
    def after_val_epoch(self, trainer):
        labels, scores = trainer.predict(lambda model, data: (data["labels"], model(**data).logits.diff()))
        trainer.metrics["auc"] = roc_auc_score(labels, scores)


def main():
    parser = argparse.ArgumentParser(description="Fine-tune an encoder on the VADER sentiment lexicon.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", default="runs/classifier")
    args = parser.parse_args()

    with ss.init(seed=42) as run:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        scheduler = get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
        train, held_out = load(tokenizer)
        collate = DataCollatorWithPadding(tokenizer)
        trainer = ss.Trainer(
            ss.Step(model, optimizer, loss_fn, scheduler=scheduler, clip_norm=1.0),
            ss.Loader(train, batch_size=64, micro_batches=4, collate_fn=collate),
            val_loader=ss.Loader(held_out, batch_size=256, micro_batches=4, collate_fn=collate),
            hooks=[
                Auc(),
                ss.hooks.EvaluationHook(50, by_epoch=False),
                ss.hooks.CheckpointHook(args.out, 50, by_epoch=False),
                ss.hooks.BestCkptSaverHook(metric_key="auc", restore_best=True),
                ss.hooks.JsonLinesHook(f"{args.out}/log.jsonl"),
            ],
        )
        trainer.fit(steps=args.steps)
        metrics = trainer.evaluate()
        run.print(f"accuracy {metrics['accuracy']:.4f} auc {metrics['auc']:.4f}")
        run.print(f"digest {ss.digest(model)}")


if __name__ == "__main__":
    main()
