"""A tiny job for each of TRL's trainers, as cases for `hf_cases.build`."""

import importlib
import os
import random
import tempfile
from functools import cache

import datasets
import peft
import torch
import transformers

from support.hf_cases import WORDS, preferences, texts, tokenizer, write

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
_scratch = tempfile.TemporaryDirectory()
CHAT = (
    "{% for m in messages %}{{ m['content'] }} {% if m['role'] == 'assistant' %}<eos>{% endif %}{% endfor %}"
)


def words():
    (found := tokenizer()).chat_template, found.padding_side = CHAT, "left"
    return found


@cache
def folder_of(seed):
    """Some trainers load their reference model by the model's path."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.LlamaConfig(vocab_size=WORDS, initializer_range=0.2, **sizes, **ids)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        write(transformers.LlamaForCausalLM(config), path := f"{_scratch.name}/{seed}")
    words().save_pretrained(path)
    return path


def llama(seed=0, kind=transformers.AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder_of(seed), **options)


def reward(completion_ids, **_):
    """With noise, and different within a group."""
    return [sum(token < 20 for token in ids) / len(ids) + 0.1 * random.random() for ids in completion_ids]


def prompts(count=9, seed=0):
    return datasets.Dataset.from_dict({"prompt": texts(count, seed)})


def chats(count=27, seed=0):
    pairs = zip(texts(count, seed), texts(count, seed + 1), strict=True)
    turns = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs]
    return datasets.Dataset.from_dict({"messages": turns})


def parts(name, data, arguments=(), *, module="trl", **others):
    library = importlib.import_module(module if module == "trl" else f"trl.experimental.{module}")
    return {
        "kind": getattr(library, f"{name}Trainer"),
        "config": getattr(library, f"{name}Config"),
        "model": llama(),
        "processing_class": words(),
        "train_dataset": data(27 if data is not prompts else 9, 0),
        "eval_dataset": data(3, 5),
        "arguments": {"bf16": False, "max_steps": 6, **dict(arguments)},
    } | others


def on_policy(name, **arguments):
    """A group of 4 spans two micro-batches."""
    arguments = {"num_generations": 4, "max_completion_length": 6, "beta": 0.1} | arguments
    return parts(name, prompts, arguments, reward_funcs=[reward])


def grpo(_):
    """The resume falls inside a rollout."""
    return on_policy("GRPO", num_iterations=2)


def grpo_of_two_steps(_):
    """Three processes do not divide it."""
    return on_policy("GRPO", generation_batch_size=16, loss_type="grpo", scale_rewards="batch")


def grpo_with_entropy(_):
    adaptive = {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 9.0}
    return on_policy(
        "GRPO", top_entropy_quantile=0.5, sync_ref_model=True, ref_model_sync_steps=2, **adaptive
    )


def grpo_with_lora(_):
    return on_policy("GRPO", bf16=True, use_cpu=True) | {"peft_config": peft.LoraConfig(r=2)}


def grpo_sharded(_):
    return on_policy("GRPO", fsdp=True, num_iterations=2, sync_ref_model=True, ref_model_sync_steps=2)


def grpo_on_a_stream(_):
    return on_policy("GRPO") | {"train_dataset": prompts(20).to_iterable_dataset()}


def fixed_rollouts(prompts, trainer):
    """In place of sampling, so that the stock trainer gets the same."""
    ids, rank = trainer.processing_class(prompts)["input_ids"], trainer.accelerator.process_index
    completions = [[(token * (at + 2) + rank) % 38 + 2 for token in row[at:]] for at, row in enumerate(ids)]
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}


def grpo_without_chance(_):
    def steady(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    found = on_policy("GRPO", num_iterations=2, use_cpu=True, optim="sgd", learning_rate=0.1)
    return found | {"rollout_func": fixed_rollouts, "reward_funcs": [steady], "eval_dataset": None}


def rloo(_):
    return on_policy("RLOO", num_iterations=2)


def gkd(_):
    return parts("GKD", chats, {"max_new_tokens": 5, "seq_kd": True}, module="gkd", teacher_model=llama(1))


def gkd_sharded(_):
    return parts("GKD", chats, {"max_new_tokens": 5, "fsdp": True}, module="gkd", teacher_model=llama(1))


def distillation(_):
    return parts("Distillation", prompts, {"max_completion_length": 6}, teacher_model=llama(1))


def sft(_):
    return parts("SFT", chats)


def dpo(_):
    return parts("DPO", preferences)


def kto(_):
    return parts("KTO", preferences)


def reward_model(_):
    model = llama(0, transformers.AutoModelForSequenceClassification, num_labels=1)
    return parts("Reward", preferences, model=model)


def cpo(_):
    return parts("CPO", preferences, module="cpo")


def orpo(_):
    return parts("ORPO", preferences, module="orpo")


def gmpo(_):
    arguments = {"num_generations": 4, "max_completion_length": 6, "num_iterations": 2}
    return parts("GMPO", prompts, arguments, module="gmpo", reward_funcs=[reward])


def online_dpo(_):
    found = parts("OnlineDPO", prompts, {"max_new_tokens": 6}, module="online_dpo", reward_funcs=[reward])
    return found | {"eval_dataset": None}


def with_context(count, seed):
    return prompts(count, seed).add_column("privileged_context", texts(count, seed + 1))


def sdft(_):
    return parts(
        "SDFT",
        with_context,
        {"num_generations": 2, "max_completion_length": 6, "distillation_topk": 5},
        module="sdft",
    )


def sdpo(_):
    arguments = {"num_generations": 4, "max_completion_length": 6, "success_reward_threshold": 0.5}
    return parts("SDPO", with_context, arguments, module="sdpo", reward_funcs=[reward])
