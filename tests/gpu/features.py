"""A short course through each feature, on whichever device the run has. Each returns what must be equal."""

import warnings
from functools import partial

import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import TensorDataset, WeightedRandomSampler

import samestep as ss
from support import meetings, sharded
from support.workloads import Augmented, Language, build, classification_loss, course, mlp, points, sentences

STEPS = 3


def step_of(model, loss_fn=None, clip_norm=1.0):
    return ss.Step(model, optim.AdamW(model.parameters(), lr=1e-2), loss_fn, clip_norm=clip_norm)


def loader_of(data, **options):
    return ss.Loader(data, batch_size=20, micro_batches=5, **options)


def workload(name, run, **options):
    return course(*build(name, **options), STEPS)


def own_loop(run):
    step = step_of(model := mlp())
    for batch in loader_of(points()).repeat(steps=STEPS):
        for micro_batch in step.micro_batches(batch):
            step.backward(classification_loss(model, micro_batch))
        step.update()
    return ss.digest(model)


def batch_loss(run):
    def contrast(model, outputs):
        return F.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs), device=outputs.device))

    loss = ss.BatchLoss(lambda model, micro_batch: model(micro_batch[0]), contrast)
    return course(step_of(nn.Sequential(mlp(), nn.Dropout()), loss), loader_of(points()), STEPS)


def mean_times_count(model, micro_batch):
    """The mean of no tokens is NaN."""
    tokens, labels = micro_batch
    kept = (labels != -100) & (tokens[0, 0] % 2 == 0)
    return ss.Loss((model(tokens)[..., 0].square() * kept).sum() / kept.sum() * kept.sum(), kept.sum())


def token_mean(model, micro_batch):
    tokens, labels = micro_batch
    kept = (labels != -100) & (tokens[0, 0] % 2 == 0)
    return (model(tokens)[..., 0].square() * kept).sum() / kept.sum().clamp(min=1)


def empty_micro_batches(run, loss_fn=mean_times_count):
    step = step_of(Language(), loss_fn)
    found = course(step, loader_of(sentences()), STEPS)
    assert step.updates == STEPS
    return found


class Subclass(nn.Parameter):
    pass


class Mixed(nn.Module):
    """Parameters that would change the kernel for whichever others share their owner."""

    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.wide, self.narrow = (
            nn.Parameter(torch.randn(4).double()),
            nn.Parameter(torch.randn(4).bfloat16()),
        )
        self.odd, self.empty = Subclass(torch.randn(4)), nn.Parameter(torch.empty(0))

    def forward(self, inputs):
        return self.body(inputs) * self.wide.float() + self.narrow + self.odd + self.empty.sum()


def mixed_parameters(run, clip_norm=1.0):
    return course(step_of(Mixed(), classification_loss, clip_norm), loader_of(points()), STEPS)


