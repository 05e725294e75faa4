"""`predict`: one output for each sample, in the dataset's order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.loading.batch import local_batch_of
from samestep.loading.loader import Loader, skips_samples
from samestep.nested import map_tensors, with_children
from samestep.runtime.run import require_context
from samestep.step.evaluate import Evaluation


def predict(
    model: nn.Module, loader: Loader, fn: Callable[[Any, Any], Any], *, precision: str = "fp32"
) -> Any:
    """Each sample's output, in the dataset's order, for metrics such as AUC that are not means.

    Every process calls it and gets the whole result, on the CPU. It runs the model as `evaluate` does.

    Args:
        model: The model that `fn` gets.
        loader: Its samples. It may shuffle, or choose some with a sampler.
        fn: `fn(model, micro_batch)` returns a tensor, array or list with one row for each sample, or a tuple
            or dict of those. Use a list where rows differ in shape.
        precision: "fp32", or "bf16" or "fp16" for autocast.

    Returns:
        What `fn` would return for the whole dataset as one micro-batch.
    """
    context = require_context("predict")
    group = context.group
    evaluation = Evaluation(model, loader, precision)
    own, skipped = [], 0
    for batch in evaluation.batches():
        skipped += local_batch_of(batch).skipped
        for part, output in evaluation.outputs(batch, fn):
            own.append(((batch.step, part.number), part.indices, _detached(output)))
    everyone = sorted((entry for part in group.gather("predict", own) for entry in part), key=lambda e: e[0])
    group.activity.phase = "user code"
    context.promise.settle()
    sizes = [len(indices) for _, indices, _ in everyone]
    if skipped and skips_samples(loader):
        raise ValueError(
            f"The loader skipped {skipped} sample(s), so the outputs would not line up with the dataset. "
            "Predict on a Subset without them."
        )
    order = np.argsort(np.concatenate([indices for _, indices, _ in everyone]), kind="stable")
    return _join([output for _, _, output in everyone], sizes, order, "fn's output")


def _detached(output: Any) -> Any:
    """Copies, since a view would be sent with all the memory behind it."""
    if isinstance(output, Mapping):  # Such as a transformers output, which is not a plain dict.
        return {key: _detached(value) for key, value in output.items()}
    return map_tensors(output, lambda leaf: leaf.to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf)


def _join(outputs: Sequence[Any], sizes: Sequence[int], order: Any, name: str) -> Any:
    first = outputs[0]
    if len({_outline(output) for output in outputs}) > 1:
        raise TypeError(f"{name} differs in kind or keys between micro-batches. Return the same from each.")
    if isinstance(first, dict):
        return {key: _join([o[key] for o in outputs], sizes, order, f"{name}[{key!r}]") for key in first}
    if isinstance(first, tuple):
        columns = enumerate(zip(*outputs, strict=True))
        joined = [_join(column, sizes, order, f"{name}[{place}]") for place, column in columns]
        return with_children(first, joined)
    for output, size in zip(outputs, sizes, strict=True):
        shape = (len(output),) if isinstance(output, list) else tuple(getattr(output, "shape", ()))
        if shape[:1] != (size,):
            raise ValueError(
                f"predict needs one row for each sample, but for {size} sample(s) {name} is a "
                f"{type(output).__name__} of shape {shape}. For means, use evaluate."
            )
    if isinstance(first, list):
        rows = [row for output in outputs for row in output]
        return [rows[place] for place in order]
    if len(shapes := {tuple(output.shape[1:]) for output in outputs}) > 1:
        raise ValueError(
            f"The rows of {name} differ in shape, from {min(shapes)} to {max(shapes)}. Return them as a "
            "list, such as list(logits)."
        )
    return torch.cat(list(outputs))[order] if isinstance(first, Tensor) else np.concatenate(outputs)[order]


def _outline(output: object) -> object:
    if isinstance(output, dict):
        return frozenset(output)
    return len(output) if isinstance(output, tuple) else type(output)
