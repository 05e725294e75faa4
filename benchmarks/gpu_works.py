"""The workloads of gpu.py, with random weights and data. With `small`, each fits a rehearsal on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset


class Work(NamedTuple):
    build: Callable
    data: Callable
    loss_fn: Callable
    # Of a micro-batch.
    rows: int
    micro_batches: int
    workers: int = 0
    mode: str = "eager"


def language_loss(model, micro_batch):
    return model(input_ids=micro_batch[0], labels=micro_batch[0], use_cache=False).loss


def image_loss(model, micro_batch):
    images, labels = micro_batch
    return cross_entropy(model(images.permute(0, 3, 1, 2).float() / 255).logits, labels)


def tokens(vocabulary, length):
    return TensorDataset(torch.randint(vocabulary, (2048, length)))


def gpt2(small, micro_batches=4, mode="eager"):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(**({"n_layer": 1, "n_embd": 24, "vocab_size": 64} if small else {}))
    data = partial(tokens, config.vocab_size, 8 if small else 1024)
    return Work(partial(GPT2LMHeadModel, config), data, language_loss, 8, micro_batches, mode=mode)


def resnet50(small):
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]} if small else {}
    side, rows = (16, 4) if small else (224, 128)

    def build():
        model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **sizes))
        return model.to(memory_format=torch.channels_last)

    def data():
        images = torch.randint(256, (32 * rows, side, side, 3), dtype=torch.uint8)
        return TensorDataset(images, torch.randint(1000, (len(images),)))

    return Work(build, data, image_loss, rows, 4, workers=2)


def lora(small):
    """Rank 16 on every linear layer of a Llama of 1.1B parameters, whose own weights are in bf16."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    vocabulary, width, inner, layers, heads = (64, 32, 32, 1, 4) if small else (32000, 2048, 5632, 22, 32)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=4,
    )

    def build():
        with torch.device("cpu" if small else "cuda"):
            base = LlamaForCausalLM(config).bfloat16()
        return get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))

    return Work(build, partial(tokens, vocabulary, 8 if small else 1024), language_loss, 4, 4)


WORKS = {
    "GPT-2 small": gpt2,
    "ResNet-50": resnet50,
    "LoRA": lora,
    "GPT-2 small, 32 micro-batches": partial(gpt2, micro_batches=32),
    "GPT-2 small, compiled": partial(gpt2, mode="graph"),
}
