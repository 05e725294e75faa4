"""Runs the real DeepSpeed's DataAnalyzer. `python tests/support/analyzer.py tests/data/deepspeed` wrote the
index files that the ordinary tests read."""

import shutil
import sys
from pathlib import Path

import numpy as np

SCORES = {"length": np.arange(300) * 37 % 61 + 4, "rarity": np.arange(300) ** 2 % 101 * 1000}


def analyze(folder):
    import torch
    from deepspeed.runtime.data_pipeline.data_sampling.data_analyzer import DataAnalyzer

    analyzer = DataAnalyzer(
        torch.from_numpy(np.stack(list(SCORES.values()), 1)),
        batch_size=32,
        metric_names=list(SCORES),
        metric_functions=[lambda batch: batch[:, 0], lambda batch: batch[:, 1]],
        metric_types=["single_value_per_sample"] * 2,
        metric_dtypes=[torch.int64] * 2,
        save_path=str(folder),
    )
    analyzer.run_map()
    analyzer.run_reduce()
    for scratch in Path(folder).glob("*/worker*"):
        shutil.rmtree(scratch)
    for scratch in Path(folder).glob("*/*_thread0.*"):
        scratch.unlink()


if __name__ == "__main__":
    analyze(sys.argv[1])
