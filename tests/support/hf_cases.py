"""Tiny Trainer jobs, each of which builds alike for the stock Trainer and for ours."""

import copy
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch.distributed.nn.functional import all_gather

import samestep as ss
from samestep import hf

WORDS, ROWS, MICRO_BATCHES = 40, 27, 4
# The last step of an epoch, before the epoch's own evaluation. The other cases resume in the middle of one.
RESUMED_AT = {"causal": 4, "plateau": 8}
_KEPT = tempfile.TemporaryDirectory()


def tokenizer():
    words = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, WORDS))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "w2"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    )


def rows(count=ROWS, seed=0):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (count,), generator=random).tolist()
    return [torch.randint(2, WORDS, (length,), generator=random).tolist() for length in lengths]


def table(count=ROWS, seed=0, label=None):
    ids = rows(count, seed)
    labels = {"labels": list(map(label, ids))} if label else {}
    return datasets.Dataset.from_dict({"input_ids": ids, "unused": list(range(count)), **labels})


def texts(count=ROWS, seed=0):
    return [" ".join(f"w{word}" for word in row) for row in rows(count, seed)]


def gpt2(dropout):
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(
        vocab_size=WORDS, n_positions=32, n_embd=16, n_layer=1, n_head=2, **drops, **ids
    )
    return transformers.GPT2LMHeadModel(config)


def bert(kind, dropout):
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "max_position_embeddings": 16}
    drops = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), dropout)
    return kind(transformers.DistilBertConfig(vocab_size=WORDS, **sizes, **drops))


def write(model, folder):
    """save_pretrained writes on rank 0 alone."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file(
        {k: v.clone() for k, v in model.state_dict().items()}, f"{folder}/model.safetensors", {"format": "pt"}
    )


def lora(dropout):
    return peft.LoraConfig(r=2, lora_dropout=dropout, fan_in_fan_out=True, task_type="CAUSAL_LM")


def language(dropout, **arguments):
    return {
        "model": gpt2(dropout),
        "train_dataset": table(),
        "eval_dataset": table(7, seed=1),
        "data_collator": transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        "arguments": arguments,
    }


def every_sample(prediction):
    return {
        "rows": len(prediction.label_ids),
        "sum": float(prediction.predictions.astype("float64").sum()),
        "labels": float(prediction.label_ids.sum()),
    }


def causal(dropout):
    options = {"include_num_input_tokens_seen": "non_padding", "eval_strategy": "epoch"}
    return language(dropout, **options) | {"compute_metrics": every_sample}


def smoothed_and_grouped(dropout):
    return language(dropout, label_smoothing_factor=0.1, train_sampling_strategy="group_by_length")


def adapter(dropout):
    parts = language(dropout, gradient_checkpointing=True)
    return parts | {"model": peft.get_peft_model(parts["model"], lora(dropout))}


def bf16(dropout):
    return language(dropout, bf16=True, use_cpu=True, neftune_noise_alpha=5 if dropout else None)


def fp16(dropout):
    return language(dropout, fp16=True)


def stream(dropout):
    samples = table().remove_columns("unused").to_iterable_dataset(3).shuffle(seed=1, buffer_size=5)
    parts = language(dropout, max_steps=8, accelerator_config={"dispatch_batches": False})
    return parts | {"train_dataset": samples, "eval_dataset": table(7, seed=1).to_iterable_dataset(3)}


def split_stream(dropout):
    samples = ss.SplitStream(table().to_iterable_dataset(4))
    return language(dropout, max_steps=8) | {"train_dataset": samples}


def masked_with_workers(dropout):
    words = tokenizer()
    words.mask_token = "w3"
    return language(dropout, dataloader_num_workers=1) | {
        "model": bert(transformers.DistilBertForMaskedLM, dropout),
        "data_collator": transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.5),
    }


def classification(dropout, **arguments):
    return {
        "model": bert(transformers.DistilBertForSequenceClassification, dropout),
        "train_dataset": table(label=lambda ids: ids[0] % 2),
        "eval_dataset": table(7, seed=1, label=lambda ids: ids[0] % 2),
        "processing_class": tokenizer(),
        "compute_metrics": every_sample,
        "arguments": arguments,
    }


def best_and_early(dropout):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "order", "num_train_epochs": 9}
    parts = classification(dropout, eval_strategy="steps", eval_steps=1, save_steps=1, **best)
    trainer = []

    class Remembering(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            trainer[:] = [state]

    return parts | {
        "compute_metrics": lambda _: {"order": -abs(trainer[0].global_step - 2)},
        "callbacks": [Remembering(), transformers.EarlyStoppingCallback(3)],
    }


def plateau(dropout):
    schedule = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    # Adafactor blows up the rounding of gradients that are zero in theory.
    optim = "adafactor" if dropout else "adamw_torch"
    return classification(dropout, eval_strategy="epoch", num_train_epochs=3, optim=optim, **schedule)


class Weighted(transformers.Trainer):
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits, labels, weight=torch.tensor([1.0, 3.0]))
        return (loss, outputs) if return_outputs else loss

    def _get_train_sampler(self, train_dataset=None):
        weights = [1 + label for label in self.train_dataset["labels"]]
        return torch.utils.data.WeightedRandomSampler(weights, len(weights))


def own_loss_and_sampler(dropout):
    return classification(dropout) | {"kind": Weighted}


class Gathering(transformers.Trainer):
    """With in-batch negatives from all ranks."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        everyone = torch.cat(all_gather(outputs.logits))
        targets = torch.arange(len(outputs.logits)) + torch.distributed.get_rank() * len(outputs.logits)
        loss = outputs.loss + F.cross_entropy(outputs.logits @ everyone.T, targets)
        return (loss, outputs) if return_outputs else loss


