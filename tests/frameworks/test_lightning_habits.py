"""Stock callbacks and loggers, rarer hooks, and what SamestepStrategy refuses."""

import datetime
import gc
import os
import pickle
import traceback
import weakref
from collections import Counter, defaultdict, deque
from functools import partial
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler, default_collate
from torchmetrics import SumMetric

import samestep as ss
from support.lightning_cases import Classifier, Data, Gan, fit, outcome, samples, trainer_for
from support.processes import outcomes_on, run_on


class Small(pl.LightningModule):
    def __init__(self, optimizer=torch.optim.Adam):
        super().__init__()
        self.backbone, self.head = (
            nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh()),
            nn.Linear(6, 3),
        )
        self.make_optimizer = optimizer

    def loss(self, batch):
        return functional.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad], lr=0.03)


class Norms(Small):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict(pl.utilities.grad_norm(self, 2))

    def on_after_backward(self):
        self.head.bias.grad.zero_()


class Skipping(Small):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 or batch[2][0] % 3 == 0 else self.loss(batch)


class Contrastive(Small):
    def training_step(self, batch):
        own = self.backbone(batch[0])
        everyone = self.all_gather(own, sync_grads=True).flatten(0, 1)
        return functional.cross_entropy(
            own @ everyone.T, torch.arange(len(own)) + self.global_rank * len(own)
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01 * self.trainer.world_size)


class Sizing(pl.LightningDataModule):
    def setup(self, stage):
        self.size = 16 // self.trainer.world_size

    def train_dataloader(self):
        return DataLoader(samples(12 * self.trainer.num_devices * self.trainer.num_nodes), self.size)


class Peeking(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        assert len(list(trainer.train_dataloader)) == 12 and isinstance(trainer.train_dataloader, DataLoader)


def only_some(samples):
    """It drops a whole step, and a micro-batch of another."""
    return None if 12 <= samples[0][2] < 32 else default_collate(samples)


class TwoLoaders(Small):
    def training_step(self, batch):
        return self.loss(batch["long"]) + self.loss(batch["short"])


class Closures(Small):
    def __init__(self):
        super().__init__(partial(torch.optim.LBFGS, max_iter=3))
        self.automatic_optimization = False

    def training_step(self, batch):
        def closure():
            optimizer.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        (optimizer := self.optimizers()).step(closure)


class Accumulating(Small):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.optimizers(use_pl_optimizer=False).step()
            self.zero_grad()


def loader(count=48, **options):
    return DataLoader(samples(count), batch_size=4, **options)


def halves(scale=2.0**20):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=2)
    return [MixedPrecision("16-mixed", "cpu", scaler)]


def cases(folder):
    stock = {
        "weight averaging": callbacks.WeightAveraging(),
        "SWA": callbacks.StochasticWeightAveraging(0.01, 1, 1),
        "pruning": callbacks.ModelPruning("l1_unstructured", amount=0.2),
        "finetuning": callbacks.BackboneFinetuning(1),
        "rates": callbacks.LearningRateMonitor(),
        "devices": callbacks.DeviceStatsMonitor(cpu_stats=True),
        "throughput": callbacks.ThroughputMonitor(lambda batch: len(batch[0])),
        "timer": callbacks.Timer(datetime.timedelta(hours=1)),
        "spikes": callbacks.SpikeDetection(atol=100),
        "on exception": callbacks.OnExceptionCheckpoint(folder),
    }
    bars = {name: getattr(callbacks, name)() for name in ("TQDMProgressBar", "RichProgressBar")}
    made = {
        **{name: {"callbacks": [callback]} for name, callback in stock.items()},
        **{
            name: {"callbacks": [bar], "enable_progress_bar": True, "make_module": Classifier, "data": Data()}
            for name, bar in bars.items()
        },
        "loggers": {
            "logger": [loggers.CSVLogger(folder), loggers.TensorBoardLogger(folder)],
            "profiler": "simple",
            "make_module": Norms,
        },
        "gradient hooks": {"make_module": Norms},
        "None": {"make_module": Skipping},
        "all_gather": {"make_module": Contrastive},
        "two loaders": {
            "make_module": TwoLoaders,
            "data": {"short": loader(22, shuffle=True), "long": loader(shuffle=True)},
        },
        "ready batches": {"data": DataLoader(list(loader()), batch_size=None)},
        "weighted": {
            "data": loader(
                sampler=WeightedRandomSampler([1.0] * 48, 40, generator=torch.Generator().manual_seed(1))
            )
        },
        "distributed sampler": {"data": loader(sampler=DistributedSampler(samples(48), *_place()))},
        "sized by the devices": {"data": Sizing(), "reload_dataloaders_every_n_epochs": 1},
        "nothing looks": {},
        "a hook looks": {"callbacks": [Peeking()]},
        "dropped batches": {"data": loader(collate_fn=only_some)},
        "LBFGS": {"make_module": partial(Small, partial(torch.optim.LBFGS, max_iter=3))},
        "manual LBFGS": {"make_module": Closures},
        "manual accumulation": {"make_module": Accumulating},
        "fp16": {"plugins": halves()},
        "manual fp16": {"plugins": halves(), "make_module": Accumulating},
        "fp64": {"precision": "64-true"},
    }
    return {name: {"make_module": Small, "data": loader(shuffle=True), **each} for name, each in made.items()}


