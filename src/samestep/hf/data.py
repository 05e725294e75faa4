"""A Trainer's DataLoaders, without accelerate's split by rank."""

from typing import Any

from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.utils.data import DataLoader

from samestep.frameworks.data import Source


def source_of(loader: Any) -> Source:
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        raise TypeError(
            "samestep.hf shares out a DataLoader's batches itself, so it needs a torch DataLoader with a "
            f"batch_size or a batch_sampler, which this {type(loader).__name__} is not."
        )
    dataset, batches = loader.dataset, loader.batch_sampler
    dataset = dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset
    batches = batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches
    return Source.of_parts(loader, dataset, batches)


def data_seed(args: Any) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)