def gathered_negatives(dropout):
    return classification(dropout, eval_strategy="epoch") | {"kind": Gathering}


class SplitByRank(transformers.Trainer):
    def get_train_dataloader(self):
        args, data = self.args, self.train_dataset.remove_columns("unused")
        sampler = torch.utils.data.DistributedSampler(data, args.world_size, args.process_index)
        return torch.utils.data.DataLoader(data, 2, sampler=sampler, collate_fn=self.data_collator)


class Prepared(transformers.Trainer):
    def get_train_dataloader(self):
        data = self.train_dataset.remove_columns("unused")
        return self.accelerator.prepare(
            torch.utils.data.DataLoader(data, 2, True, collate_fn=self.data_collator)
        )


def own_distributed_sampler(dropout):
    return language(dropout) | {"kind": SplitByRank}


def own_loader(dropout):
    return language(dropout) | {"kind": Prepared}


def generation(dropout):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=WORDS, dropout_rate=dropout, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    model.generation_config.do_sample = bool(dropout)
    return {
        "kind": transformers.Seq2SeqTrainer,
        "config": transformers.Seq2SeqTrainingArguments,
        "model": model,
        "train_dataset": table(label=lambda ids: ids[::-2]),
        "eval_dataset": table(7, seed=1, label=lambda ids: ids[::-2]),
        "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer(), model),
        "compute_metrics": every_sample,
        "arguments": {"predict_with_generate": True, "generation_max_length": 5},
    }


def preferences(count, seed):
    columns = {"prompt": texts(count, seed)}
    for at, name in enumerate(("chosen", "rejected"), 1):
        columns[name] = [f" {text}" for text in texts(count, seed + at)]
    return datasets.Dataset.from_dict(columns)


def sft(dropout):
    import trl

    return {
        "kind": trl.SFTTrainer,
        "config": trl.SFTConfig,
        "model": gpt2(dropout),
        "peft_config": lora(dropout),
        "train_dataset": datasets.Dataset.from_dict({"text": texts()}),
        "eval_dataset": datasets.Dataset.from_dict({"text": texts(7, 1)}),
        "processing_class": tokenizer(),
        "arguments": {"bf16": False},
    }


def dpo(dropout):
    import trl

    following = {"sync_ref_model": True, "ref_model_sync_steps": 2}
    return {
        "kind": trl.DPOTrainer,
        "config": trl.DPOConfig,
        "model": gpt2(dropout),
        "ref_model": gpt2(0),
        "train_dataset": preferences(ROWS, 0),
        "eval_dataset": preferences(7, 5),
        "processing_class": tokenizer(),
        "arguments": {"bf16": False, "disable_dropout": False, **following},
    }


def dpo_precomputed(dropout):
    return dpo(dropout) | {"arguments": {"bf16": False, "precompute_ref_log_probs": True}}


def sharded(dropout):
    parts = generation(dropout)
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    return parts | {"arguments": parts["arguments"] | best | {"fsdp": True}}


def sharded_adapter(dropout):
    parts = adapter(dropout)
    return parts | {"arguments": parts["arguments"] | {"fsdp": True, "bf16": True, "use_cpu": True}}


def compiled(dropout):
    padded = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False, pad_to_multiple_of=16)
    return language(dropout, torch_compile=True, dataloader_drop_last=True) | {"data_collator": padded}


