"""Classifies handwritten digits with Lightning. Only the strategy is samestep's.

pip install lightning scikit-learn
python examples/lightning_classifier.py --devices 2
samestep verify examples/lightning_classifier.py
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy

import samestep as ss
from samestep.lightning import SamestepStrategy


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.accuracy.update(self.layers(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.02, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--start-method", default="popen")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--folder", default="runs/lightning")
    args = parser.parse_args()

    L.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels))
    training, held_out = random_split(digits, [0.8, 0.2])
    model = Classifier()
    trainer = L.Trainer(
        strategy=SamestepStrategy(micro_batches=4, start_method=args.start_method),
        devices=args.devices,
        max_epochs=args.epochs,
        default_root_dir=args.folder,
        callbacks=[ModelCheckpoint(args.folder, every_n_train_steps=10, save_last=True)],
        log_every_n_steps=10,
    )
    loaders = DataLoader(training, batch_size=16, shuffle=True), DataLoader(held_out, batch_size=64)
    trainer.fit(model, *loaders, ckpt_path="last")
    if trainer.is_global_zero:
        print(
            f"accuracy {trainer.callback_metrics.get('accuracy', torch.nan):.3f}, weights {ss.digest(model)}"
        )


if __name__ == "__main__":
    main()
