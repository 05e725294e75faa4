"""One digest for a model that no process may hold: `python benchmarks/sharded_proof.py`.

A Llama of 400M parameters trains with AdamW, unsharded on 1 process. Then it trains sharded on 4, is killed,
and finishes on 3. The kernel holds each sharded process to less than the weights, gradients and AdamW's state
take. It needs about 16 GiB of memory and 12 GB of disk, on Linux.
"""

import argparse
import json
import os
import resource
import signal
import tempfile
import time
from pathlib import Path

from sharded_jobs import launch, llama, loss_fn, peak_bytes, report, token_rows

GIB = 2**30
STEPS, SAVE_EVERY, KILL_AFTER = 4, 2, 3
# Width, layers and vocabulary, and a sharded process's limit.
FULL, SMALL = ((1280, 18, 16000), 23 * GIB // 4), ((128, 2, 1000), 2 * GIB)


def work(folder, size, limit, kill):
    if limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    import torch

    import samestep as ss

    start = Path(folder, "start")
    with ss.init(seed=0, device="cpu", strict=True) as run:
        if limit:
            with torch.device("meta"):
                model = llama(*size)
            ss.shard(model, weights=start)
        else:
            (model := llama(*size)).save_pretrained(start, max_shard_size="500MB")
        step = ss.Step(model, torch.optim.AdamW(model.parameters(), lr=1e-4), loss_fn, clip_norm=1.0)
        loader = ss.Loader(token_rows(64, 32, size[2]), batch_size=4, micro_batches=4)
        every = SAVE_EVERY if kill else None
        saving = ss.Checkpoints(Path(folder, "run"), step, loader, every=every, keep=1) if limit else None
        first = loader.step
        for batch in loader.repeat(steps=KILL_AFTER if kill else STEPS):
            loss = step(batch).loss
            if saving:
                saving.maybe_save()
        if saving:
            saving.wait()
        report(
            digest=None if kill else ss.digest(model),
            steps=f"{first + 1} to {loader.step}",
            loss=loss,
            peak=peak_bytes(),
            parameters=sum(parameter.numel() for parameter in model.parameters()),
        )
        if kill:
            run.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        if saving:
            saving.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the script")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        work(*args.worker)
        return
    size, limit = SMALL if args.small else FULL
    print("| Run | Steps | Last loss | Peak GiB a process | Seconds | Digest |\n" + "| --- " * 6 + "|")
    digests = []
    with tempfile.TemporaryDirectory(prefix="samestep-proof-") as folder:
        for title, processes, held_to, kill in [
            ("Unsharded on 1", 1, None, False),
            ("Sharded on 4, killed", 4, limit, True),
            ("Resumed on 3", 3, limit, False),
        ]:
            started, status = time.monotonic(), -signal.SIGKILL if kill else 0
            found = launch(__file__, [None] * processes, folder, size, held_to, kill, status=status)
            main, peak = found[0], max(each["peak"] for each in found) / GIB
            digests.append(main["digest"])
            print(f"| {title} | {main['steps']} | {main['loss']:.6f} | {peak:.2f} |", end=" ")
            print(f"{time.monotonic() - started:.0f} | {(main['digest'] or '')[:16]} |", flush=True)
    print(f"\n{main['parameters']:,} parameters, whose weights, gradients and AdamW state take", end=" ")
    print(f"{16 * main['parameters'] / GIB:.2f} GiB. Each sharded process was held to {limit / GIB:.2f} GiB.")
    if digests[0] != digests[-1]:
        raise SystemExit("The digests differ.")
    print("The digests are equal.")


if __name__ == "__main__":
    main()