class Average(transformers.TrainerCallback):
    """As people write it, with no state_dict. It pulls the weights to their average, and anneals dropout."""

    def __init__(self):
        self.updates, self.random = 0, torch.Generator().manual_seed(0)

    def on_train_begin(self, args, state, control, model, **_):
        self.started, self.copy = time.time(), copy.deepcopy(model)
        self.pairs = [(parameter, parameter.detach().clone()) for parameter in model.parameters()]
        self.by_parameter = {}

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **_):
        self.updates += 1
        for (parameter, average), own in zip(self.pairs, self.copy.parameters(), strict=True):
            average.lerp_(parameter, 1 / self.updates)
            own.lerp_(parameter, torch.rand((), generator=self.random).item())
            first = self.by_parameter.setdefault(parameter, parameter.detach().clone())
            parameter.lerp_((average + own + first) / 3, getattr(model.config, "pull", 0.3))
        if state.global_step == 2:
            model.transformer.drop.p, model.config.pull = 0.3, 0.6
        if state.is_world_process_zero:
            self.last_logged = state.global_step


class Decaying:
    def __init__(self):
        self._factor = 1.0

    def next(self):
        self._factor *= 0.99
        return self._factor

    def state_dict(self):
        return {"factor": self._factor}

    def load_state_dict(self, state):
        self._factor = state["factor"]


class Registering(transformers.Trainer):
    def __init__(self, *stock, **options):
        super().__init__(*stock, **options)
        self.accelerator.register_for_checkpointing(decay := Decaying())
        self.add_callback(
            Calling("on_step_end", lambda model, _: model.lm_head.weight.data.mul_(decay.next()))
        )


class Calling(transformers.TrainerCallback):
    def __init__(self, event, function):
        def call(args, state, control, model, **_):
            function(model, state.global_step)

        setattr(self, event, call)


def callbacks(dropout):
    return language(dropout) | {"kind": Registering, "callbacks": [Average()]}


class Staged(transformers.TrainerCallback):
    """It thaws a layer and lowers the limit once, anneals the trainer's number, and saves its average."""

    def __init__(self):
        self.is_done = False

    def on_train_begin(self, args, state, control, model, **_):
        model.transformer.h.requires_grad_(False)
        self.average = [parameter.clone() for parameter in model.parameters()]

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step >= 2 and not self.is_done:
            model.transformer.h.requires_grad_(True)
            self.is_done, args.max_grad_norm = True, args.max_grad_norm / 10
        self.trainer.weight *= 0.5
        for average, parameter in zip(self.average, model.parameters(), strict=True):
            average.lerp_(parameter, 0.5)
        if control.should_save:
            self.on_save(args, state, control, model)

    def on_save(self, args, state, control, model, **_):
        for average, parameter in zip(self.average, model.parameters(), strict=True):
            average.data, parameter.data = parameter.data, average.data


class Weighing(transformers.Trainer):
    def __init__(self, *stock, **options):
        super().__init__(*stock, **options, callbacks=[staged := Staged()])
        self.weight, staged.trainer = 1.0, self

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        loss = outputs.loss + self.weight * outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


def staged(dropout):
    return language(dropout) | {"kind": Weighing}


def sharded_staged(dropout):
    return language(dropout, fsdp=True) | {"kind": Weighing}


def sharded_callbacks(dropout):
    return callbacks(dropout) | {"arguments": {"fsdp": True}}


def adalora(dropout):
    schedule = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 2, "deltaT": 1, "total_step": 8}
    config = peft.AdaLoraConfig(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, **schedule)
    allocate = Calling("on_optimizer_step", lambda model, step: model.base_model.update_and_allocate(step))
    return language(dropout) | {"model": peft.get_peft_model(gpt2(dropout), config), "callbacks": [allocate]}


class Shifting:
    def __init__(self):
        self.shift, self.inner = 0, transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)

    def __call__(self, samples):
        batch = self.inner(samples)
        return {**batch, "input_ids": (batch["input_ids"] + self.shift) % WORDS}


def changing_data(dropout, workers=1):
    collator = Shifting()
    shift = Calling("on_step_end", lambda _, step: step % 2 or setattr(collator, "shift", step))
    return language(dropout, dataloader_num_workers=workers) | {
        "data_collator": collator,
        "callbacks": [shift],
    }


def changing_data_without_workers(dropout):
    return changing_data(dropout, 0)


