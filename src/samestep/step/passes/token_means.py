"""Finds a loss that is a mean over tokens, where `Step` takes it for a mean over samples."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

_MOST_NODES = 32
_MEAN, _SUM = 1, 2
_IGNORED = -100


def token_weights(loss: Tensor, data: Any) -> list[float]:
    """For each mean near the root of the loss's graph, the weight that it gives to one of its terms."""
    root: Any = loss.grad_fn
    if type(root).__name__.startswith("CompiledFunction"):
        return _from_labels(data)
    weights, pending = [], [(root, 1.0, False)]
    for _ in range(_MOST_NODES):
        if not pending:
            break
        node, factor, divided = pending.pop()
        kind = type(node).__name__
        inputs = [child for child, _ in getattr(node, "next_functions", ())]
        if kind.startswith("NllLoss") and node._saved_reduction == _MEAN:
            if (count := _saved_number(node, "total_weight")) is not None:
                weights.append(_ratio(factor, count))
        elif divided and (
            kind == "SumBackward0" or (kind.startswith("NllLoss") and node._saved_reduction == _SUM)
        ):
            weights.append(factor)
        elif kind.startswith(("AddBackward", "SubBackward", "NegBackward", "ToCopyBackward", "ViewBackward")):
            pending += [(child, factor, divided) for child in inputs if child is not None]
        elif kind.startswith("MulBackward") and (scaled := _with_number(node, inputs)):
            pending.append((scaled[0], factor * scaled[1], divided))
        elif (
            kind.startswith("DivBackward")
            and inputs[0] is not None
            and (scaled := _with_number(node, inputs))
        ):
            pending.append((scaled[0], _ratio(factor, scaled[1]), True))
    return weights


def are_uneven(passes: Iterable[tuple[int, list[float]]]) -> bool:
    """Given each micro-batch's samples and `token_weights`: whether terms weigh differently."""
    scaled = [[samples * weight for weight in weights] for samples, weights in passes]
    columns = ([w for w in column if math.isfinite(w)] for column in zip(*scaled, strict=False))
    return any(not math.isclose(min(c), max(c), rel_tol=0.01) for c in columns if c)


def _with_number(node: Any, inputs: list[Any]) -> tuple[Any, float] | None:
    """Of a product or a quotient: the side that has a graph, and the other, if that is a single number."""
    if len(children := [child for child in inputs if child is not None]) != 1:
        return None
    number = _saved_number(node, "self" if inputs[0] is None else "other")
    return None if number is None else (children[0], number)


def _saved_number(node: Any, name: str) -> float | None:
    """None inside an activation checkpoint, where looking would run the user's code again."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    number = torch.as_tensor(getattr(node, f"_saved_{name}"))
    return float(number) if number.numel() == 1 and not number.is_complex() else None


def _from_labels(data: Any) -> list[float]:
    """A compiled graph is opaque, so go by the labels that transformers' models ignore."""
    labels = data.get("labels") if isinstance(data, Mapping) else None
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return []
    return [_ratio(1.0, float((labels != _IGNORED).sum()))]


def _ratio(factor: float, count: float) -> float:
    return factor / count if count else math.inf