def _place():
    return int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))


def all_cases(folder):
    found = {}
    for name, options in cases(folder).items():
        try:
            found[name] = fit(folder, **options)
        except Exception:
            found[name] = traceback.format_exc()
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return [run_on(size, all_cases, str(tmp_path_factory.mktemp("runs")))[-1] for size in (1, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("name", cases("."))
def test_it_has_the_same_weights_on_any_number_of_processes(runs, name):
    alone, together = (each[name] for each in runs)
    assert not isinstance(alone, str), alone
    assert not isinstance(together, str), together
    assert (together.digest, together.steps) == (alone.digest, alone.steps)
    assert alone.digest != ss.digest(pl.seed_everything(3) and Small())


@pytest.mark.slow
def test_a_hook_that_reads_the_loader_changes_nothing(runs):
    assert runs[1]["a hook looks"].digest == runs[0]["nothing looks"].digest


class Sampling(pl.Callback):
    def __init__(self):
        self.orders = []

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        assert next(iter(trainer.val_dataloaders))[0].shape == (8, 5)
        self.orders.append(tuple(batch[2].tolist()))


@pytest.mark.slow
def test_a_fit_leaves_only_checkpoints_in_their_folder_and_a_trainer_that_pickles_and_dies(tmp_path):
    living = weakref.WeakSet()
    with ss.init():
        for number in range(5):
            living.add(module := Classifier())
            saver, sampling = callbacks.ModelCheckpoint(tmp_path / str(number)), Sampling()
            trainer = trainer_for(tmp_path, callbacks=[saver, sampling], max_epochs=2, num_sanity_val_steps=0)
            trainer.fit(module, loader(), DataLoader(samples(8), batch_size=8, shuffle=True))
    gc.collect()
    assert len(living) <= 2 and len(os.listdir(saver.dirpath)) == 1 and len(set(sampling.orders)) == 2
    assert ss.digest(pickle.loads(pickle.dumps(trainer)).lightning_module) == ss.digest(module)


def beside_stock(folder, size, **options):
    def plain(kind, *arguments):
        module = kind(*arguments)
        module.backbone[1] = nn.Identity()
        return module

    made = {
        "gradient hooks": {"make_module": partial(plain, Norms)},
        "LBFGS": {"make_module": partial(plain, Small, partial(torch.optim.LBFGS, max_iter=3))},
        "manual LBFGS": {"make_module": partial(plain, Closures)},
        "manual accumulation": {"make_module": partial(plain, Accumulating)},
        "fp16": {"make_module": partial(plain, Small, torch.optim.SGD), "plugins": halves(64.0)},
        "finetuning": {"make_module": partial(plain, Small), "callbacks": [callbacks.BackboneFinetuning(1)]},
    }
    data = DataLoader(samples(44), batch_size=size)
    return {name: fit(folder, data=data, **each, **options) for name, each in made.items()}


@pytest.mark.slow
def test_it_is_the_stock_run_on_one_device_with_the_whole_batch(tmp_path):
    (stock,) = run_on(1, beside_stock, str(tmp_path), 16, stock=True)
    for name, ours in run_on(2, beside_stock, str(tmp_path), 4)[0].items():
        assert ours.weights == pytest.approx(stock[name].weights, abs={"fp16": 1e-3}.get(name, 1e-4)), name
        assert ours.steps == stock[name].steps
        assert ours.metrics == pytest.approx(stock[name].metrics, abs=1e-5)


class Tuning(Accumulating):
    """It sets rates by hand and by its loss, and keeps tallies in less usual places."""

    def __init__(self):
        super().__init__()
        self.rows, self.largest = {"val": [SumMetric()]}, 7

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss := self.loss(batch))
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
        self.lr_schedulers().step(loss)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.rows["val"][0].update(len(batch[0]))
        if self.trainer.is_global_zero:
            self.log("index", batch[2].float().mean(), rank_zero_only=True)
        if dataloader_idx:
            self.largest = max(self.largest, int(batch[2].max()))

    def on_validation_epoch_end(self):
        (passing := SumMetric()).update(self.largest)
        self.log_dict({"rows": self.rows["val"][0].compute(), "largest": passing.compute()})

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)]


