"""transformers' Trainer. The script itself never resumes."""

import torch
import transformers
from common import FOLDER, MICRO_BATCHES, SAVE_EVERY, is_done, loss_of, network, report, samples

import samestep as ss
from samestep.hf import Trainer


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x):
        return {"loss": loss_of(self.layers, x)}


class Ending(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = is_done(state.global_step)


transformers.set_seed(3)
saving = {"save_steps": SAVE_EVERY, "save_total_limit": 2}
args = transformers.TrainingArguments(
    FOLDER / "checkpoints",
    per_device_train_batch_size=4,
    max_steps=10**6,
    disable_tqdm=True,
    use_cpu=True,
    **saving,
)
data = [{"x": x} for x in samples()]
Trainer(model := Model(), args, train_dataset=data, callbacks=[Ending()], micro_batches=MICRO_BATCHES).train()
report(ss.digest(model))
