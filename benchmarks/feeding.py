"""Length grouping, packing and split streams, beside their peers. It needs the `bench` extra.

python benchmarks/feeding.py [--small] [padding] [packing] [streaming] [resuming] [tuning]
"""

import json
import os
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import samestep as ss

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.processes import run_on

BATCH, MICRO_BATCHES, FILES = 256, 4, 8


def log_normal(count):
    return np.random.default_rng(0).lognormal(np.log(150), 0.8, count).astype(np.int64) + 1


def timed(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def padding(folder, scale):
    from transformers.trainer_pt_utils import LengthGroupedSampler

    lengths = log_normal(int(100_000 * scale))
    orders = {
        "Random batches": {},
        "transformers' `LengthGroupedSampler`": {
            "sampler": LengthGroupedSampler(64, lengths=lengths.tolist())
        },
        "`lengths=`": {"lengths": lengths},
    }
    yield f"{len(lengths):,} samples, 8 micro-batches of 8", "Padding", "Dearest micro-batch over the mean"
    for name, order in orders.items():
        loader = ss.Loader(lengths, batch_size=64, micro_batches=8, **order)
        costs = [[len(part) * int(part.max()) for part in batch] for batch in loader]
        padded = sum(map(sum, costs))
        yield name, f"{1 - lengths.sum() / padded:.1%}", f"{8 * sum(map(max, costs)) / padded:.2f}"


def packing(folder, scale):
    lengths = log_normal(int(10**7 * scale))
    yield f"Packing {len(lengths):,} documents", "Full", "Seconds to plan"
    for length in (256, 1024, 8192):
        seconds, rows = timed(lambda length=length: ss.Packed(range(len(lengths)), length, lengths=lengths))
        yield f"Rows of {length:,}", f"{rows.fill:.2%}", f"{seconds:.1f}"


def write_files(folder, kind, samples):
    import pyarrow as pa
    import pyarrow.parquet as pq

    generator, size = np.random.default_rng(0), samples // FILES
    for number in range(FILES):
        text = [generator.bytes(50).hex() for _ in range(size)]
        table = pa.table({"id": np.arange(size) + number * size, "text": text})
        if kind == "parquet":
            pq.write_table(table, folder / f"{number}.parquet", row_group_size=10_000)
        else:
            (folder / f"{number}.json").write_text("\n".join(map(json.dumps, table.to_pylist())))
    return sum(path.stat().st_size for path in folder.glob(f"*.{kind}"))


def open_stream(folder, kind):
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # Or the peers would be timed asleep.
    opener = getattr(datasets.IterableDataset, f"from_{kind}")
    return opener(f"{folder}/*.{kind}", cache_dir=str(folder / "cache")).shuffle(seed=1, buffer_size=1000)


def ids_of(samples):
    return [sample["id"] for sample in samples]


def make_loader(name, stream, rank=0, size=1):
    from datasets.distributed import split_dataset_by_node
    from torchdata.stateful_dataloader import StatefulDataLoader

    if name == "peer":
        return StatefulDataLoader(split_dataset_by_node(stream, rank, size), BATCH // size, collate_fn=ids_of)
    dataset = ss.SplitStream(stream) if name == "split" else stream
    return ss.Loader(dataset, batch_size=BATCH, micro_batches=MICRO_BATCHES, collate_fn=ids_of)


def read(name, batches):
    return [n for batch in batches for part in ([batch] if name == "peer" else batch) for n in part]


NAMES = {
    "peer": "`split_dataset_by_node` in `StatefulDataLoader`",
    "whole": "`Loader` on the stream itself",
    "split": "`SplitStream`",
}


def read_an_epoch(folder, kind):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    found = {}
    with ss.init(device="cpu") as run:
        for name in NAMES:
            stream = open_stream(folder, kind)
            next(iter(make_loader(name, stream, run.rank, run.world_size)))  # Imports.
            loader, before = make_loader(name, stream, run.rank, run.world_size), bytes_read()
            run.barrier()
            started = time.process_time()
            samples = len(read(name, loader))
            found[name] = samples, time.process_time() - started, bytes_read() - before
    return found


def streaming(folder, scale):
    """In CPU time, which is what each process would take with a core to itself."""
    samples = int(200_000 * scale)
    yield f"{samples:,} shuffled samples, 4 processes", "Samples a second", "Ratio", "Most bytes read by one"
    for kind in ("parquet", "json"):
        size = write_files(folder, kind, samples)
        ranks, rates = run_on(4, read_an_epoch, folder, kind), []
        for name, title in NAMES.items():
            counts, seconds, sizes = zip(*(rank[name] for rank in ranks), strict=True)
            assert sum(counts) == samples
            rates.append(samples / max(seconds))
            yield (
                f"{title}, {kind}",
                f"{rates[-1]:,.0f}",
                f"{rates[-1] / rates[0]:.1f}",
                f"{max(sizes) / size:.0%}",
            )


def resuming(folder, scale):
    steps = int(10**6 * scale) // BATCH
    yield f"A resume {steps * BATCH:,} samples in", "Seconds to read them", "To resume", "Next 20 batches"
    for kind, names in (("parquet", ("peer", "split")), ("json", ("split",))):
        write_files(folder, kind, int(1_200_000 * scale))
        for name in names:
            loader, resumed = (make_loader(name, open_stream(folder, kind)) for _ in range(2))
            batches = iter(loader)
            reading, _ = timed(lambda batches=batches: sum(1 for _ in islice(batches, steps)))
            resumed.load_state_dict(loader.state_dict())
            started = time.perf_counter()
            first = next(again := iter(resumed))
            seeking = time.perf_counter() - started
            same = read(name, [first, *islice(again, 19)]) == read(name, islice(batches, 20))
            yield (
                f"{NAMES[name]}, {kind}",
                f"{reading:.1f}",
                f"{seeking:.2f}",
                "the same" if same else "others",
            )


def padded_loss(model, micro_batch):
    logits = model(micro_batch.clamp(min=0), attention_mask=micro_batch >= 0, use_cache=False).logits
    labels = micro_batch[:, 1:]
    total = cross_entropy(logits[:, :-1].flatten(0, 1), labels.flatten(), reduction="sum")
    return ss.Loss(total, (labels != -100).sum())


def pad(documents):
    return pad_sequence(documents, batch_first=True, padding_value=-100)


def tuning(folder, scale):
    """One epoch each, so that all train on the same tokens. Their steps take turns, to share any drift."""
    from transformers import AutoModelForCausalLM

    count = max(16, int(64 * scale))
    normal = statistics.NormalDist(np.log(150), 0.8)
    lengths = [
        min(1024, int(np.exp(normal.inv_cdf((n + 0.5) / count)) * scale**0.5) + 2) for n in range(count)
    ]
    with ss.init(seed=0, threads=os.cpu_count()):
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        documents = [torch.randint(50_000, (length,)) for length in lengths]
        sizes = {"batch_size": 16, "micro_batches": 4, "collate_fn": pad}
        loaders = {
            "Random batches": ss.Loader(documents, **sizes),
            "`lengths=`": ss.Loader(documents, lengths=lengths, **sizes),
        }
        step = ss.Step(model, optimizer, padded_loss)
        step(next(iter(ss.Loader([document[:8] for document in documents], **sizes))))
        seconds = dict.fromkeys(loaders, 0.0)
        while waiting := [name for name, loader in loaders.items() if loader.epoch == 0]:
            for name in waiting:
                seconds[name] += timed(lambda name=name: step(next(iter(loaders[name]))))[0]
    yield f"distilgpt2, {count} documents, micro-batches of 4", "Real tokens a second", "Ratio"
    for name, spent in seconds.items():
        yield name, f"{sum(lengths) / spent:,.0f}", f"{seconds['Random batches'] / spent:.2f}"


def main(*names):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    benchmarks = {b.__name__: b for b in (padding, packing, streaming, resuming, tuning)}
    for name in [name for name in names if name != "--small"] or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            header, *rows = benchmarks[name](Path(folder), 0.05 if "--small" in names else 1)
        for row in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(row)} |")
        print(flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