class Counting(pl.Callback):
    def __init__(self):
        self.steps = SumMetric()

    def on_train_batch_end(self, *_):
        self.steps.update(1)

    def on_train_epoch_end(self, trainer, pl_module):
        pl_module.log("steps", self.steps.compute())


def tuning(folder, resume=None):
    pl.seed_everything(3, verbose=False)
    saver = callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)
    options = {"callbacks": [Counting(), saver], "max_epochs": 1, "num_sanity_val_steps": 0}
    module, trainer = Tuning(), trainer_for(folder, **options)
    trainer.fit(module, loader(80), [loader(16), loader(16)], ckpt_path=resume)
    found = outcome(trainer, module)
    return found.digest, found.rates, found.metrics


def test_rates_and_tallies_in_less_usual_places_count_once(tmp_path):
    (alone,) = run_on(1, tuning, str(tmp_path))
    assert run_on(2, tuning, str(tmp_path), str(tmp_path / "step=2.ckpt")) == [alone] * 2
    indices = {f"index/dataloader_idx_{at}": 7.5 for at in (0, 1)}
    assert alone[2] == {"steps": 5, "rows": 32, "largest": 15, **indices}
    assert any(alone[1] == [pytest.approx(0.03 * 0.9**5 * 0.5**halved)] for halved in range(1, 5))


class Meter:
    def __init__(self):
        self.total, self.count = torch.zeros(()), 0

    def update(self, value):
        self.total += value
        self.count += 1


class Tallying(Small):
    """It keeps what it sees in all the usual plain objects, and resets a metric in the step."""

    def __init__(self):
        super().__init__()
        self.recent, self.window, self.nested = deque(maxlen=6), [], {"a": {"b": [[], []]}}
        self.by_parity, self.counts, self.cache, self.meter = defaultdict(list), Counter(), {}, Meter()
        self.seen, self.rows, self.held_out, self.outputs = 0, SumMetric(), SumMetric(), []
        self.turns, self.hits, self.table, self.examples, self.late = deque("abc"), [0, 0, 0], [], [], None
        self.meters = defaultdict(Meter)

    def training_step(self, batch, batch_idx):
        first = int(batch[2][0])
        self.recent.append(first)
        self.nested["a"]["b"][1].append(first)
        self.by_parity[first % 8].append(first)
        if self.late is None:
            self.late = []
        self.late.append(first)
        self.window.append(first)
        del self.window[:-3]
        self.turns.rotate(-1)
        self.hits[2] += 1
        while len(self.table) <= batch_idx:
            self.table.append(len(self.table))
        self.meters["first"].update(first)
        self.counts["calls"] += 1
        self.seen += len(batch[0])
        self.meter.update(first)
        assert self.cache.setdefault("sizes", [1, 2]) == [1, 2]
        self.rows.update(len(batch[0]))
        self.log("so far", self.rows.compute())
        if batch_idx == 1:
            self.rows.reset()
        return None if batch_idx == 2 else self.loss(batch)

    def on_train_batch_end(self, outputs, *_):
        self.outputs.append((sorted(outputs), float(self.trainer.callback_metrics["so far"])))

    def validation_step(self, batch):
        if len(self.examples) < 2:
            self.examples.append(int(batch[2][0]))
        self.held_out.update(len(batch[0]))
        self.log("running", self.held_out.compute(), reduce_fx="max")


