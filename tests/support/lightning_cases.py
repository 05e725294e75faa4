"""Modules and fits as people write them for Lightning. Each runs under the stock strategies too."""

import logging
import os
import warnings
from types import SimpleNamespace

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import samestep as ss
from samestep.lightning import SamestepStrategy

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def samples(count, seed=0):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1), torch.arange(count))


class Stream(IterableDataset):
    def __init__(self, count, seed=0):
        self.samples = samples(count, seed)

    def __iter__(self):
        return (self.samples[at] for at in range(len(self.samples)))


class Data(pl.LightningDataModule):
    """78 samples leave a short last step, and 23 a short last batch."""

    def __init__(self, count=78, size=4, random=True, stream=False, **options):
        super().__init__()
        self.count, self.size, self.random, self.stream, self.options = count, size, random, stream, options

    def train_dataloader(self):
        if self.stream:
            return DataLoader(Stream(self.count), self.size)
        return DataLoader(samples(self.count), self.size, shuffle=self.random, **self.options)

    def val_dataloader(self):
        return DataLoader((Stream if self.stream else samples)(23, 1), batch_size=3)

    test_dataloader = predict_dataloader = val_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.random and self.trainer.training:
            batch[0] += 0.1 * torch.randn_like(batch[0])
        return batch


class Classifier(pl.LightningModule):
    def __init__(self, random=True, norm=True, schedule="step"):
        super().__init__()
        self.save_hyperparameters()
        extras = [*[nn.BatchNorm1d(8)] * norm, *[nn.Dropout(0.2)] * random]
        self.layers = nn.Sequential(nn.Linear(5, 8, bias=not norm), *extras, nn.Tanh(), nn.Linear(8, 3))
        self.register_buffer("average", torch.zeros(3))
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.scores = torchmetrics.MetricCollection(
            {
                "val_f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
                "val_recall": torchmetrics.Recall("multiclass", num_classes=3, average="macro"),
                "val_auroc": torchmetrics.AUROC("multiclass", num_classes=3),
            }
        )
        self.correlation = torchmetrics.PearsonCorrCoef()
        self.indices, self.smoothing = [], 0.2

    def training_step(self, batch, batch_idx):
        x, y, _ = batch
        logits = self.layers(x)
        loss = functional.cross_entropy(logits, y, label_smoothing=self.smoothing)
        self.train_accuracy(logits, y)
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.log("train_accuracy", self.train_accuracy, on_step=True, on_epoch=True)
        self.log("rows", float(len(x)), reduce_fx="sum", on_step=False, on_epoch=True, sync_dist=True)
        self.log_dict({"largest": x.max()}, reduce_fx="max")
        return {"loss": loss, "logits": logits}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        """It comes after the callbacks, and so after a save."""
        self.average.lerp_(outputs["logits"].mean(0).to(self.dtype), 0.1)

    def on_train_epoch_end(self):
        self.smoothing *= 0.5

    def validation_step(self, batch, batch_idx):
        x, y, index = batch
        logits = self.layers(x)
        self.log("val_loss", functional.cross_entropy(logits, y))
        self.log("val_rows", float(len(x)), reduce_fx="sum", sync_dist=True)
        self.scores.update(logits, y)
        self.log_dict(self.scores)
        self.correlation.update(logits[:, 0], x[:, 0])
        self.log("val_correlation", self.correlation)
        self.indices.append(index)

    def on_validation_epoch_end(self):
        weighted = torch.cat(self.indices) * torch.arange(sum(map(len, self.indices)))
        self.log("val_order", weighted.sum().float(), sync_dist=True)
        self.indices.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.layers(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        schedulers = torch.optim.lr_scheduler
        if self.hparams.schedule == "step":
            scheduler = schedulers.OneCycleLR(
                optimizer, 0.05, total_steps=self.trainer.estimated_stepping_batches
            )
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
        if self.hparams.schedule == "epoch":
            return [optimizer], [schedulers.StepLR(optimizer, 1, 0.7)]
        # No epoch is ever good enough, so each one's step of the scheduler shows in the rate.
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, factor=0.7, threshold=0.9)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": plateau, "monitor": self.hparams.schedule},
        }


class Gan(pl.LightningModule):
    def __init__(self, random=True):
        super().__init__()
        self.automatic_optimization, self.random = False, random
        self.generator = nn.Sequential(
            nn.Linear(5, 8), *[nn.BatchNorm1d(8)] * random, nn.Tanh(), nn.Linear(8, 5)
        )
        self.critic = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch):
        real, (for_generator, for_critic) = batch[0], self.optimizers()
        noise = torch.randn_like(real) if self.random else real.flip(1)
        fake = self.generator(noise)
        critic_loss = functional.softplus(self.critic(fake.detach())).mean() - self.critic(real).tanh().mean()
        for_critic.zero_grad()
        self.manual_backward(critic_loss)
        self.clip_gradients(for_critic, 0.2, "norm")
        for_critic.step()
        with torch.no_grad():
            self.critic[0].weight.clamp_(-0.4, 0.4)
        self.toggle_optimizer(for_generator)
        generator_loss = functional.softplus(-self.critic(fake)).mean()
        self.manual_backward(generator_loss)
        for_generator.step()
        for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)
        self.lr_schedulers().step()
        self.log_dict({"critic_loss": critic_loss, "generator_loss": generator_loss}, on_epoch=True)

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(each.parameters(), 0.02) for each in (self.generator, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]


class Memory(Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *_, **__):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))


def trainer_for(folder, micro_batches=4, *, stock=False, allow=(), **options):
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if stock:
        strategy = "ddp_find_unused_parameters_true" if processes > 1 else "auto"
        options |= {"strategy": strategy, "devices": processes, "use_distributed_sampler": True}
        os.environ["TORCHELASTIC_RUN_ID"] = "stock"
    else:
        options["strategy"] = SamestepStrategy(micro_batches, allow=allow)
    defaults = {"max_epochs": 3, "log_every_n_steps": 1, "logger": Memory(), "default_root_dir": folder}
    saves = any(isinstance(each, pl.callbacks.Checkpoint) for each in options.get("callbacks", ()))
    return pl.Trainer(**QUIET | defaults | {"enable_checkpointing": saves} | options)


def fit(folder, make_module=Classifier, data=None, resume=None, **options):
    pl.seed_everything(3, verbose=False)
    module, trainer = make_module(), trainer_for(folder, **options)
    trainer.fit(module, data or Data(), ckpt_path=resume)
    return outcome(trainer, module)


def outcome(trainer, module):
    return SimpleNamespace(
        digest=ss.digest(module),
        weights=torch.cat([p.detach().flatten().float() for p in module.parameters()]).tolist(),
        steps=trainer.global_step,
        epochs=trainer.current_epoch,
        rows=getattr(trainer.logger, "rows", None),
        metrics={name: float(value) for name, value in trainer.callback_metrics.items()},
        rates=[group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
    )