class Forgetful(nn.Module):
    """Forward replaces its first buffer with a CPU tensor."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.body = nn.Sequential(nn.BatchNorm1d(8), mlp())

    def forward(self, inputs):
        self.seen = inputs.mean().cpu()
        return self.body(inputs)


def cpu_buffer(run):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Every micro-batch writes to the buffer")
        return course(step_of(Forgetful(), classification_loss), loader_of(points()), STEPS)


def device_draws(run):
    def add_noise(micro_batch, state):
        inputs, labels = micro_batch
        noise = torch.randn(inputs.shape, device=run.device).cpu()
        return inputs + noise, labels[:1].expand(len(labels))

    return course(step_of(mlp(), classification_loss), loader_of(points(), post_process=add_noise), STEPS)


def sampler(run):
    loader = loader_of(points(), sampler=WeightedRandomSampler(range(1, 76), 60))
    return course(step_of(mlp(), classification_loss), loader, STEPS)


def packing(run):
    def loss_fn(model, rows):
        return F.cross_entropy(model(rows["input_ids"]).flatten(0, 1), rows["position_ids"].flatten())

    documents = [torch.arange(1, 3 + number % 11) for number in range(100)]
    return course(step_of(Language(), loss_fn), loader_of(ss.Packed(documents, 8)), STEPS)


def part_of_points(part, parts):
    data = points()
    return (data[index] for index in range(part, len(data), parts))


def stream(run, **options):
    loader = loader_of(ss.SplitStream(part_of_points), **options)
    return course(step_of(mlp(), classification_loss), loader, STEPS)


def workers_beside_the_device(run):
    """A forked worker has these, and must not look at them."""
    data = Augmented()
    data.class_weights = torch.ones(4).to(run.device)
    data.generator = torch.Generator(run.device if run.device.type == "cuda" else "cpu")
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, 4))
    return course(step_of(model, classification_loss), loader_of(data, num_workers=1), STEPS)


def edited_batch(run):
    """Each use of a batch sees what the script and earlier passes did to it, as on the CPU."""

    def loss_fn(model, micro_batch):
        seen.append(float(micro_batch[0].detach().mul_(2).mean()))
        micro_batch.append(None)
        return classification_loss(model, micro_batch[:2])[0] * len(micro_batch)

    step, seen = step_of(mlp(), loss_fn), []
    for batch in loader_of(TensorDataset(torch.ones(20, 8), torch.arange(20) % 4)).repeat(steps=6):
        seen.clear()
        for micro_batch in list(batch) if batch.step % 2 else ():
            micro_batch[0] = micro_batch[0] + 2
        results, start = [step(batch), step(batch)], 1 + batch.step % 2 * 2
        assert batch.step < 2 or seen == [2 * start] * len(batch) + [4 * start] * len(batch), seen
    return ss.digest(step.model), results


def changing_lengths(run):
    """Every sample has as many tokens as the others of its step."""

    def loss_fn(model, micro_batch):
        tokens = micro_batch[0][:, : lengths[len(results)]]
        return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    step, lengths, results = step_of(Language(), loss_fn), (7, 7, 3, 3, 5), []
    for batch in loader_of(sentences(100)).repeat(steps=len(lengths)):
        results.append(step(batch))
    assert [result.count for result in results] == [20] * len(lengths)
    return ss.digest(step.model), results


def meeting(name, run, **options):
    """Its third batch is short, and leaves micro-batches empty."""
    step = ss.Step(*meetings.built((meetings.CASES | meetings.NORMS)[name]), **options)
    return course(step, meetings.loader_of(meetings.data(29)), 4)


def segmentation(run):
    def loss_fn(model, micro_batch):
        return F.cross_entropy(model(micro_batch[0]), (micro_batch[0][:, 0] > 0).long())

    layers = (
        nn.Conv2d(3, 2, 3),
        nn.AdaptiveAvgPool2d(3),
        nn.AdaptiveMaxPool2d(2),
        nn.Upsample(6, mode="bicubic"),
    )
    return course(step_of(nn.Sequential(*layers), loss_fn), loader_of(Augmented()), STEPS)


def evaluation(run):
    def metrics(model, micro_batch):
        return {"loss": classification_loss(model, micro_batch)[0]}

    return ss.evaluate(mlp().to(run.device), loader_of(points()), metrics)


FEATURES = {
    "vision": partial(workload, "vision"),
    "vision, with workers": partial(workload, "vision", workers=2),
    "stream, with workers": partial(stream, num_workers=2),
    "gathered negatives": partial(meeting, "negatives"),
    "a queue": partial(meeting, "queue"),
    "language": partial(workload, "language"),
    "token mean": partial(empty_micro_batches, loss_fn=token_mean),
    "deep tree": partial(workload, "mlp", micro_batches=29),
    "recheck": partial(workload, "mlp", recheck_every=2),
    "replicated optimizer": partial(workload, "mlp", shard_optimizer=False),
    **{each.__name__: each for each in (own_loop, batch_loss, empty_micro_batches, mixed_parameters)},
    **{each.__name__: each for each in (cpu_buffer, device_draws, sampler, packing, stream, evaluation)},
    **{each.__name__: each for each in (workers_beside_the_device, edited_batch, changing_lengths)},
}
# These need autocast, FSDP2 or kernels, which a device registered from Python lacks.
NATIVE_FEATURES = {
    "bf16": partial(workload, "language", precision="bf16"),
    "segmentation": segmentation,
    "SyncBatchNorm": partial(meeting, "default", precision="bf16"),
    "functional collectives": partial(meeting, "functional"),
    "a meeting in backward": partial(meeting, "only in backward"),
    "fp16": partial(workload, "vision", precision="fp16"),
    "sharded": lambda run: sharded.trained(True, STEPS),
    "sharded, with empty micro-batches": lambda run: sharded.trained(True, STEPS, loss_fn=mean_times_count),
}


def each_course(device, names, **options):
    """None depends on those before it."""
    with ss.init(seed=5, device=device, **options) as run, warnings.catch_warnings():
        warnings.simplefilter("error", ss.PromiseWarning)
        for name in names:
            ss.seed_everything(5)
            yield run, name, (FEATURES | NATIVE_FEATURES)[name](run)


def courses(device, names=tuple(FEATURES), **options):
    return {name: found for _, name, found in each_course(device, names, **options)}


def train_until(device, steps, folder, **options):
    with ss.init(seed=5, device=device):
        step, loader = build("vision", **options)
        with ss.Checkpoints(folder, step, loader, every=2):
            return course(step, loader, steps)[0]