def tallying(folder, resume=None):
    pl.seed_everything(3, verbose=False)
    saver = callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    module = Tallying()
    trainer = trainer_for(folder, callbacks=[saver], max_epochs=1, num_sanity_val_steps=0)
    trainer.fit(module, loader(80), loader(20), ckpt_path=resume)
    plain = ("window", "nested", "by_parity", "counts", "cache", "seen", "outputs", "hits", "table", "late")
    return {name: getattr(module, name) for name in (*plain, "examples")} | {
        "deques": (list(module.recent), "".join(module.turns)),
        "meters": module.meters["first"].count,
        "meter": (float(module.meter.total), module.meter.count),
        "metrics": (float(module.rows.compute()), float(trainer.callback_metrics["running"])),
    }


def test_what_is_only_appended_to_gets_every_micro_batchs_items_and_other_tallies_are_rank_0s(tmp_path):
    firsts, (alone,) = list(range(0, 80, 4)), run_on(1, tallying, str(tmp_path))
    assert alone == {
        "deques": (firsts[-6:], "cab"),
        "window": firsts[::4][-3:],
        "late": firsts,
        "hits": [0, 0, 5],
        "table": [0, 1, 2, 3, 4],
        "examples": [0, 4],
        "meters": 5,
        "nested": {"a": {"b": [[], firsts]}},
        "by_parity": {0: firsts[::2], 4: firsts[1::2]},
        "counts": {"calls": 5},
        "cache": {"sizes": [1, 2]},
        "seen": 16,  # A step without a loss keeps no buffer or number.
        "meter": (sum(firsts[::4]), 5),
        "metrics": (48, 20),
        "outputs": [(["loss"], 4), (["loss"], 20), ([], 4), (["loss"], 20), (["loss"], 36)],
    }
    assert run_on(3, tallying, str(tmp_path / "3"), str(tmp_path / "step=1.ckpt")) == [alone] * 3


class Mixing(pl.Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        batch[0] = batch[0].flip(0)


class Averaging(Gan):
    def training_step(self, batch):
        super().training_step(batch)
        self.critic[2].bias.data.mul_(0.9)


class Shadowed(Small):
    def __init__(self):
        super().__init__()
        self.average = SimpleNamespace(values=[p.detach().clone() for p in self.parameters()])

    def training_step(self, batch):
        self.average.values[0].mul_(0.9)
        return self.loss(batch)


class Stray(Accumulating):
    def training_step(self, batch):
        self.loss(batch).backward()
        self.optimizers().step()


class OwnIterator(Small):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"callbacks": [callbacks.BatchSizeFinder()]}, "BatchSizeFinder"),
        ({"callbacks": [callbacks.LearningRateFinder()]}, "LearningRateFinder"),
        ({"callbacks": [Mixing()]}, "on_after_batch_transfer"),
        ({"val_check_interval": datetime.timedelta(minutes=1)}, "Give it in batches"),
        ({"accumulate_grad_batches": 8}, "cannot be below"),
        ({"make_module": Averaging}, r"\[parameter-writes\].*on_train_batch_end"),
        ({"make_module": Shadowed}, r"\[parameter-writes\].*self.average.values.*on_train_batch_end"),
        ({"make_module": Stray}, "self.manual_backward"),
        ({"make_module": OwnIterator}, "dataloader_iter"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_by_name(tmp_path, options, words):
    with pytest.raises((ValueError, RuntimeError, ss.PromiseError), match=words), ss.init():
        fit(str(tmp_path), **options)


def test_a_fresh_run_on_several_processes_needs_its_micro_batches(tmp_path):
    for each in outcomes_on(2, fit, str(tmp_path), micro_batches=None, accumulate_grad_batches=3):
        assert "[micro-batches]" in each.error and "SamestepStrategy(micro_batches=6)" in each.error
