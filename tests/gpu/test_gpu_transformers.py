"""`samestep.hf` in bf16, with attention's own kernels and loader workers."""

import os

import pytest
import torch
from on_gpu import DEVICE, marks, on_one_gpu

import samestep as ss
from support.processes import agreed_on

pytestmark = marks


def train(folder, kind):
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

    from samestep.hf import Trainer

    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2 // int(os.environ["WORLD_SIZE"]),
        max_steps=3,
        bf16=True,
        use_cpu=DEVICE == "cpu",
        dataloader_num_workers=1,
        gradient_checkpointing=kind == "LoRA",
        **({"fsdp": True} if kind == "sharded" else {}),
    )
    ss.seed_everything(5)
    # Long enough that flash attention's backward splits a row.
    length = 512 if DEVICE == "cuda" else 16
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=64, n_layer=2, n_head=1))
    if kind == "LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM"))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (16, length))]
    start = ss.digest(model)
    trainer = Trainer(model, arguments, train_dataset=rows, micro_batches=2)
    trainer.train()
    assert next(trainer.model.parameters()).device.type == DEVICE
    return start, ss.digest(trainer.model)


@pytest.mark.parametrize("kind", ["whole", "LoRA", "sharded"])
def test_the_trainer_gives_the_same_bits(tmp_path, kind):
    one, two = (agreed_on(n, on_one_gpu, train, str(tmp_path / str(n)), kind) for n in (1, 2))
    assert one == two
    assert one[0] != one[1]
