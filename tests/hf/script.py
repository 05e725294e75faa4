"""A stock script but for one import: `script.py OUTPUT_DIR ACCUMULATION [STEP_TO_STOP_AT]`."""

import os
import signal
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import samestep as ss
from samestep.hf import Trainer


class Preempt(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if sys.argv[3:] == [str(state.global_step)] and args.process_index == 1:
            os.kill(os.getpid(), signal.SIGTERM)


args = TrainingArguments(
    sys.argv[1],
    per_device_train_batch_size=2,
    gradient_accumulation_steps=int(sys.argv[2]),
    max_steps=6,
    save_steps=int(os.environ.get("SAVE_STEPS", 500)),
    save_total_limit=1,
)
set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=40, n_positions=8, n_embd=16, n_layer=1, n_head=2))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(40, (27, 8))]
trainer = Trainer(model, args, train_dataset=data, callbacks=[Preempt()])
trainer.train(get_last_checkpoint(args.output_dir) if os.path.isdir(args.output_dir) else None)
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"weights {ss.digest(model)}")
