"""Unscale-and-check on 1,000 gradients, against torch.amp.GradScaler in the same run.

python benchmarks/scaler.py [device]
"""

import statistics
import sys
import time

import torch

import samestep as ss

TENSORS, ROUNDS = 1000, 200


def seconds(scaler, optimizer: torch.optim.Optimizer, gradients: list[torch.Tensor], device: str) -> float:
    torch._foreach_mul_(gradients, scaler.scale(torch.ones((), device=device)))
    torch.get_device_module(device).synchronize()
    started = time.perf_counter()
    scaler.unscale_(optimizer)
    scaler.update()
    scaler.get_scale()  # Both have now read their flags back from the device.
    return time.perf_counter() - started


def main(device: str = "cpu") -> None:
    torch.set_num_threads(1)
    print("| Elements a tensor | GradScaler, ms | Scaler, ms | Speed ratio |\n| --- | --- | --- | --- |")
    for elements in (16, 1024, 16384):
        weights = [torch.zeros(elements, device=device, requires_grad=True) for _ in range(TENSORS)]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer, gradients = torch.optim.SGD(weights), [weight.grad for weight in weights]
        scalers = torch.amp.GradScaler(device), ss.Scaler()
        rounds = [
            [seconds(scaler, optimizer, gradients, device) for scaler in scalers] for _ in range(ROUNDS)
        ]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {elements:,} | {theirs * 1e3:.2f} | {ours * 1e3:.2f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