def changing_a_frozen_weight(dropout):
    def shrink(model, step):
        if step == 1:
            model.get_input_embeddings().weight.data.mul_(0.5)

    return adapter(dropout) | {"callbacks": [Calling("on_step_end", shrink)]}


def qlora(dropout, **options):
    """With bitsandbytes' own layers and optimizer."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        write(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, **sizes)), folder)
        bits = options or {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
        }
        config = transformers.BitsAndBytesConfig(**bits)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    adapters = peft.LoraConfig(r=2, lora_dropout=dropout, task_type="CAUSAL_LM")
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), adapters)
    return language(dropout, optim="adamw_8bit") | {"model": model}


def lora_in_8_bits(dropout):
    return qlora(dropout, load_in_8bit=True)


def softmax_loss(dropout):
    """Its classifier is not the model's, and the last batch is short."""
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses, modules

    with tempfile.TemporaryDirectory() as folder:
        write(bert(transformers.DistilBertModel, dropout), folder)
        tokenizer().save_pretrained(folder)
        model = st.SentenceTransformer(
            modules=[modules.Transformer(folder), modules.Pooling(16)], device="cpu"
        )
    pairs = {"first": texts(), "second": texts(seed=1), "label": [at % 3 for at in range(ROWS)]}
    return {
        "kind": st.SentenceTransformerTrainer,
        "config": st.SentenceTransformerTrainingArguments,
        "model": model,
        "loss": losses.SoftmaxLoss(model, 16, 3),
        "train_dataset": datasets.Dataset.from_dict(pairs),
        "arguments": {"use_cpu": True},
    }


def generating_callback(dropout, fsdp=False):
    """On one process alone, and then on all, which it makes the weights depend on."""

    def generate(model, step):
        model.eval()
        if os.environ.get("RANK", "0") == "0":
            model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=step, do_sample=False)
        tokens = model.generate(torch.tensor([[2, 3, 4]]), max_new_tokens=3, do_sample=False)
        model.lm_head.weight.data[tokens[0]] *= 0.9

    parts = generation(dropout)
    return parts | {
        "callbacks": [Calling("on_step_end", generate)],
        "arguments": parts["arguments"] | {"fsdp": fsdp},
    }


def sharded_generating_callback(dropout):
    return generating_callback(dropout, True)


def grown_vocabulary(dropout, fsdp=False):
    (model := gpt2(dropout)).resize_token_embeddings(WORDS - 4)
    write(model, folder := _KEPT.name)  # peft compares the vocabulary with this one's.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(WORDS, mean_resizing=False)
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    return language(dropout, fsdp=fsdp, **best) | {"model": peft.get_peft_model(model, lora(dropout))}


def sharded_grown_vocabulary(dropout):
    return grown_vocabulary(dropout, True)


def sharded_with_another_optimizer(dropout):
    return language(dropout, fsdp=True, optim="adafactor")


def build(name, folder, accumulation=MICRO_BATCHES, *, dropout=0.1, stock=False, arguments=(), **options):
    transformers.set_seed(0)
    parts = (name if callable(name) else globals()[name])(dropout) | options
    name = getattr(name, "__name__", name)
    kind, config = (
        parts.pop("kind", transformers.Trainer),
        parts.pop("config", transformers.TrainingArguments),
    )
    common = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # Or Adam would blow up the rounding of gradients that are zero in theory.
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 2,
        "save_steps": RESUMED_AT.get(name, 3),
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    args = config(str(Path(folder, name)), **common | parts.pop("arguments") | dict(arguments))
    trainer = (kind if stock else hf.exact(kind))(args=args, **parts)
    if stock and type(trainer.model).__name__.startswith(("DistilBertForSeq", "T5")):
        trainer.model_accepts_loss_kwargs = False  # It ignores the count, and stock would add up its means.
    return trainer


def result(trainer, resume=None):
    """What must not follow the number of processes or a resume."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", ss.PromiseWarning)
        trainer.train(resume)
        if trainer.eval_dataset is not None:
            trainer.evaluate()
    timed = ("runtime", "per_second", "preparation_time", "step_time", "train_loss")
    history = [
        {name: value for name, value in entry.items() if not name.endswith(timed)}
        for entry in trainer.state.log_history
    ]
    return {"digest": ss.digest(trainer.model), "history": history}


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def each(function, names, *arguments):
    """One case's failure leaves the others their own results."""
    results = {}
    for name in names:
        try:
            results[name] = function(name, *arguments)
        except Exception:
            print(
                f"FAILED {name}:",
                results.setdefault(name, traceback.format_exc()),
                file=sys.stderr,
                flush=True,
            )
    return results
