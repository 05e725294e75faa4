"""Lightning. The script itself never resumes."""

import lightning as L
import torch
from common import FOLDER, MICRO_BATCHES, SAVE_EVERY, is_done, loss_of, network, report, samples

import samestep as ss
from samestep.lightning import SamestepStrategy


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def training_step(self, x):
        return loss_of(self.layers, x)

    def on_train_batch_end(self, *_):
        self.trainer.should_stop = is_done(self.global_step)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


L.seed_everything(3, verbose=False)
saver = L.pytorch.callbacks.ModelCheckpoint(FOLDER / "checkpoints", every_n_train_steps=SAVE_EVERY)
quiet = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "default_root_dir": FOLDER,
}
trainer = L.Trainer(strategy=SamestepStrategy(MICRO_BATCHES), max_epochs=-1, callbacks=[saver], **quiet)
trainer.fit(model := Model(), torch.utils.data.DataLoader(samples(), 4, shuffle=True))
report(ss.digest(model))
